//! Arithmetic, logic, activations and casts.

use std::f32::consts::LN_2;

use tenure_core::DType;
use tenure_graph::Tensor;
use tenure_graph::ir::Func;
use tenure_graph::trace::Operand;

use super::{Operator, idioms};
use crate::node::{Node, Result, position};
use crate::tensor::dtype;

pub(super) const OPERATORS: &[(&str, Operator)] = &[
    ("Abs", |node| Ok(node.input(0)?.abs())),
    ("Acos", |node| Ok(acos(node.input(0)?))),
    ("Acosh", |node| Ok(acosh(node.input(0)?))),
    ("Add", |node| operands(node).map(|(a, b)| a + b)),
    ("And", |node| operands(node).map(|(a, b)| a.minimum(b))),
    ("Asin", |node| Ok(asin(node.input(0)?))),
    ("Asinh", |node| Ok(asinh(node.input(0)?))),
    ("Atan", |node| Ok(node.input(0)?.atan())),
    ("Atanh", |node| Ok(atanh(node.input(0)?))),
    ("Cast", |node| cast(node, dtype(node.int("to", 0)?)?)),
    ("CastLike", |node| cast(node, node.input(1)?.dtype())),
    ("Ceil", |node| Ok(node.input(0)?.ceil())),
    ("Celu", celu),
    ("Clip", clip),
    ("Cos", |node| Ok(node.input(0)?.cos())),
    ("Cosh", |node| Ok(cosh(node.input(0)?))),
    ("Div", |node| operands(node).map(|(a, b)| idioms::quotient(a, b))),
    ("Elu", |node| Ok(elu(node.input(0)?, node.float("alpha", 1.0)?))),
    ("Equal", |node| operands(node).map(|(a, b)| a.equal(b))),
    ("Erf", |node| Ok(node.input(0)?.erf())),
    ("Exp", |node| Ok(node.input(0)?.exp())),
    ("Floor", |node| Ok(node.input(0)?.floor())),
    ("Gelu", gelu),
    ("Greater", |node| operands(node).map(|(a, b)| a.greater(b))),
    ("GreaterOrEqual", |node| Ok(node.input(0)?.greater_equal(node.input(1)?))),
    ("HardSigmoid", |node| Ok(hard_sigmoid(node.input(0)?, node.float("alpha", 0.2)?, node.float("beta", 0.5)?))),
    ("HardSwish", |node| Ok(node.input(0)? * hard_sigmoid(node.input(0)?, 1.0 / 6.0, 0.5))),
    ("IsInf", is_infinite),
    ("IsNaN", |node| Ok(node.input(0)?.is_nan())),
    ("LeakyRelu", |node| Ok(node.input(0)?.leaky_relu(node.float("alpha", 0.01)?))),
    ("Less", |node| operands(node).map(|(a, b)| a.less(b))),
    ("LessOrEqual", |node| Ok(node.input(0)?.less_equal(node.input(1)?))),
    ("Log", idioms::logarithm),
    ("Max", |node| combined(node, |a, b| extreme(node, Func::Max, a, b))),
    ("Mean", |node| Ok(combined(node, |a, b| a + b)? / node.inputs()?.len() as f32)),
    ("Min", |node| combined(node, |a, b| extreme(node, Func::Min, a, b))),
    ("Mish", |node| Ok(mish(node.input(0)?))),
    ("Mod", modulo),
    ("Mul", |node| operands(node).map(|(a, b)| a * b)),
    ("Neg", |node| Ok(-node.input(0)?)),
    ("Not", |node| Ok(!node.input(0)?)),
    ("Or", |node| operands(node).map(|(a, b)| a.maximum(b))),
    ("Pow", pow),
    ("PRelu", prelu),
    ("Reciprocal", |node| Ok(1.0 / node.input(0)?)),
    ("Relu", |node| Ok(node.input(0)?.relu())),
    ("Round", |node| Ok(node.input(0)?.round())),
    ("Selu", |node| Ok(elu(node.input(0)?, node.float("alpha", 1.673_263_2)?) * node.float("gamma", 1.050_701)?)),
    ("Shrink", shrink),
    ("Sigmoid", |node| Ok(node.input(0)?.sigmoid())),
    ("Sign", |node| {
        node.input(0).map(|x| x.is_nan().select(x, x.greater(0.0).cast(x.dtype()) - x.less(0.0).cast(x.dtype())))
    }),
    ("Sin", |node| Ok(node.input(0)?.sin())),
    ("Sinh", |node| Ok(sinh(node.input(0)?))),
    ("Softplus", |node| Ok(node.input(0)?.softplus())),
    ("Softsign", |node| node.input(0).map(|x| (x / (x.abs() + 1.0)).with_slope(x, (x.abs() + 1.0).pow(-2.0)))),
    ("Sqrt", |node| node.input(0).map(idioms::square_root)),
    ("Sub", |node| operands(node).map(|(a, b)| a - b)),
    ("Sum", |node| combined(node, |a, b| a + b)),
    ("Swish", |node| Ok(node.input(0)?.swish(node.float("alpha", 1.0)?))),
    ("Tan", |node| node.input(0).map(|x| x.sin() / x.cos())),
    ("Tanh", |node| Ok(node.input(0)?.tanh())),
    ("ThresholdedRelu", |node| Ok(node.input(0)?.greater(node.float("alpha", 1.0)?).select(node.input(0)?, 0.0))),
    ("Where", |node| Ok(node.input(0)?.select(node.input(1)?, node.input(2)?))),
    ("Xor", |node| operands(node).map(|(a, b)| !a.equal(b))),
];

