//! The largest batch that a budget has room for.

use super::{Search, fit, peak};
use crate::{Bytes, CompileError, Graph, Options, Target, passes};

/// After these guesses the range is halved, which is sure to end.
const MOST_GUESSES: usize = 8;

/// The largest multiple of `step`, up to `most`, for which the graphs that `graphs_for` gives compile with
/// [`whole_batch`](Options::whole_batch) in the options' budget. It takes a larger batch to need more, which pieces make only
/// roughly true.
pub fn largest_batch<E: From<CompileError>>(
    graphs_for: impl Fn(usize) -> Result<Vec<Graph>, E>,
    (step, most): (usize, usize),
    options: &Options,
    target: &Target,
) -> Result<usize, E> {
    let Some(budget) = options.budget else { return Ok(most) };
    let (options, step) = (options.clone().whole_batch(), step.max(1));
    fit(&passes::prepare(&graphs_for(step)?)?, &options, target)?;
    // None for a batch beyond the limits on sizes.
    let graphs = |steps: usize| passes::prepare(&graphs_for(steps * step).ok()?).ok();
    let share_of_room = |steps: usize| {
        let graphs = graphs(steps)?;
        let search = Search::new(&graphs, budget, &options, target);
        Some(peak(&search.smallest_drafts().ok()?).0 as f64 / search.free().0 as f64)
    };

    // The peak is about linear in the batch, so each guess follows the line from the first batch through the last.
    let (mut fitting, mut too_large, mut guess) = (1, (most / step).max(1).saturating_add(1), 8);
    let first = share_of_room(1).unwrap_or(0.0);
    for round in 0.. {
        if fitting + 1 >= too_large {
            break;
        }
        let steps = guess.clamp(fitting + 1, too_large - 1);
        let share = share_of_room(steps);
        *(if share.is_some_and(|share| share <= 1.0) { &mut fitting } else { &mut too_large }) = steps;
        guess = match share.filter(|&share| share > first && round < MOST_GUESSES) {
            Some(share) => 1 + ((steps - 1) as f64 * (1.0 - first) / (share - first)) as usize,
            None => fitting.midpoint(too_large).min(fitting.saturating_mul(16)),
        };
    }

    // Packing and staging differ a little from that estimate, so real plans settle it, to about 0.4% of the batch.
    let fits = |steps: usize| {
        let Some(graphs) = graphs(steps).filter(|_| steps * step <= most) else { return false };
        let search = |budget| Search::new(&graphs, budget, &options, target);
        matches!(search(budget).fastest(), Ok(Some(_)))
            || search(Bytes(0)).smallest().is_ok_and(|smallest| smallest.placement.total() <= budget)
    };
    let (precision, mut guess) = (1 + fitting / 256, fitting);
    let (mut fitting, mut too_large, mut stride) = (1, usize::MAX, precision);
    while too_large - fitting > precision {
        let is_fitting = guess == 1 || fits(guess);
        *(if is_fitting { &mut fitting } else { &mut too_large }) = guess;
        let middle = fitting.midpoint(too_large);
        guess = if is_fitting { middle.min(guess + stride) } else { middle.max(guess.saturating_sub(stride)) };
        stride *= 2;
    }
    Ok(fitting * step)
}
