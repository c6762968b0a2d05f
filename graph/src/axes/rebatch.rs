//! One node for another batch, if it treats the rows apart.

use tenure_core::Size;
use tenure_core::shape::with;

use crate::axes::{Cut, Link};
use crate::ir::{Graph, NodeId, Op, Sized};
use crate::{Tensor, Tracer};

/// An axis, read as `outer` repetitions of the batch, with any number of positions in each row.
#[derive(Clone, PartialEq)]
pub(super) struct Rows {
    axis: usize,
    outer: Size,
}

impl Rows {
    pub fn along(axis: usize) -> Self {
        Self { axis, outer: 1.into() }
    }
}

pub(super) struct Rebatch<'g> {
    pub graph: &'g Graph,
    pub old: Size,
    pub new: Size,
    /// For each old node that depends on the rows, the axis that holds them.
    pub axes: Vec<Option<Rows>>,
}

impl Rebatch<'_> {
    /// Whether the size depends on a batch that varies.
    pub fn mentions(&self, size: &Size) -> bool {
        self.old.as_dim().is_some_and(|dim| size.depends_on(dim))
    }

    /// How many of the op's sizes do.
    pub fn mentions_in(&self, op: &Op) -> usize {
        op.sizes().into_iter().filter(|size| self.mentions(size)).count()
    }

    /// The new node and its axis of rows. `operand` is the first that has rows, along `rows`.
    pub fn node<'t>(
        &self,
        id: NodeId,
        operands: &[Tensor<'t>],
        operand: usize,
        rows: Rows,
    ) -> Option<(Tensor<'t>, Rows)> {
        let (node, tracer) = (&self.graph[id], operands[0].tracer());
        if let Some(Sized::Reshape(to)) = Sized::of(&node.op) {
            let before = self.graph[node.inputs[0]].sizes()[..rows.axis].iter().product::<Size>() * rows.outer;
            return self.pushed(tracer, id, operands, self.reshaped(&before, &to)?);
        }
        let links = Link::from_operand(self.graph, id, operand, Cut::along(rows.axis));
        let link = links.into_iter().find(|link| !link.shifts)?;
        let along = |cut: Cut| Rows { axis: cut.axis, ..rows.clone() };
        let operand = |((&old, &new), cut): ((&NodeId, &Tensor<'t>), &Option<Cut>)| match cut {
            Some(cut) => self.with_rows(old, new, along(*cut)),
            None => self.axes[old.0].is_none().then_some(new),
        };
        let operands = node.inputs.iter().zip(operands).zip(&link.operands).map(operand).collect::<Option<Vec<_>>>()?;
        self.pushed(tracer, id, &operands, along(link.result?))
    }

    /// The node's op, with the new batch along `rows`. None if it uses the batch in any other way.
    pub fn pushed<'t>(
        &self,
        tracer: &'t Tracer,
        id: NodeId,
        operands: &[Tensor<'t>],
        rows: Rows,
    ) -> Option<(Tensor<'t>, Rows)> {
        let (node, mut op) = (&self.graph[id], Sized::of(&self.graph[id].op));
        let mut allowed = 0;
        if let Some(
            Sized::Input { shape, .. } | Sized::Reshape(shape) | Sized::Broadcast(shape) | Sized::Slice { shape, .. },
        ) = &mut op
        {
            (*shape, allowed) = (self.scaled(shape, rows.axis)?, 1);
        }
        (self.mentions_in(&node.op) <= allowed)
            .then(|| (tracer.push(op.map_or(node.op.clone(), Op::Sized), operands), rows))
    }

    /// Where in `shape` the batch lies, if `before` positions lie outside it. A batch of one could lie in several axes.
    /// Each choice is sound, but the proof goes on only with the one that the model means.
    fn reshaped(&self, before: &Size, shape: &[Size]) -> Option<Rows> {
        let candidates = (0..shape.len()).filter_map(|axis| {
            let outer = before.div_exact(&shape[..axis].iter().product())?;
            shape[axis].div_exact(&(&outer * &self.old)).map(|_| Rows { axis, outer })
        });
        candidates.min_by_key(|it| (shape[it.axis] != self.old, it.axis + 1 == shape.len(), it.outer != 1.into()))
    }

    /// An operand with the new batch along `rows`. One that does not depend on the rows must be alike for all of them.
    fn with_rows<'t>(&self, old: NodeId, x: Tensor<'t>, rows: Rows) -> Option<Tensor<'t>> {
        let (axis, shape) = (rows.axis, x.sizes());
        let is_spread = matches!(Sized::of(&x.node().op), Some(Sized::Broadcast(_)))
            && x.operands()[0].size(axis as isize) == 1.into();
        if let Some(own) = &self.axes[old.0] {
            return (*own == rows || own.axis == axis && is_spread).then_some(x);
        }
        if is_spread {
            return Some(x.operands()[0].broadcast_to(self.scaled(&shape, axis)?));
        }
        let per_row = shape[axis].div_exact(&self.old)?;
        let factors = [rows.outer.clone(), self.old.clone(), per_row.div_exact(&rows.outer)?];
        let first = x.reshape([&shape[..axis], &factors, &shape[axis + 1..]].concat()).narrow(axis as isize + 1, 0, 1);
        let repeated = |count: &Size| {
            first.broadcast_to(with(&first.sizes(), axis + 1, count.clone())).reshape(with(
                &shape,
                axis,
                &per_row * count,
            ))
        };
        (self.old == 1.into() || x.value()? == repeated(&self.old).value()?).then(|| repeated(&self.new))
    }

    fn scaled(&self, shape: &[Size], axis: usize) -> Option<Vec<Size>> {
        let per_row = shape[axis].div_exact(&self.old).filter(|per_row| !self.mentions(per_row))?;
        Some(with(shape, axis, per_row * &self.new))
    }
}
