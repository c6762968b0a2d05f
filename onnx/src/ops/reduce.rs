//! Reductions, and what is normalised by one.

use tenure_core::{DType, Size};
use tenure_graph::Tensor;
use tenure_graph::ir::Reduction;

use super::Operator;
use super::shape::as_matrix;
use crate::node::{Node, Result, checked};

pub(super) const OPERATORS: &[(&str, Operator)] = &[
    ("ArgMax", |node| arg_extreme(node, Tensor::arg_max)),
    ("ArgMin", |node| arg_extreme(node, Tensor::arg_min)),
    ("CumProd", |node| cumulative(node, Reduction::Product)),
    ("CumSum", |node| cumulative(node, Reduction::Sum)),
    ("GlobalAveragePool", |node| Ok(node.input(0)?.mean(&axes_from(2, node.input(0)?), true))),
    ("GlobalMaxPool", |node| Ok(node.input(0)?.reduce(Reduction::Max, &axes_from(2, node.input(0)?), true))),
    ("GroupNormalization", group_norm),
    ("Hardmax", |node| softmax(node, |x, axis| x.coordinates(axis).equal(x.arg_max(axis, false)).cast(x.dtype()))),
    ("InstanceNormalization", instance_norm),
    ("LayerNormalization", layer_norm),
    ("LogSoftmax", |node| softmax(node, Tensor::log_softmax)),
    ("LpNormalization", lp_norm),
    ("LRN", local_response_norm),
    ("MeanVarianceNormalization", mean_variance_norm),
    ("ReduceL1", |node| reduce(node, |x, axes, keep| x.abs().sum(axes, keep))),
    ("ReduceL2", |node| reduce(node, |x, axes, keep| in_floats(x, |x| root((x * x).sum(axes, keep))))),
    ("ReduceLogSum", |node| reduce(node, |x, axes, keep| in_floats(x, |x| x.sum(axes, keep).log()))),
    ("ReduceLogSumExp", |node| reduce(node, |x, axes, keep| in_floats(x, |x| log_sum_exp(x, axes).sum(axes, keep)))),
    ("ReduceMax", |node| extreme(node, Reduction::Max)),
    ("ReduceMean", |node| reduce(node, Tensor::mean)),
    ("ReduceMin", |node| extreme(node, Reduction::Min)),
    ("ReduceProd", |node| reduce(node, |x, axes, keep| x.reduce(Reduction::Product, axes, keep))),
    ("ReduceSum", |node| reduce(node, Tensor::sum)),
    ("ReduceSumSquare", |node| reduce(node, |x, axes, keep| (x * x).sum(axes, keep))),
    ("RMSNormalization", rms_norm),
    ("Softmax", |node| softmax(node, Tensor::softmax)),
    ("TopK", top_k),
];

/// With a gradient of zero at zero, as PyTorch's norms have.
pub(super) fn root(x: Tensor<'_>) -> Tensor<'_> {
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

/// Elements that tie share the gradient, as in PyTorch's `amax`. In its `max` along an axis the first takes all, which
/// front ends ask for with an attribute that ONNX lacks.
fn extreme<'t>(node: &Node<'t>, kind: Reduction) -> Result<Tensor<'t>> {
    let first_takes_all = node.flag("first_takes_all", false)? || node.proto.stands_for(&["max.dim", "min.dim"]);
    reduce(
        node,
        |x, axes, keep| if first_takes_all { x.reduce(kind, axes, keep) } else { x.extreme_over(kind, axes, keep) },
    )
}

/// Before opset 13, all axes from `axis` on count as one.
fn softmax<'t>(node: &Node<'t>, along: impl Fn(Tensor<'t>, isize) -> Tensor<'t>) -> Result<Tensor<'t>> {
    let x = node.input(0)?;
    let axis = node.int("axis", if node.opset < 13 { 1 } else { -1 })?;
    // Along the last axis alone it keeps its shape, by which attention is known.
    if node.opset < 13 && axis != -1 && axis + 1 != x.rank() as i64 {
        return Ok(along(as_matrix(x, axis)?, 1).reshape(x.sizes()));
    }
    Ok(along(x, axis as isize))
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
    node.also_give([mean, inverse_deviation].map(|statistic| statistic.cast(DType::F32)));
    let scaled = x.standardize(&axes, epsilon) * node.input(1)?;
    Ok(node.optional(2).map_or(scaled, |bias| scaled + bias))
}

