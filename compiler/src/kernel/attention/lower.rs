//! The kernel of one of attention's sinks. Its *rows* are those of its results, and it sums over its *keys*: for the
//! gradients of the keys and values, those are the model's keys and queries.

use std::array::from_fn;

use tenure_core::{DType, Scalar};
use tenure_graph::ir::{NodeId, Op};
use tenure_shaders::{Attending, Extent};

use super::Attention;
use super::gate::closing_comparison;
use crate::kernel::anchor::Anchor;
use crate::kernel::element::Lowering;
use crate::kernel::expr::{Expr, ExprId};
use crate::kernel::fused::Kernel;
use crate::kernel::index::{Index, unravel};
use crate::kernel::lower::Point;
use crate::kernel::tiling;

/// The components of `total` after those of the inner products.
const GREATEST: usize = 2;
const SUM: usize = 3;

impl Lowering<'_, '_> {
    pub(in crate::kernel) fn attention(&mut self, id: NodeId, attention: &Attention) -> (Anchor, Vec<Point>) {
        let (node, sink) = (&self.graph[id], &attention.sinks[&id]);
        let attending = self.attending(id, sink.operand);
        let (row, key) =
            (Index::variable("row", attending.rows.length()), Index::variable("key", attending.keys.length()));
        let (columns, is_right) = (attending.columns.length(), sink.operand == 1);
        let column = |lane: usize| Index::variable("quad", columns.div_ceil(4)) * 4 + lane as i64;

        let rows_are_keys = is_right != sink.is_flipped;
        let inner = |&inner: &NodeId| self.inner_product(inner, [&row, &key], rows_are_keys);
        let inner_products = sink.inner_products.iter().map(inner).collect();
        let value = (node.op == Op::MatMul).then(|| {
            from_fn(|lane| self.in_matrix(node.inputs[1 - sink.operand], [key.clone(), column(lane)], is_right))
        });
        for (lane, &inner) in sink.inner_products.iter().enumerate() {
            self.totals.insert(inner, self.exprs.push(Expr::Total(lane), DType::F32));
        }
        let softmax = (id == attention.softmax.result).then(|| self.running_softmax(attention, [&row, &key]));
        let weight = self.in_matrix(node.inputs[sink.operand], [row.clone(), key], is_right);
        self.totals.clear();

        let point = |lane: usize| Point {
            at: self.matrix_coordinates(id, [row.clone(), column(lane)], is_right),
            condition: self.condition(&[(column(lane), columns)]),
            total: Some(self.exprs.push(Expr::Total(lane), DType::F32)),
        };
        let points = (0..columns.min(4)).map(point).collect();
        let gate = closing_comparison(&self.exprs, weight, softmax.map(|roots| roots[0]));
        let softmax = softmax.map(|roots| (roots, attention.softmax.may_drop_rows));
        (Anchor::Attention { attending, inner_products, weight, value, softmax, gate }, points)
    }

    pub(in crate::kernel) fn add_softmax_statistics(&mut self, kernel: &mut Kernel, id: NodeId) {
        if let Some(attention) = self.partition.attention_of(id).filter(|it| it.keeps_statistics_in(id)) {
            kernel.statistics = Some(self.registry.stack(&[attention.softmax.greatest, attention.softmax.sum]));
        }
    }

    fn attending(&self, id: NodeId, operand: usize) -> Attending {
        let (node, digits) = (&self.graph[id], self.digits(id));
        let (shape, last) = (&node.ty.shape, node.ty.shape.len() - 1);
        let along = |axis: usize, length: usize| self.extent(&digits, axis, length).without_gaps();
        // A product numbers its summed axis after its own, and a sum has those of its operand.
        let summed = if node.op == Op::MatMul { last + 1 } else { last };
        let (batches, rows) = (self.extent_over(&digits, shape, 0..last - 1), last - 1 + operand);
        let columns = shape[last - operand];
        Attending {
            own_rows: tiling::attending_rows(batches.length(), shape[rows]),
            own_quads: columns.div_ceil(4 * Attending::THREADS_ACROSS).min(2),
            batches,
            rows: along(rows, shape[rows]),
            keys: along(summed, self.graph[node.inputs[0]].ty.shape[last]),
            columns: Extent::all(columns),
        }
    }

    /// Its quads, and its operands by row and by key.
    fn inner_product(&mut self, id: NodeId, [row, key]: [&Index; 2], rows_are_keys: bool) -> (usize, [[ExprId; 4]; 2]) {
        let (operands, depth) = (&self.graph[id].inputs, self.graph.terms_per_element(id));
        let (quads, zero) = (depth.next_multiple_of(16) / 4, self.literal(id, Scalar::Float(0.0)));
        let mut quad = |position: &Index, is_right: bool| {
            from_fn(|lane| {
                let k = Index::variable("quad", quads) * 4 + lane as i64;
                let operand = operands[usize::from(is_right)];
                self.guarded(&[(k.clone(), depth)], zero, |this| {
                    this.in_matrix(operand, [position.clone(), k], is_right)
                })
            })
        };
        (quads, [quad(row, rows_are_keys), quad(key, !rows_are_keys)])
    }

    /// The score, the shift, the power and the divisor. After this, the weights are not divided.
    fn running_softmax(&mut self, attention: &Attention, [row, key]: [&Index; 2]) -> [ExprId; 4] {
        let softmax = &attention.softmax;
        for (statistic, lane) in [(softmax.greatest, GREATEST), (softmax.sum, SUM)] {
            self.totals.insert(statistic, self.exprs.push(Expr::Total(lane), DType::F32));
        }
        let [score, power] = [softmax.greatest, softmax.sum]
            .map(|statistic| self.in_matrix(self.graph[statistic].inputs[0], [row.clone(), key.clone()], false));
        let [shift, divisor] =
            [softmax.shift, softmax.divisor].map(|id| self.in_matrix(id, [row.clone(), Index::default()], false));
        let one = self.literal(softmax.divisor, Scalar::Float(1.0));
        self.totals.insert(softmax.divisor, one);
        [score, shift, power, divisor]
    }

    /// An element of the node's matrix for the kernel's batch.
    fn in_matrix(&mut self, id: NodeId, at: [Index; 2], is_flipped: bool) -> ExprId {
        self.element(id, &self.matrix_coordinates(id, at, is_flipped))
    }

    fn matrix_coordinates(&self, id: NodeId, [down, across]: [Index; 2], is_flipped: bool) -> Vec<Index> {
        let shape = &self.graph[id].ty.shape;
        let leading = &shape[..shape.len() - 2];
        let within = if is_flipped { vec![across, down] } else { vec![down, across] };
        [unravel(Index::variable("batch", leading.iter().product()), leading), within].concat()
    }
}
