//! Proves that a graph treats the rows of its batch apart, by rebuilding it for another batch.
//!
//! A tensor that depends on the rows has one axis of which the batch is a factor. Each primitive either carries
//! that axis through untouched or mixes rows, and then there is no proof.

use tenure_core::shape::with;

use crate::Tensor;
use crate::axes::{Cut, Link, resized};
use crate::ir::{Batching, Graph, NodeId, Op, ValueNumbers};
use crate::rebuild::rewrite;

#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct RowsInteract(pub String);

impl Graph {
    /// The same function of each row, for another number of rows.
    pub fn with_batch(&self, batch: usize) -> Result<Self, RowsInteract> {
        let (batched, old) = self.batched_inputs()?;
        let (mut source, mut axes) = (self.clone(), vec![None; self.nodes.len()]);
        for id in batched {
            if let Op::Input { ty, .. } = &mut source.nodes[id.0].op {
                (ty.shape[0], axes[id.0]) = (batch, Some(FIRST));
            }
        }
        let for_outputs = self.ancestors(self.outputs.iter().map(|output| output.node));
        let mut rebatch = Rebatch { graph: self, old, new: batch, axes };
        let rebuilt = rewrite(&source, |id, operands| {
            let (operand, axis) =
                self[id].inputs.iter().enumerate().find_map(|(at, id)| Some((at, rebatch.axes[id.0]?)))?;
            let rebuilt = match &self[id].op {
                // A check may look at all rows, since it fails for the batch if it fails for a part.
                Op::Reshape(shape) if shape.len() == 1 && !for_outputs.contains(&id) => {
                    Some((operands[0].flatten(0), FIRST))
                }
                Op::Reduce { .. } if !for_outputs.contains(&id) => return None,
                _ => rebatch.node(id, operands, operand, axis),
            };
            rebatch.axes[id.0] = rebuilt.map(|(_, axis)| axis);
            Some(rebuilt.map_or_else(
                || operands[0].tracer().fail(format!("{} mixes the rows of the batch", self[id].op)),
                |it| it.0,
            ))
        });
        let rebuilt = rebuilt.map_err(|error| RowsInteract(error.to_string()))?;
        match self.outputs.iter().find(|it| rebatch.axes[it.node.0] != Some(FIRST) || self[it.node].ty.shape[0] != old)
        {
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
        let inputs = self.inputs.iter().filter(|input| rows(input.node) == Some(batch));
        match &self.batching {
            Batching::Refused(reason) => refusal(reason),
            _ if !self.commits.is_empty() => refusal("each run changes the model's state"),
            Batching::BySize => Ok((inputs.map(|input| input.node).collect(), batch)),
            Batching::Inputs(names) => {
                Ok((inputs.filter(|it| names.contains(&it.name)).map(|it| it.node).collect(), batch))
            }
        }
    }
}

const FIRST: Cut = Cut::along(0);

struct Rebatch<'g> {
    graph: &'g Graph,
    old: usize,
    new: usize,
    /// For each old node that depends on the rows, the axis that holds them.
    axes: Vec<Option<Cut>>,
}

impl Rebatch<'_> {
    /// The new node and its axis of rows. `operand` is the first that has rows, along `rows`.
    fn node<'t>(&self, id: NodeId, operands: &[Tensor<'t>], operand: usize, rows: Cut) -> Option<(Tensor<'t>, Cut)> {
        let (node, tracer) = (&self.graph[id], operands[0].tracer());
        let link = match &node.op {
            Op::Reshape(to) => {
                let before = self.graph[node.inputs[0]].ty.shape[..rows.axis].iter().product::<usize>() * rows.outer;
                Link { result: self.reshaped(before, to), operands: vec![Some(rows)], shifts: false }
            }
            Op::Chunk { .. } | Op::Collect { .. } => return None,
            _ => Link::from_operand(self.graph, id, operand, rows).into_iter().find(|link| !link.shifts)?,
        };
        let operand = |((&old, &new), cut): ((&NodeId, &Tensor<'t>), &Option<Cut>)| match cut {
            Some(rows) => self.with_rows(old, new, *rows),
            None => self.axes[old.0].is_none().then_some(new),
        };
        let (rows, operands) = (link.result?, node.inputs.iter().zip(operands).zip(&link.operands).map(operand));
        let op = resized(&node.op, self.scaled(&node.ty.shape, rows.axis));
        Some((tracer.push(op, &operands.collect::<Option<Vec<_>>>()?), rows))
    }

    /// Where in `shape` the batch lies, if `before` positions lie outside it. A batch of one could lie in several axes.
    /// Each choice is sound, but the proof goes on only with the one that the model means.
    fn reshaped(&self, before: usize, shape: &[usize]) -> Option<Cut> {
        let candidates = (0..shape.len()).filter_map(|axis| {
            let earlier: usize = shape[..axis].iter().product();
            let outer = before.checked_div(earlier).filter(|outer| outer * earlier == before)?;
            shape[axis].is_multiple_of(outer * self.old).then_some(Cut { axis, outer })
        });
        candidates.min_by_key(|it| (shape[it.axis] != self.old, it.axis + 1 == shape.len(), it.outer > 1))
    }

    /// An operand with the new batch along `rows`. One that does not depend on the rows must be alike for all of them.
    fn with_rows<'t>(&self, old: NodeId, x: Tensor<'t>, rows @ Cut { axis, outer }: Cut) -> Option<Tensor<'t>> {
        if let Some(own) = self.axes[old.0] {
            return (own == rows).then_some(x);
        }
        let (tracer, shape) = (x.tracer(), x.shape());
        let node = tracer.graph()[x.id].clone();
        let source = node.inputs.first().map(|&source| tracer.tensor(source));
        if let Some(source) = source.filter(|source| matches!(node.op, Op::Broadcast(_)) && source.shape()[axis] == 1) {
            return Some(source.broadcast_to(self.scaled(&shape, axis)));
        }
        let factors = [outer, self.old, shape[axis] / self.old / outer];
        let first = x.reshape([&shape[..axis], &factors, &shape[axis + 1..]].concat()).narrow(axis as isize + 1, 0, 1);
        let repeated = |count: usize| {
            first.broadcast_to(with(&first.shape(), axis + 1, count)).reshape(with(
                &shape,
                axis,
                shape[axis] / self.old * count,
            ))
        };
        (self.old == 1 || x.value()? == repeated(self.old).value()?).then(|| repeated(self.new))
    }

    fn scaled(&self, shape: &[usize], axis: usize) -> Vec<usize> {
        with(shape, axis, (shape[axis] / self.old).saturating_mul(self.new))
    }
}
