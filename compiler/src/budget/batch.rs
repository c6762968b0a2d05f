//! The largest batch that a budget has room for.

use super::{Search, fit, peak};
use crate::{Bytes, CompileError, Graph, Options, Target, passes};

/// After these guesses the range is halved, which is sure to end.
const MOST_GUESSES: usize = 8;

/// The largest multiple of `step`, up to `most`, for which the graphs that `graphs_for` gives compile with
/// [`whole_batch`](Options::whole_batch) in `budget`. It takes a larger batch to need more, which pieces make only
/// roughly true.
pub fn largest_batch<E: From<CompileError>>(
    graphs_for: impl Fn(usize) -> Result<Vec<Graph>, E>,
    (step, most): (usize, usize),
    budget: Bytes,
    target: &Target,
) -> Result<usize, E> {
    let (options, step) = (Options::default().budget(budget).whole_batch(), step.max(1));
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

    // Packing takes a little more than the peak, so the batch may have to come down.
    let fits = |steps: usize| {
        graphs(steps)
            .is_some_and(|graphs| matches!(Search::new(&graphs, budget, &options, target).fastest(), Ok(Some(_))))
    };
    let (mut too_large, mut stride) = (fitting + 1, 1 + fitting / 256);
    while fitting > 1 && !fits(fitting) {
        (too_large, fitting, stride) = (fitting, fitting.saturating_sub(stride).max(1), 2 * stride);
    }
    while too_large - fitting > 1 + fitting / 256 {
        let middle = fitting.midpoint(too_large);
        *(if fits(middle) { &mut fitting } else { &mut too_large }) = middle;
    }
    Ok(fitting * step)
}
