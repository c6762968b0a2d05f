//! The gradient of every primitive, in one table.

use std::f32::consts::FRAC_2_SQRT_PI;

use tenure_core::{DType, Scalar, Size};

use crate::Tensor;
use crate::ir::{Func, Op, Reduction, Sized};
use crate::trace::Operand;

/// The gradient of the operand at `position`, given the result `y` and its gradient `g`. None stands for no gradient.
pub(super) fn gradient<'t>(
    op: &Op,
    operands: &[Tensor<'t>],
    y: Tensor<'t>,
    g: Tensor<'t>,
    position: usize,
) -> Option<Tensor<'t>> {
    let (x, shape) = (operands[position], operands[position].sizes());
    if x.is_empty() {
        return None;
    }
    if let Some(op) = Sized::of(op) {
        return sized(op, operands, g, position);
    }
    Some(match op {
        Op::Map(func) => scalar(*func, operands, y, g, position)?,

        Op::Permute(order) => g.permute(tenure_core::shape::inverse(order)),
        &Op::Concat { axis } => {
            let start: Size = operands[..position].iter().map(|earlier| earlier.size(axis as isize)).sum();
            g.narrow(axis as isize, start, &shape[axis])
        }
        &Op::Unfold { axis, stride, dilation, .. } => g.fold(axis, &shape[axis], stride, dilation),
        &Op::Gather { axis } => g.scatter_add(axis, operands[1], shape),
        &Op::Update { axis } if position == 0 => {
            g.tracer().push(Op::Update { axis }, &[g, operands[1], operands[2].full_like(0.0)])
        }
        &Op::Update { axis } => {
            let (positions, none) = (operands[1], g.tracer().size(g.size(axis as isize)));
            g.pad_axis(axis, 0, 1).pick(axis, positions.less(0.0).select(none, positions.minimum(none)))
        }
        Op::Reduce { kind, axes } => reduction(*kind, axes, x, y, g),
        Op::MatMul if position == 0 => g.matmul(operands[1].transpose(-1, -2)),
        Op::MatMul => operands[0].transpose(-1, -2).matmul(g),
        Op::Conv(conv) if position == 0 => g.conv_transpose(operands[1], conv, &shape[2..]),
        Op::Conv(conv) => g.conv_filter_gradient(operands[0], conv, &x.shape()),
        Op::Carry { .. } | Op::Final | Op::Chunk { .. } | Op::Collect { .. } => {
            g.tracer().fail("a gradient that is taken inside a repeat cannot leave the body; take it after the repeat")
        }
        Op::Weight(_) | Op::State(_) | Op::Constant(_) | Op::Size(_) | Op::Below { .. } => return None,
        Op::Scales { .. } | Op::Codes { .. } => return None,
        Op::Input { .. }
        | Op::Iota(_)
        | Op::Reshape(_)
        | Op::Broadcast(_)
        | Op::Slice { .. }
        | Op::Pad { .. }
        | Op::Fold { .. }
        | Op::Sized(_) => unreachable!("{op} has a sized form"),
    })
}

fn sized<'t>(op: Sized, operands: &[Tensor<'t>], g: Tensor<'t>, position: usize) -> Option<Tensor<'t>> {
    let (x, shape, tracer) = (operands[position], operands[position].sizes(), g.tracer());
    let axes = 0..shape.len();
    Some(match op {
        Sized::Reshape(_) => g.reshape(shape),
        Sized::Broadcast(to) => {
            let is_one =
                |axis: usize| shape[axis] == 1.into() || tracer.example(&shape[axis]) != tracer.example(&to[axis]);
            let repeated = axes.filter(|&axis| shape[axis] != to[axis] && is_one(axis));
            g.sum(&Vec::from_iter(repeated.map(|axis| axis as isize)), true)
        }
        Sized::Slice { starts, steps, .. } => {
            axes.fold(g, |g, axis| unslice(g, axis, &starts[axis], steps[axis], &shape[axis]))
        }
        Sized::Pad { before, .. } if position == 0 => {
            axes.fold(g, |g, axis| g.narrow(axis as isize, &before[axis], &shape[axis]))
        }
        Sized::Pad { .. } => (g * tracer.push(Op::Sized(op), &[operands[0].full_like(0.0), x.full_like(1.0)])).total(),
        Sized::Fold { axis, stride, dilation, .. } => g.unfold(axis as isize, x.dim(-1), stride, dilation),
        Sized::Input { .. } | Sized::Iota(_) => return None,
    })
}

