//! The kernels that sum terms for each element.

use tenure_core::DeviceClass;
use tenure_core::plan::TensorId;
use tenure_core::shape::permuted;
use tenure_graph::ir::{NodeId, Op, Reduction};
use tenure_shaders::Extent;

use super::anchor::Anchor;
use super::element::Lowering;
use super::expr::{Expr, ExprId};
use super::index::{Index, unravel};
use super::lower::{Point, row_axis};
use super::product::rows_of_weights;
use super::tiling;

/// Sums of up to this many terms are written out, so that neighbouring windows share their loads.
pub(super) const LONGEST_UNROLLED: usize = 32;

impl Lowering<'_, '_> {
    /// A sum of terms per element: for a reduction, a product too thin for tiles, or one whose `parts` are in a tensor.
    pub fn reduction(&mut self, id: NodeId, parts: Option<TensorId>) -> (Anchor, Vec<Point>) {
        let (graph, layouts) = (self.graph, self.registry.layouts);
        let (node, source) = (&graph[id], graph[id].inputs[0]);
        let (shape, source_layout) = (&node.ty.shape, layouts[source.0]);
        let rows = rows_of_weights(graph, id).filter(|_| parts.is_none());
        let (reads_rows, are_codes) = (rows.is_some(), rows.is_some_and(|it| !graph[it].ty.dtype.is_float()));
        let (kind, length, is_along_memory) = match &node.op {
            Op::Reduce { kind, axes } => {
                let fastest = source_layout.fastest_axis(&graph[source].ty.shape);
                (
                    *kind,
                    graph[source].ty.elements() / node.ty.elements(),
                    fastest.is_some_and(|axis| axes.contains(&axis)),
                )
            }
            _ => {
                let count = parts.map(|parts| self.registry.tensors[parts.0].ty.shape[0]);
                (Reduction::Sum, count.unwrap_or(graph.terms_per_element(id)), reads_rows)
            }
        };
        let layout = layouts[id.0];
        let is_unrolled = length <= LONGEST_UNROLLED;
        let has_vectors = layout.fastest_axis(shape).is_some_and(|axis| shape[axis] % 4 == 0);
        let width = if has_vectors && (is_unrolled || reads_rows || !is_along_memory) { 4 } else { 1 };
        let is_window = is_unrolled
            && parts.is_none()
            && matches!((&node.op, &graph[source].op), (Op::Conv(_), _) | (_, Op::Unfold { .. }));
        let neighbours = if is_window {
            tiling::neighbours(row_axis(shape, layout).map_or(1, |axis| shape[axis]), length, self.target)
        } else {
            1
        };
        let (items, points) = self.block(id, layout, width, neighbours);

        let per_step = match length {
            _ if is_unrolled => length,
            _ if reads_rows => tiling::weights_per_step(length, are_codes, self.target),
            // A GPU reaches its memory's speed only with several loads under way in each invocation.
            _ if (is_along_memory || self.target.class == DeviceClass::Gpu) && length % 4 == 0 => 4,
            _ => 1,
        };
        let steps = length / per_step;
        let first = Index::variable("step", steps) * per_step as i64;
        let stages = self.stages_of_prologue(id, &points[0], (0..per_step).map(|offset| first.clone() + offset as i64));
        let mut combined = |at: &Vec<Index>| {
            let term = |offset: usize| match parts {
                Some(parts) => self.part(id, parts, at, first.clone() + offset as i64),
                None => self.term(id, at, first.clone() + offset as i64),
            };
            let terms: Vec<_> = (0..per_step).map(term).collect();
            self.combined(id, kind, &terms)
        };
        let terms: Vec<_> = points.iter().map(&mut combined).collect();
        let (anchor, totals) = if is_unrolled {
            (Anchor::Map { items }, terms)
        } else {
            let team = tiling::team(items.length(), steps, is_along_memory, self.target);
            let totals = (0..width).map(|lane| self.exprs.push(Expr::Total(lane), node.ty.dtype)).collect();
            let steps =
                parts.map_or_else(|| self.terms_extent(id, length), |_| Extent::all(length)).in_groups_of(per_step);
            let reads_ahead = reads_rows && self.target.class == DeviceClass::Software;
            (Anchor::Reduce { items, steps, kind, terms, stages, team, reads_ahead }, totals)
        };
        let point = |(at, total)| Point { at, total: Some(total), condition: None };
        (anchor, points.into_iter().zip(totals).map(point).collect())
    }

    pub fn combined(&mut self, id: NodeId, kind: Reduction, terms: &[ExprId]) -> ExprId {
        terms[1..].iter().fold(terms[0], |total, &term| self.apply(id, kind.func(), vec![total, term]))
    }

    /// The term at `position` of the element `at`.
    fn term(&mut self, id: NodeId, at: &[Index], position: Index) -> ExprId {
        let node = &self.graph[id];
        let Op::Reduce { axes, .. } = &node.op else { return self.product_term(id, at, position) };
        let source = node.inputs[0];
        let order = self.in_memory_order(source, axes);
        let mut at = at.to_vec();
        for (&axis, coordinate) in order.iter().zip(unravel(position, &permuted(&self.graph[source].ty.shape, &order)))
        {
            at[axis] = coordinate;
        }
        self.element(source, &at)
    }

    fn in_memory_order(&self, id: NodeId, axes: &[usize]) -> Vec<usize> {
        let order = self.registry.layouts[id.0].order(self.graph[id].ty.shape.len());
        order.into_iter().filter(|axis| axes.contains(axis)).collect()
    }

    /// The loop over the `length` terms of one element.
    fn terms_extent(&self, id: NodeId, length: usize) -> Extent {
        let (node, digits) = (&self.graph[id], self.digits(id));
        let Op::Reduce { axes, .. } = &node.op else { return self.extent(&digits, node.ty.shape.len(), length) };
        self.extent_over(
            &digits,
            &self.graph[node.inputs[0]].ty.shape,
            self.in_memory_order(node.inputs[0], axes).into_iter(),
        )
    }
}
