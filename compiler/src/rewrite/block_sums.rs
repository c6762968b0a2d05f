//! Cuts sums over all rows of a product into blocks of its tile's rows, which the product's kernel then adds up itself
//! (`kernel/column_sums.rs`). These are a batch norm's statistics, forward and backward, and a bias's gradient.

use std::collections::{BTreeSet, HashMap};

use tenure_core::shape::with;
use tenure_core::{DType, DeviceClass, Size, Target};
use tenure_graph::ir::{Digit, Func, Graph, NodeId, Op, Present, Reduction};
use tenure_graph::rebuild::{prune, rewrite};
use tenure_graph::{Tensor, TraceError, Tracer};

use super::pad::masked;
use crate::kernel::summed_rows;

/// An epilogue is seldom longer.
const MOST_NODES: usize = 48;

pub(crate) fn sum_in_blocks(graph: Graph, target: &Target) -> Result<Graph, TraceError> {
    let blocks = Vec::from_iter(graph.nodes().map(|(id, _)| Blocks::of(&graph, id, target)));
    if blocks.iter().all(Option::is_none) {
        return Ok(graph);
    }
    let of_product = HashMap::<_, _>::from_iter(blocks.iter().flatten().map(|it| (it.product, it)));
    prune(&rewrite(&graph, |id, operands| {
        // The blocks' lengths must be there before the product's kernel runs.
        if let Some(blocks) = of_product.get(&id) {
            blocks.lengths(operands[0].tracer());
        }
        let (blocks, terms) = (blocks[id.0].as_ref()?, operands[0]);
        let terms = graph[id].present.as_ref().map_or(terms, |present| unmasked(terms, present));
        let sums = match deviation(terms, blocks.axis) {
            Some((x, centre)) => blocks.squared_deviations(x, centre),
            None => blocks.sums(blocks.rows_of(terms)),
        };
        Some(blocks.total(sums).reshape(&*graph[id].ty.shape))
    })?)
}

struct Blocks {
    product: NodeId,
    /// That of the product's columns, which is the only one that is not summed.
    axis: usize,
    /// Of each block.
    length: usize,
    rows: usize,
    /// Where the batch varies, only the first so many rows are real.
    present_rows: Size,
}

impl Blocks {
    fn of(graph: &Graph, id: NodeId, target: &Target) -> Option<Self> {
        let node = &graph[id];
        let Op::Reduce { kind: Reduction::Sum, axes } = &node.op else { return None };
        let is_suited = target.class == DeviceClass::Gpu && node.ty.dtype == DType::F32 && !node.is_known;
        let product = latest_product(graph, node.inputs[0]).filter(|_| is_suited)?;
        let (terms, shape) = (&graph[node.inputs[0]].ty.shape, graph.product_at(product)?);
        let axis = if graph[product].op == Op::MatMul { terms.len() - 1 } else { 1 };
        let is_of_columns = axes.iter().copied().eq((0..terms.len()).filter(|&other| other != axis))
            && node.ty.elements() == shape.columns
            && graph[product].region == node.region;
        let length = summed_rows(graph, product, target).filter(|_| is_of_columns)?;
        let present_rows = match &node.present {
            None if graph.ranges().dims.is_empty() => shape.rows.into(),
            Some(Present { digits, is_exact: true }) => match &digits[..] {
                [] => shape.rows.into(),
                [it @ Digit { axis: 0, size, .. }] if it.period() == terms[0] => size * (shape.rows / it.length),
                _ => return None,
            },
            _ => return None,
        };
        Some(Self { product, axis, length, rows: shape.rows, present_rows })
    }

    fn count(&self) -> usize {
        self.rows.div_ceil(self.length)
    }

    /// Of a first axis that has one position for each `group` rows. None where all are.
    fn present(&self, group: usize) -> Option<Present> {
        let (length, size) = (self.rows.div_ceil(group), self.present_rows.div_ceil(group as i64));
        (self.present_rows != self.rows.into())
            .then(|| Present::exactly(vec![Digit { axis: 0, stride: 1, length, size }]))
    }

    fn without_padding<'t>(&self, x: Tensor<'t>, group: usize) -> Tensor<'t> {
        self.present(group).map_or(x, |present| masked(x, &present, &[0], x.identity(Reduction::Sum)))
    }

    /// As `[row, column]`.
    fn rows_of<'t>(&self, x: Tensor<'t>) -> Tensor<'t> {
        let order = (0..x.rank()).filter(|&axis| axis != self.axis).chain([self.axis]);
        x.permute(Vec::from_iter(order)).reshape([self.rows, x.shape()[self.axis]])
    }

    /// As `[block, 1, column]`.
    fn sums<'t>(&self, x: Tensor<'t>) -> Tensor<'t> {
        let filled = self.without_padding(x, 1).pad_axis(0, 0, self.count() * self.length - self.rows);
        self.sum_along(filled.reshape([self.count(), self.length, x.dim(1)]), 1)
    }

    fn total<'t>(&self, sums: Tensor<'t>) -> Tensor<'t> {
        self.sum_along(self.without_padding(sums, self.length), 0)
    }

    fn sum_along<'t>(&self, blocks: Tensor<'t>, axis: usize) -> Tensor<'t> {
        let sum = Op::Reduce { kind: Reduction::Sum, axes: vec![axis] };
        blocks.tracer().push_within(sum, &[blocks], self.present(self.length))
    }

    /// For each block, the sum of `(x - centre)^2`. Its terms deviate from the block's own mean, which is at hand before
    /// the centre is, and loses no more digits.
    fn squared_deviations<'t>(&self, x: Tensor<'t>, centre: Tensor<'t>) -> Tensor<'t> {
        let (tracer, x) = (x.tracer(), self.rows_of(x));
        let sums = self.sums(x);
        let [lengths, reciprocals] = self.lengths(tracer);
        let per_row = |values: Tensor<'t>| {
            let spread = values.broadcast_to(with(&sums.shape(), 1, self.length));
            spread.reshape([self.count() * self.length, x.dim(1)]).narrow(0, 0, self.rows)
        };
        let within = x - per_row(sums) * per_row(reciprocals);
        let between = sums * reciprocals - centre.reshape([x.dim(1)]);
        self.sums(within * within) + between * between * lengths
    }

    /// How many real rows each block has, as `[block, 1, 1]`, and the reciprocals of those.
    fn lengths<'t>(&self, tracer: &'t Tracer) -> [Tensor<'t>; 2] {
        let (starts, most) = (tracer.iota(self.count()).reshape([self.count(), 1, 1]), tracer.size(self.length));
        let lengths = (tracer.size(&self.present_rows) - starts * most).minimum(most).cast(DType::F32);
        [lengths, 1.0 / lengths]
    }
}

/// The terms before a mask that hides just what is not `present`. The blocks get one of their own.
fn unmasked<'t>(terms: Tensor<'t>, present: &Present) -> Tensor<'t> {
    let (Op::Map(Func::Mask), &[flags, inner, fill]) = (terms.node().op, &terms.operands()[..]) else { return terms };
    let is_that_mask = !present.digits.is_empty() && masked(inner, present, &[0], fill).operands()[0].id == flags.id;
    if is_that_mask { inner } else { terms }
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
