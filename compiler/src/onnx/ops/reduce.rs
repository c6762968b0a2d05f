//! Reductions, and what is normalised by one.

use super::Operator;
use super::shape::as_matrix;
use crate::Tensor;
use crate::ir::Reduction;
use crate::onnx::node::{Node, Result};

pub(super) fn find(name: &str) -> Option<Operator> {
    Some(match name {
        "GlobalAveragePool" => |node| Ok(node.input(0)?.mean(&axes_from(2, node.input(0)?), true)),
        "GlobalMaxPool" => |node| Ok(node.input(0)?.max_over(&axes_from(2, node.input(0)?), true)),
        "InstanceNormalization" => instance_norm,
        "LayerNormalization" => layer_norm,
        "LogSoftmax" => |node| softmax(node, Tensor::log_softmax),
        "ReduceL1" => |node| reduce(node, |x, axes, keep| x.abs().sum(axes, keep)),
        "ReduceL2" => |node| reduce(node, |x, axes, keep| root((x * x).sum(axes, keep))),
        "ReduceMax" => |node| reduce(node, Tensor::max_over),
        "ReduceMean" => |node| reduce(node, Tensor::mean),
        "ReduceMin" => |node| reduce(node, Tensor::min_over),
        "ReduceProd" => |node| reduce(node, |x, axes, keep| x.reduce(Reduction::Product, axes, keep)),
        "ReduceSum" => |node| reduce(node, Tensor::sum),
        "ReduceSumSquare" => |node| reduce(node, |x, axes, keep| (x * x).sum(axes, keep)),
        "Softmax" => |node| softmax(node, Tensor::softmax),
        _ => return None,
    })
}

/// With a gradient of zero at zero, as PyTorch's norms have.
fn root(x: Tensor<'_>) -> Tensor<'_> {
    let is_other = !x.equal(0.0);
    is_other.select(is_other.select(x, 1.0).sqrt(), 0.0)
}

fn axes_from(first: usize, x: Tensor<'_>) -> Vec<isize> {
    (first as isize..x.rank() as isize).collect()
}

fn reduce<'t>(node: &Node<'t>, reduction: impl Fn(Tensor<'t>, &[isize], bool) -> Tensor<'t>) -> Result<Tensor<'t>> {
    let (x, axes) = (node.input(0)?, node.ints_or_input("axes", 1)?.unwrap_or_default());
    let takes_all = !node.flag("noop_with_empty_axes", false)? && axes.is_empty();
    let axes = if takes_all { axes_from(0, x) } else { axes.into_iter().map(|axis| axis as isize).collect() };
    Ok(reduction(x, &axes, node.flag("keepdims", true)?))
}

/// Before opset 13, all axes from `axis` on count as one.
fn softmax<'t>(node: &Node<'t>, along: impl Fn(Tensor<'t>, isize) -> Tensor<'t>) -> Result<Tensor<'t>> {
    let x = node.input(0)?;
    if node.opset < 13 {
        return Ok(along(as_matrix(x, node.int("axis", 1)?)?, 1).reshape(x.shape()));
    }
    Ok(along(x, node.int("axis", -1)? as isize))
}

fn instance_norm<'t>(node: &Node<'t>) -> Result<Tensor<'t>> {
    let x = node.input(0)?;
    let standard = x.standardize(&axes_from(2, x), node.float("epsilon", 1e-5)?);
    Ok(standard * node.input(1)?.per_channel_of(x) + node.input(2)?.per_channel_of(x))
}

fn layer_norm<'t>(node: &Node<'t>) -> Result<Tensor<'t>> {
    node.ignore(&["stash_type"]);
    let (x, epsilon) = (node.input(0)?, node.float("epsilon", 1e-5)?);
    let axes = axes_from(node.axis(-1, x.rank())?, x);
    let mean = x.mean(&axes, true);
    let inverse_deviation = 1.0 / ((x - mean).pow(2.0).mean(&axes, true) + epsilon).sqrt();
    node.also_give([mean, inverse_deviation].map(|statistic| statistic.cast(crate::DType::F32)));
    let scaled = x.standardize(&axes, epsilon) * node.input(1)?;
    Ok(node.optional(2).map_or(scaled, |bias| scaled + bias))
}
