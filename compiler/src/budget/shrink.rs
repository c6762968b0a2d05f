//! Lowers one graph so that its arena stays within some room, by the cheapest means that will do.
//!
//! Chunks cost next to nothing, so they come first. Where one row is still too much, or the batch cannot be chunked,
//! a graph with a backward pass is recomputed and any other is tiled.

use std::collections::HashMap;
use std::rc::Rc;
use std::slice;

use super::cost::Cost;
use crate::cut::{Chunking, tile};
use crate::lower::{Lowered, Shaping, lower};
use crate::memory::recompute;
use crate::passes::save_masks_as_bits;
use crate::plan::Measure;
use crate::{Bytes, CompileError, Graph, Options, Target};

/// Each tiling that is tried aims at this share of the room of the one before.
const TILING_STEP: f64 = 0.75;
/// The whole batch is not tried where it is more than this many times too large.
const WITHIN_REACH: u64 = 4;

pub(crate) struct Shrinker<'a> {
    graph: Graph,
    measures: Vec<Measure>,
    shaping: Shaping,
    options: &'a Options,
    target: &'a Target,
    drafts: HashMap<Form, Draft>,
}

/// How a graph is cut.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
struct Form {
    rows: Option<usize>,
    tiled_to: Option<Bytes>,
}

/// None where some tensor is too large for the target.
type Draft = Option<Rc<Lowered>>;

impl<'a> Shrinker<'a> {
    pub fn new(
        graph: &Graph,
        shaping: Shaping,
        options: &'a Options,
        target: &'a Target,
    ) -> Result<Self, CompileError> {
        let (graph, count) = save_masks_as_bits(graph)?;
        let measures = Vec::from_iter((count > 0).then_some(Measure::Masks { count }));
        Ok(Self { graph, measures, shaping, options, target, drafts: HashMap::new() })
    }

    /// The cheapest that was found within `room`, or else the smallest.
    pub fn within(&mut self, room: Bytes) -> Result<Lowered, CompileError> {
        let fits = |draft: &Rc<Lowered>| draft.lifetimes.peak() <= room;
        let mut found = Vec::new();
        if is_within_reach(&self.graph, room) {
            found.extend(self.draft(Form::default())?);
        }
        let mut aim = Bytes(u64::MAX);
        if !found.iter().any(fits)
            && let Some((form, chunked)) = self.chunked(room)?
        {
            aim = chunked.lifetimes.peak().max(room);
            found.push(chunked.clone());
            if !fits(&chunked) {
                found.extend(self.squeezed(form, &chunked, room)?);
            }
        }
        // Recomputing the whole batch may cost less than a second pass over its chunks.
        if !found.iter().any(|draft| fits(draft) && draft.recomputed_flops == 0)
            && is_within_reach(&self.graph, aim)
            && let Some(whole) = self.draft(Form::default())?.filter(|it| it.lifetimes.peak().0 / WITHIN_REACH <= aim.0)
        {
            found.extend(self.squeezed(Form::default(), &whole, room)?);
            found.push(whole);
        }
        let rank =
            |draft: &Rc<Lowered>| (draft.lifetimes.peak().max(room), Cost::of(slice::from_ref(draft), self.target));
        let best = found.into_iter().reduce(|best, draft| if rank(&draft) < rank(&best) { draft } else { best });
        match best {
            Some(best) => Ok(Rc::unwrap_or_clone(best)),
            None => lower(&self.graph, self.shaping, self.options, self.target),
        }
    }