fn group_norm<'t>(node: &Node<'t>) -> Result<Tensor<'t>> {
    node.ignore(&["stash_type"]);
    let (x, groups) = (node.input(0)?, node.count("num_groups", None)?);
    let (channels, places) = (x.dim(1), x.sizes().iter().skip(2).product::<Size>());
    let grouped = x.reshape(vec![x.size(0), groups.into(), places * (channels / groups)]);
    let standard = grouped.standardize(&[2], node.float("epsilon", 1e-5)?);
    // Before opset 21, there is one scale for each group.
    let y = if node.input(1)?.dim(0) == channels { standard.reshape(x.sizes()) } else { standard };
    Ok((y * node.input(1)?.per_channel_of(y) + node.input(2)?.per_channel_of(y)).reshape(x.sizes()))
}

fn rms_norm<'t>(node: &Node<'t>) -> Result<Tensor<'t>> {
    node.ignore(&["stash_type"]);
    let (x, scale) = (node.input(0)?, node.input(1)?);
    let mean_square = (x * x).mean(&axes_from(node.axis(-1, x.rank())?, x), true);
    Ok((x / (mean_square + node.float("epsilon", 1e-5)?).sqrt()).cast(scale.dtype()) * scale)
}

fn lp_norm<'t>(node: &Node<'t>) -> Result<Tensor<'t>> {
    let (x, axes) = (node.input(0)?, [node.int("axis", -1)? as isize]);
    let norm = match node.int("p", 2)? {
        1 => x.abs().sum(&axes, true),
        2 => root((x * x).sum(&axes, true)),
        other => return Err(format!("p is 1 or 2, not {other}").into()),
    };
    Ok(x / (!norm.equal(0.0)).select(norm, 1.0))
}

fn local_response_norm<'t>(node: &Node<'t>) -> Result<Tensor<'t>> {
    let (x, size) = (node.input(0)?, node.count("size", None)?);
    let mean_square = (x * x).pad_axis(1, (size - 1) / 2, size / 2).unfold(1, size, 1, 1).mean(&[-1], false);
    Ok(x / (mean_square * node.float("alpha", 1e-4)? + node.float("bias", 1.0)?).pow(node.float("beta", 0.75)?))
}

fn mean_variance_norm<'t>(node: &Node<'t>) -> Result<Tensor<'t>> {
    let axes = Vec::from_iter(node.ints("axes")?.unwrap_or(vec![0, 2, 3]).into_iter().map(|axis| axis as isize));
    let centred = node.input(0)? - node.input(0)?.mean(&axes, true);
    Ok(centred / (root((centred * centred).mean(&axes, true)) + 1e-9))
}

fn in_floats<'t>(x: Tensor<'t>, function: impl FnOnce(Tensor<'t>) -> Tensor<'t>) -> Tensor<'t> {
    if x.dtype().is_float() { function(x) } else { function(x.cast(DType::F32)).cast(x.dtype()) }
}

/// The reduced axes stay.
fn log_sum_exp<'t>(x: Tensor<'t>, axes: &[isize]) -> Tensor<'t> {
    let greatest = x.softmax_shift(axes);
    let is_finite = greatest.is_finite();
    is_finite.select(is_finite.select(x - greatest, 0.0).exp().sum(axes, true).log() + greatest, greatest)
}

fn arg_extreme<'t>(node: &Node<'t>, find: fn(Tensor<'t>, isize, bool) -> Tensor<'t>) -> Result<Tensor<'t>> {
    let (x, axis) = (node.input(0)?, node.int("axis", 0)? as isize);
    let position = find(x, axis, node.flag("select_last_index", false)?);
    Ok(position.sum(&[axis], node.flag("keepdims", true)?).cast(DType::I64))
}

fn cumulative<'t>(node: &Node<'t>, kind: Reduction) -> Result<Tensor<'t>> {
    let (x, axis) = (node.input(0)?, node.known_number(1)?.ok_or("the axis is missing")? as isize);
    let (length, is_reversed) = (x.size(axis), node.flag("reverse", false)?);
    let flipped =
        |x: Tensor<'t>| if is_reversed { x.slice(axis, node.tracer.most(&length - 1, 0), &length, -1) } else { x };
    Ok(flipped(flipped(x).shifted(axis, node.flag("exclusive", false)?.into(), kind).cumulative(kind, axis)))
}

fn top_k<'t>(node: &Node<'t>) -> Result<Tensor<'t>> {
    // The result is sorted either way.
    node.ignore(&["sorted"]);
    let count = match node.optional_int("k")? {
        Some(count) => vec![count.into()],
        None => node.required_sizes("k", 1)?,
    };
    let (values, positions) = node.input(0)?.top_k(
        checked(count)?.pop().ok_or("`k` is missing")?,
        node.int("axis", -1)? as isize,
        node.flag("largest", true)?,
    );
    node.also_give([positions.cast(DType::I64)]);
    Ok(values)
}
