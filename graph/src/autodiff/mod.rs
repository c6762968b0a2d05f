//! Reverse-mode differentiation. Gradients are ordinary nodes, appended only for what lies between the requested
//! tensors and the loss, so they are fused and planned like any others and can be differentiated again.

mod rules;

use std::collections::{HashMap, HashSet};

use crate::ir::{Func, Graph, NodeId, Op};
use crate::{Tensor, Tracer};

impl Tracer {
    /// The gradient of the sum of `loss`'s elements, for each of `wrt`. It is zero where the loss does not depend on one.
    pub fn gradients<'t>(&'t self, loss: Tensor<'t>, wrt: &[Tensor<'t>]) -> Vec<Tensor<'t>> {
        let mut found = HashMap::new();
        self.backpropagate(&[loss], wrt, |tensor, gradient| _ = found.insert(tensor.id, gradient));
        wrt.iter().map(|tensor| found.get(&tensor.id).copied().unwrap_or_else(|| tensor.full_like(0.0))).collect()
    }

    /// Gives `take` each of `wrt` that the losses depend on, as soon as its gradient is complete.
    pub(crate) fn backpropagate<'t>(
        &'t self,
        losses: &[Tensor<'t>],
        wrt: &[Tensor<'t>],
        mut take: impl FnMut(Tensor<'t>, Tensor<'t>),
    ) {
        losses.iter().chain(wrt).for_each(|&tensor| self.check_owner(tensor));
        if let Some(other) = wrt.iter().chain(losses).find(|tensor| !tensor.dtype().is_float()) {
            self.fail(format!("only floats have gradients, not {}", other.ty()));
            return;
        }
        let (varies, wanted) = (varying_with(&self.graph(), wrt), HashSet::<_>::from_iter(wrt.iter().map(|it| it.id)));
        let (outer_layer, was_backward) = (self.enter("loss (backward)".into()), self.set_backward(true));
        let mut gradients: Vec<Option<Tensor<'t>>> = vec![None; varies.len()];
        let add = |sum: &mut Option<Tensor<'t>>, term: Tensor<'t>| *sum = Some(sum.map_or(term, |sum| sum + term));
        for loss in losses.iter().filter(|loss| varies[loss.id.0]) {
            // Detached, or all that is linear would count as known and be computed on the host.
            add(
                &mut gradients[loss.id.0],
                self.scalar(loss.dtype(), tenure_core::Scalar::Float(1.0)).detach().broadcast_to(loss.sizes()),
            );
        }
        for id in (0..varies.len()).rev().map(NodeId) {
            let Some(gradient) = gradients[id.0] else { continue };
            let node = self.graph()[id].clone();
            let name = self.graph().parameter_at(id).map_or(node.layer.to_string(), |parameter| parameter.name.clone());
            self.enter(format!("{name} (backward)").trim_start().into());
            if wanted.contains(&id) {
                take(self.tensor(id), gradient);
            }
            let operands = Vec::from_iter(node.inputs.iter().map(|&input| self.tensor(input)));
            // The last operand first: a layer's weight gets its gradient before the layer's input does.
            for (position, input) in node.inputs.iter().enumerate().rev().filter(|(_, input)| varies[input.0]) {
                let term = rules::gradient(&node.op, &operands, self.tensor(id), gradient, position);
                term.into_iter().for_each(|term| add(&mut gradients[input.0], term));
            }
            if self.has_failed() {
                break;
            }
        }
        self.enter(outer_layer);
        self.set_backward(was_backward);
    }
}

/// For each node, whether a gradient could flow from it to one of `wrt`.
fn varying_with(graph: &Graph, wrt: &[Tensor<'_>]) -> Vec<bool> {
    let mut varies = vec![false; graph.nodes.len()];
    wrt.iter().filter(|tensor| tensor.id.0 < graph.nodes.len()).for_each(|tensor| varies[tensor.id.0] = true);
    for (id, node) in graph.nodes() {
        // A carry also takes values from later nodes, so it is assumed to vary.
        let follows = matches!(node.op, Op::Carry { .. }) || node.inputs.iter().any(|input| varies[input.0]);
        varies[id.0] |= follows && node.ty.dtype.is_float() && node.op != Op::Map(Func::Detach);
    }
    varies
}
