//! Nearest and linear resizing, one axis at a time, as gathers at positions that are known at compile time.

use super::Operator;
use crate::onnx::node::{Node, Result, positions, size, sizes};
use crate::{Array, Tensor, Type};

pub(super) fn find(name: &str) -> Option<Operator> {
    matches!(name, "Resize" | "Upsample").then_some(resize)
}

struct Axis {
    position: usize,
    from: usize,
    to: usize,
    /// Where the node gives one; `to` is `from` times it, rounded down.
    scale: Option<f32>,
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
            "half_pixel_symmetric" => from / 2.0 * (1.0 - to / exact_length) + unscaled(at + 0.5) - 0.5,
            _ => unscaled(at + 0.5) - 0.5,
        }
    }
}

fn resize<'t>(node: &Node<'t>) -> Result<Tensor<'t>> {
    // These concern only cubic interpolation and cropping, which are refused.
    node.ignore(&["cubic_coeff_a", "exclude_outside", "extrapolation_value"]);
    node.choice("keep_aspect_ratio_policy", &["stretch"])?;
    let is_linear = node.choice("mode", &["nearest", "linear"])? == "linear";
    let (transform, rounding) = if node.opset < 11 {
        ("asymmetric", "floor")
    } else {
        let transforms = ["half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric"];
        let roundings = ["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"];
        (node.choice("coordinate_transformation_mode", &transforms)?, node.choice("nearest_mode", &roundings)?)
    };
    let (mut x, antialias) = (node.input(0)?, node.flag("antialias", false)?);
    for axis in axes(node)?.iter().filter(|axis| axis.from != axis.to || axis.scale.is_some_and(|scale| scale != 1.0)) {
        if antialias && axis.to < axis.from {
            return Err("antialiasing is not supported; export with antialias=False".into());
        }
        let last = axis.from.saturating_sub(1) as f64;
        let sources: Vec<f64> = (0..axis.to).map(|at| axis.source(at, transform).clamp(0.0, last)).collect();
        let at = |round: fn(f64) -> f64| {
            x.gather(axis.position as isize, node.tracer.ints(sources.iter().map(|&source| round(source) as i64)))
        };
        x = match rounding {
            _ if is_linear => {
                let shape = [vec![axis.to], vec![1; x.rank() - axis.position - 1]].concat();
                let shares = Vec::from_iter(sources.iter().map(|source| source.fract() as f32));
                let share = node.tracer.constant(Array::from_data(Type::new(crate::DType::F32, shape), shares));
                if !x.dtype().is_float() {
                    return Err(format!("linear resizing of {} is not supported; cast it to a float", x.dtype()).into());
                }
                at(f64::floor) * (1.0 - share).cast(x.dtype()) + at(f64::ceil) * share.cast(x.dtype())
            }
            "floor" => at(f64::floor),
            "ceil" => at(f64::ceil),
            "round_prefer_ceil" => at(|source| (source + 0.5).floor()),
            _ => at(|source| (source - 0.5).ceil()),
        };
    }
    Ok(x)
}

fn axes(node: &Node<'_>) -> Result<Vec<Axis>> {
    let shape = node.input(0)?.shape();
    let axes = node.ints("axes")?.map_or(Ok((0..shape.len()).collect()), |axes| positions(&axes, shape.len()))?;
    let given = node.known(if node.opset < 11 { 1 } else { 2 })?;
    let scales = given.and_then(|array| array.as_floats().map(<[f32]>::to_vec)).or(node.floats("scales")?);
    let (scales, lengths) = (scales.unwrap_or_default(), sizes(&node.ints_or_input("sizes", 3)?.unwrap_or_default())?);
    let axis = |(index, &position): (usize, &usize)| match (scales.get(index), shape[position]) {
        (Some(&scale), from) if scale > 0.0 && scales.len() == axes.len() && lengths.is_empty() => {
            Ok(Axis { position, from, to: size((from as f32 * scale) as i64)?, scale: Some(scale) })
        }
        (None, from) if lengths.len() == axes.len() => Ok(Axis { position, from, to: lengths[index], scale: None }),
        _ => Err("it needs either a positive scale or a size for each axis".into()),
    };
    axes.iter().enumerate().map(axis).collect()
}
