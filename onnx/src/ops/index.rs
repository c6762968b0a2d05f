//! Reading and writing at positions that a tensor holds, and masks made of positions.

use tenure_core::shape::with;
use tenure_core::{DType, Size};
use tenure_graph::Tensor;
use tenure_graph::ir::Reduction;

use super::Operator;
use crate::node::{Node, Result, position, size};

pub(super) const OPERATORS: &[(&str, Operator)] = &[
    ("Gather", |node| Ok(node.input(0)?.gather(node.int("axis", 0)? as isize, indices(node)?))),
    ("GatherElements", |node| Ok(node.input(0)?.gather_elements(node.int("axis", 0)? as isize, indices(node)?))),
    ("GatherND", gather_nd),
    ("OneHot", one_hot),
    ("ReverseSequence", reverse_sequence),
    ("Scatter", scatter_elements),
    ("ScatterElements", scatter_elements),
    ("ScatterND", scatter_nd),
    ("TensorScatter", tensor_scatter),
    ("Trilu", trilu),
];

/// ONNX counts a negative index from the end, where the call that the node was exported for may refuse it.
fn indices<'t>(node: &Node<'t>) -> Result<Tensor<'t>> {
    let strict = [
        "gather.default",
        "index_select.default",
        "embedding.default",
        "scatter.src",
        "scatter.value",
        "scatter_add.default",
    ];
    let indices = node.input(1)?;
    if node.proto.stands_for(&strict) {
        node.tracer.require(
            indices.greater_equal(0.0),
            "an index is negative; clamp labels such as -100, and mask their results",
        );
    }
    Ok(indices)
}

fn reduction(node: &Node<'_>) -> Result<Option<Reduction>> {
    let is_bool = node.input(0)?.dtype() == DType::Bool;
    Ok(match node.choice("reduction", &["none", "add", "mul", "max", "min"])? {
        "add" if is_bool => Some(Reduction::Max),
        "mul" if is_bool => Some(Reduction::Min),
        "add" => Some(Reduction::Sum),
        "mul" => Some(Reduction::Product),
        "max" => Some(Reduction::Max),
        "min" => Some(Reduction::Min),
        _ => None,
    })
}

fn scatter_elements<'t>(node: &Node<'t>) -> Result<Tensor<'t>> {
    Ok(node.input(0)?.scatter(node.int("axis", 0)? as isize, indices(node)?, node.input(2)?, reduction(node)?))
}

/// The data with all the axes that are indexed, and the first `shared` ones, merged; and the positions on that axis.
fn flattened<'t>(node: &Node<'t>, shared: usize) -> Result<(Tensor<'t>, Tensor<'t>)> {
    let (x, indices) = (node.input(0)?, node.input(1)?);
    let (shape, end) = (x.sizes(), shared + indices.dim(-1));
    if end > shape.len() || shared >= indices.rank() || !node.tracer.same(&indices.sizes()[..shared], &shape[..shared])
    {
        return Err(format!("{} cannot index {}", indices.ty(), x.ty()).into());
    }
    let template = indices.at(-1, 0);
    let coordinate = |axis: usize| match axis.checked_sub(shared) {
        Some(column) => indices.at(-1, column).positions_below(&shape[axis]),
        None => template.coordinates(axis as isize),
    };
    let flat = (0..end).fold(node.tracer.int(0), |flat, axis| flat * node.tracer.size(&shape[axis]) + coordinate(axis));
    Ok((x.reshape([&[shape[..end].iter().product()], &shape[end..]].concat()), flat))
}

fn gather_nd<'t>(node: &Node<'t>) -> Result<Tensor<'t>> {
    flattened(node, size(node.int("batch_dims", 0)?)?).map(|(x, positions)| x.pick(0, positions))
}

fn scatter_nd<'t>(node: &Node<'t>) -> Result<Tensor<'t>> {
    let (x, positions) = flattened(node, 0)?;
    let (count, width) = (positions.elements(), x.sizes().iter().skip(1).product::<Size>());
    let in_one_row =
        |x: Tensor<'t>, length: &Size, width: &Size| x.reshape(vec![1.into(), length.clone(), width.clone()]);
    let (positions, updates) = (in_one_row(positions, &count, &1.into()), in_one_row(node.input(2)?, &count, &width));
    Ok(in_one_row(x, &x.size(0), &width)
        .scatter_rows(positions, updates, reduction(node)?)
        .reshape(node.input(0)?.sizes()))
}

/// One number for each position of `axis`, shaped to broadcast against `x`.
fn one_for_each<'t>(values: Tensor<'t>, x: Tensor<'t>, axis: usize) -> Tensor<'t> {
    values.saturated_positions().reshape(with(&vec![1.into(); x.rank()], axis, x.size(axis as isize)))
}

fn tensor_scatter<'t>(node: &Node<'t>) -> Result<Tensor<'t>> {
    let (cache, update, tracer) = (node.input(0)?, node.input(1)?, node.tracer);
    let axis = node.axis(-2, cache.rank())?;
    let [capacity, count] = [cache, update].map(|x| tracer.size(x.size(axis as isize)));
    let start = node.optional(2).map_or(tracer.int(0), |starts| one_for_each(starts, cache, 0));
    let mut offset = cache.coordinates(axis as isize) - start;
    if node.choice("mode", &["linear", "circular"])? == "circular" {
        offset = (offset % capacity + capacity) % capacity;
    } else {
        tracer.require(
            start.greater_equal(0.0).minimum(start.less_equal(capacity - count)),
            "the update does not fit the cache",
        );
    }
    let is_new = offset.greater_equal(0.0).minimum(offset.less(count));
    Ok(is_new.select(update.pick_elements(axis, is_new.select(offset, 0.0).broadcast_to(cache.sizes())), cache))
}

fn reverse_sequence<'t>(node: &Node<'t>) -> Result<Tensor<'t>> {
    let x = node.input(0)?;
    let (time, batch) = (node.int("time_axis", 0)? as isize, position(node.int("batch_axis", 1)?, x.rank())?);
    let (lengths, now) = (one_for_each(node.input(1)?, x, batch), x.coordinates(time));
    Ok(x.gather_elements(time, now.less(lengths).select(lengths - now - 1.0, now).broadcast_to(x.sizes())))
}

fn one_hot<'t>(node: &Node<'t>) -> Result<Tensor<'t>> {
    let (indices, depth) =
        (node.input(0)?.saturated_positions(), size(node.known_number(1)?.ok_or("the depth is missing")? as i64)?);
    let (axis, values) = (node.axis(-1, indices.rank() + 1)?, node.input(2)?);
    let indices =
        if node.opset < 11 { indices } else { indices.less(0.0).select(indices + node.tracer.int(depth), indices) };
    let classes = node.tracer.iota(depth).reshape(with(&vec![1; indices.rank() + 1], axis, depth));
    Ok(indices.unsqueeze(axis as isize).equal(classes).select(values.at(0, 1), values.at(0, 0)))
}

fn trilu<'t>(node: &Node<'t>) -> Result<Tensor<'t>> {
    let (x, diagonal) =
        (node.input(0)?, node.optional(1).map_or(node.tracer.int(0), |k| k.reshape([]).saturated_positions()));
    let own = x.coordinates(-1) - x.coordinates(-2);
    Ok(if node.flag("upper", true)? { own.greater_equal(diagonal) } else { own.less_equal(diagonal) }.select(x, 0.0))
}
