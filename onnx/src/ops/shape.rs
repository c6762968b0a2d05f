//! Operators that rearrange elements.

use tenure_core::shape::with;
use tenure_core::{Condition, Size};
use tenure_graph::Tensor;
use tenure_graph::trace::Operand;

use super::Operator;
use crate::node::{Node, Result, checked, position, positions, sizes};

pub(super) const OPERATORS: &[(&str, Operator)] = &[
    ("CenterCropPad", center_crop_pad),
    ("Concat", |node| Ok(node.tracer.concat(&node.inputs()?, node.int("axis", 1)? as isize))),
    ("DepthToSpace", depth_to_space),
    ("Expand", expand),
    ("Flatten", |node| as_matrix(node.input(0)?, node.int("axis", 1)?)),
    ("Pad", pad),
    ("Reshape", reshape),
    ("Slice", slice),
    ("SpaceToDepth", space_to_depth),
    ("Split", split),
    ("Squeeze", squeeze),
    ("Tile", tile),
    ("Transpose", transpose),
    ("Unsqueeze", unsqueeze),
];

/// The axes before `axis` become the rows, and the rest the columns.
pub(super) fn as_matrix(x: Tensor<'_>, axis: i64) -> Result<Tensor<'_>> {
    let shape = x.sizes();
    let (rows, columns) =
        shape.split_at(if axis == shape.len() as i64 { shape.len() } else { position(axis, shape.len())? });
    Ok(x.reshape(vec![rows.iter().product::<Size>(), columns.iter().product()]))
}

fn expand<'t>(node: &Node<'t>) -> Result<Tensor<'t>> {
    let (x, wanted) = (node.input(0)?, checked(node.required_sizes("shape", 1)?)?);
    let mismatch = || format!("cannot expand {} to {wanted:?}", x.ty());
    Ok(x.broadcast_to(node.tracer.broadcast(&x.sizes(), &wanted).ok_or_else(mismatch)?))
}

fn pad<'t>(node: &Node<'t>) -> Result<Tensor<'t>> {
    let (mut x, pads) = (node.input(0)?, node.required_sizes("pads", 1)?);
    let (rank, tracer) = (x.rank(), node.tracer);
    let axes = node.ints_or_input("axes", 3)?.map_or(Ok((0..rank).collect()), |axes| positions(&axes, rank))?;
    if pads.len() != 2 * axes.len() {
        return Err(format!("{} axes need {} pads, not {}", axes.len(), 2 * axes.len(), pads.len()).into());
    }
    let mode = node.choice("mode", &["constant", "reflect", "edge", "wrap"])?;
    let stated = node.float("value", 0.0)?;
    let fill = node.optional(2).filter(|fill| !fill.is_empty()).map_or(stated.beside(x), |x| x.reshape([]));
    for (&axis, (before, after)) in axes.iter().zip(pads.iter().zip(&pads[axes.len()..])) {
        // A negative pad crops.
        let cut = checked(vec![tracer.most(-before.clone(), 0), tracer.most(-after.clone(), 0)])?;
        let added = checked(vec![tracer.most(before, 0), tracer.most(after, 0)])?;
        if mode == "constant" {
            x = x.pad_by(&with(&vec![Default::default(); rank], axis, (added[0].clone(), added[1].clone())), fill);
        }
        let length = x.size(axis as isize) - &cut[0] - &cut[1];
        if !tracer.ask(Condition::at_most(0, &length)) {
            return Err("it crops more than there is".into());
        }
        x = x.narrow(axis as isize, &cut[0], &length);
        if mode != "constant" && added != [0.into(), 0.into()] {
            x = x.pick(axis, repeated_positions(node, mode, [&added[0], &length, &added[1]])?);
        }
    }
    Ok(x)
}

/// The position that each element of a padded axis repeats.
fn repeated_positions<'t>(node: &Node<'t>, mode: &str, [before, length, after]: [&Size; 3]) -> Result<Tensor<'t>> {
    let (tracer, total) = (node.tracer, before + length + after);
    if length.fixed() == Some(0) {
        return Err("an empty axis has nothing to repeat".into());
    }
    if total.is_fixed() {
        tracer.reserve_table(&[tracer.pin(&total)])?;
    }
    let (at, last) = (tracer.iota(&total) - tracer.size(before), tracer.size(length - 1));
    let wrapped = |period: Size| {
        let [_, rest] = at.div_rem(&period);
        rest.less(0.0).select(rest + tracer.size(period), rest)
    };
    Ok(match mode {
        "edge" => at.clamp(0.0, last),
        "wrap" => wrapped(length.clone()),
        _ => last - (wrapped(tracer.most((length - 1) * 2, 1)) - last).abs(),
    })
}

