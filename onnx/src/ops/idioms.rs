//! Functions that exporters spell in several operators, which taken one by one would lose a digit or give NaN.

use std::f32::consts::{LN_2, LN_10};

use tenure_core::DType;
use tenure_graph::Tensor;
use tenure_graph::ir::{Func, Op, Reduction, Sized};

use super::reduce::root;
use crate::node::{Node, Result};

pub(super) fn quotient<'t>(a: Tensor<'t>, b: Tensor<'t>) -> Tensor<'t> {
    stable_softmax(a, b).or_else(|| logarithm_to_base(a, b)).unwrap_or_else(|| a / b)
}

/// A sigmoid underflows to zero where PyTorch's `logsigmoid` is still finite.
pub(super) fn logarithm<'t>(node: &Node<'t>) -> Result<Tensor<'t>> {
    let x = node.input(0)?;
    let score = operand_of(Func::Sigmoid, x).filter(|_| node.proto.stands_for(&["log_sigmoid.default"]));
    Ok(score.map_or_else(|| x.log(), |score| -(-score).softplus()))
}

/// A deviation or a norm of zero has a gradient of zero.
pub(super) fn square_root(x: Tensor<'_>) -> Tensor<'_> {
    let unscaled = std::iter::successors(Some(x), |&x| before_scaling(x)).last().unwrap_or(x);
    if is_sum_of_squares(unscaled) { root(x) } else { x.sqrt() }
}

fn before_scaling(x: Tensor<'_>) -> Option<Tensor<'_>> {
    match (x.node().op, &x.operands()[..]) {
        (Op::Reshape(_) | Op::Sized(Sized::Reshape(_)), &[source]) => Some(source),
        (Op::Map(Func::Mul | Func::Div), &[source, factor]) => {
            (factor.only_number().is_some() || factor.follows_from_sizes()).then_some(source)
        }
        _ => None,
    }
}

fn is_sum_of_squares(x: Tensor<'_>) -> bool {
    let is_square = |it: Tensor<'_>| operand_of(Func::Mul, it).is_some_and(|first| first.id == it.operands()[1].id);
    matches!(x.node().op, Op::Reduce { kind: Reduction::Sum, .. }) && is_square(x.operands()[0])
}

/// `exp(x) / sum(exp(x))`, in a form that stays finite.
fn stable_softmax<'t>(powers: Tensor<'t>, sum: Tensor<'t>) -> Option<Tensor<'t>> {
    let Op::Reduce { kind: Reduction::Sum, axes } = sum.node().op else { return None };
    let x = operand_of(Func::Exp, powers).filter(|_| sum.operands()[0].id == powers.id)?;
    let axes = Vec::from_iter(axes.into_iter().map(|axis| axis as isize));
    let powers = (x - x.softmax_shift(&axes)).exp();
    Some(powers / powers.sum(&axes, true))
}

/// `log(x) / log(2)` or `/ log(10)`. The nearest power of the base is split off, so that its own logarithm is whole.
fn logarithm_to_base<'t>(natural: Tensor<'t>, divisor: Tensor<'t>) -> Option<Tensor<'t>> {
    let x = operand_of(Func::Log, natural).filter(|x| x.dtype() == DType::F32)?;
    let number = divisor.only_number()?.to_f64() as f32;
    // With the greatest exponent whose power and its reciprocal are both normal numbers.
    let (base, _, most) = [(2.0, LN_2, 126.0), (10.0, LN_10, 37.0)].into_iter().find(|it| it.1 == number)?;
    let whole = (natural / divisor).round().clamp(-most, most);
    let rest = (x / x.full_like(base).pow(whole)).log() / divisor;
    Some((whole + rest).with_slope(x, 1.0 / (x * divisor)))
}

/// The first operand, if `result` is one of `func`.
fn operand_of(func: Func, result: Tensor<'_>) -> Option<Tensor<'_>> {
    (result.node().op == Op::Map(func)).then(|| result.operands()[0])
}
