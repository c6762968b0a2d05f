//! Reading an image at computed coordinates.

use tenure_core::DType;
use tenure_core::shape::{strides, with};
use tenure_graph::Tensor;
use tenure_graph::ir::Reduction;

use super::Operator;
use super::nn::conv_settings;
use super::resize::cubic;
use crate::node::{Node, Result, size, sizes};

pub(super) const OPERATORS: &[(&str, Operator)] = &[
    ("AffineGrid", affine_grid),
    ("DeformConv", deform_conv),
    ("GridSample", grid_sample),
    ("MaxRoiPool", max_roi_pool),
    ("RoiAlign", roi_align),
];

/// For each point, along a last axis: the whole-numbered positions on one axis of the image that it reads, and their weights.
struct Taps<'t> {
    positions: Tensor<'t>,
    weights: Tensor<'t>,
}

impl<'t> Taps<'t> {
    fn new(coordinates: Tensor<'t>, mode: &str) -> Self {
        let (at, tracer) = (coordinates.unsqueeze(-1), coordinates.tracer());
        if mode == "nearest" {
            return Self { positions: at.round(), weights: at.full_like(1.0) };
        }
        let reach = if mode.ends_with("cubic") { 2 } else { 1 };
        let offsets = (tracer.iota(2 * reach) - tracer.int(reach - 1)).cast(at.dtype());
        let (positions, is_after) = (at.floor() + offsets, offsets.greater(0.0));
        let fraction = at - at.floor();
        let distance = is_after.select(offsets - fraction, fraction - offsets);
        let [near, far] = cubic(distance, -0.75);
        Self { positions, weights: if reach == 1 { 1.0 - distance } else { distance.greater(1.0).select(far, near) } }
    }
}

/// `[point..., tap, channel]`: each tap's weighted pixel of `x`, in the point's own image, and zero outside it.
fn terms<'t>(x: Tensor<'t>, images: Tensor<'t>, axes: Vec<Taps<'t>>) -> Tensor<'t> {
    let (shape, tracer) = (x.shape(), x.tracer());
    let mut places = images.unsqueeze(-1);
    let (mut weights, mut is_inside) = (places.full_like(1.0).cast(x.dtype()), places.full_like(0.0).equal(0.0));
    for (Taps { positions, weights: more }, &length) in axes.into_iter().zip(shape.iter().skip(2)) {
        let pairs = |old: Tensor<'t>, new: Tensor<'t>, join: fn(_, _) -> Tensor<'t>| {
            join(old.unsqueeze(-1), new.unsqueeze(-2)).flatten(-2)
        };
        let is_on_axis = positions.greater_equal(0.0).minimum(positions.less(length as f32));
        places = pairs(places * tracer.int(length), is_on_axis.select(positions, 0.0).cast(DType::I32), |a, b| a + b);
        weights = pairs(weights, more.broadcast_to(positions.shape()).cast(x.dtype()), |a, b| a * b);
        is_inside = pairs(is_inside, is_on_axis, |a, b| a.minimum(b));
    }
    let pixels = x.flatten(2).transpose(1, 2).reshape([x.ty().elements() / x.dim(1).max(1), x.dim(1)]);
    is_inside.unsqueeze(-1).select(pixels.pick(0, places) * weights.unsqueeze(-1), 0.0)
}

fn grid_sample<'t>(node: &Node<'t>) -> Result<Tensor<'t>> {
    let ((x, _, image), grid) = (node.image(0)?, node.input(1)?.cast(DType::F32));
    if grid.rank() != x.rank() || grid.dim(-1) != image.len() || grid.dim(0) != x.dim(0) {
        return Err(format!("{} is no grid for {}", grid.ty(), x.ty()).into());
    }
    let mode = node.choice("mode", &["linear", "bilinear", "nearest", "cubic", "bicubic"])?;
    let (padding, aligns) =
        (node.choice("padding_mode", &["zeros", "border", "reflection"])?, node.flag("align_corners", false)?);
    let taps = |(axis, &length): (usize, &usize)| {
        let (last, margin) = (length as f32 - 1.0, if aligns { 0.0 } else { 0.5 });
        let span = last + 2.0 * margin;
        let at = (grid.at(-1, image.len() - 1 - axis) + 1.0) * (span / 2.0) - margin;
        let taps = Taps::new(if padding == "border" { at.clamp(-2.0, last + 2.0) } else { at }, mode);
        let positions = match padding {
            "zeros" => taps.positions,
            "reflection" if span > 0.0 => span - ((taps.positions + margin).abs() % (2.0 * span) - span).abs() - margin,
            _ => taps.positions.clamp(0.0, last),
        };
        Taps { positions, ..taps }
    };
    let source = if x.dtype().is_float() { x } else { x.cast(DType::F32) };
    let sums =
        terms(source, grid.at(-1, 0).coordinates(0), image.iter().enumerate().map(taps).collect()).sum(&[-2], false);
    Ok(sums.permute(Vec::from_iter([0, x.rank() - 1].into_iter().chain(1..x.rank() - 1))).cast(x.dtype()))
}

