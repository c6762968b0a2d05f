//! Proves that a graph treats the rows of its batch apart, by rebuilding it for another batch.
//!
//! A tensor that depends on the rows has one axis of which the batch is a factor. Each primitive either carries
//! that axis through untouched or mixes rows, and then there is no proof.

use tenure_core::limits::MAX_ELEMENTS;
use tenure_core::{Condition, Range, Size};

use super::rebatch::{Rebatch, Rows};
use crate::ir::{Batching, Graph, NodeId, Op, Sized, ValueNumbers};
use crate::rebuild::{Rebuild, prune};
use crate::{TraceError, Tracer};

#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct RowsInteract(pub String);

impl Graph {
    /// The same function of each row, for another number of rows.
    pub fn with_batch(&self, batch: usize) -> Result<Self, RowsInteract> {
        self.with_fixed_batch()?;
        self.rebatched(|_| batch.into())
    }

    /// The same function of each row, for a range of batches.
    pub fn with_batches(&self, batches: Range, example: usize) -> Result<Self, RowsInteract> {
        self.with_fixed_batch()?;
        self.rebatched(
            |tracer| if batches.least == batches.greatest { example.into() } else { tracer.dim_at(batches, example) },
        )
    }

    /// The same function of each row, for any number up to its own, and the names of the inputs that have rows.
    pub fn with_any_batch(&self) -> Result<(Self, Vec<String>), RowsInteract> {
        let (batched, batch) = self.batched_inputs()?;
        let names = self.names_of(&batched);
        if matches!(self.batching, Batching::Proved(_)) {
            return Ok((self.clone(), names));
        }
        let mut free_names = (0..).map(|marks| format!("batch{}", "_".repeat(marks)));
        let name = free_names.find(|name| self.ranges().position(name).is_none()).unwrap_or_default();
        let graph = self.with_batches(Range { name, least: 1, greatest: batch }, batch)?;
        Ok((Self { batching: Batching::Proved(names.clone()), ..graph }, names))
    }

    /// For a graph that was traced with [`Self::ANY_BATCH`] as the range of its batch, so that all that the model asked
    /// about it shows. If its rows are independent, its range becomes 1 to `in_parts`; else it ends at `whole`.
    ///
    /// The model may treat a batch of one apart, as `squeeze` does. The graph then serves one row as a part only.
    pub fn for_batches_up_to(mut self, in_parts: usize, whole: usize) -> Result<Self, TraceError> {
        let Some(dim) = self.inputs.first().and_then(|input| self[input.node].sizes().first()?.as_dim()) else {
            return Ok(self);
        };
        let (Range { least, greatest, .. }, conditions) = (&self.ranges().dims[dim], &self.ranges().conditions);
        let proof =
            if *least > 2 || greatest != Self::ANY_BATCH.end() || conditions.iter().any(|it| it.size.depends_on(dim)) {
                Err(RowsInteract("the model computes with the size of its batch".into()))
            } else {
                self.rebatched(|_| Size::dim(dim)).and_then(|_| self.batched_inputs())
            };
        let batching = match proof {
            Ok((batched, _)) => {
                let range = &mut self.assumptions.ranges.dims[dim];
                (range.least, range.greatest, self.assumptions.example[dim]) = (1, in_parts, in_parts);
                Batching::Proved(self.names_of(&batched))
            }
            Err(RowsInteract(reason)) => {
                self.assumptions.ask(Condition::at_most(Size::dim(dim), whole));
                Batching::Refused(reason)
            }
        };
        Ok(Self { batching, ..prune(&self)? })
    }

    fn names_of(&self, inputs: &[NodeId]) -> Vec<String> {
        self.inputs.iter().filter(|input| inputs.contains(&input.node)).map(|input| input.name.clone()).collect()
    }

    pub const ANY_BATCH: std::ops::RangeInclusive<usize> = 1..=MAX_ELEMENTS;

    /// Beyond its range, nothing is known of a batch that varies.
    fn with_fixed_batch(&self) -> Result<(), RowsInteract> {
        let (batched, _) = self.batched_inputs()?;
        let is_fixed = batched.iter().all(|&id| self[id].sizes()[0].is_fixed());
        is_fixed.then_some(()).ok_or_else(|| RowsInteract("its batch has a range of its own".into()))
    }

