//! Reverse-mode differentiation. Gradients are ordinary nodes, appended only for what lies between the requested
//! tensors and the loss, so they are fused and planned like any others and can be differentiated again.

mod own;
mod repeat;
mod rules;

use std::collections::{HashMap, HashSet};

use crate::ir::{Func, Graph, NodeId, Op};
use crate::{Tensor, Tracer};

/// A result and its gradient. None stands for ones.
pub(crate) type Seed<'t> = (Tensor<'t>, Option<Tensor<'t>>);

/// For each node, the sum of the terms of its gradient so far.
#[derive(Default)]
struct Sums<'t>(HashMap<NodeId, Tensor<'t>>);

impl<'t> Sums<'t> {
    fn add(&mut self, id: NodeId, term: Tensor<'t>) {
        self.0.entry(id).and_modify(|sum| *sum = *sum + term).or_insert(term);
    }

    fn of(&self, id: NodeId) -> Option<Tensor<'t>> {
        self.0.get(&id).copied()
    }
}

impl Tracer {
    /// The gradient of the sum of `loss`'s elements, for each of `wrt`. It is zero where the loss does not depend on one.
    pub fn gradients<'t>(&'t self, loss: Tensor<'t>, wrt: &[Tensor<'t>]) -> Vec<Tensor<'t>> {
        self.gradients_from(&[(loss, None)], wrt)
    }

    /// As [`gradients`](Self::gradients), for several results, each with its own gradient or else with ones.
    pub fn gradients_from<'t>(&'t self, seeds: &[Seed<'t>], wrt: &[Tensor<'t>]) -> Vec<Tensor<'t>> {
        let mut found = HashMap::new();
        self.backpropagate(seeds, wrt, |tensor, gradient| _ = found.insert(tensor.id, gradient));
        wrt.iter().map(|tensor| found.get(&tensor.id).copied().unwrap_or_else(|| tensor.full_like(0.0))).collect()
    }

    /// Gives `take` each of `wrt` that the seeds depend on, as soon as its gradient is complete.
    pub(crate) fn backpropagate<'t>(
        &'t self,
        seeds: &[Seed<'t>],
        wrt: &[Tensor<'t>],
        mut take: impl FnMut(Tensor<'t>, Tensor<'t>),
    ) {
        let ends = || wrt.iter().chain(seeds.iter().map(|seed| &seed.0));
        ends().for_each(|&tensor| self.check_owner(tensor));
        if let Some(other) = ends().find(|tensor| !tensor.dtype().is_float()) {
            self.fail(format!("only floats have gradients, not {}", other.ty()));
            return;
        }
        let (varies, wanted) = (varying_with(&self.graph(), wrt), HashSet::<_>::from_iter(wrt.iter().map(|it| it.id)));
        let (outer_layer, was_backward) = (self.enter("loss (backward)".into()), self.set_backward(true));
        let mut sums = Sums::default();
        for &(result, gradient) in seeds.iter().filter(|seed| varies[seed.0.id.0]) {
            // Detached, or all that is linear would count as known and be computed on the host.
            let one = || self.scalar(result.dtype(), tenure_core::Scalar::Float(1.0)).detach();
            sums.add(result.id, gradient.unwrap_or_else(one).broadcast_to(result.sizes()));
        }
        let (owners, exits) = (own::by_result(&self.graph()), repeat::by_first_exit(&self.graph()));
        for id in (0..varies.len()).rev().map(NodeId).take_while(|_| !self.has_failed()) {
            let node = self.graph()[id].clone();
            let name = self.graph().parameter_at(id).map_or(node.layer.to_string(), |parameter| parameter.name.clone());
            self.enter(format!("{name} (backward)").trim_start().into());
            if let Some(gradient) = sums.of(id).filter(|_| wanted.contains(&id)) {
                take(self.tensor(id), gradient);
            }
            // The results of a function or a repeat go back together, when the first of them is reached.
            if let Some(own) = owners.get(&id) {
                own::go_back(self, own, id, &varies, &mut sums);
            } else if matches!(node.op, Op::Final | Op::Collect { .. }) {
                exits.get(&id).into_iter().for_each(|exits| repeat::go_back(self, exits, &varies, &mut sums));
            } else if let Some(gradient) = sums.of(id) {
                let operands = Vec::from_iter(node.inputs.iter().map(|&input| self.tensor(input)));
                // The last operand first: a layer's weight gets its gradient before the layer's input does.
                for (position, &input) in node.inputs.iter().enumerate().rev().filter(|(_, input)| varies[input.0]) {
                    let term = rules::gradient(&node.op, &operands, self.tensor(id), gradient, position);
                    term.into_iter().for_each(|term| sums.add(input, term));
                }
            }
        }
        self.enter(outer_layer);
        self.set_backward(was_backward);
    }
}

/// For each node, whether a gradient could flow from it to one of `wrt`.
fn varying_with(graph: &Graph, wrt: &[Tensor<'_>]) -> Vec<bool> {
    let (mut varies, owners) = (vec![false; graph.nodes.len()], own::by_result(graph));
    wrt.iter().filter(|tensor| tensor.id.0 < graph.nodes.len()).for_each(|tensor| varies[tensor.id.0] = true);
    for (id, node) in graph.nodes() {
        let follows = match owners.get(&id) {
            Some(own) => own.operands.iter().any(|(operand, _)| varies[operand.0]),
            // A carry also takes values from later nodes, so it is assumed to vary.
            None => matches!(node.op, Op::Carry { .. }) || node.inputs.iter().any(|input| varies[input.0]),
        };
        varies[id.0] |= follows && node.ty.dtype.is_float() && node.op != Op::Map(Func::Detach);
    }
    varies
}
