//! Schedules one graph so that its arena stays within some room, by the fastest means that will do.
//!
//! Chunks cost next to nothing, so they come first. Where one row is still too much, or the batch cannot be chunked,
//! a graph with a backward pass is recomputed and any other is tiled.

use std::collections::HashMap;
use std::rc::Rc;

use tenure_core::Bytes;
use tenure_core::plan::Measure;
use tenure_graph::Graph;

use super::goal::Goal;
use crate::CompileError;
use crate::memory::{Schedule, recompute};
use crate::rewrite::{Ceilings, Chunking, Cuts, save_masks_as_bits};

/// Each tiling that is tried aims at this share of the room of the one before.
const TILING_STEP: f64 = 0.75;
const MOST_TILINGS: usize = 8;
/// The whole batch is not tried where it is more than this many times too large.
const WITHIN_REACH: u64 = 4;

pub(crate) struct Shrinker<'a> {
    graph: Graph,
    masks: Option<Measure>,
    /// Neither chunks nor tiles.
    whole: Cuts,
    goal: Goal<'a>,
    tried: HashMap<Cuts, Draft>,
    /// A peak above this is of no use, so no time is spent on reaching it.
    most: Bytes,
}

/// None where some tensor is too large for the target.
type Draft = Option<Rc<Schedule>>;

impl<'a> Shrinker<'a> {
    pub fn new(graph: &Graph, ceilings: Ceilings, most: Bytes, goal: Goal<'a>) -> Result<Self, CompileError> {
        let (graph, count) = save_masks_as_bits(graph)?;
        let (masks, whole) = ((count > 0).then_some(Measure::Masks { count }), Cuts { ceilings, ..Cuts::default() });
        Ok(Self { graph, masks, whole, goal, tried: HashMap::new(), most })
    }

    /// The fastest that was found within `room`, or else the smallest.
    pub fn within(&mut self, room: Bytes) -> Result<Schedule, CompileError> {
        let speed = &self.goal.target.speed;
        let rank = |schedule: &Schedule| (schedule.peak().max(room), schedule.seconds(speed));
        let ranked = self.candidates(room)?.into_iter().map(|schedule| (rank(&schedule), schedule));
        match ranked.reduce(|best, next| if next.0 < best.0 { next } else { best }) {
            Some((_, best)) => Ok(Rc::unwrap_or_clone(best)),
            // This names the tensor that is too large.
            None => self.goal.schedule(&self.graph, self.whole),
        }
    }

    fn candidates(&mut self, room: Bytes) -> Result<Vec<Rc<Schedule>>, CompileError> {
        let mut found = Vec::new();
        if is_within_reach(&self.graph, room) {
            found.extend(self.draft(self.whole)?);
        }
        let mut to_beat = Bytes(u64::MAX);
        if found.iter().all(|whole| whole.peak() > room)
            && let Some((cuts, chunked)) = self.chunked(room)?
        {
            to_beat = chunked.peak().max(room);
            found.push(chunked.clone());
            if chunked.peak() > room {
                found.extend(self.squeezed(cuts, &chunked, room)?);
            }
        }
        // Recomputing the whole batch may cost less than a second pass over its chunks.
        let is_settled = found.iter().any(|it| it.peak() <= room && it.recomputed_flops == 0);
        if !is_settled
            && is_within_reach(&self.graph, to_beat)
            && let Some(whole) = self.draft(self.whole)?.filter(|whole| whole.peak().0 / WITHIN_REACH <= to_beat.0)
        {
            found.extend(self.squeezed(self.whole, &whole, room)?);
            found.push(whole);
        }
        Ok(found)
    }

