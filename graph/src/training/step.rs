//! What lies between a step's gradients and its updates: the check of the step, accumulation and clipping.

use std::collections::HashMap;

use tenure_core::{DType, Init, Kind, Parameter, Scalar};

use super::optimizer::Update;
use super::traced::TracedUpdate;
use super::{Backward, LEARNING_RATE};
use crate::Tensor;
use crate::ir::{Commit, Op};

/// The `bool` input that [`Backward::accumulation`] adds.
pub const UPDATES_NOW: &str = "(updates now)";
/// Keeps the factor finite for gradients of zero, as in PyTorch.
const CLIP_EPSILON: f32 = 1e-6;

/// Changes slots only in the steps where a condition holds.
#[derive(Clone, Copy)]
pub(super) struct Guard<'t>(pub Tensor<'t>);

impl<'t> Guard<'t> {
    /// Zeros, stored as the parameter is.
    pub fn slot(self, parameter: &Parameter, name: &str) -> Tensor<'t> {
        let name = format!("optimizer.{name}.{}", parameter.name).trim_end_matches('.').to_owned();
        let slot = Parameter { name, init: Init::Fill(0.0), kind: Kind::Training, ..parameter.clone() };
        self.0.tracer().parameter(Op::State, slot)
    }

    /// Gives the slot's value after the step. It is rounded to the slot's type, so a checkpoint keeps all its digits.
    pub fn commit(self, slot: Tensor<'t>, next: Tensor<'t>) -> Tensor<'t> {
        let next = self.0.select(next.cast(slot.dtype()), slot);
        slot.tracer().commit(slot, next);
        widened(next)
    }
}

/// In a type whose numbers have all the digits that an update computes with.
pub(super) fn widened(x: Tensor<'_>) -> Tensor<'_> {
    if x.dtype() == DType::BF16 { x.cast(DType::F32) } else { x }
}

enum Rule<'t> {
    Written(Update<'t>),
    Traced(TracedUpdate<'t>),
}

pub(super) struct Step<'t> {
    request: Backward,
    /// Whether the step counts, and whether it also updates the weights.
    is_sound: Guard<'t>,
    is_due: Guard<'t>,
    rules: Vec<Rule<'t>>,
    /// By a weight's name, the position of its rule, and that for all others.
    chosen: HashMap<String, usize>,
    usual: Option<usize>,
    /// The weights and gradients that wait for the norm of all.
    waiting: Vec<[Tensor<'t>; 2]>,
}

impl<'t> Step<'t> {
    pub fn begin(request: &Backward, losses: &[Tensor<'t>]) -> Self {
        let (tracer, is_sound) = (losses[0].tracer(), guard_the_forward_pass(losses));
        let rate = request.optimizer.map(|_| tracer.input(LEARNING_RATE, []));
        let was_backward = tracer.set_backward(true);
        let now = request.accumulation.map(|_| tracer.input_of(UPDATES_NOW, DType::Bool, Vec::<usize>::new()));
        let is_due = now.map_or(is_sound, |now| Guard(is_sound.0.minimum(now)));

        let shared = request.optimizer.zip(rate).map(|(optimizer, rate)| Update::new(optimizer, rate, is_due));
        let written = request.groups.iter().map(|it| (&it.weights, Rule::Written(Update::of_group(it, is_due))));
        let traced = request.traced_groups.iter().map(|it| (&it.weights, Rule::Traced(TracedUpdate::new(it, is_due))));
        let (mut rules, mut chosen) = (Vec::new(), HashMap::new());
        for (weights, rule) in written.chain(traced) {
            weights.iter().for_each(|name| _ = chosen.entry(name.clone()).or_insert(rules.len()));
            rules.push(rule);
        }
        let usual = shared.is_some().then_some(rules.len());
        rules.extend(shared.map(Rule::Written));
        tracer.set_backward(was_backward);
        Self { request: request.clone(), is_sound, is_due, rules, chosen, usual, waiting: Vec::new() }
    }

    pub fn updates(&self, tensor: Tensor<'t>) -> bool {
        self.rule_of(tensor).is_some()
    }

    pub fn take(&mut self, weight: Tensor<'t>, gradient: Tensor<'t>) {
        let gradient = self.accumulated(weight, widened(gradient));
        match self.request.clip_norm {
            Some(_) => self.waiting.push([weight, gradient]),
            None => self.update(weight, gradient),
        }
    }

    /// After the last gradient.
    pub fn end(self) {
        let tracer = self.is_due.0.tracer();
        let (outer, was_backward) = (tracer.enter("optimizer".into()), tracer.set_backward(true));
        let squares = self.waiting.iter().map(|&[_, gradient]| (gradient * gradient).total().cast(DType::F32));
        if let Some((limit, squares)) = self.request.clip_norm.zip(squares.reduce(|sum, more| sum + more)) {
            let factor = (limit / (squares.sqrt() + CLIP_EPSILON)).minimum(1.0);
            for &[weight, gradient] in &self.waiting {
                tracer.enter(format!("{} (backward)", tracer.graph().name_of(weight.id)).into());
                self.update(weight, gradient * factor.cast(gradient.dtype()));
            }
        }
        super::average::append(&self.request.averages, self.is_due);
        tracer.enter(outer);
        tracer.set_backward(was_backward);
    }

    fn rule_of(&self, tensor: Tensor<'t>) -> Option<(&Rule<'t>, Parameter)> {
        let parameter = tensor.tracer().graph().parameter_at(tensor.id)?.clone();
        Some((&self.rules[self.chosen.get(&parameter.name).copied().or(self.usual)?], parameter))
    }

    fn accumulated(&self, weight: Tensor<'t>, gradient: Tensor<'t>) -> Tensor<'t> {
        let Some((count, (_, parameter))) = self.request.accumulation.zip(self.rule_of(weight)) else {
            return gradient;
        };
        let earlier = self.is_sound.slot(&parameter, "accumulated");
        let sum = widened(earlier) + gradient / count as f32;
        self.is_sound.commit(earlier, (!self.is_due.0).select(sum, 0.0));
        sum
    }

    fn update(&self, weight: Tensor<'t>, gradient: Tensor<'t>) {
        // Its squared gradients, and Adam's epsilon, would be zero.
        if weight.dtype() == DType::F16 {
            weight.tracer().fail("f16 weights cannot be trained; convert the model to float32 or bfloat16");
        }
        match self.rule_of(weight) {
            Some((Rule::Written(update), parameter)) => update.apply(&parameter, weight, gradient),
            Some((Rule::Traced(update), parameter)) => update.apply(&parameter, weight, gradient),
            None => {}
        }
    }
}

/// Adds the check of the losses, and makes what the forward pass changes depend on all checks.
fn guard_the_forward_pass<'t>(losses: &[Tensor<'t>]) -> Guard<'t> {
    let tracer = losses[0].tracer();
    let outer = tracer.enter("".into());
    for loss in losses {
        tracer.require(loss.total().is_finite(), "the loss is NaN or infinite");
    }
    tracer.enter(outer);
    let checks = Vec::from_iter(tracer.graph().requirements.iter().map(|check| tracer.tensor(check.node)));
    let is_sound = checks.into_iter().fold(tracer.scalar(DType::Bool, Scalar::Int(1)), Tensor::minimum);
    let guard = |commit: Commit| Commit {
        value: is_sound.select(tracer.tensor(commit.value), tracer.tensor(commit.slot)).id,
        ..commit
    };
    let earlier = tracer.graph().commits.clone();
    let guarded = Vec::from_iter(earlier.into_iter().map(guard));
    tracer.edit(|graph| graph.commits = guarded);
    Guard(is_sound)
}
