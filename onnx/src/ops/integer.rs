//! Operators on the bits of integers, and arithmetic that must keep all their digits.

use tenure_core::{DType, Scalar};
use tenure_graph::Tensor;
use tenure_graph::ir::Func;

use super::Operator;
use crate::node::{Node, Result};

pub(super) const OPERATORS: &[(&str, Operator)] = &[
    ("BitCast", bit_cast),
    ("BitShift", bit_shift),
    ("BitwiseAnd", |node| Ok(node.input(0)?.map(Func::BitAnd, &[node.input(1)?]))),
    ("BitwiseNot", |node| {
        node.input(0).map(|x| x.map(Func::BitXor, &[node.tracer.scalar(x.dtype(), Scalar::Int(-1))]))
    }),
    ("BitwiseOr", |node| {
        let (a, b) = (node.input(0)?, node.input(1)?);
        Ok(a.map(Func::BitXor, &[b]).map(Func::BitXor, &[a.map(Func::BitAnd, &[b])]))
    }),
    ("BitwiseXor", |node| Ok(node.input(0)?.map(Func::BitXor, &[node.input(1)?]))),
];

/// By squaring, so it wraps as the type does. A negative power is truncated, which leaves only those of 1 and -1.
pub(super) fn power<'t>(base: Tensor<'t>, exponent: Tensor<'t>) -> Tensor<'t> {
    let (tracer, one) = (base.tracer(), exponent.tracer().scalar(exponent.dtype(), Scalar::Int(1)));
    let parity = exponent.map(Func::BitAnd, &[one]).cast(DType::I32);
    // A wide integer fails the run instead of wrapping, which all but -1, 0 and 1 do from the 32nd power on.
    let is_wide = base.dtype().is_wide_integer();
    let size =
        if is_wide { exponent.saturated_positions().minimum(parity + 32.0) } else { exponent.saturated_positions() };
    let is_negative = size.less(0.0);
    let size = is_negative.select(parity, size);
    let largest = match size.only_number() {
        Some(Scalar::Int(size)) => size,
        _ if is_wide => 33,
        _ => i32::MAX.into(),
    };
    let (mut square, mut product) = (base, base.full_like(1.0));
    for bit in (0..31).map(|bit| 1 << bit).take_while(|&bit| bit <= largest).map(|bit| tracer.int(bit)) {
        product = product * size.map(Func::BitAnd, &[bit]).equal(bit).select(square, 1.0);
        // A square that is not needed must not overflow.
        square = (size - bit).greater_equal(bit).select(square, 1.0).pow(2.0);
    }
    (!is_negative).maximum(base.cast(DType::F32).abs().equal(1.0)).select(product, 0.0)
}

pub(super) fn shrink(x: Tensor<'_>, bias: f32, limit: f32) -> Tensor<'_> {
    let wide = x.cast(if x.dtype().is_wide_integer() { DType::I64 } else { DType::I32 });
    let whole = |value: f32| x.tracer().int(value as i32).cast(wide.dtype());
    let plus = |bias: f32| {
        let below = wide + whole(bias.floor());
        below + below.less(0.0).minimum(f32::from(bias.fract() != 0.0)).cast(wide.dtype())
    };
    let above = wide.greater(whole(limit.floor())).select(plus(-bias), 0.0);
    wide.less(whole((-limit).ceil())).select(plus(bias), above).cast(x.dtype())
}

fn bit_shift<'t>(node: &Node<'t>) -> Result<Tensor<'t>> {
    let (x, distance) = (node.input(0)?, node.input(1)?.saturated_positions());
    let (is_left, bits) = (node.choice("direction", &["LEFT", "RIGHT"])? == "LEFT", 8.0 * x.dtype().size() as f32);
    if matches!(x.dtype(), DType::I8 | DType::I16 | DType::I32 | DType::I64) {
        return Err(format!("it shifts unsigned integers, not {}", x.dtype()).into());
    }
    // In two steps, since 2^31 is beyond the device's integers.
    let factors = [distance.clamp(0.0, 30.0), (distance - 30.0).clamp(0.0, 30.0)];
    let factors = factors
        .map(|distance| node.tracer.ints((0..=30).map(|bit| 1 << bit)).pick(0, distance).cast(x.dtype()).maximum(1.0));
    let x = distance.less(bits).select(x, 0.0);
    Ok(factors.into_iter().fold(x, |x, factor| if is_left { x * factor } else { x / factor }))
}

fn bit_cast<'t>(node: &Node<'t>) -> Result<Tensor<'t>> {
    let x = node.input(0)?;
    match (x.dtype(), node.dtype("to", x.dtype())?) {
        (from, to) if from.size() != to.size() => Err(format!("{from} and {to} differ in width").into()),
        (from, to) if from == to || !from.is_float() && !to.is_float() => Ok(x.cast(to)),
        (DType::F32, to) => Ok(x.map(Func::Reinterpret, &[]).cast(to)),
        (_, DType::F32) => Ok(x.cast(DType::I32).map(Func::Reinterpret, &[])),
        (from, to) => Err(format!("the device holds no bits of {from} or {to}; use 32-bit floats there").into()),
    }
}
