//! Arithmetic, logic, activations and casts.

use super::Operator;
use crate::Tensor;
use crate::onnx::node::{Node, Result};
use crate::onnx::tensor::dtype;
use crate::trace::Operand;

pub(super) fn find(name: &str) -> Option<Operator> {
    Some(match name {
        "Abs" => |node| Ok(node.input(0)?.abs()),
        "Add" => |node| Ok(node.input(0)? + node.input(1)?),
        "And" => |node| Ok(node.input(0)?.minimum(node.input(1)?)),
        "Cast" => |node| cast(node, dtype(node.int("to", 0)?)?),
        "CastLike" => |node| cast(node, node.input(1)?.dtype()),
        "Ceil" => |node| Ok(node.input(0)?.ceil()),
        "Clip" => clip,
        "Cos" => |node| Ok(node.input(0)?.cos()),
        "Div" => |node| Ok(node.input(0)? / node.input(1)?),
        "Dropout" => dropout,
        "Elu" => |node| Ok(elu(node.input(0)?, node.float("alpha", 1.0)?)),
        "Equal" => |node| Ok(node.input(0)?.equal(node.input(1)?)),
        "Erf" => |node| Ok(node.input(0)?.erf()),
        "Exp" => |node| Ok(node.input(0)?.exp()),
        "Floor" => |node| Ok(node.input(0)?.floor()),
        "Gelu" => gelu,
        "Greater" => |node| Ok(node.input(0)?.greater(node.input(1)?)),
        "GreaterOrEqual" => |node| Ok(node.input(0)?.greater_equal(node.input(1)?)),
        "HardSigmoid" => |node| Ok(hard_sigmoid(node.input(0)?, node.float("alpha", 0.2)?, node.float("beta", 0.5)?)),
        "HardSwish" => |node| Ok(node.input(0)? * hard_sigmoid(node.input(0)?, 1.0 / 6.0, 0.5)),
        "Identity" => |node| node.input(0),
        "LeakyRelu" => |node| Ok(node.input(0)?.leaky_relu(node.float("alpha", 0.01)?)),
        "Less" => |node| Ok(node.input(0)?.less(node.input(1)?)),
        "LessOrEqual" => |node| Ok(node.input(0)?.less_equal(node.input(1)?)),
        "Log" => |node| Ok(node.input(0)?.log()),
        "Max" => |node| combined(node, Tensor::maximum),
        "Mean" => |node| Ok(combined(node, |a, b| a + b)? / node.inputs()?.len() as f32),
        "Min" => |node| combined(node, Tensor::minimum),
        "Mish" => |node| Ok(node.input(0)? * node.input(0)?.softplus().tanh()),
        "Mod" => modulo,
        "Mul" => |node| Ok(node.input(0)? * node.input(1)?),
        "Neg" => |node| Ok(-node.input(0)?),
        "Not" => |node| Ok(!node.input(0)?),
        "Or" => |node| Ok(node.input(0)?.maximum(node.input(1)?)),
        "Pow" => pow,
        "PRelu" => |node| Ok(node.input(0)?.leaky_relu(node.input(1)?)),
        "Reciprocal" => |node| Ok(1.0 / node.input(0)?),
        "Relu" => |node| Ok(node.input(0)?.relu()),
        "Round" => |node| Ok(node.input(0)?.round()),
        "Selu" => |node| Ok(elu(node.input(0)?, node.float("alpha", 1.673_263_2)?) * node.float("gamma", 1.050_701)?),
        "Sigmoid" => |node| Ok(node.input(0)?.sigmoid()),
        "Sin" => |node| Ok(node.input(0)?.sin()),
        "Softplus" => |node| Ok(node.input(0)?.softplus()),
        "Softsign" => |node| Ok(node.input(0)? / (node.input(0)?.abs() + 1.0)),
        "Sqrt" => |node| Ok(node.input(0)?.sqrt()),
        "Sub" => |node| Ok(node.input(0)? - node.input(1)?),
        "Sum" => |node| combined(node, |a, b| a + b),
        "Tanh" => |node| Ok(node.input(0)?.tanh()),
        "Where" => |node| Ok(node.input(0)?.select(node.input(1)?, node.input(2)?)),
        "Xor" => |node| Ok(!node.input(0)?.equal(node.input(1)?)),
        _ => return None,
    })
}

fn combined<'t>(node: &Node<'t>, combine: impl Fn(Tensor<'t>, Tensor<'t>) -> Tensor<'t>) -> Result<Tensor<'t>> {
    Ok(node.inputs()?.into_iter().skip(1).fold(node.input(0)?, combine))
}

fn cast<'t>(node: &Node<'t>, to: crate::DType) -> Result<Tensor<'t>> {
    // Both concern 8-bit floats alone.
    node.ignore(&["saturate", "round_mode"]);
    Ok(node.input(0)?.cast(to))
}

fn clip<'t>(node: &Node<'t>) -> Result<Tensor<'t>> {
    let x = node.input(0)?;
    let bound = |name, position| -> Result<_> {
        Ok(node.optional_float(name)?.map(|bound| bound.beside(x)).or(node.optional(position)))
    };
    let raised = bound("min", 1)?.map_or(x, |low| x.maximum(low));
    Ok(bound("max", 2)?.map_or(raised, |high| raised.minimum(high)))
}

fn dropout<'t>(node: &Node<'t>) -> Result<Tensor<'t>> {
    node.ignore(&["ratio", "seed"]);
    if node.known(2)?.is_some_and(|training| training.scalars().any(|flag| flag.to_f64() != 0.0)) {
        return Err("training mode is not supported; export the model after model.eval()".into());
    }
    let x = node.input(0)?;
    let kept = node.tracer.scalar(if node.opset < 10 { x.dtype() } else { crate::DType::Bool }, crate::Scalar::Int(1));
    node.also_give([kept.broadcast_to(x.shape())]);
    Ok(x)
}

fn elu(x: Tensor<'_>, alpha: f32) -> Tensor<'_> {
    // The branch that is not taken must stay finite, or its gradient would be NaN.
    let is_positive = x.greater(0.0);
    is_positive.select(x, ((!is_positive).select(x, 0.0).exp() - 1.0) * alpha)
}

fn gelu<'t>(node: &Node<'t>) -> Result<Tensor<'t>> {
    let x = node.input(0)?;
    Ok(if node.choice("approximate", &["none", "tanh"])? == "tanh" { x.gelu_tanh() } else { x.gelu() })
}

fn hard_sigmoid(x: Tensor<'_>, alpha: f32, beta: f32) -> Tensor<'_> {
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
    Ok(is_right.select(rest, rest + divisor))
}

fn pow<'t>(node: &Node<'t>) -> Result<Tensor<'t>> {
    let (base, exponent) = (node.input(0)?, node.input(1)?);
    if exponent.dtype().is_float() && !base.dtype().is_float() {
        return Err(format!("a float power of {} is not supported; cast the base to a float", base.dtype()).into());
    }
    Ok(base.pow(exponent.cast(base.dtype())))
}
