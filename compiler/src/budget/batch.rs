//! The largest batch that a budget has room for.

use super::{Search, refusal};
use crate::shape::MAX_ELEMENTS;
use crate::{Bytes, CompileError, Graph, Options, Target, passes};

/// The largest multiple of `step` for which the graphs that `graphs_for` gives compile with
/// [`whole_batch`](Options::whole_batch) in `budget`.
pub fn largest_batch<E: From<CompileError>>(
    graphs_for: impl Fn(usize) -> Result<Vec<Graph>, E>,
    step: usize,
    budget: Bytes,
    target: &Target,
) -> Result<usize, E> {
    let (options, step) = (Options::default().whole_batch(), step.max(1));
    let smallest = |graphs: &[Graph]| Search::new(graphs, Bytes(0), &options, target).smallest();
    let first = passes::prepare(&graphs_for(step)?)?;
    let least = smallest(&first)?;
    if least.placement.total() > budget {
        return Err(refusal::refuse(&first, &least, budget, target).into());
    }
    // None for a batch beyond the limits on sizes.
    let need = |steps: usize| {
        let graphs = passes::prepare(&graphs_for(steps * step).ok()?).ok()?;
        Some(smallest(&graphs).ok()?.placement.total().0 as f64)
    };
    // The need is about linear in the batch, so each guess follows the line through the last two that were tried.
    let (mut fitting, mut too_large) = (1, MAX_ELEMENTS / step);
    let (mut earlier, mut guess) = ((1, least.placement.total().0 as f64), 8);
    for round in 0.. {
        if fitting + 1 >= too_large {
            break;
        }
        let steps = guess.clamp(fitting + 1, too_large - 1);
        let bytes = need(steps);
        *(if bytes.is_some_and(|bytes| bytes <= budget.0 as f64) { &mut fitting } else { &mut too_large }) = steps;
        let slope = bytes.map(|bytes| (bytes - earlier.1) / (steps as f64 - earlier.0 as f64));
        guess = match bytes.zip(slope).filter(|&(_, slope)| slope > 0.0 && round < MOST_GUESSES) {
            Some((bytes, slope)) => (steps as f64 + (budget.0 as f64 - bytes) / slope) as usize,
            None => fitting.midpoint(too_large).min(fitting.saturating_mul(16)),
        };
        // Packing makes the need jagged, so the slope is taken over a long stretch.
        earlier = bytes.filter(|_| round == 0).map_or(earlier, |bytes| (steps, bytes));
    }
    Ok(fitting * step)
}

/// After these the range is halved, which is sure to end.
const MOST_GUESSES: usize = 8;
