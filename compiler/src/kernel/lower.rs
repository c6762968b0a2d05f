//! From a job to a kernel: the loop structure, and the elements that one invocation stores.

use std::collections::BTreeSet;
use tenure_core::plan::{Slab, TensorId};
use tenure_core::shape::{inverse, permuted, with};
use tenure_graph::ir::{Graph, NodeId, Op, Reduction};
use tenure_shaders::Extent;

use super::anchor::Anchor;
use super::element::Lowering;
use super::expr::ExprId;
use super::fused::{Kernel, Store};
use super::index::{Index, ravel, reshaped, unravel};
use super::job::{Job, Offset};
use super::layout::Layout;
use super::partition::Partition;
use super::tiling::Tiling;
use crate::CompileError;

/// An element that an invocation stores, in the anchor's coordinates if there is one.
pub(super) struct Point {
    pub at: Vec<Index>,
    pub total: Option<ExprId>,
    pub condition: Option<ExprId>,
}

/// How a kernel comes by the elements of its anchor.
#[derive(Clone, Copy)]
pub(super) enum Method<'a> {
    /// It computes them, and as many of these [column sums](super::column_sums) of its output as it can.
    Direct(&'a [NodeId]),
    /// It adds the parts that an earlier kernel has left in the tensor.
    Parts(TensorId),
    /// It transforms the products that an earlier kernel has left in the tensor.
    Winograd(TensorId),
}

impl Lowering<'_, '_> {
    /// The kernel for `job` as the epilogue of `anchor`, or none if the two do not fit into one.
    pub fn kernel(
        mut self,
        job: &Job,
        anchor: Option<NodeId>,
        method: Method<'_>,
    ) -> Result<Option<Kernel>, CompileError> {
        let graph = self.graph;
        let stages = self.partition.stages.get(&job.value).filter(|_| job.defines_value());
        let (structure, points) = match (anchor, stages) {
            (None, Some(stages)) => self.row_wise(job.value, stages),
            (None, None) => {
                let shape = &graph[job.value].ty.shape;
                let width = if shape.iter().product::<usize>() % 4 == 0 { 4 } else { 1 };
                let (items, points) = self.block(job.value, self.registry.layouts[job.like.0], width, 1);
                (
                    Anchor::Map { items },
                    points.into_iter().map(|at| Point { at, total: None, condition: None }).collect(),
                )
            }
            (Some(anchor), _) => self.anchored(anchor, method),
        };
        let path = anchor.and_then(|anchor| path(graph, self.partition, job, anchor)).unwrap_or_default();
        let (stores, places): (_, Vec<_>) =
            points.into_iter().map(|point| self.store(job, anchor, &path, point)).unzip();
        let output = self.registry.tensor(job.destination.clone());
        let mut kernel = Kernel {
            layer: graph[anchor.unwrap_or(job.like)].layer.clone(),
            is_backward: graph[job.value].is_backward,
            is_sum: anchor.is_some_and(|anchor| sums_along_axes(graph, anchor)),
            stores,
            slab: job.offset.and_then(|(axis, offset)| {
                let (length, total) = (graph[job.value].ty.shape[axis], graph[job.like].ty.shape[axis]);
                match offset {
                    Offset::Fixed(start) => Some(Slab { start, length, total, advances: false }),
                    Offset::Advancing(_) => Some(Slab { start: 0, length, total, advances: true }),
                    Offset::Picked(_) => None,
                }
            }),
            ..Kernel::empty(structure, output, job.region)
        };
        let can_store = !matches!(job.offset, Some((_, Offset::Picked(_)))) || self.keep_other_rows(&mut kernel);
        if !can_store || self.has_strayed || self.tensors_read(kernel.roots()) >= self.target.max_bindings {
            return self.refusal.map_or(Ok(None), Err);
        }
        if let (Some(anchor), Method::Direct(sums)) = (anchor, method) {
            self.count_flops(&mut kernel, anchor);
            self.add_column_sums(&mut kernel, job.value, &places, sums);
            self.add_softmax_statistics(&mut kernel, anchor);
        }
        self.finished(kernel).map(Some)
    }

    /// The kernel, with the expressions that were built for it.
    pub fn finished(self, kernel: Kernel) -> Result<Kernel, CompileError> {
        self.refusal.map_or(Ok(Kernel { exprs: self.exprs, ..kernel }), Err)
    }

    /// One that stores all of a scratch tensor, on the way to the node's elements.
    pub fn scratch_kernel(&self, id: NodeId, anchor: Anchor, output: TensorId, stored: Vec<(Index, ExprId)>) -> Kernel {
        let node = &self.graph[id];
        let stores = stored.into_iter().map(|(index, value)| Store { index, value, condition: None, presence: None });
        let (layer, is_backward, stores) = (node.layer.clone(), node.is_backward, stores.collect());
        Kernel { layer, is_backward, stores, ..Kernel::empty(anchor, output, node.region) }
    }

    pub fn tensors_read(&self, roots: impl IntoIterator<Item = ExprId>) -> usize {
        BTreeSet::from_iter(self.exprs.loads(roots).map(|(tensor, _)| tensor)).len()
    }

