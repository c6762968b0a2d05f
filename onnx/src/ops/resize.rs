//! Resizing, one axis at a time, as gathers at positions that are known at compile time.

use std::ops::{Add, Mul};

use tenure_core::{Array, DType, Type};
use tenure_graph::Tensor;

use super::Operator;
use crate::node::{Node, Result, positions, size, steps};

pub(super) const OPERATORS: &[(&str, Operator)] = &[("Resize", resize), ("Upsample", resize)];

struct Axis {
    position: usize,
    from: usize,
    to: usize,
    /// Where the node gives one; `to` is `from` times it, rounded down.
    scale: Option<f32>,
    /// The shares of the input at which a crop starts and ends.
    crop: [f64; 2],
}

impl Axis {
    /// Where in the input the output's element `at` lies.
    fn source(&self, at: usize, mode: &str) -> f64 {
        let (at, from, to) = (at as f64, self.from as f64, self.to as f64);
        // A scale such as 0.6 is inexact, and only a division in f32 finds the whole numbers that its author meant.
        let unscaled = |at: f64| self.scale.map_or(at * from / to, |scale| (at as f32 / scale).into());
        let exact_length = self.scale.map_or(to, |scale| from * f64::from(scale));
        match mode {
            "asymmetric" => unscaled(at),
            "align_corners" | "pytorch_half_pixel" if self.to == 1 => 0.0,
            // The corners of the rounded size, as in PyTorch; ONNX's reference takes those of the exact one.
            "align_corners" => at * (from - 1.0) / (to - 1.0),
            "tf_half_pixel_for_nn" => unscaled(at + 0.5),
            "tf_crop_and_resize" => {
                let share = if self.to == 1 { 0.5 } else { at / (to - 1.0) };
                (self.crop[0] + share * (self.crop[1] - self.crop[0])) * (from - 1.0)
            }
            "half_pixel_symmetric" => from / 2.0 * (1.0 - to / exact_length) + unscaled(at + 0.5) - 0.5,
            _ => unscaled(at + 0.5) - 0.5,
        }
    }
}

/// The cubic convolution kernel of Keys, whose slope at 1 is `a`, for distances of at most 1 and from 1 to 2.
pub(super) fn cubic<T: Copy + Add<f32, Output = T> + Mul<f32, Output = T> + Mul<Output = T>>(
    distance: T,
    a: f32,
) -> [T; 2] {
    let near = (distance * (a + 2.0) + -(a + 3.0)) * distance * distance + 1.0;
    [near, (((distance + -5.0) * distance + 8.0) * distance + -4.0) * a]
}

pub(super) struct Filter {
    pub mode: &'static str,
    pub rounding: &'static str,
    pub cubic_slope: f32,
    antialiases: bool,
    excludes_outside: bool,
}

impl Filter {
    /// What distances are multiplied by.
    fn shrink(&self, axis: &Axis) -> f64 {
        let scale = axis.scale.map_or(axis.to as f64 / axis.from as f64, f64::from);
        if self.antialiases && axis.to > 0 { scale.min(1.0) } else { 1.0 }
    }

    /// How many positions an element reads on each side.
    fn reach(&self, axis: &Axis) -> usize {
        match self.mode {
            "nearest" => 1,
            mode => (if mode == "linear" { 1.0 } else { 2.0 } / self.shrink(axis)).ceil() as usize,
        }
    }

