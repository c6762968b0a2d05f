//! Runs the batch a few rows at a time, in a repeat.

use std::collections::BTreeSet;
use std::sync::Arc;

use tenure_core::Size;
use tenure_core::plan::Measure;
use tenure_graph::axes::Cut;
use tenure_graph::ir::{Digit, Func, Graph, NodeId, Op, Reduction, RegionId};
use tenure_graph::rebuild::{Rebuild, prune};
use tenure_graph::{Tensor, TraceError};

use super::part::{Share, combination, combine, loop_cut};
use super::split::{Coupling, Split};

/// A tensor stays whole if a chunk's largest is this many times as large. The weights that only such tensors meet, as
/// a classifier's do, are then read once for the batch.
const NEGLIGIBLE: usize = 8;

/// The nodes of a graph that treat the rows of its first input apart.
pub(crate) struct Chunking<'g> {
    split: Split<'g>,
    pub batch: usize,
    /// The layer that needs all rows, if that keeps most of the work whole, as batch norms in training do.
    pub coupling: Option<Arc<str>>,
    /// The rows that are present, where they vary.
    present: Option<Size>,
}

impl<'g> Chunking<'g> {
    /// None where there is only one row.
    pub fn new(graph: &'g Graph) -> Option<Self> {
        let seed = graph.inputs.first()?.node;
        let batch = graph[seed].ty.shape.first().copied().filter(|&rows| rows > 1)?;
        let (split, coupling) = rows_apart(graph, batch, |_| {});
        let coupling = coupling.filter(|coupling| coupling.flops > graph.flops() / 2);
        let coupling = coupling.map(|coupling| graph[coupling.first].layer.clone());
        let present = graph.inputs[0].present.as_ref().map(|sizes| graph.ranges().simplify(&sizes[0]));
        Some(Self { split, batch, coupling, present: present.filter(|rows| !rows.is_fixed()) })
    }

    /// Whether the member needs nothing of the rows that are not present.
    fn skips_absent_rows(&self, id: NodeId) -> bool {
        let (cut, length) = loop_cut(self.split.graph, id, self.split.link(id));
        let bounds_rows = |digit: &Digit| {
            let rows = self.present.as_ref().map(|rows| rows * digit.period());
            (digit.axis, digit.period()) == (cut.axis, length / cut.outer)
                && Some(&digit.size * (digit.stride * self.batch)) == rows
        };
        self.split.graph[id].present.iter().flat_map(|present| &present.digits).any(bounds_rows)
    }

    /// The graph without the bounds on the rows, of which each chunk would need its own share.
    fn unbounded(&self, is_padding_cleared: bool) -> Graph {
        let mut graph = self.split.graph.clone();
        for id in self.split.members() {
            let (cut, length) = loop_cut(self.split.graph, id, self.split.link(id));
            let (whole, per_row) = (length / cut.outer, length / cut.outer / self.batch);
            let bounds_rows =
                |digit: &Digit| digit.axis == cut.axis && digit.period() > per_row && digit.stride < whole;
            if let Some(present) = &mut graph.nodes[id.0].present {
                present.is_exact &= is_padding_cleared || !present.digits.iter().any(bounds_rows);
                present.digits.retain(|digit| !bounds_rows(digit));
            }
        }
        graph
    }

    /// With `clears_padding`, rows that are not present enter a chunk as zeros, if no member needs them.
    pub fn apply(&self, rows: usize, clears_padding: bool) -> Result<(Graph, Vec<Measure>), TraceError> {
        let (all, graph) = (&self.split, self.split.graph);
        let clears_padding =
            clears_padding && all.members().all(|id| graph[id].op.is_view() || self.skips_absent_rows(id));
        let unbounded = self.unbounded(clears_padding);
        let small = all.largest() / self.batch * rows / NEGLIGIBLE;
        let (mut split, _) = rows_apart(graph, self.batch, |split| split.leave_whole_below(small));
        split.graph = &unbounded;
        split.leave_whole_below(small);
        let coupling = split.separate_passes(true);
        let passes = split.passes();
        let chunked = Rebuild::run(graph, |rebuild| {
            for sinks in &passes {
                split.prepare(rebuild, sinks);
                let (even, mut values) = (self.batch / rows * rows, Vec::new());
                // The rest is a repeat too, or the builder would merge its two passes and so keep its activations.
                for (start, end, rows) in [(0, even, rows), (even, self.batch, self.batch - even)] {
                    if start < end {
                        values = self.repeat(&split, rebuild, sinks, [start, end, rows], &values, clears_padding);
                    }
                }
                sinks.iter().zip(values).for_each(|(&sink, value)| rebuild.set(sink, value));
            }
        })?;
        let coupling = coupling.filter(|_| passes.len() > 1).map(|it| graph[it.first].layer.to_string());
        let measures = [Measure::Chunks { batch: self.batch, rows }].into_iter();
        Ok((prune(&chunked)?, measures.chain(coupling.map(|coupling| Measure::TwoPasses { coupling })).collect()))
    }

