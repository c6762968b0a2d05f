//! Functions whose gradient the model gives itself. Their backward half is traced beside the forward half, on stand-ins
//! for the results' gradients, and is copied once those are known.

use std::collections::HashMap;

use super::Sums;
use crate::ir::{Func, Graph, NodeId, Op, OwnGradient};
use crate::{Tensor, Tracer};

impl Tensor<'_> {
    /// The same values as a tensor of its own. Otherwise two that are computed alike are one, and share their gradient.
    pub fn marked(self) -> Self {
        let unused = self.tracer().graph().nodes.len();
        self.map(Func::Marked(unused), &[])
    }
}

impl Tracer {
    /// Takes the two lists of an [`OwnGradient`].
    pub fn give_gradients(&self, results: &[[Tensor<'_>; 2]], operands: &[[Tensor<'_>; 2]]) {
        // An empty tensor is a constant, and has nothing to pass on.
        let ids = |pairs: &[[Tensor<'_>; 2]]| {
            Vec::from_iter(pairs.iter().filter(|pair| !pair[0].is_empty()).map(|[a, b]| (a.id, b.id)))
        };
        let own = OwnGradient { results: ids(results), operands: ids(operands) };
        self.edit(|graph| graph.own_gradients.push(own));
    }
}

pub(super) fn by_result(graph: &Graph) -> HashMap<NodeId, OwnGradient> {
    graph.own_gradients.iter().flat_map(|own| own.results.iter().map(|result| (result.0, own.clone()))).collect()
}

/// Adds to the operands' gradients, if `reached` is the first of the results.
pub(super) fn go_back<'t>(
    tracer: &'t Tracer,
    own: &OwnGradient,
    reached: NodeId,
    varies: &[bool],
    sums: &mut Sums<'t>,
) {
    let results = || own.results.iter().map(|result| result.0);
    if results().any(|id| id < reached) || results().all(|id| sums.of(id).is_none()) {
        return;
    }
    let given = |id: NodeId| sums.of(id).unwrap_or_else(|| tracer.tensor(id).full_like(0.0));
    let mut copies = HashMap::<_, _>::from_iter(own.results.iter().map(|&(id, stand_in)| (stand_in, given(id))));
    let operands = Vec::from_iter(own.operands.iter().filter(|(operand, _)| varies[operand.0]));
    let backward = tracer.graph().ancestors_until(operands.iter().map(|operand| operand.1), |id| id <= reached);
    for id in backward {
        let node = tracer.graph()[id].clone();
        if copies.contains_key(&id) || node.inputs.iter().all(|input| !copies.contains_key(input)) {
            continue;
        }
        let inputs =
            Vec::from_iter(node.inputs.iter().map(|&id| copies.get(&id).copied().unwrap_or(tracer.tensor(id))));
        let copy = match node.op {
            Op::Carry { .. } | Op::Chunk { .. } | Op::Final | Op::Collect { .. } => {
                tracer.fail("a function's own backward sorts or recurs over a long gradient; write it without that")
            }
            Op::Map(Func::Marked(_)) => inputs[0].marked(),
            op => tracer.push(op, &inputs),
        };
        copies.insert(id, copy);
    }
    // A backward half may call a function that has its own gradient in turn.
    let copied = |pairs: &[(NodeId, NodeId)]| {
        let copy = |id: NodeId| copies.get(&id).map_or(id, |copy| copy.id);
        Vec::from_iter(pairs.iter().map(|&(a, b)| (copy(a), copy(b))))
    };
    tracer.edit(|graph| {
        let inner = graph.own_gradients.iter().filter(|it| it.results.iter().all(|it| copies.contains_key(&it.0)));
        let inner = inner.map(|it| OwnGradient { results: copied(&it.results), operands: copied(&it.operands) });
        graph.own_gradients.extend(Vec::from_iter(inner));
    });
    for &(operand, gradient) in operands {
        sums.add(operand, copies.get(&gradient).copied().unwrap_or(tracer.tensor(gradient)));
    }
}