    fn rebatched(&self, batch: impl FnOnce(&Tracer) -> Size) -> Result<Self, RowsInteract> {
        let (batched, _) = self.batched_inputs()?;
        let old = self[self.inputs[0].node].sizes().swap_remove(0);
        let for_outputs = self.ancestors(self.outputs.iter().map(|output| output.node));
        let mut rebatch = Rebatch { graph: self, new: old.clone(), old, axes: vec![None; self.nodes.len()] };
        let rebuilt = Rebuild::run(self, |rebuild| {
            let tracer = rebuild.tracer;
            rebatch.new = batch(tracer);
            rebuild.map(rebuild.interface(), |id, operands| {
                let node = &self[id];
                let first = node.inputs.iter().enumerate().find_map(|(at, id)| Some((at, rebatch.axes[id.0].clone()?)));
                let rebuilt = match (Sized::of(&node.op), first) {
                    _ if batched.contains(&id) => rebatch.pushed(tracer, id, &[], Rows::along(0)),
                    // A check may look at all rows, since it fails for the batch if it fails for a part.
                    (Some(Sized::Reshape(shape)), Some(_)) if shape.len() == 1 && !for_outputs.contains(&id) => {
                        Some((operands[0].flatten(0), Rows::along(0)))
                    }
                    (_, Some(_)) if matches!(node.op, Op::Reduce { .. }) && !for_outputs.contains(&id) => return None,
                    (_, Some((operand, rows))) => rebatch.node(id, operands, operand, rows),
                    (Some(Sized::Broadcast(shape)), None) => rebatch.pushed(
                        tracer,
                        id,
                        operands,
                        Rows::along(shape.iter().position(|it| rebatch.mentions(it))?),
                    ),
                    (_, None) if rebatch.mentions_in(&node.op) == 0 => return None,
                    (_, None) => return Some(tracer.fail("the model computes with the size of its batch")),
                };
                rebatch.axes[id.0] = rebuilt.as_ref().map(|it| it.1.clone());
                Some(rebuilt.map_or_else(|| tracer.fail(format!("{} mixes the rows of the batch", node.op)), |it| it.0))
            });
        });
        let rebuilt = rebuilt.map_err(|error| RowsInteract(error.to_string()))?;
        let has_rows = |id: NodeId| rebatch.axes[id.0] == Some(Rows::along(0)) && self[id].sizes()[0] == rebatch.old;
        match self.outputs.iter().find(|output| !has_rows(output.node)) {
            Some(output) => {
                Err(RowsInteract(format!("the first axis of the output `{}` is not the batch", output.name)))
            }
            None => Ok(Self { batching: self.batching.clone(), ..rebuilt }),
        }
    }

    /// A model can compute with the size of its batch, which one graph does not show. This compares its graphs for two
    /// sizes, and where they differ the graph is no longer taken to serve other batches.
    pub fn compared_across_batches(mut self, traced_for: impl Fn(usize) -> Option<Graph>) -> Self {
        let single_row = |batch: usize| {
            let graph = traced_for(batch).ok_or_else(|| format!("the model fails at a batch of {batch}"))?;
            graph.with_batch(1).map_err(|error| error.0)
        };
        let compared = single_row(2).and_then(|two| {
            let (three, mut numbers) = (single_row(3)?, ValueNumbers::default());
            let [a, b] = [&two, &three].map(|graph| (graph, numbers.of(graph)));
            let [a, b] =
                [a, b].map(|(graph, numbers)| Vec::from_iter(graph.outputs.iter().map(|it| numbers[it.node.0])));
            if a == b { Ok(()) } else { Err("the model computes with the size of its batch".into()) }
        });
        self.batching = compared.map_or_else(Batching::Refused, |()| self.batching.clone());
        self
    }

    /// For a caller that knows the graph to hold for its own batch only.
    pub fn tied_to_its_batch(self, reason: &str) -> Self {
        Self { batching: Batching::Refused(reason.into()), ..self }
    }

    /// The inputs that have rows, and how many.
    pub fn batched_inputs(&self) -> Result<(Vec<NodeId>, usize), RowsInteract> {
        let rows = |id: NodeId| self[id].ty.shape.first().copied().filter(|&rows| rows > 0);
        let refusal = |reason: &str| Err(RowsInteract(reason.into()));
        let Some(batch) = self.inputs.first().and_then(|input| rows(input.node)) else {
            return refusal("the first input has no rows");
        };
        let first = self[self.inputs[0].node].sizes();
        let inputs = self.inputs.iter().filter(|input| self[input.node].sizes().first() == first.first());
        match &self.batching {
            Batching::Refused(reason) => refusal(reason),
            _ if !self.commits.is_empty() => refusal("each run changes the model's state"),
            Batching::BySize => Ok((inputs.map(|input| input.node).collect(), batch)),
            Batching::Inputs(names) | Batching::Proved(names) => {
                Ok((inputs.filter(|it| names.contains(&it.name)).map(|it| it.node).collect(), batch))
            }
        }
    }
}
