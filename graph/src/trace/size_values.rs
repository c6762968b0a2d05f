//! Reads a tensor that is computed from sizes alone, as a model's arithmetic on shapes is.

use std::collections::HashMap;

use tenure_core::limits::MAX_RANK;
use tenure_core::{Array, Condition, DType, Size, Type};

use super::{Tensor, Tracer};
use crate::interp;
use crate::ir::{Func, Node, NodeId, Op, Reduction, Sized};

/// Formulas are kept for lists as long as the padding of every axis.
const MOST_FORMULAS: usize = 2 * MAX_RANK;

impl Tensor<'_> {
    /// The elements of an integer tensor as formulas, if sizes and constants alone determine them. Where a step has no
    /// formula, the sizes that it reads are pinned.
    pub fn size_values(self) -> Option<Vec<Size>> {
        if let Some(known) = self.value() {
            return Some(known.as_ints()?.iter().map(Size::from).collect());
        }
        let nodes = self.tracer.graph().ancestors_until([self.id], |id| self.tracer.graph()[id].is_known);
        if self.dtype().is_float() || !self.follows_from_sizes() {
            return None;
        }
        let mut values = HashMap::new();
        let of = |values: &HashMap<NodeId, Vec<Size>>, x: Self| {
            values.get(&x.id).cloned().or_else(|| Some(x.pinned_value()?.as_ints()?.iter().map(Size::from).collect()))
        };
        for x in nodes.into_iter().map(|id| self.tracer.tensor(id)).filter(|x| x.is_short_list()) {
            if x.operands().iter().all(|operand| operand.is_short_list()) {
                let operands =
                    x.operands().into_iter().map(|operand| of(&values, operand)).collect::<Option<Vec<_>>>()?;
                values.extend(formulas(self.tracer, &x.node(), &operands).map(|formulas| (x.id, formulas)));
            }
        }
        of(&values, self)
    }

    /// As [`value`](Self::value), also for a tensor that depends on sizes, which are then pinned.
    pub fn pinned_value(self) -> Option<Array> {
        if self.node().is_known || !self.follows_from_sizes() {
            return self.value();
        }
        for id in self.tracer.graph().ancestors([self.id]) {
            self.tracer.graph()[id].op.sizes().into_iter().for_each(|size| _ = self.tracer.pin(size));
        }
        let value = interp::constant_at(&self.tracer.graph(), self.id, &self.tracer.assumptions.borrow().example)?;
        value.inspect_err(|error| _ = self.tracer.fail(error.to_string())).ok()
    }

    /// Whether it varies with sizes, and with nothing else.
    pub fn follows_from_sizes(self) -> bool {
        let graph = self.tracer.graph();
        let unknown = graph.ancestors_until([self.id], |id| graph[id].is_known);
        let ops = || unknown.iter().map(|&id| &graph[id].op);
        ops().any(|op| matches!(op, Op::Size(_) | Op::Sized(_)))
            && !ops().any(|op| {
                matches!(op, Op::Input { .. } | Op::Sized(Sized::Input { .. }) | Op::State(_) | Op::Carry { .. })
            })
    }

    fn is_short_list(self) -> bool {
        let node = &self.tracer.graph()[self.id];
        node.varying.is_none() && node.ty.elements() <= MOST_FORMULAS && !node.ty.dtype.is_float()
    }
}

fn formulas(tracer: &Tracer, node: &Node, operands: &[Vec<Size>]) -> Option<Vec<Size>> {
    match &node.op {
        Op::Size(size) => Some(vec![size.clone()]),
        Op::Map(func) if matches!(node.ty.dtype, DType::I32 | DType::I64 | DType::Bool) => {
            let element = |at: usize| scalar(tracer, *func, &Vec::from_iter(operands.iter().map(|values| &values[at])));
            (0..node.ty.elements()).map(element).collect()
        }
        Op::Reduce { kind, .. } if node.ty.elements() == 1 => {
            let (first, rest) = operands[0].split_first()?;
            let func = Reduction::func(*kind);
            Some(vec![rest.iter().try_fold(first.clone(), |so_far, next| scalar(tracer, func, &[&so_far, next]))?])
        }
        op if op.is_movement() || matches!(op, Op::Concat { .. }) => moved(tracer, node, operands),
        _ => None,
    }
}

/// Applies the op to the positions of the operands' elements in one list.
fn moved(tracer: &Tracer, node: &Node, operands: &[Vec<Size>]) -> Option<Vec<Size>> {
    let (mut all, mut arrays) = (Vec::new(), Vec::new());
    for (position, (&id, values)) in node.inputs.iter().zip(operands).enumerate() {
        let numbers = match (&node.op, position) {
            (Op::Gather { .. }, 1) => Vec::from_iter(values.iter().map(|size| tracer.pin_signed(size))),
            _ => Vec::from_iter((all.len()..all.len() + values.len()).map(|at| at as i64)),
        };
        arrays.push(Array::from_data(Type::new(DType::I64, tracer.tensor(id).shape()), numbers));
        all.extend(values);
    }
    let picked = interp::apply(&node.op, &Vec::from_iter(&arrays), &Type::new(DType::I64, &*node.ty.shape)).ok()?;
    Some(picked.as_ints()?.iter().map(|&at| all[at as usize].clone()).collect())
}

fn scalar(tracer: &Tracer, func: Func, operands: &[&Size]) -> Option<Size> {
    let answer = |question: Condition| Size::from(i64::from(tracer.ask(question)));
    let is_plain_division =
        |a: &Size, b: &Size| tracer.ask(Condition::at_most(0, a)) && tracer.ask(Condition::at_most(1, b));
    Some(match (func, operands) {
        (Func::Cast(DType::Bool), &[a]) => answer(Condition::equal(a, 0).opposite()),
        (Func::Cast(_) | Func::Detach, &[a]) => a.clone(),
        (Func::Neg, &[a]) => -a.clone(),
        (Func::Abs, &[a]) => tracer.most(a, -a.clone()),
        (Func::Add, &[a, b]) => a + b,
        (Func::Sub, &[a, b]) => a - b,
        (Func::Mul, &[a, b]) => a * b,
        (Func::Div, &[a, b]) if is_plain_division(a, b) => tracer.divide(a, b),
        (Func::Rem, &[a, b]) if is_plain_division(a, b) => a - tracer.divide(a, b) * b,
        (Func::Min, &[a, b]) => tracer.least(a, b),
        (Func::Max, &[a, b]) => tracer.most(a, b),
        (Func::Equal, &[a, b]) => answer(Condition::equal(a, b)),
        (Func::Less, &[a, b]) => answer(Condition::at_most(a + 1, b)),
        (Func::LessEqual, &[a, b]) => answer(Condition::at_most(a, b)),
        (Func::Select, &[condition, a, b]) => if tracer.pin(condition) == 1 { a } else { b }.clone(),
        _ => return None,
    })
}
