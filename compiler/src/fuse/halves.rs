//! Chooses the tensors that are stored in half precision. Kernels still compute and accumulate in `f32`.

use std::collections::HashSet;

use super::expr::Expr;
use super::kernel::{Anchor, Home, Kernel, Kernels, Store, TensorId};
use crate::ir::{Func, Graph, Op};
use crate::{Scalar, Target};

const LARGEST_HALF: f32 = 65_504.0;

impl Kernels {
    /// Halves the weights of products and gathers, and the activations that only forward kernels write.
    pub fn store_halves(&mut self, graph: &Graph, target: &Target) {
        let operands = graph.nodes().flat_map(|(_, node)| match node.op {
            Op::MatMul | Op::Conv(_) => &node.inputs[..],
            Op::Gather { .. } => &node.inputs[..1],
            _ => &[],
        });
        let operands: HashSet<_> = operands.collect();
        let ports = self.inputs.iter().chain(&self.outputs).chain(&self.requirements);
        let mut exact: HashSet<_> = ports.map(|port| port.tensor).collect();
        exact.extend(self.masked());
        for kernel in &self.kernels {
            // Two halves share a word, so they must be written together. Long sums leave a half's range.
            let is_sum = matches!(kernel.anchor, Anchor::Reduce { .. }) && kernel.flops == 0;
            let can_flag_overflow = kernel.reads().len() + 2 <= target.max_bindings;
            if kernel.is_backward
                || is_sum
                || kernel.is_transfer()
                || !kernel.stores_whole_vectors()
                || !can_flag_overflow
            {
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
            tensor.is_half = is_large && tensor.ty.dtype.is_float() && !exact.contains(&TensorId(id));
        }
    }

    /// The tensors that may hold a mask's -1e9 or the like: those with such a number, and all that lead elementwise to a softmax.
    fn masked(&self) -> HashSet<TensorId> {
        let mut masked = HashSet::new();
        for kernel in self.kernels.iter().rev() {
            let (exprs, stored) = (&kernel.exprs, || kernel.stores.iter().flat_map(Store::roots));
            if masked.contains(&kernel.output) {
                masked.extend(exprs.loads(stored()).map(|(tensor, _)| tensor));
            }
            let is_shifted = |operands: &[_]| matches!(exprs[operands[0]], Expr::Apply(Func::Sub, _));
            let is_power = |&id: &_| matches!(&exprs[id], Expr::Apply(Func::Exp, operands) if is_shifted(operands));
            masked.extend(exprs.loads(exprs.needed(kernel.roots()).into_iter().filter(is_power)).map(|it| it.0));
        }
        masked.extend(self.kernels.iter().filter(|kernel| stores_large_number(kernel)).map(|kernel| kernel.output));
        masked
    }

    /// Whether the kernel writes halves, and so takes one more binding, in which it flags an overflow.
    pub fn may_overflow(&self, kernel: &Kernel) -> bool {
        self.tensors[kernel.output.0].is_half && !kernel.is_transfer()
    }
}

fn stores_large_number(kernel: &Kernel) -> bool {
    kernel.exprs.needed(kernel.stores.iter().flat_map(Store::roots)).into_iter().any(
        |id| matches!(kernel.exprs[id], Expr::Literal(Scalar::Float(it)) if it.is_finite() && it.abs() > LARGEST_HALF),
    )
}
