//! Resizing where sizes vary. The positions are exact fractions, which the device computes in integers.

use tenure_core::limits::MAX_ELEMENTS;
use tenure_core::{Condition, DType, Size};
use tenure_graph::Tensor;

use super::resize::{Filter, cubic};
use crate::node::{Node, Result, checked, positions};

/// An axis of `length`, each of whose positions is `from / to` of the source's.
struct Stretch {
    length: Size,
    from: Size,
    to: Size,
}

/// None if no size varies, or if the node needs them as numbers.
pub(super) fn resize<'t>(node: &Node<'t>, transform: &str, filter: &Filter) -> Result<Option<Tensor<'t>>> {
    let mut x = node.input(0)?;
    let is_fixed = x.sizes().iter().all(Size::is_fixed) && node.optional(3).is_none_or(|sizes| sizes.node().is_known);
    let is_plain = ["asymmetric", "half_pixel", "pytorch_half_pixel", "align_corners"].contains(&transform)
        && node.choice("keep_aspect_ratio_policy", &["stretch", "not_larger", "not_smaller"])? == "stretch";
    if is_fixed || !is_plain || !x.dtype().is_float() {
        return Ok(None);
    }
    let axes = node.ints("axes")?.map_or(Ok((0..x.rank()).collect()), |axes| positions(&axes, x.rank()))?;
    let Some(stretches) = stretches(node, x, &axes)? else { return Ok(None) };
    for (axis, stretch) in axes.into_iter().zip(stretches).filter(|(_, it)| it.from != it.to) {
        let tracer = node.tracer;
        let has_no_ends = matches!(transform, "align_corners" | "pytorch_half_pixel")
            && tracer.ask(Condition::equal(&stretch.length, 1));
        let [step, offset, divisor] = match transform {
            _ if has_no_ends => [0.into(), 0.into(), 1.into()],
            "asymmetric" => [stretch.from, 0.into(), stretch.to],
            "align_corners" => [x.size(axis as isize) - 1, 0.into(), &stretch.length - 1],
            _ => [&stretch.from * 2, stretch.from - &stretch.to, stretch.to * 2],
        };
        if tracer.greatest(&((&stretch.length * &step + &divisor * 2) * 2)) > MAX_ELEMENTS {
            return Ok(None);
        }
        x = sampled(x, axis, tracer.iota(stretch.length) * tracer.size(step) + tracer.size(offset), &divisor, filter);
    }
    Ok(Some(x))
}

/// None for a scale that is neither whole nor the inverse of a power of two, since its rounding depends on the size.
fn stretches(node: &Node<'_>, x: Tensor<'_>, axes: &[usize]) -> Result<Option<Vec<Stretch>>> {
    let given =
        node.known(if node.opset < 11 { 1 } else { 2 })?.and_then(|array| array.as_floats().map(<[f32]>::to_vec));
    let (scales, sizes) = (given.or(node.floats("scales")?).unwrap_or_default(), x.sizes());
    let by_scale = |(&axis, &scale): (&usize, &f32)| {
        let (from, to) = match ((1.0 / scale) as usize, scale as usize) {
            (_, to @ 1..) if to as f32 == scale => (1, to),
            (from @ ..MAX_ELEMENTS, _) if from.is_power_of_two() && from as f32 * scale == 1.0 => (from, 1),
            _ => return None,
        };
        Some(Stretch { length: (&sizes[axis] * to).div_floor(from as i64), from: from.into(), to: to.into() })
    };
    let by_size =
        |(&axis, length): (&usize, Size)| Some(Stretch { from: sizes[axis].clone(), to: length.clone(), length });
    let found: Option<Vec<_>> = match node.optional(3).filter(|lengths| !lengths.is_empty()) {
        None => axes.iter().zip(&scales).map(by_scale).collect(),
        Some(_) if scales.is_empty() => {
            axes.iter().zip(checked(node.required_sizes("sizes", 3)?)?).map(by_size).collect()
        }
        Some(_) => None,
    };
    Ok(found.filter(|found| found.len() == axes.len()))
}

/// `x` at the positions `numerators / divisor` of an axis, which are above -1.
fn sampled<'t>(x: Tensor<'t>, axis: usize, numerators: Tensor<'t>, divisor: &Size, filter: &Filter) -> Tensor<'t> {
    let (tracer, last) = (x.tracer(), x.tracer().size(x.size(axis as isize) - 1));
    let [above, _] = (numerators + tracer.size(divisor)).div_rem(divisor);
    let (below, divisor) = (above - 1.0, tracer.size(divisor));
    let rest = numerators - below * divisor;
    let picked = |positions: Tensor<'t>| x.pick(axis, positions.clamp(0.0, last));
    if filter.mode == "nearest" {
        let rounds_up = match filter.rounding {
            "floor" => return picked(below),
            "ceil" => rest.greater(0.0),
            "round_prefer_ceil" => (rest * 2.0).greater_equal(divisor),
            _ => (rest * 2.0).greater(divisor),
        };
        return picked(below + rounds_up.cast(DType::I32));
    }
    let (share, reach) =
        (rest.cast(DType::F32) / divisor.cast(DType::F32), if filter.mode == "linear" { 1 } else { 2 });
    let term = |offset: i32| {
        let distance = (share - offset as f32).abs();
        let weight = if reach == 1 {
            1.0 - distance
        } else {
            cubic(distance, filter.cubic_slope)[usize::from(!(0..2).contains(&offset))]
        };
        // An infinite neighbour must not turn a weight of zero into NaN.
        let values = picked(rest.equal(0.0).select(below, below + offset as f32));
        values * weight.reshape([weight.sizes(), vec![1.into(); x.rank() - axis - 1]].concat()).cast(x.dtype())
    };
    (2 - reach..=reach).fold(term(1 - reach), |sum, offset| sum + term(offset))
}