/// Before opset 7, `axis` says where the second operand's axes lie among the first's.
fn operands<'t>(node: &Node<'t>) -> Result<(Tensor<'t>, Tensor<'t>)> {
    let (a, b) = (node.input(0)?, node.input(1)?);
    node.ignore(if node.opset < 7 { &["broadcast"] } else { &[] });
    let axis = if node.opset < 7 { node.optional_int("axis")? } else { None };
    let after = axis
        .map(|axis| position(axis, a.rank()))
        .transpose()?
        .map_or(0, |axis| (a.rank() - axis).saturating_sub(b.rank()));
    Ok((a, b.reshape([b.sizes(), vec![1.into(); after]].concat())))
}

fn asin(x: Tensor<'_>) -> Tensor<'_> {
    let cosine = ((1.0 - x) * (1.0 + x)).sqrt();
    ((x / (cosine + 1.0)).atan() * 2.0).with_slope(x, 1.0 / cosine)
}

fn acos(x: Tensor<'_>) -> Tensor<'_> {
    (((1.0 - x) / (1.0 + x)).sqrt().atan() * 2.0).with_slope(x, -1.0 / ((1.0 - x) * (1.0 + x)).sqrt())
}

fn acosh(x: Tensor<'_>) -> Tensor<'_> {
    let [above, below] = [x + 1.0, x - 1.0].map(Tensor::sqrt);
    (((above + below) * 0.5).log() * 2.0 + LN_2).with_slope(x, 1.0 / (x * x - 1.0).sqrt())
}

fn asinh(x: Tensor<'_>) -> Tensor<'_> {
    // Dividing by the size keeps its square finite.
    let (size, scale) = (x.abs(), x.abs().maximum(1.0));
    let share = size.is_finite().select(size / scale, 1.0);
    let result = scale.log() + (share + (share.pow(2.0) + (1.0 / scale).pow(2.0)).sqrt()).log();
    let value = x.near_zero(|x| x * x, &[1.0, -1.0 / 6.0, 3.0 / 40.0], x.less(0.0).select(-result, result));
    value.with_slope(x, 1.0 / (x * x + 1.0).sqrt())
}

fn atanh(x: Tensor<'_>) -> Tensor<'_> {
    let value = x.near_zero(|x| x * x, &[1.0, 1.0 / 3.0, 1.0 / 5.0], ((1.0 + x) / (1.0 - x)).log() * 0.5);
    value.with_slope(x, 1.0 / (1.0 - x * x))
}

fn cosh(x: Tensor<'_>) -> Tensor<'_> {
    (x - LN_2).exp() + (-x - LN_2).exp()
}

fn sinh(x: Tensor<'_>) -> Tensor<'_> {
    x.near_zero(|x| x * x, &[1.0, 1.0 / 6.0, 1.0 / 120.0], (x - LN_2).exp() - (-x - LN_2).exp()).with_slope(x, cosh(x))
}

fn mish(x: Tensor<'_>) -> Tensor<'_> {
    let gate = x.softplus().tanh();
    (x * gate).with_slope(x, gate + x * x.sigmoid() * (1.0 - gate * gate))
}

fn celu<'t>(node: &Node<'t>) -> Result<Tensor<'t>> {
    let (x, alpha) = (node.input(0)?, node.float("alpha", 1.0)?);
    let power = (x / alpha).exp();
    let value = x.relu() + ((power - 1.0) * alpha).minimum(0.0);
    Ok(value.with_slope(x, x.less_equal(0.0).select(power, 1.0)))
}

fn is_infinite<'t>(node: &Node<'t>) -> Result<Tensor<'t>> {
    let bits = node.input(0)?.cast(DType::F32).map(Func::Reinterpret, &[]);
    let is = |name, value: f32| -> Result<_> {
        Ok(bits.equal(node.tracer.int(value.to_bits() as i32)).minimum(f32::from(node.flag(name, true)?)))
    };
    Ok(is("detect_positive", f32::INFINITY)?.maximum(is("detect_negative", f32::NEG_INFINITY)?))
}

/// Before opset 7, a vector of slopes has one for each channel.
fn prelu<'t>(node: &Node<'t>) -> Result<Tensor<'t>> {
    let (x, slope) = (node.input(0)?, node.input(1)?);
    let is_per_channel = node.opset < 7 && slope.rank() == 1 && slope.dim(0) > 1;
    let slope = if is_per_channel { slope.per_channel_of(x) } else { slope };
    let (value, is_left) = (x.leaky_relu(slope), x.less_equal(0.0));
    let slopes = [(x, is_left.select(slope, 1.0)), (slope, is_left.select(x, 0.0))];
    Ok(if x.dtype().is_float() { value.with_slopes(&slopes) } else { value })
}

fn shrink<'t>(node: &Node<'t>) -> Result<Tensor<'t>> {
    let (x, bias, limit) = (node.input(0)?, node.float("bias", 0.0)?, node.float("lambd", 0.5)?);
    if !x.dtype().is_float() {
        return Ok(super::integer::shrink(x, bias, limit));
    }
    Ok(x.less(-limit).select(x + bias, x.greater(limit).select(x - bias, 0.0)))
}