fn affine_grid<'t>(node: &Node<'t>) -> Result<Tensor<'t>> {
    let ((theta, [batch, rank, columns]), aligns) = (node.ranked(0)?, node.flag("align_corners", false)?);
    let shape = sizes(&node.required_ints("size", 1)?)?;
    if shape.len() != rank + 2 || columns != rank + 1 {
        return Err(format!("{} does not suit the size {shape:?}", theta.ty()).into());
    }
    let column = |column: usize| theta.at(2, column).reshape([vec![batch], vec![1; rank], vec![rank]].concat());
    Ok((0..rank).fold(column(rank), |grid, axis| {
        let (length, margin) = (shape[2 + axis], if aligns { 0.0 } else { 0.5 });
        let steps = node.tracer.iota(length).reshape(with(&vec![1; rank + 1], axis, length)).cast(theta.dtype());
        grid + ((steps + margin) * (2.0 / (length as f32 - 1.0 + 2.0 * margin).max(1.0)) - 1.0)
            * column(rank - 1 - axis)
    }))
}

fn deform_conv<'t>(node: &Node<'t>) -> Result<Tensor<'t>> {
    let ((x, [batch, channels], image), (weight, [outputs, _], kernel)) = (node.image(0)?, node.image(1)?);
    let ((offsets, _, places), conv, sets) =
        (node.image(2)?, conv_settings(node, weight)?, node.count("offset_group", Some(1))?);
    let (rank, taps, points) = (image.len(), kernel.iter().product::<usize>(), places.iter().product::<usize>());
    if places.len() != rank {
        return Err(format!("{} are no offsets for {}", offsets.ty(), x.ty()).into());
    }
    node.tracer.reserve_table(&[rank, taps + points])?;
    let offsets = offsets.reshape([batch * sets, taps, rank, points]).cast(DType::F32);
    let along = |shape: &[usize], axis: usize, step: usize| {
        let (count, stride) = (shape.iter().product(), strides(shape)[axis]);
        node.tracer.ints((0..count).map(|at| (at / stride % shape[axis] * step) as i64)).cast(DType::F32)
    };
    let axis_taps = |axis: usize| {
        let regular =
            along(&kernel, axis, conv.dilations[axis]).unsqueeze(1) + along(&places, axis, conv.strides[axis]);
        Taps::new(offsets.at(2, axis) + (regular - conv.padding[axis].0 as f32), "linear")
    };
    let images = x.reshape([&[batch * sets, channels / sets], &image[..]].concat());
    let samples = terms(images, offsets.at(2, 0).coordinates(0), (0..rank).map(axis_taps).collect()).sum(&[-2], false);
    let samples = node.optional(4).map_or(samples, |mask| samples * mask.reshape([batch * sets, taps, points, 1]));
    let depth = channels / conv.groups * taps;
    let columns = samples.permute([0, 3, 1, 2]).reshape([batch, conv.groups, depth, points]);
    let y = weight
        .reshape([conv.groups, outputs / conv.groups, depth])
        .matmul(columns)
        .reshape([vec![batch, outputs], places].concat());
    Ok(node.optional(3).map_or(y, |bias| y + bias.per_channel_of(y)))
}

