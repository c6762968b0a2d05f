//! Kernels as text. Of the elements that an invocation stores, the first stands for all.

use std::fmt;

use tenure_core::shape::join;
use tenure_graph::ir::Op;

use super::anchor::Anchor;
use super::expr::Expr;
use super::fused::{Kernel, Kernels};

impl fmt::Display for Kernels {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.tensors()
            .try_for_each(|(id, tensor)| writeln!(f, "{id}: {} {} {:?}", tensor.ty, tensor.role, tensor.name))?;
        self.kernels.iter().try_for_each(|kernel| write!(f, "{kernel}"))
    }
}

impl fmt::Display for Kernel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (structure, operands) = match &self.anchor {
            Anchor::Transfer { source, .. } => return writeln!(f, "transfer {source} to {}", self.output),
            Anchor::Map { items } => (format!("map over {items} items"), vec![]),
            Anchor::Reduce { items, steps, kind, terms, .. } => {
                (format!("{kind:?} of {} over {steps} steps, for {items} items", terms[0]), vec![terms[0]])
            }
            Anchor::RowWise { items, steps, stages, .. } => {
                let totals = join(stages.iter().map(|(kind, term)| format!("{kind:?} of {term}")), ", ");
                (format!("{totals} over {steps} steps, for {items} rows"), self.anchor.operands())
            }
            Anchor::Product { shape, lhs, rhs, .. } => {
                (format!("{shape:?} of {} and {}", lhs[0], rhs[0]), vec![lhs[0], rhs[0]])
            }
            Anchor::Attention { attending, weight, .. } => {
                (format!("attention by {weight} of {} rows to {} keys", attending.rows, attending.keys), vec![*weight])
            }
        };
        writeln!(f, "kernel {:?}: {structure}, {} stores", self.layer, self.stores.len())?;
        let store = &self.stores[0];
        for id in self.exprs.needed(operands.into_iter().chain(store.roots())) {
            match &self.exprs[id] {
                Expr::Literal(value) => writeln!(f, "  {id} = {value}"),
                Expr::Size(size) => writeln!(f, "  {id} = {size:?}"),
                Expr::Load(tensor, index) => writeln!(f, "  {id} = {tensor}[{index}]"),
                Expr::Inside(index, bound) => writeln!(f, "  {id} = 0 <= {index} < {bound}"),
                Expr::Position(index) => writeln!(f, "  {id} = {index}"),
                Expr::Apply(func, operands) => writeln!(f, "  {id} = {} {}", Op::Map(*func), join(operands, " ")),
                Expr::Total(lane) => writeln!(f, "  {id} = total {lane}"),
                Expr::EarlySum(lane) => writeln!(f, "  {id} = early sum {lane}"),
            }?;
        }
        writeln!(f, "  {}[{}] = {}", self.output, store.index, store.value)
    }
}
