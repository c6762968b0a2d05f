//! The loops of a kernel over the present positions of a node.

use tenure_core::{DType, Scalar, Size};
use tenure_graph::ir::{Digit, Func, NodeId, Op};
use tenure_shaders::Extent;

use super::element::Lowering;
use super::expr::{Expr, ExprId};
use super::index::Index;

impl<'g> Lowering<'_, 'g> {
    pub fn digits(&self, id: NodeId) -> Vec<&'g Digit> {
        self.graph[id].present.iter().flat_map(|present| &present.digits).collect()
    }

    /// The loop along one axis of `length`.
    pub fn extent(&self, digits: &[&Digit], axis: usize, length: usize) -> Extent {
        let mut own = Vec::from_iter(digits.iter().filter(|digit| digit.axis == axis));
        own.sort_by_key(|digit| std::cmp::Reverse(digit.stride));
        let (mut loops, mut inside, ranges) = (Vec::new(), length, self.graph.ranges());
        for digit in own {
            let present = ranges.most_of(&ranges.least_of(&digit.size, &digit.length.into()), &0.into());
            loops.extend([Extent::all(inside / digit.period()), Extent::first(present, digit.length)]);
            inside = digit.stride;
        }
        Extent::nested(loops.into_iter().chain([Extent::all(inside)]))
    }

    /// The loop over these axes of `shape`, the first outermost.
    pub fn extent_over(
        &self,
        digits: &[&Digit],
        shape: &[usize],
        axes: impl DoubleEndedIterator<Item = usize>,
    ) -> Extent {
        Extent::nested(axes.map(|axis| self.extent(digits, axis, shape[axis])))
    }

    pub fn present_flops(&self, id: NodeId) -> Size {
        let loops = [&self.graph[id].ty.shape[..], &[self.graph.terms_per_element(id)]].concat();
        if self.graph[id].op.is_contraction() {
            self.extent_over(&self.digits(id), &loops, 0..loops.len()).count() * 2
        } else {
            0.into()
        }
    }

    /// Whether the element of the node is real, and not computed from padding. None if that is not known.
    pub fn presence(&mut self, id: NodeId, at: &[Index]) -> Option<Vec<ExprId>> {
        let node = &self.graph[id];
        if !self.graph.ranges().dims.is_empty() && !node.present.as_ref()?.is_exact {
            return None;
        }
        let is_summed =
            |axis: usize| axis >= at.len() || matches!(&node.op, Op::Reduce { axes, .. } if axes.contains(&axis));
        let digits = self.digits(id).into_iter().filter(|digit| !is_summed(digit.axis));
        Some(digits.map(|digit| self.below(value_of(digit, at), &digit.size)).collect())
    }

    /// Notes that the loops visit only present positions along the first axes of the node, which have these coordinates.
    pub fn visit_only_present(&mut self, id: NodeId, leading: &[Index]) {
        let digits = self.digits(id).into_iter().filter(|digit| digit.axis < leading.len());
        self.bounded.extend(digits.map(|digit| (value_of(digit, leading), digit.size.clone())));
    }

    pub fn below(&mut self, position: Index, size: &Size) -> ExprId {
        if self.bounded.iter().any(|(known, bound)| *known == position && bound == size) {
            return self.exprs.push(Expr::Literal(Scalar::Int(1)), DType::Bool);
        }
        let sides = [Expr::Position(position), Expr::Size(size.clone())].map(|side| self.exprs.push(side, DType::I32));
        self.exprs.push(Expr::Apply(Func::Less, sides.to_vec()), DType::Bool)
    }
}

fn value_of(digit: &Digit, at: &[Index]) -> Index {
    at[digit.axis].div_rem(digit.stride).0.div_rem(digit.length).1
}
