//! A language model on the device, which scores the token after a text. It runs only what its cache lacks.

use tenure_models::language::{BEST, BEST_IDS, BEST_SCORES, BITS, FILLED, SCORES, SEEN, TOKENS};

use crate::failure::{Failure, Result};
use crate::model::language::greatest;
use crate::{Array, DType, Executor, Plan, Type};

pub(super) struct Scorer {
    pub executor: Executor,
    /// The tokens whose keys and values the cache holds.
    cached: Vec<u32>,
}

impl Scorer {
    pub fn new(executor: Executor) -> Self {
        Self { executor, cached: Vec::new() }
    }

    /// Forgets what is not the start of `text`, and gives how many of its tokens must run. The last always does.
    pub fn turn_to(&mut self, text: &[u32]) -> usize {
        let shared = self.cached.iter().zip(text).take_while(|(cached, new)| cached == new).count();
        self.cached.truncate(shared.min(text.len() - 1));
        text.len() - self.cached.len()
    }

    /// Runs the next chunk of `text`. If that is its last, gives the ids that may follow with their scores: at least
    /// the `wanted` best, in any order.
    pub fn advance(&mut self, text: &[u32], wanted: usize) -> Result<Option<Vec<(u32, f32)>>> {
        let count = self.turn_to(text).min(greatest(self.executor.manifest(), TOKENS).unwrap_or(1));
        let (start, end) = (self.cached.len(), self.cached.len() + count);
        let inputs = language_inputs(self.executor.plan(), &text[..end], count);
        let names: &[&str] = if wanted <= BEST { &[BEST_SCORES, BEST_IDS] } else { &[SCORES] };
        let outputs = self.executor.run_while(&inputs, |name| end == text.len() && names.contains(&name), || true)?;
        self.cached.extend(&text[start..end]);
        if end < text.len() {
            return Ok(None);
        }
        let scores = outputs.get(names[0]).and_then(Array::as_floats).filter(|scores| !scores.is_empty());
        let scores = scores.ok_or_else(|| Failure::unsuitable("the artifact gives no scores; compile it again"))?;
        Ok(Some(match outputs.get(BEST_IDS).and_then(Array::as_ints) {
            Some(ids) => ids.iter().map(|&id| id as u32).zip(scores.iter().copied()).collect(),
            None => (0..).zip(scores.iter().copied()).collect(),
        }))
    }
}

/// For the run of the last `count` tokens of `text`.
pub(crate) fn language_inputs(plan: &Plan, text: &[u32], count: usize) -> Vec<(String, Array)> {
    let ids = Vec::from_iter(text[text.len() - count..].iter().map(|&id| i64::from(id)));
    let mut inputs = vec![
        (TOKENS.into(), Array::from_data(Type::new(DType::I32, [count]), ids)),
        (FILLED.into(), Array::from_data(Type::new(DType::F32, [text.len(), 0]), Vec::<f32>::new())),
    ];
    if let Some(ty) = plan.input_type(SEEN).filter(|ty| ty.dtype == DType::I32) {
        let mut words = vec![0i64; ty.elements()];
        for id in text.iter().map(|&id| id as usize) {
            words.get_mut(id / BITS).into_iter().for_each(|word| *word |= 1 << (id % BITS));
        }
        inputs.push((SEEN.into(), Array::from_data(ty.clone(), words)));
    }
    inputs
}