    /// Those of the anchor, and of the inner products that it computes.
    pub fn count_flops(&self, kernel: &mut Kernel, anchor: NodeId) {
        let attention = self.partition.attention_of(anchor);
        for id in attention.iter().flat_map(|it| it.counted_in(anchor)).chain([anchor]) {
            kernel.flops += self.graph.flops_of(id);
            kernel.present_flops = &kernel.present_flops + self.present_flops(id);
        }
        let computed = attention.iter().flat_map(|it| it.sinks[&anchor].inner_products.iter().copied());
        kernel.performed_flops = computed.chain([anchor]).map(|id| self.graph.flops_of(id)).sum();
    }

    fn anchored(&mut self, id: NodeId, method: Method<'_>) -> (Anchor, Vec<Point>) {
        match (method, self.partition.attention_of(id)) {
            (Method::Parts(parts), _) => self.reduction(id, Some(parts)),
            (Method::Winograd(products), _) => self.winograd_results(id, products),
            (Method::Direct(_), Some(attention)) => self.attention(id, attention),
            (Method::Direct(sums), None) => {
                let tiling = if sums.is_empty() { Tiling::Whole } else { Tiling::WithSums };
                self.tiled_product(id, tiling).unwrap_or_else(|| self.reduction(id, None))
            }
        }
    }

    /// With the element's coordinates in the destination.
    fn store(&mut self, job: &Job, anchor: Option<NodeId>, path: &[NodeId], point: Point) -> (Store, Vec<Index>) {
        let graph = self.graph;
        self.absorbed = Vec::from_iter(
            anchor.zip(point.total).map(|(id, total)| (id, ravel(&point.at, &graph[id].ty.shape), total)),
        );
        let presence = self.presence(anchor.unwrap_or(job.value), &point.at);
        let mut at = path.iter().fold(point.at, |at, &id| match &graph[id].op {
            Op::Reshape(shape) => reshaped(&at, &graph[graph[id].inputs[0]].ty.shape, shape),
            Op::Permute(order) => permuted(&at, order),
            _ => at,
        });
        let must_compute = job.defines_value() && anchor != Some(job.value);
        let value = if must_compute { self.computed(job.value, &at) } else { self.element(job.value, &at) };
        let mut condition = point.condition;
        if let Some((axis, offset)) = job.offset {
            let (own, length) = (at[axis].clone(), graph[job.value].ty.shape[axis]);
            at[axis] = match offset {
                Offset::Fixed(start) => own + start as i64,
                Offset::Advancing(counter) => self.iteration(counter) * length as i64 + own,
                Offset::Picked(positions) => {
                    self.picked_row(positions, own, graph[job.like].ty.shape[axis], &mut condition)
                }
            };
        }
        (Store { index: self.address(job.like, &at), value, condition, presence }, at)
    }

    /// The invocations, and the coordinates in the node that invocation `item` takes: `width` neighbours in memory, at
    /// each of `neighbours` consecutive positions of a row.
    pub fn block(&self, id: NodeId, layout: Layout, width: usize, neighbours: usize) -> (Extent, Vec<Vec<Index>>) {
        let (node, mut digits) = (&self.graph[id], self.digits(id));
        digits.retain(|digit| !matches!(&node.op, Op::Reduce { axes, .. } if axes.contains(&digit.axis)));
        let (shape, order) = (&node.ty.shape, layout.order(node.ty.shape.len()));
        let row = row_axis(shape, layout).filter(|_| neighbours > 1);
        let coarse = row.map_or(shape.to_vec(), |axis| with(shape, axis, shape[axis] / neighbours));
        let along = |&axis: &usize| {
            self.extent(&digits, axis, shape[axis]).in_groups_of(if row == Some(axis) { neighbours } else { 1 })
        };
        let items = Extent::nested(order.iter().map(along)).in_groups_of(width);
        let point = |number: usize| {
            let flat = Index::variable("item", items.length()) * width as i64 + (number % width) as i64;
            let at = permuted(&unravel(flat, &permuted(&coarse, &order)), &inverse(&order));
            row.map_or(at.clone(), |axis| {
                with(&at, axis, at[axis].clone() * neighbours as i64 + (number / width) as i64)
            })
        };
        let points = (0..width * neighbours).map(point).collect();
        (items, points)
    }
}

fn sums_along_axes(graph: &Graph, id: NodeId) -> bool {
    let is_of_windows = matches!(graph[graph[id].inputs[0]].op, Op::Unfold { .. });
    matches!(graph[id].op, Op::Reduce { kind: Reduction::Sum, .. }) && !is_of_windows
}

/// The second-fastest axis: the width of a channels-last image.
pub(super) fn row_axis(shape: &[usize], layout: Layout) -> Option<usize> {
    layout.order(shape.len()).into_iter().rev().filter(|&axis| shape[axis] > 1).nth(1)
}

/// The inlined one-to-one ops that lead from `anchor` to the job's value.
pub(super) fn path(graph: &Graph, partition: &Partition, job: &Job, anchor: NodeId) -> Option<Vec<NodeId>> {
    let (mut path, mut id) = (Vec::new(), job.value);
    while id != anchor {
        if !graph[id].op.is_one_to_one() {
            return None;
        }
        path.push(id);
        id = graph[id].inputs.iter().copied().find(|&input| partition.read_through(input).contains(&anchor))?;
    }
    path.reverse();
    Some(path)
}