/// Where it can, a rule reads the result and not the operand, since the next layer saves the result anyway.
fn scalar<'t>(
    func: Func,
    operands: &[Tensor<'t>],
    y: Tensor<'t>,
    g: Tensor<'t>,
    position: usize,
) -> Option<Tensor<'t>> {
    let (a, b) = (operands[0], operands[operands.len() - 1]);
    let only_where = |condition: Tensor<'t>, value: Tensor<'t>| condition.select(value, 0.0);
    Some(match (func, position) {
        (Func::Add | Func::Marked(_), _) | (Func::Sub | Func::Rem, 0) => g,
        (Func::Neg | Func::Sub, _) => -g,
        (Func::Abs, _) => a.less(0.0).select(-g, only_where(a.greater(0.0), g)),
        (Func::Sqrt, _) => g * 0.5 / y,
        (Func::Exp, _) => g * y,
        (Func::Log, _) => g / a,
        (Func::Sin, _) => g * a.cos(),
        (Func::Cos, _) => -g * a.sin(),
        (Func::Atan, _) => g / (a * a + 1.0),
        (Func::Tanh, _) => g * (1.0 - y * y),
        (Func::Sigmoid, _) => g * y * (1.0 - y),
        (Func::Erf, _) => g * (-a * a).exp() * FRAC_2_SQRT_PI,
        (Func::Mul, _) => g * operands[1 - position],
        (Func::Div, 0) => g / b,
        // In this order it overflows only where the answer does. With `y`, a norm would save one more tensor.
        (Func::Div, _) => -g / b * a / b,
        (Func::Rem, _) => -g * ((a - y) / b).round(),
        (Func::Pow, 0) => only_where(!b.equal(0.0), g * (b * a.pow(b - 1.0))),
        (Func::Pow, _) => g * only_where(!a.equal(0.0).minimum(b.greater_equal(0.0)), y * a.log()),
        // A tie goes to the second operand, which gives ReLU no gradient at zero.
        (Func::Max | Func::Min, 0) => only_where(!y.equal(b), g),
        (Func::Max | Func::Min, _) => only_where(y.equal(b), g),
        (Func::Select | Func::Mask, 1) => only_where(a, g),
        (Func::Select | Func::Mask, _) => only_where(!a, g),
        (Func::Cast(_), _) => g.cast(a.dtype()),
        // Behind a mask, an infinite slope must not make NaN. A finite one stays, for the next derivative.
        // `is_finite` would read bits, and so keep the operand from being stored in halves.
        (Func::Slope, 1) => g * only_where((!g.equal(0.0)).maximum(b.abs().less(f32::MAX)), b),
        // Zero is a gradient too, so an optimiser still decays the weights behind it.
        (Func::Floor | Func::Ceil | Func::Round, _) => 0.0.beside(g).detach().broadcast_to(g.sizes()),
        (Func::Detach | Func::Slope | Func::Unpack, _) => return None,
        (Func::Equal | Func::Less | Func::LessEqual | Func::Hash, _) => return None,
        (Func::BitAnd | Func::BitXor | Func::Reinterpret, _) => return None,
    })
}

fn reduction<'t>(kind: Reduction, axes: &[usize], x: Tensor<'t>, y: Tensor<'t>, g: Tensor<'t>) -> Tensor<'t> {
    let (tracer, shape) = (x.tracer(), x.sizes());
    let reduce = |x: Tensor<'t>, kind| x.apply(Op::Reduce { kind, axes: axes.to_vec() });
    match kind {
        Reduction::Sum => g.broadcast_to(shape),
        // The product of the other factors, without dividing by zero.
        Reduction::Product => {
            let is_zero = x.equal(0.0);
            let factors = (!is_zero).select(x, 1.0);
            let zeros = reduce(is_zero.cast(DType::I32), Reduction::Sum);
            let counts = zeros.equal(is_zero.cast(DType::I32)).minimum(!g.equal(0.0));
            counts.select(g * (reduce(factors, kind) / factors), 0.0)
        }
        // The first extreme takes all, as in PyTorch's pooling.
        Reduction::Max | Reduction::Min => {
            let window = Vec::from_iter(
                (0..shape.len()).map(|axis| if axes.contains(&axis) { shape[axis].clone() } else { 1.into() }),
            );
            let order = tracer.positions(window);
            let none = tracer.scalar(DType::I32, Scalar::Int(i32::MAX.into()));
            order.equal(reduce(x.equal(y).select(order, none), Reduction::Min)).select(g, 0.0)
        }
    }
}

/// Puts the elements of a slice back where they came from, among zeros.
fn unslice<'t>(g: Tensor<'t>, axis: usize, start: &Size, step: isize, length: &Size) -> Tensor<'t> {
    let count = g.size(axis as isize);
    let reach = (&count - 1) * step.unsigned_abs();
    let (g, first) =
        if step < 0 { (g.slice(axis as isize, &count - 1, count, -1), start - &reach) } else { (g, start.clone()) };
    g.spread(axis, step.unsigned_abs()).pad_axis(axis, &first, length - &first - reach - 1)
}
