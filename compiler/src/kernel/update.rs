//! The kernel that writes some rows of a slot, and leaves the others as they lie.

use tenure_core::{DType, Encoding};
use tenure_graph::ir::{Func, NodeId};

use super::element::Lowering;
use super::expr::{Expr, ExprId};
use super::fused::{Home, Kernel};
use super::index::{Atom, Index};

impl Lowering<'_, '_> {
    /// The slot's row that the new `row` goes to. `condition` gains that it is one of the `length` that the slot has.
    pub fn picked_row(
        &mut self,
        positions: NodeId,
        row: Index,
        length: usize,
        condition: &mut Option<ExprId>,
    ) -> Index {
        let position = Index::from(Atom::Value { expr: self.element(positions, &[row]), extent: length.max(2) as i64 });
        let is_inside = self.exprs.push(Expr::Inside(position.clone(), length), DType::Bool);
        let both = |other| self.exprs.push(Expr::Apply(Func::Min, vec![other, is_inside]), DType::Bool);
        *condition = Some(condition.map_or(is_inside, both));
        position
    }

    /// Makes the slot one of the kernel's operands. False if the kernel cannot write the slot's encoding.
    pub fn keep_other_rows(&mut self, kernel: &mut Kernel) -> bool {
        let output = &self.registry.tensors[kernel.output.0];
        let Home::Replacing(slot) = output.home else { return false };
        kernel.kept = Some(self.exprs.push(Expr::Load(slot, kernel.stores[0].index.clone()), output.ty.dtype));
        if output.encoding != Encoding::F16 {
            return true;
        }
        // Storing rounds as the cast does, and reports an overflow that the cast would hide.
        for store in &mut kernel.stores {
            if let Expr::Apply(Func::Cast(DType::F16), operands) = &self.exprs[store.value]
                && self.exprs.dtype(operands[0]).is_float()
            {
                store.value = operands[0];
            }
        }
        kernel.stores_whole_vectors()
    }
}