fn combined<'t>(node: &Node<'t>, combine: impl Fn(Tensor<'t>, Tensor<'t>) -> Tensor<'t>) -> Result<Tensor<'t>> {
    Ok(node.inputs()?.into_iter().skip(1).fold(node.input(0)?, combine))
}

/// A constant is a bound, as in PyTorch's `clamp`, unless the file says that it was a tensor there.
fn extreme<'t>(node: &Node<'t>, func: Func, a: Tensor<'t>, b: Tensor<'t>) -> Tensor<'t> {
    let of_tensors = ["maximum.default", "minimum.default", "max.other", "min.other", "clamp.Tensor"];
    // The exporter itself turns the bounds of a `clamp` into such tensors.
    let has_numbers = node.proto.call().is_some_and(|call| call.contains("%scalar_tensor"));
    match func {
        _ if b.only_number().is_some() && (has_numbers || !node.proto.stands_for(&of_tensors)) => a.map(func, &[b]),
        Func::Max => a.maximum(b),
        _ => a.minimum(b),
    }
}

fn cast<'t>(node: &Node<'t>, to: DType) -> Result<Tensor<'t>> {
    // Both concern 8-bit floats alone.
    node.ignore(&["saturate", "round_mode"]);
    Ok(node.input(0)?.cast(to))
}

fn clip<'t>(node: &Node<'t>) -> Result<Tensor<'t>> {
    let x = node.input(0)?;
    let bound = |name, position, default| -> Result<_> {
        let stated = node.optional_float(name)?.or((node.opset < 11 && x.dtype().is_float()).then_some(default));
        Ok(node.optional(position).or(stated.map(|bound| bound.beside(x))))
    };
    let raised = bound("min", 1, f32::MIN)?.map_or(x, |low| x.map(Func::Max, &[low]));
    Ok(bound("max", 2, f32::MAX)?.map_or(raised, |high| raised.map(Func::Min, &[high])))
}

pub(super) fn elu(x: Tensor<'_>, alpha: f32) -> Tensor<'_> {
    // The branch that is not taken must stay finite, or its gradient would be NaN.
    let is_positive = x.greater(0.0);
    is_positive.select(x, ((!is_positive).select(x, 0.0).exp() - 1.0) * alpha)
}

fn gelu<'t>(node: &Node<'t>) -> Result<Tensor<'t>> {
    let x = node.input(0)?;
    Ok(if node.choice("approximate", &["none", "tanh"])? == "tanh" { x.gelu_tanh() } else { x.gelu() })
}

pub(super) fn hard_sigmoid(x: Tensor<'_>, alpha: f32, beta: f32) -> Tensor<'_> {
    (x * alpha + beta).clamp(0.0, 1.0)
}

/// Without `fmod`, the result has the divisor's sign.
fn modulo<'t>(node: &Node<'t>) -> Result<Tensor<'t>> {
    let divisor = node.input(1)?;
    let rest = node.input(0)? % divisor;
    if node.flag("fmod", false)? {
        return Ok(rest);
    }
    let is_right = rest.equal(0.0).maximum(rest.less(0.0).equal(divisor.less(0.0)));
    Ok(rest + (!is_right).select(divisor, 0.0))
}

fn pow<'t>(node: &Node<'t>) -> Result<Tensor<'t>> {
    let (base, exponent) = operands(node)?;
    if base.dtype().is_float() {
        return Ok(base.pow(exponent.cast(base.dtype())));
    }
    if !exponent.dtype().is_float() {
        return Ok(super::integer::power(base, exponent));
    }
    // A float would lose an integer's last digits. Any float beyond these bounds is even, as they are.
    let (is_whole, bound) = (exponent.equal(exponent.floor()), (1 << 30) as f32);
    let exact = super::integer::power(
        base,
        is_whole.select(exponent.cast(DType::F32).clamp(-bound, bound), 0.0).cast(DType::I32),
    );
    let rough = (!is_whole).select(base.cast(DType::F32).pow(exponent.cast(DType::F32)), 0.0);
    // A large number's root may be rounded up to the next whole one.
    let near = rough.round().cast(base.dtype());
    let root = near - near.greater(base / near.maximum(1.0)).cast(base.dtype());
    Ok(is_whole.select(exact, exponent.equal(0.5).select(root, rough.cast(base.dtype()))))
}
