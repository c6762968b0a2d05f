//! Operators that rearrange elements.

use tenure_core::shape::{broadcast, elements_within, with};
use tenure_core::{Array, DType, Type};
use tenure_graph::Tensor;
use tenure_graph::trace::Operand;

use super::Operator;
use crate::node::{Node, Result, position, positions, size, sizes};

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
    let shape = x.shape();
    let (rows, columns) =
        shape.split_at(if axis == shape.len() as i64 { shape.len() } else { position(axis, shape.len())? });
    Ok(x.reshape([rows.iter().product(), columns.iter().product()]))
}

fn expand<'t>(node: &Node<'t>) -> Result<Tensor<'t>> {
    let (x, wanted) = (node.input(0)?, sizes(&node.required_ints("shape", 1)?)?);
    Ok(x.broadcast_to(broadcast(&x.shape(), &wanted).ok_or(format!("cannot expand {} to {wanted:?}", x.ty()))?))
}

fn pad<'t>(node: &Node<'t>) -> Result<Tensor<'t>> {
    let (mut x, pads) = (node.input(0)?, node.required_ints("pads", 1)?);
    let rank = x.rank();
    let axes = node.ints_or_input("axes", 3)?.map_or(Ok((0..rank).collect()), |axes| positions(&axes, rank))?;
    if pads.len() != 2 * axes.len() {
        return Err(format!("{} axes need {} pads, not {}", axes.len(), 2 * axes.len(), pads.len()).into());
    }
    let mode = node.choice("mode", &["constant", "reflect", "edge", "wrap"])?;
    let stated = node.float("value", 0.0)?;
    let fill = node.optional(2).filter(|fill| fill.ty().elements() > 0).map_or(stated.beside(x), |x| x.reshape([]));
    for (&axis, (&before, &after)) in axes.iter().zip(pads.iter().zip(&pads[axes.len()..])) {
        // A negative pad crops.
        let cut = [size(before.min(0).saturating_neg())?, size(after.min(0).saturating_neg())?];
        let (before, after) = (size(before.max(0))?, size(after.max(0))?);
        if mode == "constant" {
            x = x.pad(&with(&vec![(0, 0); rank], axis, (before, after)), fill);
        }
        let length = x.dim(axis as isize).checked_sub(cut[0] + cut[1]).ok_or("it crops more than there is")?;
        x = x.narrow(axis as isize, cut[0], length);
        if mode == "constant" || before + after == 0 {
            continue;
        }
        let last = length.checked_sub(1).ok_or("an empty axis has nothing to repeat")? as i64;
        let source = |at: i64| match mode {
            "edge" => at.clamp(0, last),
            "wrap" => at.rem_euclid(last + 1),
            _ => last - (at.rem_euclid((2 * last).max(1)) - last).abs(),
        };
        node.tracer.reserve_table(&[before + length + after])?;
        let sources = Vec::from_iter((-(before as i64)..(length + after) as i64).map(source));
        x = x.pick(axis, node.tracer.constant(Array::from_data(Type::new(DType::I32, [sources.len()]), sources)));
    }
    Ok(x)
}

fn reshape<'t>(node: &Node<'t>) -> Result<Tensor<'t>> {
    let (x, wanted, is_zero_a_size) = (node.input(0)?, node.required_ints("shape", 1)?, node.flag("allowzero", false)?);
    let mismatch = || format!("cannot reshape {} to {wanted:?}", x.ty());
    let stated = |(axis, &value): (usize, &i64)| match value {
        -1 => Ok(1),
        0 if !is_zero_a_size => x.shape().get(axis).copied().ok_or_else(|| mismatch().into()),
        _ => size(value),
    };
    let mut shape = wanted.iter().enumerate().map(stated).collect::<Result<Vec<_>>>()?;
    if let Some(free) = wanted.iter().position(|&value| value == -1) {
        shape[free] = elements_within(&shape, usize::MAX)
            .and_then(|rest| x.ty().elements().checked_div(rest))
            .ok_or_else(mismatch)?;
    }
    if elements_within(&shape, usize::MAX) != Some(x.ty().elements()) {
        return Err(mismatch().into());
    }
    Ok(x.reshape(shape))
}