    /// With the most rows that fit, or else with one.
    fn chunked(&mut self, room: Bytes) -> Result<Option<(Form, Rc<Lowered>)>, CompileError> {
        let chunking = Chunking::new(&self.graph).filter(|it| !self.options.whole_batch && it.coupling.is_none());
        let Some(Chunking { batch, .. }) = chunking else { return Ok(None) };
        let form = |rows| Form { rows: Some(rows), tiled_to: None };
        let Some(single) = self.draft(form(1))? else { return Ok(None) };
        let least = single.lifetimes.peak().0;
        // The peak is about linear in the rows. A second size gives the slope, and each that is too large corrects it.
        let (mut rows, mut too_many, mut best) = (2, batch, (form(1), single));
        while least <= room.0 && rows < too_many && Some(rows) > best.0.rows {
            let Some(draft) = self.draft(form(rows))? else { break };
            let peak = draft.lifetimes.peak().0;
            let estimate = 1.0 + (room.0 - least) as f64 * (rows - 1) as f64 / peak.saturating_sub(least).max(1) as f64;
            if peak <= room.0 {
                best = (form(rows), draft);
            } else {
                too_many = rows;
            }
            rows = rows_within(batch, (estimate as usize).clamp(1, (too_many - 1).min(batch.div_ceil(2))));
        }
        Ok(Some(best))
    }

    /// `draft`, which has this form and is too large, recomputed or tiled.
    fn squeezed(&mut self, form: Form, draft: &Lowered, room: Bytes) -> Result<Option<Rc<Lowered>>, CompileError> {
        if draft.kernels.kernels.iter().any(|kernel| kernel.is_backward) {
            return Ok(Some(recompute(draft, room, self.options).into()));
        }
        let (peak, flops, mut best) = (draft.lifetimes.peak(), self.graph.flops(), None::<Rc<Lowered>>);
        let aims = std::iter::successors(Some(peak.0 as f64), |aim| Some(aim * TILING_STEP)).skip(1);
        for aim in
            aims.skip_while(|&aim| room.0 > 0 && aim > room.0 as f64).take(8).filter(|_| !self.options.whole_batch)
        {
            let Some(tiled) = self.draft(Form { tiled_to: Some(Bytes(aim as u64)), ..form })? else { break };
            if tiled.recomputed_flops > flops + draft.recomputed_flops {
                break;
            }
            if tiled.lifetimes.peak() < best.as_ref().map_or(peak, |best| best.lifetimes.peak()) {
                best = Some(tiled.clone());
            }
            if tiled.lifetimes.peak() <= room {
                break;
            }
        }
        Ok(best)
    }

    fn draft(&mut self, form: Form) -> Result<Draft, CompileError> {
        if let Some(draft) = self.drafts.get(&form) {
            return Ok(draft.clone());
        }
        let (mut graph, mut measures) = (self.graph.clone(), Vec::new());
        if let Some((rows, chunking)) = form.rows.and_then(|rows| Some((rows, Chunking::new(&self.graph)?))) {
            (graph, measures) = chunking.apply(rows)?;
        }
        if let Some(room) = form.tiled_to {
            let (tiled, tiles) = tile(&graph, room)?;
            graph = tiled;
            measures.extend(tiles);
        }
        let draft = match lower(&graph, self.shaping, self.options, self.target) {
            Ok(mut lowered) => {
                lowered.measures = [measures, self.measures.clone(), lowered.measures].concat();
                lowered.recomputed_flops = graph.flops().saturating_sub(self.graph.flops());
                Some(lowered.into())
            }
            Err(CompileError::TooLarge { .. }) => None,
            Err(other) => return Err(other),
        };
        self.drafts.insert(form, draft.clone());
        Ok(draft)
    }
}

/// Whether the graph might fit `room` with its batch whole, judged without lowering it.
pub(super) fn is_within_reach(graph: &Graph, room: Bytes) -> bool {
    let mut products = graph.nodes().filter(|(_, node)| node.op.is_contraction() && !node.is_known);
    products.all(|(_, node)| node.ty.device_bytes().0 / WITHIN_REACH <= room.0)
}

/// The most rows, up to `most`, that divide the batch well. A rest needs a second copy of the kernels.
fn rows_within(batch: usize, most: usize) -> usize {
    let divisor = (1..=most).rfind(|&rows| batch.is_multiple_of(rows)).unwrap_or(1);
    if 2 * divisor > most { divisor } else { batch.div_ceil(batch.div_ceil(most)) }
}
