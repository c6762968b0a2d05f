//! Finds the softmax among attention's scores, and proves that it may be computed as the keys go by.
//!
//! That holds where the weights are `exp(score - shift) / divisor`, times anything that does not depend on the
//! statistics. The shift may be any function of the row's maximum, and the divisor any of the row's sum.

use std::collections::{BTreeMap, BTreeSet};

use tenure_core::shape::with;
use tenure_core::{DType, Scalar};
use tenure_graph::ir::{Func, NodeId, Op, Reduction};

use super::super::partition::literal;
use super::{Scores, Search, Sink};

#[derive(Clone)]
pub(in crate::kernel) struct Softmax {
    pub greatest: NodeId,
    pub shift: NodeId,
    pub sum: NodeId,
    pub divisor: NodeId,
    /// The product of the weights and the values.
    pub result: NodeId,
    /// Whether anything else needs the statistics.
    pub is_read_later: bool,
    /// Whether a selection after the division may drop all of a row, and with it a NaN.
    pub may_drop_rows: bool,
}

impl Search<'_> {
    /// With the sum, and the nodes that lead from the statistics to the shift and the divisor.
    pub(super) fn softmax(&self, scores: &Scores, sinks: &BTreeMap<NodeId, Sink>) -> Option<(Softmax, Vec<NodeId>)> {
        let graph = self.graph;
        let is_reduction = |id: NodeId, wanted| matches!(graph[id].op, Op::Reduce { kind, .. } if kind == wanted);
        let (&result, sink) = sinks.iter().find(|(id, _)| graph[**id].op == Op::MatMul)?;
        let greatest = sinks.keys().copied().find(|&id| is_reduction(id, Reduction::Max))?;
        let is_summed = |&id: &NodeId| id == greatest || graph[id].op == Op::MatMul || is_reduction(id, Reduction::Sum);
        if sink.operand != 0 || sink.is_flipped || !sinks.keys().all(is_summed) {
            return None;
        }

        let dependents = self.dependents(greatest, result);
        let mut known = BTreeSet::from([greatest, result]);
        let [powers, divisors] = self.quotient_before(graph[result].inputs[0], &dependents, &mut known)?;
        let may_drop_rows = known.iter().any(|&id| graph[id].op == Op::Map(Func::Select));
        let [exponents] = self.operands(Func::Exp, powers, &mut known)?;
        let [score, shifts] = self.operands(Func::Sub, exponents, &mut known)?;
        let sum = sinks.keys().copied().find(|&id| is_reduction(id, Reduction::Sum) && dependents.contains(&id))?;
        let is_softmax = self.unmasked(graph[sum].inputs[0], 0.0, &mut known) == powers
            && self.unmasked(graph[greatest].inputs[0], f32::NEG_INFINITY, &mut known) == score
            && scores.get(&powers) == Some(&false);
        let mut of_rows = vec![sum];
        let shift = self.spread_function(shifts, greatest, &mut of_rows)?;
        let divisor = self.spread_function(divisors, sum, &mut of_rows)?;
        // A row's sum may then be zero while its powers are no NaN, so its results would not tell whether it was dropped.
        if may_drop_rows && shift != greatest && divisor == sum {
            return None;
        }
        known.extend(of_rows.iter().chain([&shifts, &divisors]));

        let is_read = |id: &NodeId| *id != result && self.readers[id.0].iter().any(|reader| *reader > result);
        let softmax = Softmax {
            greatest,
            shift,
            sum,
            divisor,
            result,
            may_drop_rows,
            is_read_later: dependents.iter().any(is_read),
        };
        let is_apart = !dependents.contains(&graph[result].inputs[1]) && !dependents.contains(&score);
        let is_private = dependents.iter().all(|id| *id == result || !self.roots.contains(id));
        (is_softmax && is_apart && is_private && dependents.is_subset(&known)).then_some((softmax, of_rows))
    }

    /// `first`, and the nodes up to `last` that depend on it.
    fn dependents(&self, first: NodeId, last: NodeId) -> BTreeSet<NodeId> {
        let (mut found, mut pending) = (BTreeSet::new(), vec![first]);
        while let Some(id) = pending.pop() {
            if id <= last && found.insert(id) {
                pending.extend(&self.readers[id.0]);
            }
        }
        found
    }

    /// Goes back through steps that are linear in their one dependent operand, to a quotient of two such.
    fn quotient_before(
        &self,
        id: NodeId,
        dependents: &BTreeSet<NodeId>,
        known: &mut BTreeSet<NodeId>,
    ) -> Option<[NodeId; 2]> {
        let (node, mut depends) = (&self.graph[id], [false; 3]);
        depends.iter_mut().zip(&node.inputs).for_each(|(flag, input)| *flag = dependents.contains(input));
        known.insert(id);
        let operand = match (&node.op, depends) {
            _ if node.ty.dtype != DType::F32 => return None,
            (Op::Map(Func::Div), [true, true, _]) => return Some([node.inputs[0], node.inputs[1]]),
            (Op::Reshape(_) | Op::Map(Func::Mul | Func::Div), [true, false, _]) => 0,
            (Op::Map(Func::Mul), [false, true, _]) => 1,
            (Op::Map(Func::Select | Func::Mask), [false, true, false]) if self.is_all(node.inputs[2], 0.0) => 1,
            (Op::Map(Func::Select), [false, false, true]) if self.is_all(node.inputs[1], 0.0) => 2,
            _ => return None,
        };
        self.quotient_before(node.inputs[operand], dependents, known)
    }

    fn operands<const N: usize>(&self, func: Func, id: NodeId, known: &mut BTreeSet<NodeId>) -> Option<[NodeId; N]> {
        known.insert(id);
        self.graph[id].inputs[..].try_into().ok().filter(|_| self.graph[id].op == Op::Map(func))
    }

    /// The node before the masks that put `fill` in the place of its padding.
    fn unmasked(&self, mut id: NodeId, fill: f32, known: &mut BTreeSet<NodeId>) -> NodeId {
        while self.graph[id].op == Op::Map(Func::Mask) && self.is_all(self.graph[id].inputs[2], fill) {
            known.insert(id);
            id = self.graph[id].inputs[1];
        }
        id
    }

    /// The one value of all the node's elements, if it is known to have one.
    fn only_value(&self, id: NodeId) -> Option<Scalar> {
        match &self.graph[id] {
            node if matches!(node.op, Op::Broadcast(_) | Op::Reshape(_)) => self.only_value(node.inputs[0]),
            node => literal(node),
        }
    }

    fn is_all(&self, id: NodeId, value: f32) -> bool {
        self.only_value(id) == Some(Scalar::Float(value))
    }

    /// Where `spread` repeats a function of `statistic` along the keys: that function, whose nodes go into `steps`.
    fn spread_function(&self, spread: NodeId, statistic: NodeId, steps: &mut Vec<NodeId>) -> Option<NodeId> {
        let (graph, node) = (self.graph, &self.graph[spread]);
        let function = *node.inputs.first().filter(|_| matches!(node.op, Op::Broadcast(_)))?;
        let is_leaf = |id: NodeId| id == statistic || self.only_value(id).is_some();
        let mut pending = vec![function];
        while let Some(id) = pending.pop() {
            if !is_leaf(id) && !steps.contains(&id) {
                matches!(graph[id].op, Op::Map(_)).then_some(())?;
                steps.push(id);
                pending.extend(&graph[id].inputs);
            }
        }
        let reads_only_its_own = graph.ancestors_until([function], is_leaf).iter().all(|&id| !graph[id].op.is_anchor());
        let is_of_rows = graph[function].ty.shape == with(&node.ty.shape, node.ty.shape.len() - 1, 1);
        (reads_only_its_own && is_of_rows && self.only_value(function).is_none()).then_some(function)
    }
}
