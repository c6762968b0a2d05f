//! Shares a budget between the arena and the resident weights.
//!
//! For a few ways to share it, each graph is [shrunk](Shrinker) to the arena's room, and the weights that have no room
//! are streamed. Of the programs that fit, the one of least estimated time wins.

use std::collections::HashMap;

use tenure_core::plan::Staging;
use tenure_core::{Bytes, Target};
use tenure_graph::Graph;
use tenure_graph::ir::Op;

use super::goal::{Fitted, Goal};
use super::shrink::Shrinker;
use crate::CompileError;
use crate::memory::{Schedule, stream_beyond};
use crate::rewrite::Ceilings;

/// How often a plan is made again with less room, after packing it took more than its peak.
const RETRIES: usize = 4;
/// Where the most room gives a peak of this many times the free bytes, less room is not tried.
const FAR_OFF: f64 = 1.25;

pub(crate) struct Search<'a> {
    graphs: &'a [Graph],
    budget: Bytes,
    goal: Goal<'a>,
    /// The bytes of the slots, which must be resident.
    pub(super) state: Bytes,
    /// About the bytes of the frozen weights.
    weights: Bytes,
    /// Whether [`fastest`](Self::fastest) has missed by so much that a little less memory would not help.
    pub(super) is_far_off: bool,
}

impl<'a> Search<'a> {
    pub fn new(graphs: &'a [Graph], budget: Bytes, goal: Goal<'a>) -> Self {
        let state = parameter_bytes(graphs, |op| matches!(op, Op::State(_)), goal.target);
        let plain_weights = parameter_bytes(graphs, |op| matches!(op, Op::Weight(_)), goal.target);
        let encoding = goal.options.precision.encoding_of_weights();
        Self {
            graphs,
            budget,
            goal,
            state,
            weights: encoding.bytes(plain_weights.0 as usize / size_of::<f32>()),
            is_far_off: false,
        }
    }

    /// None where no way to share the budget fits.
    pub fn fastest(&mut self) -> Result<Option<Fitted>, CompileError> {
        let mut shrinkers = self.shrinkers(self.free())?;
        let mut best: Option<(f64, Fitted)> = None;
        let rooms = Vec::from_iter(self.rooms());
        for &room in &rooms {
            // Where nothing is computed twice yet, a little more room is not worth another search.
            let is_little_more = room.abs_diff(self.room_beside_all_weights()) < room / 8;
            if is_little_more && best.as_ref().is_some_and(|(_, best)| computes_nothing_twice(best)) {
                continue;
            }
            let fitted = match self.within(&mut shrinkers, Bytes(room))? {
                Ok(fitted) => fitted,
                Err(peak) if peak.0 as f64 > FAR_OFF * self.free().0 as f64 && rooms.iter().all(|&it| it <= room) => {
                    self.is_far_off = true;
                    break;
                }
                Err(_) => continue,
            };
            let seconds = fitted.seconds(&self.goal.target.speed);
            if best.as_ref().is_none_or(|&(least, _)| seconds < least) {
                best = Some((seconds, fitted));
            }
        }
        Ok(best.map(|(_, fitted)| fitted))
    }

    /// None if its arena alone would be above `most`.
    pub fn smallest(&self, most: Bytes) -> Result<Option<Fitted>, CompileError> {
        Ok(shrunk(&mut self.shrinkers(most)?, Bytes(0), most)?.ok().map(|schedules| self.placed(&schedules)))
    }

    /// The least peak that the graphs can have, over the room that there is. It takes no packing.
    pub fn least_share_of_room(&self) -> Result<f64, CompileError> {
        let any = Bytes(u64::MAX);
        let least = shrunk(&mut self.shrinkers(any)?, Bytes(0), any)?.map_or_else(|peak| peak, |it| peak(&it));
        Ok(least.0 as f64 / self.free().0 as f64)
    }

    /// The rooms to try for the arena: beside all weights, and then with most of them streamed, halved a few times.
    fn rooms(&self) -> impl Iterator<Item = u64> {
        let least = self.room_beside_all_weights();
        let most = self.free().0.saturating_sub(self.largest_weight().min(self.weights).0 / 2);
        let with_streaming = (0..4).map(move |halvings| most >> halvings).filter(move |&room| room > least);
        [least].into_iter().chain(with_streaming).filter(|&room| room > 0)
    }

    fn room_beside_all_weights(&self) -> u64 {
        self.free().0.saturating_sub(self.weights.0)
    }

    /// What the arena and the resident weights share.
    fn free(&self) -> Bytes {
        Bytes(self.budget.0.saturating_sub(self.state.0 + Staging::bytes_with(self.largest_slot()).0))
    }