fn slice<'t>(node: &Node<'t>) -> Result<Tensor<'t>> {
    let (mut x, starts, ends) = (node.input(0)?, node.required_ints("starts", 1)?, node.required_ints("ends", 2)?);
    let axes = node.ints_or_input("axes", 3)?.unwrap_or((0..starts.len() as i64).collect());
    let steps = node.ints_or_input("steps", 4)?.unwrap_or(vec![1; starts.len()]);
    if [ends.len(), axes.len(), steps.len()] != [starts.len(); 3] || steps.contains(&0) {
        return Err("it needs as many ends, axes and steps as starts, and no step of zero".into());
    }
    for (index, axis) in positions(&axes, x.rank())?.into_iter().enumerate() {
        let (length, step) = (x.dim(axis as isize) as i64, steps[index]);
        let from_start = |at: i64| if at < 0 { at + length } else { at };
        let (start, end) = (from_start(starts[index]), from_start(ends[index]));
        let (start, distance) = if step > 0 {
            (start.clamp(0, length), end.clamp(0, length) - start.clamp(0, length))
        } else {
            let start = start.max(0).min(length - 1);
            (start, start - end.clamp(-1, length - 1))
        };
        let count = (distance.max(0) as u64).div_ceil(step.unsigned_abs());
        x = x.slice(axis as isize, start.max(0) as usize, count as usize, step as isize);
    }
    Ok(x)
}

fn split<'t>(node: &Node<'t>) -> Result<Tensor<'t>> {
    node.ignore(&["num_outputs"]);
    let (x, count) = (node.input(0)?, node.output_count());
    let axis = node.axis(0, x.rank())? as isize;
    let (length, share) = (x.dim(axis), x.dim(axis).div_ceil(count));
    let equal = (0..count).map(|part| share.min(length.saturating_sub(part * share))).collect();
    let lengths = node.ints_or_input("split", 1)?.map_or(Ok(equal), |lengths| sizes(&lengths))?;
    if lengths.len() != count || lengths.iter().sum::<usize>() != length {
        return Err(format!("cannot split {length} into {count} parts of {lengths:?}").into());
    }
    let part = |index: usize| x.narrow(axis, lengths[..index].iter().sum(), lengths[index]);
    node.also_give((1..count).map(part));
    Ok(part(0))
}

fn squeeze<'t>(node: &Node<'t>) -> Result<Tensor<'t>> {
    let (x, shape) = (node.input(0)?, node.input(0)?.shape());
    let axes = node.ints_or_input("axes", 1)?.map(|axes| positions(&axes, shape.len())).transpose()?;
    let is_dropped = |axis: &usize| axes.as_ref().map_or(shape[*axis] == 1, |axes| axes.contains(axis));
    Ok(x.reshape(Vec::from_iter((0..shape.len()).filter(|axis| !is_dropped(axis)).map(|axis| shape[axis]))))
}

fn unsqueeze<'t>(node: &Node<'t>) -> Result<Tensor<'t>> {
    let (x, axes) = (node.input(0)?, node.required_ints("axes", 1)?);
    let mut axes = positions(&axes, x.rank() + axes.len())?;
    axes.sort_unstable();
    Ok(axes.into_iter().fold(x, |x, axis| x.unsqueeze(axis as isize)))
}

fn tile<'t>(node: &Node<'t>) -> Result<Tensor<'t>> {
    let (x, repeats) = (node.input(0)?, sizes(&node.required_ints("repeats", 1)?)?);
    if repeats.len() != x.rank() || node.opset < 6 {
        return Err(format!("{} cannot repeat by {repeats:?}", x.ty()).into());
    }
    let pairs = || repeats.iter().copied().zip(x.shape());
    let spaced = x.reshape(Vec::from_iter(pairs().flat_map(|(_, size)| [1, size])));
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
    let ((x, [batch, depth, height, width]), block) = (node.ranked(0)?, node.count("blocksize", None)?);
    let channels = depth / block / block;
    let blocks = match node.choice("mode", &["DCR", "CRD"])? {
        "DCR" => x.reshape([batch, block, block, channels, height, width]).permute([0, 3, 4, 1, 5, 2]),
        _ => x.reshape([batch, channels, block, block, height, width]).permute([0, 1, 4, 2, 5, 3]),
    };
    Ok(blocks.reshape([batch, channels, height * block, width * block]))
}

fn space_to_depth<'t>(node: &Node<'t>) -> Result<Tensor<'t>> {
    let ((x, [batch, channels, height, width]), block) = (node.ranked(0)?, node.count("blocksize", None)?);
    let blocks = x.reshape([batch, channels, height / block, block, width / block, block]).permute([0, 3, 5, 1, 2, 4]);
    Ok(blocks.reshape([batch, (channels * block).saturating_mul(block), height / block, width / block]))
}