fn roi_align<'t>(node: &Node<'t>) -> Result<Tensor<'t>> {
    let ((x, [batch, _, height, width]), (boxes, [count, _])) = (node.ranked(0)?, node.ranked(1)?);
    let modes = if node.opset < 16 { ["output_half_pixel", "half_pixel"] } else { ["half_pixel", "output_half_pixel"] };
    let is_centred = node.choice("coordinate_transformation_mode", &modes)? == "half_pixel";
    let (takes_max, ratio) = (node.choice("mode", &["avg", "max"])? == "max", size(node.int("sampling_ratio", 0)?)?);
    let boxes = boxes.cast(DType::F32) * node.float("spatial_scale", 1.0)? - if is_centred { 0.5 } else { 0.0 };
    // [box, bin of the rows, bin of the columns, tap]
    let taps = |axis: usize, length: usize, bins: usize| {
        let [start, end] = [1 - axis, 3 - axis].map(|column| boxes.at(1, column).reshape([count, 1, 1, 1]));
        let bin = if is_centred { end - start } else { (end - start).maximum(1.0) } / bins as f32;
        // An adaptive count of samples is bounded by what a box a little larger than the image needs.
        let most = if ratio > 0 { ratio } else { (length + 2).div_ceil(bins) + 1 };
        let samples = if ratio > 0 { bin.full_like(ratio as f32) } else { bin.ceil() };
        node.tracer.require(
            samples.less_equal(most as f32),
            "a box is much larger than the image; clip it, or set sampling_ratio",
        );
        let number =
            |count: usize, axis: usize| node.tracer.iota(count).reshape(with(&[1; 4], axis, count)).cast(DType::F32);
        let sample = number(most, 3).minimum(samples - 1.0);
        let at = start + (number(bins, 1 + axis) + (sample + 0.5) / samples.maximum(1.0)) * bin;
        let counts = at.greater_equal(-1.0).minimum(at.less_equal(length as f32)).minimum(samples.greater(0.0));
        let share =
            if takes_max { samples.full_like(1.0) } else { number(most, 3).less(samples).select(1.0 / samples, 0.0) };
        let Taps { positions, weights } = Taps::new(at.clamp(0.0, length as f32 - 1.0), "linear");
        Taps {
            positions: positions.flatten(3),
            weights: (weights * counts.select(share, 0.0).unsqueeze(-1)).flatten(3),
        }
    };
    let axes = vec![
        taps(0, height, node.count("output_height", Some(1))?),
        taps(1, width, node.count("output_width", Some(1))?),
    ];
    let terms = terms(x, node.input(2)?.positions_below(batch).reshape([count, 1, 1]), axes);
    Ok(if takes_max { terms.reduce(Reduction::Max, &[3], false) } else { terms.sum(&[3], false) }.permute([0, 3, 1, 2]))
}

fn max_roi_pool<'t>(node: &Node<'t>) -> Result<Tensor<'t>> {
    let ((x, [_, _, _, _]), (boxes, [count, _])) = (node.ranked(0)?, node.ranked(1)?);
    let bins: [usize; 2] = sizes(&node.ints("pooled_shape")?.unwrap_or_default())?
        .try_into()
        .map_err(|_| "`pooled_shape` needs two sizes")?;
    let scaled = boxes.cast(DType::F32) * node.float("spatial_scale", 1.0)?;
    let corners = scaled.less(0.0).select((scaled - 0.5).ceil(), (scaled + 0.5).floor());
    // Each round pools the last axis, and swaps it with the one before.
    let pooled = [1, 0].into_iter().fold(x.gather(0, boxes.at(1, 0).cast(DType::I32)), |x, axis: usize| {
        let [start, end] = [2 - axis, 4 - axis].map(|column| corners.at(1, column).reshape([count, 1, 1, 1, 1]));
        let (bin, number) = (
            (end - start + 1.0).maximum(1.0) / bins[axis] as f32,
            node.tracer.iota(bins[axis]).unsqueeze(1).cast(DType::F32),
        );
        let at = node.tracer.iota(x.dim(3)).cast(DType::F32) - start;
        let is_inside = at.greater_equal((number * bin).floor()).minimum(at.less(((number + 1.0) * bin).ceil()));
        is_inside.select(x.unsqueeze(3), f32::NEG_INFINITY).reduce(Reduction::Max, &[4], false).transpose(2, 3)
    });
    Ok(pooled.greater(f32::NEG_INFINITY).select(pooled, 0.0))
}
