//! Finds the fastest program that fits a budget.
//!
//! The budget is shared between the arena and the resident weights. For a few ways to share it, each graph is
//! [`shrink`](shrink::Shrinker)ed to the arena's room and the weights that have no room are streamed. Of those that
//! fit, the one that computes least twice wins, and among equals the one of least estimated time.

mod batch;
mod cost;
mod refusal;
mod shrink;

pub use batch::largest_batch;
pub use refusal::OverBudget;

use self::cost::Cost;
pub(crate) use self::shrink::Shrinker;
use crate::ir::Op;
use crate::lower::{Lowered, Shaping, lower};
use crate::memory::{Placement, place, stream_beyond};
use crate::plan::Staging;
use crate::{Bytes, CompileError, Graph, Options, Precision, Target};

/// How often a plan is made again with less room, after packing it took more than its peak.
const RETRIES: usize = 4;

pub(crate) struct Fitted {
    pub lowered: Vec<Lowered>,
    pub placement: Placement,
    pub shaping: Shaping,
}

pub(crate) fn fit(graphs: &[Graph], options: &Options, target: &Target) -> Result<Fitted, CompileError> {
    let plain =
        || graphs.iter().map(|graph| lower(graph, Shaping::default(), options, target)).collect::<Result<Vec<_>, _>>();
    let placed = |lowered: Vec<_>| Fitted {
        placement: place(&lowered, None, Staging::LARGEST_SLOT, target),
        lowered,
        shaping: Shaping::default(),
    };
    let Some(budget) = options.budget else { return plain().map(placed) };
    let search = Search::new(graphs, budget, options, target);
    match graphs.iter().all(|graph| shrink::is_within_reach(graph, budget)).then(plain) {
        Some(Ok(plain)) if peak(&plain) + search.state <= budget => {
            let plain = placed(plain);
            if plain.placement.total() <= budget {
                return Ok(plain);
            }
        }
        None | Some(Ok(_) | Err(CompileError::TooLarge { .. })) => {}
        Some(Err(other)) => return Err(other),
    }
    if let Some(fitted) = search.fastest()? {
        return Ok(fitted);
    }
    // This does not depend on the budget, so a budget of its size is sure to be met.
    let smallest = Search::new(graphs, Bytes(0), options, target).smallest()?;
    if smallest.placement.total() <= budget {
        Ok(smallest)
    } else {
        Err(refusal::refuse(graphs, &smallest, budget, target))
    }
}

struct Search<'a> {
    graphs: &'a [Graph],
    budget: Bytes,
    options: &'a Options,
    target: &'a Target,
    /// The bytes of the slots, which must be resident.
    state: Bytes,
    /// About the bytes of the frozen weights.
    weights: Bytes,
}

impl<'a> Search<'a> {
    fn new(graphs: &'a [Graph], budget: Bytes, options: &'a Options, target: &'a Target) -> Self {
        let bytes = |kind: fn(&Op) -> bool| {
            let of_graph = |graph: &Graph| {
                let sizes = graph.nodes().filter(|(_, node)| kind(&node.op)).map(|(_, node)| node.ty.device_bytes().0);
                Bytes(sizes.map(|bytes| bytes.next_multiple_of(target.offset_alignment.0)).sum())
            };
            graphs.iter().map(of_graph).max().unwrap_or_default()
        };
        let (state, weights) = (bytes(|op| matches!(op, Op::State(_))), bytes(|op| matches!(op, Op::Weight(_))));
        let weights = if options.precision == Precision::F16 { Bytes(weights.0 / 2) } else { weights };
        Self { graphs, budget, options, target, state, weights }
    }

    /// A streamed weight takes little of the arena, in not too many pieces.
    fn largest_weight(&self) -> Bytes {
        Bytes((self.budget.0 / 8).max(self.weights.0 / 128).max(4096))
    }

    fn largest_slot(&self) -> Bytes {
        let bytes = (self.budget.0 / 128).max((self.weights + self.state).0 / 2048);
        Bytes(bytes.next_multiple_of(16).max(256)).min(Staging::LARGEST_SLOT)
    }