fn reshape<'t>(node: &Node<'t>) -> Result<Tensor<'t>> {
    let (x, wanted, is_zero_a_size) =
        (node.input(0)?, node.required_sizes("shape", 1)?, node.flag("allowzero", false)?);
    let mismatch = || format!("cannot reshape {} to {wanted:?}", x.ty());
    let stated = |(axis, value): (usize, &Size)| match node.tracer.example(value) {
        -1 if node.tracer.ask(Condition::equal(value, -1)) => Some(1.into()),
        0 if !is_zero_a_size && node.tracer.ask(Condition::equal(value, 0)) => x.sizes().get(axis).cloned(),
        _ => Some(value.clone()),
    };
    let mut shape = checked(wanted.iter().enumerate().map(stated).collect::<Option<_>>().ok_or_else(mismatch)?)?;
    if let Some(free) = wanted.iter().position(|value| node.tracer.example(value) == -1) {
        let rest = Some(shape.iter().product::<Size>()).filter(|rest| rest.fixed() != Some(0)).ok_or_else(mismatch)?;
        shape[free] = node.tracer.divide(&x.elements(), &rest);
    }
    if !node.tracer.same(&[shape.iter().product()], &[x.elements()]) {
        return Err(mismatch().into());
    }
    Ok(x.reshape(shape))
}

fn slice<'t>(node: &Node<'t>) -> Result<Tensor<'t>> {
    let (mut x, starts, ends) = (node.input(0)?, node.required_sizes("starts", 1)?, node.required_sizes("ends", 2)?);
    let axes = node.ints_or_input("axes", 3)?.unwrap_or((0..starts.len() as i64).collect());
    let steps = node.ints_or_input("steps", 4)?.unwrap_or(vec![1; starts.len()]);
    if [ends.len(), axes.len(), steps.len()] != [starts.len(); 3] || steps.contains(&0) {
        return Err("it needs as many ends, axes and steps as starts, and no step of zero".into());
    }
    for (index, axis) in positions(&axes, x.rank())?.into_iter().enumerate() {
        // Beyond any length, and far from overflowing.
        let tamed = |number: i64| number.clamp(-1 << 48, 1 << 48);
        let (tracer, length, step) = (node.tracer, x.size(axis as isize), tamed(steps[index]));
        let within = |at: &Size, low: i64, high: &Size| {
            let at = at.fixed().map_or(at.clone(), |at| tamed(at).into());
            tracer.least(tracer.most(if tracer.ask(Condition::at_most(0, &at)) { at } else { at + &length }, low), high)
        };
        let (start, distance) = if step > 0 {
            let start = within(&starts[index], 0, &length);
            (start.clone(), within(&ends[index], 0, &length) - start)
        } else {
            let start = within(&starts[index], 0, &(&length - 1));
            (tracer.most(&start, 0), start - within(&ends[index], -1, &(&length - 1)))
        };
        x = x.slice(axis as isize, start, tracer.most(distance, 0).div_ceil(step.abs()), step as isize);
    }
    Ok(x)
}

fn split<'t>(node: &Node<'t>) -> Result<Tensor<'t>> {
    node.ignore(&["num_outputs"]);
    let (x, count) = (node.input(0)?, node.output_count());
    let axis = node.axis(0, x.rank())? as isize;
    let (tracer, length) = (node.tracer, x.size(axis));
    let share = length.div_ceil(count as i64);
    let lengths = match node.optional(1).is_some() || node.ints("split")?.is_some() {
        true => checked(node.required_sizes("split", 1)?)?,
        false => (0..count).map(|part| tracer.least(&share, tracer.most(&length - &share * part, 0))).collect(),
    };
    if lengths.len() != count || !tracer.ask(Condition::equal(lengths.iter().sum::<Size>(), &length)) {
        return Err(format!("cannot split {} into {count} parts of {lengths:?}", x.dim(axis)).into());
    }
    let part = |index: usize| x.narrow(axis, lengths[..index].iter().sum::<Size>(), &lengths[index]);
    node.also_give((1..count).map(part));
    Ok(part(0))
}

