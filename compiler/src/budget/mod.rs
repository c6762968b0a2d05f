//! Finds the fastest program that fits a budget, by running the pipeline with several choices of cuts.

mod goal;
mod offloading;
mod refusal;
mod search;
mod shrink;

use tenure_core::Bytes;
use tenure_core::plan::Staging;
use tenure_graph::Graph;

pub(crate) use self::goal::{Fitted, Goal};
pub(crate) use self::search::Search;
use self::search::peak;
pub(crate) use self::shrink::Shrinker;
use crate::CompileError;
use crate::kernel::Speedups;
use crate::memory::Schedule;
use crate::rewrite::{Ceilings, Cuts};

pub(crate) fn fit(graphs: &[Graph], goal: Goal<'_>) -> Result<Fitted, CompileError> {
    let Some(budget) = goal.options.budget else { return Ok(placed(uncut(graphs, goal)?, goal)) };
    let (frugal, may_offload) = (Goal { speedups: Speedups::NONE, ..goal }, !goal.options.whole_batch);
    let mut found = on_the_device(graphs, budget, goal)?;
    if may_offload && found.iter().all(Fitted::recomputes_much) {
        let quick = offloading::within(graphs, budget, goal)?;
        let tries_without = quick.is_none() && goal.speedups.is_any();
        found.extend(if tries_without { offloading::within(graphs, budget, frugal)? } else { quick });
    }
    let seconds = |fitted: &Fitted| fitted.seconds(&goal.target.speed);
    if let Some(fastest) = found.into_iter().min_by(|a, b| seconds(a).total_cmp(&seconds(b))) {
        return Ok(fastest);
    }
    // These do not depend on the budget, so a budget of their size is sure to be met.
    let offloaded = if may_offload { offloading::smallest(graphs, frugal)? } else { None };
    let to_beat = offloaded.as_ref().map_or(Bytes(u64::MAX), |it| it.placement.total());
    let on_device = Search::new(graphs, Bytes(0), frugal).smallest(to_beat)?;
    let smallest = on_device.into_iter().chain(offloaded).min_by_key(|it| it.placement.total());
    let smallest = smallest.expect("with nothing to beat, any plan will do");
    if smallest.placement.total() <= budget {
        return Ok(smallest);
    }
    Err(refusal::refuse(graphs, &smallest, budget, goal.target))
}

/// The programs that fit with their state and their activations on the device.
fn on_the_device(graphs: &[Graph], budget: Bytes, goal: Goal<'_>) -> Result<Vec<Fitted>, CompileError> {
    let (quick, is_far_off) = fastest_within(graphs, budget, goal)?;
    // The memory that Winograd's method takes may be better spent, and any may be too much.
    let has_winograd = goal.speedups.winograd.is_anywhere();
    let is_settled = quick.as_ref().map_or(is_far_off && !has_winograd, |it| is_plain(it) || !has_winograd);
    let (tries_without, goal) = (goal.speedups.is_any() && !is_settled, Goal { speedups: Speedups::NONE, ..goal });
    let frugal = if tries_without { fastest_within(graphs, budget, goal)?.0 } else { None };
    Ok(frugal.into_iter().chain(quick).collect())
}

/// With whether the search has missed by far.
fn fastest_within(graphs: &[Graph], budget: Bytes, goal: Goal<'_>) -> Result<(Option<Fitted>, bool), CompileError> {
    let mut search = Search::new(graphs, budget, goal);
    let found =
        plain_within(graphs, budget, search.state, goal)?.map_or_else(|| search.fastest(), |it| Ok(Some(it)))?;
    Ok((found, search.is_far_off))
}

fn is_plain(fitted: &Fitted) -> bool {
    fitted.ceilings == Ceilings::default()
}

/// The program that no budget would give, if it fits. Packing takes time, so quicker signs that it does not come first.
fn plain_within(graphs: &[Graph], budget: Bytes, state: Bytes, goal: Goal<'_>) -> Result<Option<Fitted>, CompileError> {
    if state > budget || !graphs.iter().all(|graph| shrink::is_within_reach(graph, budget)) {
        return Ok(None);
    }
    match uncut(graphs, goal) {
        Ok(schedules) if peak(&schedules) + state <= budget => {
            Ok(Some(placed(schedules, goal)).filter(|plain| plain.placement.total() <= budget))
        }
        Ok(_) | Err(CompileError::TooLarge { .. }) => Ok(None),
        Err(other) => Err(other),
    }
}

fn uncut(graphs: &[Graph], goal: Goal<'_>) -> Result<Vec<Schedule>, CompileError> {
    graphs.iter().map(|graph| goal.schedule(graph, Cuts::default())).collect()
}

fn placed(schedules: Vec<Schedule>, goal: Goal<'_>) -> Fitted {
    let placement = goal.place(&schedules, None, Staging::LARGEST_SLOT);
    Fitted { placement, schedules, ceilings: Ceilings::default(), speedups: goal.speedups.clone() }
}