    /// A streamed weight takes little of the arena, in not too many pieces.
    fn largest_weight(&self) -> Bytes {
        let share = (self.budget.0 / 8).min(self.budget.0.saturating_sub(self.state.0) / 2);
        Bytes(share.max(self.weights.0 / 128).max(4096))
    }

    pub(super) fn largest_slot(&self) -> Bytes {
        let bytes = (self.budget.0 / 128).max((self.weights + self.state).0 / 2048);
        Bytes(bytes.next_multiple_of(16).max(256)).min(Staging::LARGEST_SLOT)
    }

    fn ceilings(&self) -> Ceilings {
        // Backward reads each matrix transposed, and would take a second copy.
        let has_backward = self.graphs.iter().flat_map(|graph| &graph.nodes).any(|node| node.is_backward);
        let holds_as_given = has_backward && self.weights * 2u64 > self.free();
        Ceilings { weight: Some(self.largest_weight()), port: Some(Bytes(0)), tile: None, holds_as_given }
    }

    fn shrinkers(&self, most: Bytes) -> Result<Vec<Shrinker<'a>>, CompileError> {
        self.graphs.iter().map(|graph| Shrinker::new(graph, self.ceilings(), most, self.goal)).collect()
    }

    /// A program whose arena has about `room` for all but the streamed weights, or else the least peak that was found.
    fn within(&self, shrinkers: &mut [Shrinker<'_>], mut room: Bytes) -> Result<Result<Fitted, Bytes>, CompileError> {
        let mut least = Bytes(u64::MAX);
        for _ in 0..RETRIES {
            let schedules = match shrunk(shrinkers, room, self.free())? {
                Ok(schedules) => schedules,
                Err(peak) => return Ok(Err(peak.min(least))),
            };
            let peak = peak(&schedules);
            least = least.min(peak);
            let fitted = self.placed(&schedules);
            let excess = fitted.placement.total().0.saturating_sub(self.budget.0);
            if excess == 0 {
                return Ok(Ok(fitted));
            }
            // They were as small as they can be already.
            if peak > room {
                break;
            }
            room = Bytes(peak.0.saturating_sub(excess + room.0 / 100));
        }
        Ok(Err(least))
    }

    /// With as many weights resident as the budget has room for.
    fn placed(&self, unstreamed: &[Schedule]) -> Fitted {
        let (goal, free, ceilings) = (self.goal, self.free().0, self.ceilings());
        let speedups = goal.speedups.clone();
        let mut allowance = free.saturating_sub(peak(unstreamed).0);
        loop {
            let mut schedules = unstreamed.to_vec();
            let resident = stream_beyond(&mut schedules, Bytes(allowance), goal.options, goal.target).0;
            let packed_to = |enough| goal.place(&schedules, Some(Bytes(enough)), self.largest_slot());
            // Streaming a little more is quicker to plan than packing tighter.
            let placement = packed_to(u64::MAX);
            let excess = placement.total().0.saturating_sub(self.budget.0);
            if excess == 0 {
                return Fitted { schedules, placement, ceilings, speedups };
            }
            let can_stream_enough = excess <= resident && resident <= allowance;
            if !can_stream_enough {
                return Fitted { placement: packed_to(free.saturating_sub(resident)), schedules, ceilings, speedups };
            }
            allowance = resident.saturating_sub(excess.max(resident / 32));
        }
    }
}

/// A schedule for each graph, or else the peak of the first that is above `most`.
fn shrunk(
    shrinkers: &mut [Shrinker<'_>],
    room: Bytes,
    most: Bytes,
) -> Result<Result<Vec<Schedule>, Bytes>, CompileError> {
    let mut schedules = Vec::new();
    for shrinker in shrinkers {
        let schedule = shrinker.within(room)?;
        if schedule.peak() > most {
            return Ok(Err(schedule.peak()));
        }
        schedules.push(schedule);
    }
    Ok(Ok(schedules))
}

pub(super) fn peak(schedules: &[Schedule]) -> Bytes {
    schedules.iter().map(Schedule::peak).max().unwrap_or_default()
}

fn computes_nothing_twice(fitted: &Fitted) -> bool {
    fitted.schedules.iter().all(|schedule| schedule.recomputed_flops == 0)
}

/// As if all were slots. A name counts once, however many graphs have it.
fn parameter_bytes(graphs: &[Graph], is_counted: fn(&Op) -> bool, target: &Target) -> Bytes {
    let mut by_name = HashMap::new();
    for graph in graphs {
        let counted = graph.nodes().filter(|(_, node)| is_counted(&node.op));
        let parameters = counted.filter_map(|(id, _)| graph.parameter_at(id));
        by_name.extend(parameters.map(|it| (&it.name, it.kind.encoding_of_slot(it.ty.dtype).bytes(it.ty.elements()))));
    }
    Bytes(by_name.values().map(|bytes| bytes.0.next_multiple_of(target.offset_alignment.0)).sum())
}