fn squeeze<'t>(node: &Node<'t>) -> Result<Tensor<'t>> {
    let (x, shape) = (node.input(0)?, node.input(0)?.sizes());
    let axes = node.ints_or_input("axes", 1)?.map(|axes| positions(&axes, shape.len())).transpose()?;
    let is_dropped = |axis: &usize| {
        axes.as_ref().map_or_else(|| node.tracer.ask(Condition::equal(&shape[*axis], 1)), |axes| axes.contains(axis))
    };
    Ok(x.reshape(Vec::from_iter((0..shape.len()).filter(|axis| !is_dropped(axis)).map(|axis| shape[axis].clone()))))
}

fn unsqueeze<'t>(node: &Node<'t>) -> Result<Tensor<'t>> {
    let (x, axes) = (node.input(0)?, node.required_ints("axes", 1)?);
    let mut axes = positions(&axes, x.rank() + axes.len())?;
    axes.sort_unstable();
    Ok(axes.into_iter().fold(x, |x, axis| x.unsqueeze(axis as isize)))
}

fn tile<'t>(node: &Node<'t>) -> Result<Tensor<'t>> {
    let (x, repeats) = (node.input(0)?, checked(node.required_sizes("repeats", 1)?)?);
    if repeats.len() != x.rank() || node.opset < 6 {
        return Err(format!("{} cannot repeat by {repeats:?}", x.ty()).into());
    }
    let pairs = || repeats.iter().cloned().zip(x.sizes());
    let spaced = x.reshape(Vec::from_iter(pairs().flat_map(|(_, size)| [1.into(), size])));
    let repeated = spaced.broadcast_to(Vec::from_iter(pairs().flat_map(|(count, size)| [count, size])));
    Ok(repeated.reshape(Vec::from_iter(pairs().map(|(count, size)| count * size))))
}

fn transpose<'t>(node: &Node<'t>) -> Result<Tensor<'t>> {
    let x = node.input(0)?;
    Ok(x.permute(node.ints("perm")?.map_or(Ok((0..x.rank()).rev().collect()), |order| positions(&order, x.rank()))?))
}

fn center_crop_pad<'t>(node: &Node<'t>) -> Result<Tensor<'t>> {
    let (x, wanted) = (node.input(0)?, sizes(&node.required_ints("shape", 1)?)?);
    let axes = node.ints("axes")?.map_or(Ok((0..x.rank()).collect()), |axes| positions(&axes, x.rank()))?;
    if axes.len() != wanted.len() {
        return Err(format!("{} axes cannot get the sizes {wanted:?}", axes.len()).into());
    }
    Ok(axes.into_iter().zip(wanted).fold(x, |x, (axis, wanted)| {
        let (length, kept) = (x.dim(axis as isize), x.dim(axis as isize).min(wanted));
        x.narrow(axis as isize, (length - kept) / 2, kept).pad_axis(
            axis,
            (wanted - kept) / 2,
            (wanted - kept).div_ceil(2),
        )
    }))
}

fn depth_to_space<'t>(node: &Node<'t>) -> Result<Tensor<'t>> {
    let ((x, [batch, _, height, width]), block) = (node.sized(0)?, node.count("blocksize", None)?);
    let channels = x.dim(1) / block / block;
    let split = |depth: [usize; 3]| {
        x.reshape([vec![batch.clone()], Size::all(&depth), vec![height.clone(), width.clone()]].concat())
    };
    let blocks = match node.choice("mode", &["DCR", "CRD"])? {
        "DCR" => split([block, block, channels]).permute([0, 3, 4, 1, 5, 2]),
        _ => split([channels, block, block]).permute([0, 1, 4, 2, 5, 3]),
    };
    Ok(blocks.reshape(vec![batch, channels.into(), height * block, width * block]))
}

fn space_to_depth<'t>(node: &Node<'t>) -> Result<Tensor<'t>> {
    let ((x, [batch, channels, height, width]), block) = (node.sized(0)?, node.count("blocksize", None)?);
    let (height, width) = (height.div_floor(block as i64), width.div_floor(block as i64));
    let blocks =
        x.reshape(vec![batch.clone(), channels.clone(), height.clone(), block.into(), width.clone(), block.into()]);
    Ok(blocks.permute([0, 3, 5, 1, 2, 4]).reshape(vec![batch, channels * block * block, height, width]))
}