    /// The sinks over the rows up to `end`, given their values over those before `start`.
    fn repeat<'t>(
        &self,
        split: &Split<'_>,
        rebuild: &Rebuild<'t>,
        sinks: &[NodeId],
        [start, end, rows]: [usize; 3],
        earlier: &[Tensor<'t>],
        clears_padding: bool,
    ) -> Vec<Tensor<'t>> {
        let (graph, tracer) = (split.graph, rebuild.tracer);
        tracer.enter("next chunk".into());
        tracer.set_backward(false);
        let (count, region) = ((end - start) / rows, tracer.graph().regions.len());
        let results = tracer.repeat(count, |body| {
            let take = |whole: Tensor<'t>, Share { cut, range }: &Share| {
                let per_row = range.len() / rows;
                let all = Share { cut: *cut, range: start * per_row..end * per_row }.of(whole);
                let chunk = cut.apply(&[all], |all, axis| body.chunk(all[0], axis));
                let Some(present) = self.present.as_ref().filter(|_| clears_padding && chunk.dtype().is_float()) else {
                    return chunk;
                };
                let flags =
                    tracer.push(Op::Below { length: (end - start) * per_row, size: (present - start) * per_row }, &[]);
                let flags = body.chunk(flags, 0).broadcast_to([cut.outer, range.len()]);
                let flags =
                    flags.reshape(tenure_core::shape::with(&vec![1; chunk.rank()], cut.axis, cut.outer * range.len()));
                flags.map(Func::Mask, &[chunk, chunk.identity(Reduction::Sum)])
            };
            let parts = split.build(rebuild, sinks, |length| 0..length / self.batch * rows, take);
            for (position, (&sink, part)) in sinks.iter().zip(parts.into_iter().flatten()).enumerate() {
                let (node, ty) = (&graph[sink], &graph[sink].ty);
                tracer.follow(node);
                if let Some(cut) = split.link(sink).result {
                    body.collect(cut.exposed(part), cut.exposed_axis());
                    continue;
                }
                let first = earlier.get(position).copied();
                let total =
                    body.carry(first.unwrap_or_else(|| part.identity(combination(&node.op)).broadcast_to(&*ty.shape)));
                body.update(total, combine(&node.op, total, part));
            }
        });
        if let Some(present) = self.present.as_ref().filter(|_| sinks.iter().all(|&sink| self.skips_absent_rows(sink)))
        {
            let needed = tracer.least(tracer.most((present - start).div_ceil(rows as i64), 1), count);
            tracer.edit(|graph| graph.regions[region].present = Some(needed).filter(|needed| !needed.is_fixed()));
        }
        let whole = |(position, (&sink, result)): (usize, (&NodeId, Tensor<'t>))| {
            let Some(cut) = split.link(sink).result else { return result };
            tracer.follow(&graph[sink]);
            cut.join(&Vec::from_iter(earlier.get(position).copied().into_iter().chain([cut.merged(result)])))
        };
        sinks.iter().zip(results).enumerate().map(whole).collect()
    }
}

/// The nodes that treat the rows apart, and what lies between their passes once they are narrowed down. A repeat of the
/// model's is among them where it stays in one piece.
fn rows_apart<'g>(graph: &'g Graph, batch: usize, narrow: impl Fn(&mut Split<'g>)) -> (Split<'g>, Option<Coupling>) {
    let is_nested = |id: RegionId| graph.regions.iter().any(|it| it.parent == Some(id));
    let regions = (0..graph.regions.len()).map(RegionId);
    let mut repeats = BTreeSet::from_iter(regions.filter(|&id| graph.regions[id.0].parent.is_none() && !is_nested(id)));
    loop {
        let split = Split::through(&repeats, graph, graph.inputs[0].node, Cut::along(0), |id, link| {
            let is_even = |length: usize| length > 0 && length.is_multiple_of(batch);
            let is_open = graph[id].region.is_none_or(|region| repeats.contains(&region));
            is_open && !link.shifts && link.lengths(graph, id).all(is_even)
        });
        let mut narrowed = split.clone();
        narrow(&mut narrowed);
        let coupling = narrowed.separate_passes(true);
        let torn = narrowed.torn();
        if torn.is_empty() {
            return (split, coupling);
        }
        repeats.retain(|region| !torn.contains(region));
    }
}
