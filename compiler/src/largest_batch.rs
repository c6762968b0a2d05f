//! The largest batch that a budget has room for. A quick estimate comes near it, and real plans settle it.

use tenure_core::{Bytes, Target};
use tenure_graph::Graph;

use crate::budget::{self, Search};
use crate::{CompileError, Options, pipeline, rewrite};

/// After these guesses the range is halved, which is sure to end.
const MOST_GUESSES: usize = 8;
const FIRST_GUESS: usize = 8;
/// The result is settled to one part in this many.
const PRECISION: usize = 256;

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
    let goal = pipeline::goal(&options, target)?;
    // Where not even one step fits, this is the refusal.
    budget::fit(&rewrite::prepare(&graphs_for(step)?, &options)?, goal)?;

    // None for a batch beyond the limits on sizes.
    let graphs = |steps: usize| rewrite::prepare(&graphs_for(steps * step).ok()?, &options).ok();
    let share_of_room = |steps| Search::new(&graphs(steps)?, budget, goal).least_share_of_room().ok();
    let fits = |steps: usize| {
        let Some(graphs) = graphs(steps).filter(|_| steps * step <= most) else { return false };
        matches!(Search::new(&graphs, budget, goal).fastest(), Ok(Some(_)))
            || Search::new(&graphs, Bytes(0), goal)
                .smallest(budget)
                .is_ok_and(|it| it.is_some_and(|it| it.placement.total() <= budget))
    };
    Ok(step * settled(estimated((most / step).max(1), share_of_room), fits))
}

/// What is known of the answer: `fitting` does, and `too_large` does not.
struct Bracket {
    fitting: usize,
    too_large: usize,
}

impl Bracket {
    fn width(&self) -> usize {
        self.too_large - self.fitting
    }

    fn middle(&self) -> usize {
        self.fitting.midpoint(self.too_large)
    }

    fn narrow(&mut self, tried: usize, is_fitting: bool) {
        if is_fitting {
            self.fitting = tried;
        } else {
            self.too_large = tried;
        }
    }
}

/// The most steps whose peak is within the room. The peak is about linear in the batch, so each guess follows the line
/// from one step through the last guess.
fn estimated(most: usize, share_of_room: impl Fn(usize) -> Option<f64>) -> usize {
    let first = share_of_room(1).unwrap_or(0.0);
    let mut bracket = Bracket { fitting: 1, too_large: most.saturating_add(1) };
    let (mut guess, mut guesses) = (FIRST_GUESS, 0);
    while bracket.width() > 1 {
        let steps = guess.clamp(bracket.fitting + 1, bracket.too_large - 1);
        let share = share_of_room(steps);
        bracket.narrow(steps, share.is_some_and(|share| share <= 1.0));
        guess = match share.filter(|&share| share > first && guesses < MOST_GUESSES) {
            Some(share) => 1 + ((steps - 1) as f64 * (1.0 - first) / (share - first)) as usize,
            None => bracket.middle().min(bracket.fitting.saturating_mul(16)),
        };
        guesses += 1;
    }
    bracket.fitting
}

/// Packing and staging differ a little from the estimate. This walks away from it in strides that double, and halves
/// the bracket once it has both ends.
fn settled(estimate: usize, fits: impl Fn(usize) -> bool) -> usize {
    let precision = 1 + estimate / PRECISION;
    let mut bracket = Bracket { fitting: 1, too_large: usize::MAX };
    let (mut guess, mut stride) = (estimate, precision);
    while bracket.width() > precision {
        let is_fitting = guess == 1 || fits(guess);
        bracket.narrow(guess, is_fitting);
        guess = if is_fitting {
            bracket.middle().min(guess + stride)
        } else {
            bracket.middle().max(guess.saturating_sub(stride))
        };
        stride *= 2;
    }
    bracket.fitting
}