    /// With the most rows that fit, or else with one. None where the batch cannot be chunked.
    fn chunked(&mut self, room: Bytes) -> Result<Option<(Cuts, Rc<Schedule>)>, CompileError> {
        let chunking = Chunking::new(&self.graph).filter(|it| !self.goal.options.whole_batch && it.coupling.is_none());
        let Some(Chunking { batch, .. }) = chunking else { return Ok(None) };
        let whole = self.whole;
        let of = |rows| Cuts { chunk_rows: Some(rows), ..whole };
        let Some(mut best) = self.draft(of(1))? else { return Ok(None) };
        let least = best.peak();
        // The peak is about linear in the rows. A second size gives the slope, and each that is too large corrects it.
        let (mut fitting, mut rows, mut too_many) = (1, 2, batch);
        while least <= room && fitting < rows && rows < too_many {
            let Some(draft) = self.draft(of(rows))? else { break };
            let added = draft.peak().0.saturating_sub(least.0).max(1);
            let estimate = 1.0 + (room - least).0 as f64 * (rows - 1) as f64 / added as f64;
            if draft.peak() <= room {
                (fitting, best) = (rows, draft);
            } else {
                too_many = rows;
            }
            rows = rows_within(batch, (estimate as usize).clamp(1, (too_many - 1).min(batch.div_ceil(2))));
        }
        Ok(Some((of(fitting), best)))
    }

    /// `draft`, which has these cuts and is too large, recomputed or tiled.
    fn squeezed(&mut self, cuts: Cuts, draft: &Schedule, room: Bytes) -> Result<Draft, CompileError> {
        if draft.kernels.kernels.iter().any(|kernel| kernel.is_backward) {
            let (options, speed) = (self.goal.options, &self.goal.target.speed);
            Ok((draft.least_peak() <= self.most).then(|| recompute(draft, room, options, speed).into()))
        } else if self.goal.options.whole_batch {
            Ok(None)
        } else {
            self.tiled(cuts, draft, room)
        }
    }

    /// With ever smaller tiles, until they fit or their overlaps double the work. None where no tiling helps.
    fn tiled(&mut self, cuts: Cuts, untiled: &Schedule, room: Bytes) -> Result<Draft, CompileError> {
        let most_recomputed = self.graph.flops() + untiled.recomputed_flops;
        let aims = std::iter::successors(Some(untiled.peak().0 as f64), |aim| Some(aim * TILING_STEP)).skip(1);
        let (mut best, mut least_peak) = (None, untiled.peak());
        for aim in aims.skip_while(|&aim| room.0 > 0 && aim > room.0 as f64).take(MOST_TILINGS) {
            let tiled = self.draft(Cuts { tile_bytes: Some(Bytes(aim as u64)), ..cuts })?;
            let Some(tiled) = tiled.filter(|tiled| tiled.recomputed_flops <= most_recomputed) else { break };
            let peak = tiled.peak();
            if peak < least_peak {
                (best, least_peak) = (Some(tiled), peak);
            }
            if peak <= room {
                break;
            }
        }
        Ok(best)
    }

    fn draft(&mut self, cuts: Cuts) -> Result<Draft, CompileError> {
        if let Some(draft) = self.tried.get(&cuts) {
            return Ok(draft.clone());
        }
        let draft = match self.goal.schedule(&self.graph, cuts) {
            Ok(mut schedule) => {
                schedule.measures.extend(self.masks.clone());
                Some(schedule.into())
            }
            Err(CompileError::TooLarge { .. }) => None,
            Err(other) => return Err(other),
        };
        self.tried.insert(cuts, draft.clone());
        Ok(draft)
    }
}

/// Whether the graph might fit `room` with its batch whole, judged without scheduling it.
pub(super) fn is_within_reach(graph: &Graph, room: Bytes) -> bool {
    let mut products = graph.nodes().filter(|(_, node)| node.op.is_contraction() && !node.is_known);
    products.all(|(_, node)| node.ty.device_bytes().0 / WITHIN_REACH <= room.0)
}

/// The most rows, up to `most`, that divide the batch well. A rest needs a second copy of the kernels.
fn rows_within(batch: usize, most: usize) -> usize {
    let divisor = (1..=most).rfind(|&rows| batch.is_multiple_of(rows)).unwrap_or(1);
    if 2 * divisor > most { divisor } else { batch.div_ceil(batch.div_ceil(most)) }
}