    /// The positions that an element at `source` reads, with their weights. There are equally many for every element.
    fn taps(&self, axis: &Axis, source: f64) -> Vec<(i64, f32)> {
        let clamped = |position: f64| position.clamp(0.0, axis.from.saturating_sub(1) as f64) as i64;
        if self.mode == "nearest" {
            let position = match self.rounding {
                "floor" => source.floor(),
                "ceil" => source.ceil(),
                "round_prefer_ceil" => (source + 0.5).floor(),
                _ => (source - 0.5).ceil(),
            };
            return vec![(clamped(position), 1.0)];
        }
        let (shrink, reach) = (self.shrink(axis), self.reach(axis) as i64);
        let tap = |offset: i64| {
            let position = source.floor() + offset as f64;
            let weight = match ((position - source).abs() * shrink) as f32 {
                _ if self.excludes_outside && clamped(position) as f64 != position => 0.0,
                distance if self.mode == "linear" => (1.0 - distance).max(0.0),
                distance if distance < 2.0 => cubic(distance, self.cubic_slope)[usize::from(distance > 1.0)],
                _ => 0.0,
            };
            // An infinite neighbour must not turn a weight of zero into NaN.
            (clamped(if weight == 0.0 { source.round() } else { position }), weight)
        };
        let taps = Vec::from_iter((1 - reach..=reach).map(tap));
        let total: f32 = taps.iter().map(|tap| tap.1).sum();
        taps.into_iter().map(|(position, weight)| (position, if total == 0.0 { 0.0 } else { weight / total })).collect()
    }
}

/// How a position of the result maps to the source, and how `nearest` rounds that.
fn conventions(node: &Node<'_>) -> Result<(&'static str, &'static str)> {
    Ok(if node.opset < 11 {
        ("asymmetric", "floor")
    } else {
        let transforms = [
            "half_pixel",
            "half_pixel_symmetric",
            "pytorch_half_pixel",
            "align_corners",
            "asymmetric",
            "tf_half_pixel_for_nn",
            "tf_crop_and_resize",
        ];
        let roundings = ["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"];
        (node.choice("coordinate_transformation_mode", &transforms)?, node.choice("nearest_mode", &roundings)?)
    })
}

fn resize<'t>(node: &Node<'t>) -> Result<Tensor<'t>> {
    let (transform, rounding) = conventions(node)?;

    let filter = Filter {
        mode: node.choice("mode", &["nearest", "linear", "cubic"])?,
        rounding,
        cubic_slope: node.float("cubic_coeff_a", -0.75)?,
        antialiases: node.flag("antialias", false)?,
        excludes_outside: node.flag("exclude_outside", false)?,
    };
    let (input, crops, outside) =
        (node.input(0)?, transform == "tf_crop_and_resize", node.float("extrapolation_value", 0.0)?);
    if !(filter.antialiases || filter.excludes_outside)
        && let Some(resized) = super::resize_varying::resize(node, transform, &filter)?
    {
        return Ok(resized);
    }
    let is_rounded = filter.mode != "nearest" && !input.dtype().is_float();
    let (mut x, mut masks) = (if is_rounded { input.cast(DType::F32) } else { input }, Vec::new());
    let is_changed =
        |axis: &&Axis| axis.from != axis.to || axis.scale.is_some_and(|scale| scale != 1.0) || axis.crop != [0.0, 1.0];
    for axis in axes(node, crops)?.iter().filter(is_changed) {
        // A position and a weight for each tap, first by element and then by tap.
        node.tracer.reserve_table(&[axis.to, steps(filter.reach(axis).saturating_mul(2))?, 4])?;
        let sources = Vec::from_iter((0..axis.to).map(|at| axis.source(at, transform)));
        x = sampled(x, axis, &sources, &filter);
        let is_inside = sources.iter().map(|source| f32::from((0.0..=axis.from as f64 - 1.0).contains(source)));
        masks.extend(crops.then(|| along_axis(x, axis, is_inside.collect()).cast(DType::Bool)));
    }
    let x = masks.into_iter().fold(x, |x, is_inside| is_inside.select(x, outside));
    Ok(if is_rounded { super::quantized::saturated(x.round(), input.dtype()) } else { x })
}

