//! Quantised operators. Integer products run on the float kernels, in blocks short enough to be exact.

use tenure_core::DType;
use tenure_core::shape::with;
use tenure_graph::Tensor;
use tenure_graph::ir::Reduction;

use super::Operator;
use super::nn::conv_settings;
use crate::node::{Node, Result, size};

pub(super) const OPERATORS: &[(&str, Operator)] = &[
    ("ConvInteger", |node| conv(node, [0, 2], [1, 3])),
    ("DequantizeLinear", dequantize),
    ("DynamicQuantizeLinear", quantize_dynamically),
    ("MatMulInteger", |node| matmul(node, [0, 2], [1, 3])),
    ("QLinearConv", |node| {
        let sums = conv(node, [0, 2], [3, 5])?;
        let sums = node.optional(8).map_or(sums, |bias| sums + bias.per_channel_of(sums));
        requantized(node, sums, node.input(1)?, along(node.input(4)?, sums, 1))
    }),
    ("QLinearMatMul", |node| {
        let sums = matmul(node, [0, 2], [3, 5])?;
        requantized(node, sums, along(node.input(1)?, sums, sums.rank().saturating_sub(2)), node.input(4)?)
    }),
    ("QuantizeLinear", quantize),
];

/// So many products of two differences of bytes have a sum that `f32` holds exactly.
const EXACT_TERMS: usize = 256;

/// Whole numbers, brought into the range of an integer type.
pub(super) fn saturated(x: Tensor<'_>, dtype: DType) -> Tensor<'_> {
    let [low, high] = [Reduction::Max, Reduction::Min].map(|kind| kind.identity(dtype).to_f64() as f32);
    x.clamp(low, high).cast(dtype)
}

/// A vector, shaped to broadcast along `axis` of `x`. Anything else stays as it is.
fn along<'t>(values: Tensor<'t>, x: Tensor<'t>, axis: usize) -> Tensor<'t> {
    match values.shape()[..] {
        [1] => values.reshape([]),
        [count] if axis < x.rank() => values.reshape(with(&vec![1; x.rank()], axis, count)),
        _ => values,
    }
}

/// The scale and the zero point in `f32`: for the tensor, along an axis, or for blocks along an axis.
fn parameters<'t>(node: &Node<'t>) -> Result<[Tensor<'t>; 2]> {
    let (x, scale, block) = (node.input(0)?, node.input(1)?, size(node.int("block_size", 0)?)?);
    let axis = if scale.ty().elements() == 1 { node.int("axis", 1).map(|_| 0)? } else { node.axis(1, x.rank())? };
    let spread = |values: Tensor<'t>| match values.cast(DType::F32) {
        values if block > 0 && values.ty().elements() > 1 => {
            values.gather(axis as isize, node.tracer.ints((0..x.dim(axis as isize)).map(|at| (at / block) as i64)))
        }
        values => along(values, x, axis),
    };
    Ok([spread(scale), spread(node.optional(2).unwrap_or(node.tracer.int(0)))])
}

fn quantize<'t>(node: &Node<'t>) -> Result<Tensor<'t>> {
    // It concerns 8-bit floats alone.
    node.ignore(&["saturate"]);
    let precision = node.dtype("precision", if node.opset < 23 { DType::F32 } else { node.input(1)?.dtype() })?;
    let rounded = |x: Tensor<'t>| if precision.is_float() { x.cast(precision) } else { x }.cast(DType::F32);
    let ([scale, zero], dtype) =
        (parameters(node)?, node.dtype("output_dtype", node.optional(2).map_or(DType::U8, Tensor::dtype))?);
    Ok(saturated(rounded(rounded(node.input(0)?) / rounded(scale)).round() + zero, dtype))
}

fn dequantize<'t>(node: &Node<'t>) -> Result<Tensor<'t>> {
    let [scale, zero] = parameters(node)?;
    Ok(((node.input(0)?.cast(DType::F32) - zero) * scale).cast(node.dtype("output_dtype", node.input(1)?.dtype())?))
}

fn quantize_dynamically<'t>(node: &Node<'t>) -> Result<Tensor<'t>> {
    let x = node.input(0)?;
    let axes = Vec::from_iter(0..x.rank() as isize);
    let (low, high) = (x.min_over(&axes, false).minimum(0.0), x.max_over(&axes, false).maximum(0.0));
    let scale = high.greater(low).select((high - low) / 255.0, 1.0);
    let zero = (-low / scale).clamp(0.0, 255.0).round();
    node.also_give([scale, zero.cast(DType::U8)]);
    Ok(saturated((x / scale).round() + zero, DType::U8))
}

/// An input less its zero point, which may vary along `axis`.
fn centred<'t>(node: &Node<'t>, [input, zero]: [usize; 2], axis: impl Fn(usize) -> usize) -> Result<Tensor<'t>> {
    let x = node.input(input)?.cast(DType::F32);
    Ok(node.optional(zero).map_or(x, |zero| x - along(zero.cast(DType::F32), x, axis(x.rank()))))
}

/// The `i32` sum of what `product` gives for each block of `depth`, by its start and length.
fn in_blocks<'t>(depth: usize, block: usize, product: impl Fn(usize, usize) -> Tensor<'t>) -> Tensor<'t> {
    let part = |start: usize| product(start, block.min(depth - start)).cast(DType::I32);
    (block..depth).step_by(block).fold(part(0), |sum, start| sum + part(start))
}

fn matmul<'t>(node: &Node<'t>, left: [usize; 2], right: [usize; 2]) -> Result<Tensor<'t>> {
    let (a, b) =
        (centred(node, left, |rank| rank.saturating_sub(2))?, centred(node, right, |rank| rank.saturating_sub(1))?);
    let depth_axis = if b.rank() == 1 { -1 } else { -2 };
    if a.dim(-1) != b.dim(depth_axis) {
        return Ok(a.matmul(b));
    }
    Ok(in_blocks(a.dim(-1), EXACT_TERMS, |start, length| {
        a.narrow(-1, start, length).matmul(b.narrow(depth_axis, start, length))
    }))
}

fn conv<'t>(node: &Node<'t>, image: [usize; 2], filters: [usize; 2]) -> Result<Tensor<'t>> {
    let (x, weight) = (centred(node, image, |_| 1)?, centred(node, filters, |_| 0)?);
    let (settings, shape, depth) = (conv_settings(node, weight)?, node.image(image[0])?.0.shape(), weight.dim(1));
    let block = EXACT_TERMS / weight.shape().iter().skip(2).product::<usize>();
    if block == 0 {
        return Err(format!(
            "a window of more than {EXACT_TERMS} elements cannot be summed exactly; export it in floats"
        )
        .into());
    }
    let grouped = x.reshape([&[shape[0], settings.groups, depth], &shape[2..]].concat());
    Ok(in_blocks(depth, block, |start, length| {
        let seen = grouped.narrow(2, start, length).reshape(with(&shape, 1, settings.groups * length));
        seen.conv(weight.narrow(1, start, length), settings.clone())
    }))
}

fn requantized<'t>(node: &Node<'t>, sums: Tensor<'t>, left: Tensor<'t>, right: Tensor<'t>) -> Result<Tensor<'t>> {
    let zero = node.input(7)?;
    let [sums, left, right, scale, offset] = [sums, left, right, node.input(6)?, zero].map(|x| x.cast(DType::F32));
    Ok(saturated((sums * (left * right / scale)).round() + offset, zero.dtype()))
}
