//! Chooses the tensors that are stored in half precision. Kernels still compute and accumulate in `f32`.

use std::collections::HashSet;

use super::expr::Expr;
use super::kernel::{Anchor, Home, Kernels};
use crate::ir::{Func, Graph, Op};

impl Kernels {
    /// Halves the weights of products and gathers, and the activations that only forward kernels write.
    pub fn store_halves(&mut self, graph: &Graph) {
        let operands = graph.nodes().flat_map(|(_, node)| match node.op {
            Op::MatMul | Op::Conv(_) => &node.inputs[..],
            Op::Gather { .. } => &node.inputs[..1],
            _ => &[],
        });
        let operands: HashSet<_> = operands.collect();
        let ports = self.inputs.iter().chain(&self.outputs).chain(&self.requirements);
        let mut exact: HashSet<_> = ports.map(|port| port.tensor).collect();
        for kernel in &self.kernels {
            // Two halves share a word, so they must be written together. Long sums leave a half's range.
            let is_sum = matches!(kernel.anchor, Anchor::Reduce { .. }) && kernel.flops == 0;
            if kernel.is_backward || is_sum || kernel.is_transfer() || !kernel.stores_whole_vectors() {
                exact.insert(kernel.output);
            }
            match (&kernel.anchor, &self.tensors[kernel.output.0].home) {
                (&Anchor::Transfer { source, .. }, _) | (_, &Home::Replacing(source)) => _ = exact.insert(source),
                _ => {}
            }
            // A maximum is found again by comparing it with the elements, and a position must not move.
            let needs_all_bits = kernel.exprs.needed(kernel.roots()).into_iter().filter(|&id| match kernel.exprs[id] {
                Expr::Apply(Func::Equal | Func::Reinterpret, _) => true,
                Expr::Apply(Func::Cast(to), _) => !to.is_float(),
                _ => false,
            });
            exact.extend(kernel.exprs.loads(needs_all_bits).map(|(tensor, _)| tensor));
        }
        for (id, tensor) in self.tensors.iter_mut().enumerate() {
            let is_large = match &tensor.home {
                Home::Weights(recipe) => operands.contains(&recipe.node),
                home => matches!(home, Home::Arena),
            };
            tensor.is_half = is_large && tensor.ty.dtype.is_float() && !exact.contains(&super::TensorId(id));
        }
    }
}
