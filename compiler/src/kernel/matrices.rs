//! Moves the large products of a plan in half precision onto a GPU's matrix units.

use tenure_core::{Encoding, Scalar, Target};
use tenure_graph::Graph;
use tenure_graph::ir::Func;
use tenure_shaders::MatrixUse;

use super::anchor::Anchor;
use super::expr::{Expr, ExprId};
use super::fused::{Kernel, Kernels};
use crate::Precision;

impl Kernels {
    /// For kernels whose tensors have their encodings.
    pub fn use_matrix_units(&mut self, graph: &Graph, precision: Precision, target: &Target) {
        let Some(units) = target.matrices.filter(|_| precision == Precision::F16) else { return };
        // Inference has its reason for each operand that it keeps in `f32`. Training keeps most of them so.
        let may_scale = self.kernels.iter().any(|kernel| kernel.is_backward);
        for position in 0..self.kernels.len() {
            let is_scaled = self.scaled_operands(&self.kernels[position], may_scale, graph.ranges().dims.is_empty());
            if let Anchor::Product { sharing, .. } = &mut self.kernels[position].anchor {
                sharing.matrices = is_scaled.map(|is_scaled| MatrixUse { units, is_scaled });
            }
        }
    }

    /// Which of its operands are no halves yet. None where the kernel does not suit the units.
    fn scaled_operands(&self, kernel: &Kernel, may_scale: bool, has_fixed_sizes: bool) -> Option<[bool; 2]> {
        let Anchor::Product { shape, loops, tile, transposed, lhs, rhs, .. } = &kernel.anchor else { return None };
        let is_scaled = [lhs, rhs].map(|quad| !quad.iter().all(|&id| self.is_half(kernel, id)));
        // A scale must not follow whatever padding holds.
        let sees_no_padding = shape.columns.is_multiple_of(4)
            && !loops.columns.varies()
            && !(transposed.lhs && loops.rows.varies())
            && (has_fixed_sizes || kernel.stores.iter().all(|store| store.presence.is_some()));
        (tile.suits_matrices() && (is_scaled == [false; 2] || may_scale && sees_no_padding)).then_some(is_scaled)
    }

    fn is_half(&self, kernel: &Kernel, id: ExprId) -> bool {
        match &kernel.exprs[id] {
            Expr::Load(tensor, _) => self.tensors[tensor.0].encoding == Encoding::F16,
            Expr::Apply(Func::Select | Func::Mask, operands) => {
                operands[1..].iter().all(|&it| self.is_half(kernel, it))
            }
            expr => *expr == Expr::Literal(Scalar::Float(0.0)),
        }
    }
}
