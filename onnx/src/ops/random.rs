//! Random tensors. They are new in each run, and follow ONNX's distributions but no other runtime's numbers.

use std::f32::consts::TAU;

use tenure_core::{DType, Scalar, Size};
use tenure_graph::Tensor;
use tenure_graph::ir::Reduction;

use super::Operator;
use crate::node::{Node, Result, sizes};

pub(super) const OPERATORS: &[(&str, Operator)] = &[
    ("Bernoulli", |node| typed(node, unit(node, node.input(0)?.sizes())?.less(node.input(0)?.cast(DType::F32)))),
    ("Dropout", dropout),
    ("Multinomial", multinomial),
    ("RandomNormal", normal),
    ("RandomNormalLike", normal),
    ("RandomUniform", uniform),
    ("RandomUniformLike", uniform),
];

fn unit<'t>(node: &Node<'t>, shape: Vec<Size>) -> Result<Tensor<'t>> {
    Ok(node.tracer.uniform(shape, node.float("seed", 0.0)?.to_bits().into()))
}

fn shape(node: &Node<'_>) -> Result<Vec<Size>> {
    node.ints("shape")?.map_or_else(|| Ok(node.input(0)?.sizes()), |shape| Ok(Size::all(&sizes(&shape)?)))
}

fn typed<'t>(node: &Node<'t>, x: Tensor<'t>) -> Result<Tensor<'t>> {
    Ok(x.cast(node.dtype("dtype", node.optional(0).map_or(DType::F32, Tensor::dtype))?))
}

fn uniform<'t>(node: &Node<'t>) -> Result<Tensor<'t>> {
    let (low, high) = (node.float("low", 0.0)?, node.float("high", 1.0)?);
    typed(node, unit(node, shape(node)?)? * (high - low) + low)
}

/// By the transform of Box and Muller.
fn normal<'t>(node: &Node<'t>) -> Result<Tensor<'t>> {
    let (radius, angle) =
        (((1.0 - unit(node, shape(node)?)?).log() * -2.0).relu().sqrt(), unit(node, shape(node)?)? * TAU);
    typed(node, radius * angle.cos() * node.float("scale", 1.0)? + node.float("mean", 0.0)?)
}

fn multinomial<'t>(node: &Node<'t>) -> Result<Tensor<'t>> {
    let (scores, [batch, _]) = node.sized(0)?;
    let classes = scores.dim(1);
    let bounds = scores.cast(DType::F32).softmax(1).cumulative(Reduction::Sum, 1).unsqueeze(1);
    let draws = unit(node, vec![batch, node.count("sample_size", Some(1))?.into(), 1.into()])?
        * bounds.narrow(2, classes.saturating_sub(1), 1);
    let passed = bounds.narrow(2, 0, classes.saturating_sub(1)).less_equal(draws).cast(DType::I32).sum(&[2], false);
    Ok(passed.cast(node.dtype("dtype", DType::I32)?))
}

fn dropout<'t>(node: &Node<'t>) -> Result<Tensor<'t>> {
    let (x, seed, ratio) = (node.input(0)?, node.int("seed", 0)?, node.float("ratio", 0.5)?);
    let is_training = match node.opset {
        ..7 => !node.flag("is_test", false)?,
        _ => node.known_number(2)?.is_some_and(|flag| flag != 0.0),
    };
    if !is_training {
        node.also_give([node
            .tracer
            .scalar(if node.opset < 10 { x.dtype() } else { DType::Bool }, Scalar::Int(1))
            .broadcast_to(x.sizes())]);
        return Ok(x);
    }
    let ratio = node.optional(1).unwrap_or(node.tracer.scalar(DType::F32, Scalar::Float(ratio)));
    let is_kept = node.tracer.uniform(x.sizes(), seed as u64).greater_equal(ratio.cast(DType::F32));
    node.also_give([if node.opset < 10 { is_kept.cast(x.dtype()) } else { is_kept }]);
    Ok(is_kept.select(x / (1.0 - ratio).cast(x.dtype()), 0.0))
}
