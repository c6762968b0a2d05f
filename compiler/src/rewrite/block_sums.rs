//! Cuts sums over all rows of a product into blocks of its tile's rows, which the product's kernel then adds up itself
//! (`kernel/column_sums.rs`). These are a batch norm's statistics, forward and backward, and a bias's gradient.

use std::collections::BTreeSet;

use tenure_core::shape::with;
use tenure_core::{Array, DType, DeviceClass, Target, Type};
use tenure_graph::ir::{Func, Graph, NodeId, Op, Reduction};
use tenure_graph::rebuild::{prune, rewrite};
use tenure_graph::{Tensor, TraceError};

use crate::kernel::summed_rows;

/// An epilogue is seldom longer.
const MOST_NODES: usize = 48;

pub(crate) fn sum_in_blocks(graph: Graph, target: &Target) -> Result<Graph, TraceError> {
    let blocks = Vec::from_iter(graph.nodes().map(|(id, _)| Blocks::of(&graph, id, target)));
    if blocks.iter().all(Option::is_none) {
        return Ok(graph);
    }
    prune(&rewrite(&graph, |id, operands| {
        let (blocks, terms) = (blocks[id.0]?, operands[0]);
        let sums = match deviation(terms, blocks.axis) {
            Some((x, centre)) => blocks.squared_deviations(blocks.rows_of(x), centre),
            None => blocks.sums(blocks.rows_of(terms)),
        };
        Some(sums.sum(&[0], true).reshape(&*graph[id].ty.shape))
    })?)
}

#[derive(Clone, Copy)]
struct Blocks {
    /// That of the product's columns, which is the only one that is not summed.
    axis: usize,
    rows: usize,
}

impl Blocks {
    fn of(graph: &Graph, id: NodeId, target: &Target) -> Option<Self> {
        let node = &graph[id];
        let Op::Reduce { kind: Reduction::Sum, axes } = &node.op else { return None };
        let is_suited = target.class == DeviceClass::Gpu && node.ty.dtype == DType::F32 && !node.is_known;
        let product = latest_product(graph, node.inputs[0]).filter(|_| is_suited)?;
        let rank = node.ty.shape.len();
        let axis = if graph[product].op == Op::MatMul { rank - 1 } else { 1 };
        let is_of_columns = axes.iter().copied().eq((0..rank).filter(|&other| other != axis))
            && node.ty.elements() == graph.product_at(product)?.columns
            && graph[product].region == node.region;
        Some(Self { axis, rows: summed_rows(graph, product, target).filter(|_| is_of_columns)? })
    }

    /// As `[row, column]`.
    fn rows_of(self, x: Tensor<'_>) -> Tensor<'_> {
        let (order, columns) =
            ((0..x.rank()).filter(|&axis| axis != self.axis).chain([self.axis]), x.shape()[self.axis]);
        x.permute(Vec::from_iter(order)).reshape([x.ty().elements() / columns, columns])
    }

    /// As `[block, 1, column]`.
    fn sums(self, x: Tensor<'_>) -> Tensor<'_> {
        let count = x.dim(0).div_ceil(self.rows);
        x.pad_axis(0, 0, count * self.rows - x.dim(0)).reshape([count, self.rows, x.dim(1)]).sum(&[1], true)
    }

    /// For each block, the sum of `(x - centre)^2`. Its terms deviate from the block's own mean, which is at hand before
    /// the centre is, and loses no more digits.
    fn squared_deviations<'t>(self, x: Tensor<'t>, centre: Tensor<'t>) -> Tensor<'t> {
        let (rows, columns, sums) = (x.dim(0), x.dim(1), self.sums(x));
        let per_block = |number: fn(f32) -> f32| {
            let lengths = (0..rows).step_by(self.rows).map(|start| number((rows - start).min(self.rows) as f32));
            x.tracer().constant(Array::from_data(Type::new(DType::F32, [sums.dim(0), 1, 1]), Vec::from_iter(lengths)))
        };
        let per_row = |values: Tensor<'t>| {
            values
                .broadcast_to(with(&sums.shape(), 1, self.rows))
                .reshape([sums.dim(0) * self.rows, columns])
                .narrow(0, 0, rows)
        };
        let within = x - per_row(sums) * per_row(per_block(f32::recip));
        let between = sums * per_block(f32::recip) - centre.reshape([columns]);
        self.sums(within * within) + between * between * per_block(|length| length)
    }
}

/// The last of the products from which the node follows elementwise.
fn latest_product(graph: &Graph, id: NodeId) -> Option<NodeId> {
    let mut pending = BTreeSet::from([id]);
    for _ in 0..MOST_NODES {
        let id = pending.pop_last()?;
        match graph[id].op {
            Op::MatMul | Op::Conv(_) => return Some(id),
            Op::Map(_) => pending.extend(&graph[id].inputs),
            Op::Reshape(_) if graph[graph[id].inputs[0]].op == Op::MatMul => pending.extend(&graph[id].inputs),
            _ => {}
        }
    }
    None
}

/// Of `(x - centre)^2`, where the centre has one value for each position along `axis`: the two.
fn deviation(terms: Tensor<'_>, axis: usize) -> Option<(Tensor<'_>, Tensor<'_>)> {
    let (Op::Map(Func::Mul), &[a, b]) = (terms.node().op, &terms.operands()[..]) else { return None };
    let (Op::Map(Func::Sub), &[x, spread]) = (a.node().op, &a.operands()[..]) else { return None };
    let (Op::Broadcast(shape), &[centre]) = (spread.node().op, &spread.operands()[..]) else { return None };
    (a.id == b.id && centre.shape() == with(&vec![1; shape.len()], axis, shape[axis])).then_some((x, centre))
}
