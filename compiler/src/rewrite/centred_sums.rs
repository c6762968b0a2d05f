//! Drops terms that sum to zero from the sums of a backward pass.
//!
//! A norm's gradient sums `g * scale + centred * factor`, where the scale and the factor are the same for all terms.
//! The centred values sum to zero, so this is `scale` times the sum of `g`, which the bias's gradient has taken already.

use tenure_core::Size;
use tenure_graph::ir::{Func, Graph, Op, Reduction, Sized};
use tenure_graph::rebuild::rewrite;
use tenure_graph::{Tensor, TraceError};

/// How many nodes deep a sum's terms are looked into.
const DEPTH: usize = 6;

pub(super) fn drop_centred_terms(graph: Graph) -> Result<Graph, TraceError> {
    if !graph.nodes.iter().any(|node| node.is_backward) {
        return Ok(graph);
    }
    rewrite(&graph, |id, operands| match &graph[id].op {
        Op::Reduce { kind: Reduction::Sum, axes } if graph[id].is_backward && graph[id].ty.dtype.is_float() => {
            let summing = Summing { axes, sizes: graph[id].sizes() };
            summing.has_centred_term(operands[0], DEPTH).then(|| summing.sum(operands[0], DEPTH)).flatten()
        }
        _ => None,
    })
}

struct Summing<'a> {
    axes: &'a [usize],
    /// Of the result.
    sizes: Vec<Size>,
}

impl Summing<'_> {
    fn has_centred_term(&self, x: Tensor<'_>, depth: usize) -> bool {
        let has = |x| depth > 0 && self.has_centred_term(x, depth - 1);
        match (x.node().op, &x.operands()[..]) {
            (Op::Map(Func::Neg), &[a]) => has(a),
            (Op::Map(Func::Add), &[a, b]) => has(a) || has(b),
            (Op::Map(Func::Mul), _) => self.scaled(x).is_some_and(|(_, terms)| has(terms)),
            _ => self.is_centred(x),
        }
    }

    /// None where it is zero.
    fn sum<'t>(&self, x: Tensor<'t>, depth: usize) -> Option<Tensor<'t>> {
        let sum = |x| self.sum(x, depth - 1);
        let plain = || Some(x.apply(Op::Reduce { kind: Reduction::Sum, axes: self.axes.to_vec() }));
        match (x.node().op, &x.operands()[..], self.scaled(x)) {
            _ if self.is_centred(x) => None,
            _ if depth == 0 => plain(),
            (_, _, Some((factor, terms))) => Some(factor.broadcast_to(self.sizes.clone()) * sum(terms)?),
            (Op::Map(Func::Neg), &[a], _) => Some(-sum(a)?),
            (Op::Map(Func::Add), &[a, b], _) if self.has_centred_term(x, depth) => {
                [a, b].into_iter().filter_map(sum).reduce(|a, b| a + b)
            }
            _ => plain(),
        }
    }

    /// Of a product with a factor that all terms of a sum share: that factor, and the other.
    fn scaled<'t>(&self, x: Tensor<'t>) -> Option<(Tensor<'t>, Tensor<'t>)> {
        let (Op::Map(Func::Mul), &[a, b]) = (x.node().op, &x.operands()[..]) else { return None };
        [(a, b), (b, a)].into_iter().find_map(|(factor, terms)| Some((self.shared(factor)?, terms)))
    }

    /// What `x` repeats along all the summed axes.
    fn shared<'t>(&self, x: Tensor<'t>) -> Option<Tensor<'t>> {
        let source = matches!(Sized::of(&x.node().op), Some(Sized::Broadcast(_))).then(|| x.operands()[0])?;
        self.axes.iter().all(|&axis| source.sizes()[axis] == 1.into()).then_some(source)
    }

    /// Whether it is a tensor less its own mean over the summed axes. Equal nodes are one, so building the mean tells.
    fn is_centred(&self, x: Tensor<'_>) -> bool {
        let (Op::Map(Func::Sub), &[values, centre]) = (x.node().op, &x.operands()[..]) else { return false };
        let Some(centre) = self.shared(centre) else { return false };
        let axes = Vec::from_iter(self.axes.iter().map(|&axis| axis as isize));
        let is_centre = |keeps_axes| values.mean(&axes, keeps_axes).reshape(self.sizes.clone()).id == centre.id;
        is_centre(true) || is_centre(false)
    }
}