/// `x` at these fractional positions along one axis, as a weighted sum of gathers.
fn sampled<'t>(x: Tensor<'t>, axis: &Axis, sources: &[f64], filter: &Filter) -> Tensor<'t> {
    let taps = Vec::from_iter(sources.iter().map(|&source| filter.taps(axis, source)));
    let term = |tap: usize| {
        let picked = x.gather(axis.position as isize, x.tracer().ints(taps.iter().map(|taps| taps[tap].0)));
        if filter.mode == "nearest" {
            return picked;
        }
        picked * along_axis(x, axis, taps.iter().map(|taps| taps[tap].1).collect()).cast(x.dtype())
    };
    (1..taps.first().map_or(0, Vec::len)).fold(term(0), |sum, tap| sum + term(tap))
}

/// One value for each new position of the axis, shaped to broadcast with `x`.
fn along_axis<'t>(x: Tensor<'t>, axis: &Axis, values: Vec<f32>) -> Tensor<'t> {
    let shape = [vec![axis.to], vec![1; x.rank().saturating_sub(axis.position + 1)]].concat();
    x.tracer().constant(Array::from_data(Type::new(DType::F32, shape), values))
}

fn axes(node: &Node<'_>, crops: bool) -> Result<Vec<Axis>> {
    let (x, tracer) = (node.input(0)?, node.tracer);
    let axes = node.ints("axes")?.map_or(Ok((0..x.rank()).collect()), |axes| positions(&axes, x.rank()))?;
    let floats =
        |position| -> Result<_> { Ok(node.known(position)?.and_then(|array| array.as_floats().map(<[f32]>::to_vec))) };
    let mut scales = floats(if node.opset < 11 { 1 } else { 2 })?.or(node.floats("scales")?).unwrap_or_default();
    let asked = node.optional(3).map_or(Ok(Vec::new()), |_| node.required_sizes("sizes", 3))?;
    let policy = node.choice("keep_aspect_ratio_policy", &["stretch", "not_larger", "not_smaller"])?;
    // An axis that stays as it is, such as the batch, may go on varying. It counts as one position.
    let is_kept = |index: usize| {
        let is_same = scales.get(index) == Some(&1.0) || asked.get(index) == Some(&x.size(axes[index] as isize));
        is_same && policy == "stretch" && !crops
    };
    let mut shape = vec![1; x.rank()];
    (0..axes.len()).filter(|&index| !is_kept(index)).for_each(|index| shape[axes[index]] = x.dim(axes[index] as isize));
    let length =
        |(index, asked)| if index < axes.len() && is_kept(index) { Ok(1) } else { size(tracer.pin_signed(asked)) };
    let mut lengths = asked.iter().enumerate().map(length).collect::<Result<Vec<_>>>()?;
    if [scales.len(), lengths.len()] == [axes.len(), 0] && scales.iter().all(|&scale| scale > 0.0) {
        lengths = axes
            .iter()
            .zip(&scales)
            .map(|(&axis, scale)| size((shape[axis] as f32 * scale) as i64))
            .collect::<Result<_>>()?;
    } else if [scales.len(), lengths.len()] != [0, axes.len()] {
        return Err("it needs either a positive scale or a size for each axis".into());
    } else if policy != "stretch" {
        let ratios = axes.iter().zip(&lengths).map(|(&axis, &length)| length as f64 / shape[axis] as f64);
        let scale = ratios.reduce(if policy == "not_larger" { f64::min } else { f64::max }).unwrap_or(1.0);
        lengths = axes.iter().map(|&axis| size((shape[axis] as f64 * scale).round() as i64)).collect::<Result<_>>()?;
        scales = vec![scale as f32; axes.len()];
    }
    let region = if crops {
        floats(1)?
            .filter(|region| region.len() == 2 * axes.len())
            .ok_or("`roi` needs a start and an end for each axis")?
    } else {
        Vec::new()
    };
    let axis = |(index, &position): (usize, &usize)| {
        let crop = if crops { [region[index], region[axes.len() + index]].map(f64::from) } else { [0.0, 1.0] };
        Axis { position, from: shape[position], to: lengths[index], scale: scales.get(index).copied(), crop }
    };
    Ok(axes.iter().enumerate().map(axis).collect())
}