    /// What the arena and the resident weights share.
    fn free(&self) -> Bytes {
        Bytes(self.budget.0.saturating_sub(self.state.0 + 2 * Staging::SLOTS as u64 * self.largest_slot().0))
    }

    fn shaping(&self) -> Shaping {
        Shaping { largest_weight: Some(self.largest_weight()), largest_port: Some(Bytes(0)) }
    }

    fn shrinkers(&self) -> Result<Vec<Shrinker<'a>>, CompileError> {
        self.graphs.iter().map(|graph| Shrinker::new(graph, self.shaping(), self.options, self.target)).collect()
    }

    fn fastest(&self) -> Result<Option<Fitted>, CompileError> {
        let (free, mut shrinkers, mut best) = (self.free().0, self.shrinkers()?, None::<(Cost, Fitted)>);
        let all_resident = free.saturating_sub(self.weights.0);
        let all_streamed = free.saturating_sub(self.largest_weight().min(self.weights).0 / 2);
        let streaming = (0..4).map(|halvings| all_streamed >> halvings).filter(|&room| room > all_resident);
        for room in [all_resident].into_iter().chain(streaming).filter(|&room| room > 0) {
            // A little more room is not worth another search.
            if best.as_ref().is_some_and(|(cost, _)| cost.recomputed_flops == 0)
                && room.abs_diff(all_resident) < room / 8
            {
                continue;
            }
            let Some(fitted) = self.within(&mut shrinkers, Bytes(room))? else { continue };
            let cost = Cost::of(&fitted.lowered, self.target);
            if best.as_ref().is_none_or(|(least, _)| cost < *least) {
                best = Some((cost, fitted));
            }
        }
        Ok(best.map(|(_, fitted)| fitted))
    }

    /// A program whose arena has about `room` for all but the streamed weights.
    fn within(&self, shrinkers: &mut [Shrinker<'_>], mut room: Bytes) -> Result<Option<Fitted>, CompileError> {
        for _ in 0..RETRIES {
            let drafts = shrinkers.iter_mut().map(|shrinker| shrinker.within(room)).collect::<Result<Vec<_>, _>>()?;
            if peak(&drafts) > self.free() {
                break;
            }
            let fitted = self.placed(&drafts);
            let excess = fitted.placement.total().0.saturating_sub(self.budget.0);
            if excess == 0 || peak(&drafts) > room {
                return Ok((excess == 0).then_some(fitted));
            }
            room = Bytes(peak(&drafts).0.saturating_sub(excess + room.0 / 100));
        }
        Ok(None)
    }

    fn smallest_drafts(&self) -> Result<Vec<Lowered>, CompileError> {
        self.shrinkers()?.iter_mut().map(|shrinker| shrinker.within(Bytes(0))).collect()
    }

    fn smallest(&self) -> Result<Fitted, CompileError> {
        Ok(self.placed(&self.smallest_drafts()?))
    }

    /// With as many weights resident as the budget has room for.
    fn placed(&self, drafts: &[Lowered]) -> Fitted {
        let free = self.free().0;
        let mut allowance = free.saturating_sub(peak(drafts).0);
        loop {
            let mut lowered = drafts.to_vec();
            let resident = stream_beyond(&mut lowered, Bytes(allowance), self.options, self.target).0;
            let placed = |enough| place(&lowered, Some(Bytes(enough)), self.largest_slot(), self.target);
            // Streaming a little more is quicker to plan than packing tighter.
            let placement = placed(u64::MAX);
            let excess = placement.total().0.saturating_sub(self.budget.0);
            if excess == 0 {
                return Fitted { lowered, placement, shaping: self.shaping() };
            } else if excess > resident || resident > allowance {
                return Fitted { placement: placed(free.saturating_sub(resident)), lowered, shaping: self.shaping() };
            }
            allowance = resident.saturating_sub(excess.max(resident / 32));
        }
    }
}

fn peak(lowered: &[Lowered]) -> Bytes {
    lowered.iter().map(|lowered| lowered.lifetimes.peak()).max().unwrap_or_default()
}
