//! Products, convolution, pooling and batch normalisation.

use tenure_core::{Condition, DType, Scalar, Size};
use tenure_graph::Tensor;
use tenure_graph::ir::{Conv, Reduction};
use tenure_graph::trace::{Operand, Pool};

use super::Operator;
use crate::node::{Node, Result, sizes, steps};

const AUTO_PADS: [&str; 4] = ["NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"];

pub(super) const OPERATORS: &[(&str, Operator)] = &[
    ("AveragePool", |node| Ok(node.input(0)?.avg_pool(&pool(node)?, node.flag("count_include_pad", false)?))),
    ("BatchNormalization", batch_norm),
    ("Col2Im", col2im),
    ("Conv", conv),
    ("ConvTranspose", conv_transpose),
    ("Det", determinant),
    ("Einsum", super::einsum::einsum),
    ("Gemm", gemm),
    ("GlobalLpPool", |node| lp(node, |x| Ok(x.sum(&Vec::from_iter(2..x.rank() as isize), true)))),
    ("LpPool", |node| lp(node, |x| Ok(x.pooled(Reduction::Sum, &pool(node)?, Scalar::Int(0))))),
    ("MatMul", |node| Ok(node.input(0)?.matmul(node.input(1)?))),
    ("MaxPool", max_pool),
    ("MaxUnpool", max_unpool),
];

fn batch_norm<'t>(node: &Node<'t>) -> Result<Tensor<'t>> {
    let is_training = if node.opset < 7 { !node.flag("is_test", false)? } else { node.flag("training_mode", false)? };
    let (x, epsilon, momentum) = (node.input(0)?, node.float("epsilon", 1e-5)?, node.float("momentum", 0.9)?);
    // A vector is a batch with one channel.
    let (shape, x) = (x.sizes(), if x.rank() == 1 { x.unsqueeze(1) } else { x });
    let stored = [node.input(1)?, node.input(2)?, node.input(3)?, node.input(4)?];
    let converted @ [weight, ..] = stored.map(|values| values.cast(x.dtype()));
    let is_flat = !node.flag("spatial", true)? && weight.rank() > 1;
    let (x, converted) =
        if is_flat { (x.flatten(1), converted.map(|values| values.flatten(0))) } else { (x, converted) };
    if !is_training {
        return Ok(x.batch_norm(converted, epsilon).reshape(shape));
    }
    let (y, statistics) = x.batch_norm_training([converted[0], converted[1]], epsilon);
    let running = |(old, new): (&Tensor<'t>, Tensor<'t>)| {
        *old * momentum + new.cast(old.dtype()).reshape(old.sizes()) * (1.0 - momentum)
    };
    node.also_give(stored[2..].iter().zip(statistics).map(running));
    Ok(y.reshape(shape))
}

pub(super) fn conv_settings(node: &Node<'_>, weight: Tensor<'_>) -> Result<Conv> {
    // The weights have the kernel's shape too.
    node.ignore(&["kernel_shape"]);
    let Pool { strides, dilations, padding, .. } = window(node, weight.shape().into_iter().skip(2).collect())?;
    Ok(Conv { strides, dilations, padding, groups: node.count("group", Some(1))? })
}

fn conv<'t>(node: &Node<'t>) -> Result<Tensor<'t>> {
    let y = node.input(0)?.conv(node.input(1)?, conv_settings(node, node.input(1)?)?);
    Ok(node.optional(2).map_or(y, |bias| y + bias.per_channel_of(y)))
}

fn conv_transpose<'t>(node: &Node<'t>) -> Result<Tensor<'t>> {
    let (x, weight, tracer) = (node.input(0)?, node.input(1)?, node.tracer);
    let coarse = Vec::from_iter(x.sizes().into_iter().skip(2));
    let (mut conv, kernel) = (conv_settings(node, weight)?, Vec::from_iter(weight.shape().into_iter().skip(2)));
    let (mode, rank) = (node.choice("auto_pad", &AUTO_PADS)?, coarse.len());
    let extra = sizes(&node.ints("output_padding")?.unwrap_or(vec![0; rank]))?;
    let same = mode
        .starts_with("SAME")
        .then(|| coarse.iter().zip(&conv.strides).map(|(size, stride)| size * stride).collect());
    let wanted: Option<Vec<_>> = node
        .ints("output_shape")?
        .map(|shape| sizes(&shape[shape.len().saturating_sub(rank)..]).map(|it| Size::all(&it)))
        .transpose()?
        .or(same);
    let length = |axis: usize| {
        let steps = Some(&coarse[axis] - 1).filter(|steps| steps.fixed() != Some(-1))?;
        let full = steps * conv.strides[axis] + (kernel[axis] - 1) * conv.dilations[axis] + 1 + extra.get(axis)?;
        if let Some(wanted) = &wanted {
            let total = tracer.pin(&(full - wanted.get(axis)?));
            let before = if mode == "SAME_UPPER" { total / 2 } else { total.div_ceil(2) };
            conv.padding[axis] = (before, total - before);
            return Some(wanted[axis].clone());
        }
        Some(full - conv.padding[axis].0 - conv.padding[axis].1)
            .filter(|length| tracer.ask(Condition::at_most(0, length)))
    };
    let image = (0..rank).map(length).collect::<Option<Vec<_>>>().ok_or("its pads and sizes give no output")?;
    let y = x.conv_transpose(weight, &conv, image);
    Ok(node.optional(2).map_or(y, |bias| y + bias.per_channel_of(y)))
}

fn col2im<'t>(node: &Node<'t>) -> Result<Tensor<'t>> {
    let (x, [batch, rows, _]) = node.ranked(0)?;
    let image = sizes(&node.required_ints("image_shape", 1)?)?;
    let Pool { size: block, strides, dilations, padding, .. } =
        window_over(node, &Size::all(&image), sizes(&node.required_ints("block_shape", 2)?)?)?;
    let (rank, padded) = (image.len(), |axis: usize| padding[axis].0 + image[axis] + padding[axis].1);
    let places =
        (0..rank).map(|axis| padded(axis).saturating_sub((block[axis] - 1) * dilations[axis] + 1) / strides[axis] + 1);
    let x = x.reshape(
        [vec![batch, block.iter().fold(rows, |rows, size| rows / size)], block.clone(), places.collect()].concat(),
    );
    let windows = x.permute(Vec::from_iter((0..2).chain(2 + rank..2 + 2 * rank).chain(2..2 + rank)));
    Ok((0..rank).rev().fold(windows, |x, axis| {
        x.fold(2 + axis, padded(axis), strides[axis], dilations[axis]).narrow(
            2 + axis as isize,
            padding[axis].0,
            image[axis],
        )
    }))
}

/// By elimination, with the largest pivot of each column.
fn determinant<'t>(node: &Node<'t>) -> Result<Tensor<'t>> {
    let mut x = node.input(0)?;
    if x.dim(-1) != x.dim(-2) {
        return Err(format!("{} holds no square matrices", x.ty()).into());
    }
    let leading = x.shape()[..x.rank().saturating_sub(2)].to_vec();
    let mut product = 1.0.beside(x).broadcast_to([&leading[..], &[1, 1]].concat());
    for rest in (0..steps(x.dim(-1))?).rev() {
        let chosen = x.narrow(-1, 0, 1).abs().arg_max(-2, false);
        let is_chosen = node.tracer.iota(rest + 1).unsqueeze(1).equal(chosen);
        let row = is_chosen.select(x, 0.0).sum(&[-2], true);
        let (pivot, others) = (row.narrow(-1, 0, 1), is_chosen.select(x.narrow(-2, 0, 1), x).narrow(-2, 1, rest));
        product = product * chosen.equal(0.0).select(pivot, -pivot);
        x = others.narrow(-1, 1, rest)
            - others.narrow(-1, 0, 1) / (!pivot.equal(0.0)).select(pivot, 1.0) * row.narrow(-1, 1, rest);
    }
    Ok(product.reshape(leading))
}

fn lp<'t>(node: &Node<'t>, sum: impl Fn(Tensor<'t>) -> Result<Tensor<'t>>) -> Result<Tensor<'t>> {
    let power = node.count("p", Some(2))? as f32;
    Ok(sum(node.input(0)?.abs().pow(power))?.pow(power.recip()))
}

fn gemm<'t>(node: &Node<'t>) -> Result<Tensor<'t>> {
    node.ignore(if node.opset < 7 { &["broadcast"] } else { &[] });
    let operand = |position, flag| -> Result<_> {
        Ok(node.input(position)?.permute(if node.flag(flag, false)? { [1, 0] } else { [0, 1] }))
    };
    let scaled = |x: Tensor<'t>, factor: f32| if factor == 1.0 { x } else { x * factor };
    let product = scaled(operand(0, "transA")?.matmul(operand(1, "transB")?), node.float("alpha", 1.0)?);
    let beta = node.float("beta", 1.0)?;
    Ok(node.optional(2).filter(|_| beta != 0.0).map_or(product, |bias| product + scaled(bias, beta)))
}

fn max_pool<'t>(node: &Node<'t>) -> Result<Tensor<'t>> {
    let (x, pool, is_column_major) = (node.input(0)?, pool(node)?, node.flag("storage_order", false)?);
    let (y, shape) = (x.max_pool(&pool), x.sizes());
    if node.output_count() > 1 {
        let (order, none) = (node.tracer.positions(&*shape), Reduction::Min.identity(DType::I32));
        let values = x.windows(Reduction::Max, &pool, Reduction::Max.identity(x.dtype()));
        let is_greatest =
            values.equal(y.reshape([y.sizes(), vec![1.into(); pool.size.len()]].concat())).maximum(values.is_nan());
        let places = is_greatest.select(order.windows(Reduction::Min, &pool, none), node.tracer.int(i32::MAX));
        let first = places.min_over(&Vec::from_iter(-(pool.size.len() as isize)..0), false);
        let reversed = Vec::from_iter((0..2).chain((2..shape.len()).rev()));
        let by_columns = || {
            order.reshape(tenure_core::shape::permuted(&shape, &reversed)).permute(&*reversed).flatten(0).pick(0, first)
        };
        node.also_give([if is_column_major { by_columns() } else { first }.cast(DType::I64)]);
    }
    Ok(y)
}

/// As in PyTorch, the indices count through the output's own shape.
fn max_unpool<'t>(node: &Node<'t>) -> Result<Tensor<'t>> {
    let ((x, leading, image), Pool { size, strides, padding, .. }) = (node.image(0)?, pool(node)?);
    let length = |axis: usize| {
        (image[axis].saturating_sub(1) * strides[axis] + size[axis]).saturating_sub(padding[axis].0 + padding[axis].1)
    };
    let inferred = Vec::from_iter(leading.into_iter().chain((0..image.len()).map(length)));
    let shape = node.ints_or_input("output_shape", 2)?.map_or(Ok(inferred), |shape| sizes(&shape))?;
    // Each plane's indices lie in that plane, which keeps the search short.
    let (planes, places) =
        (leading[0] * leading[1], shape.iter().skip(2).fold(1usize, |count, size| count.saturating_mul(*size)));
    let rows = |x: Tensor<'t>| x.reshape([planes, image.iter().product()]);
    let indices =
        rows(node.input(1)?).saturated_positions() - node.tracer.iota(planes).unsqueeze(1) * node.tracer.int(places);
    node.tracer.require(indices.greater_equal(0.0), "an index lies outside its own channel");
    let zeros = node.tracer.scalar(x.dtype(), Scalar::Int(0)).broadcast_to([planes, places]);
    Ok(zeros.scatter(1, indices, rows(x), None).reshape(shape))
}

fn pool(node: &Node<'_>) -> Result<Pool> {
    let pool = window(node, sizes(&node.ints("kernel_shape")?.ok_or("`kernel_shape` is missing")?)?)?;
    Ok(Pool { ceil_mode: node.flag("ceil_mode", false)? && pool.ceil_mode, ..pool })
}

/// `ceil_mode` says whether that mode can apply: automatic padding fixes the output's size itself.
fn window(node: &Node<'_>, size: Vec<usize>) -> Result<Pool> {
    window_over(node, &node.input(0)?.sizes().into_iter().skip(2).collect::<Vec<_>>(), size)
}

fn window_over(node: &Node<'_>, image: &[Size], size: Vec<usize>) -> Result<Pool> {
    let rank = size.len();
    let list = |name, default, length| node.ints(name)?.map_or(Ok(vec![default; length]), |values| sizes(&values));
    let (strides, dilations, pads) =
        (list("strides", 1, rank)?, list("dilations", 1, rank)?, list("pads", 0, 2 * rank)?);
    let is_consistent = [image.len(), strides.len(), dilations.len()] == [rank; 3] && pads.len() == 2 * rank;
    if !is_consistent || [&size, &strides, &dilations].iter().any(|list| list.contains(&0)) {
        let input = node.input(0)?.ty();
        return Err(format!("a window of {size:?}, with its strides, dilations and pads, does not suit {input}").into());
    }
    let mode = node.choice("auto_pad", &AUTO_PADS)?;
    let padding = |axis: usize| {
        let total = || {
            let last_start = node.tracer.most(&image[axis] - 1, 0).div_floor(strides[axis] as i64) * strides[axis];
            node.tracer.pin(&(last_start + (size[axis] - 1) * dilations[axis] + 1 - &image[axis]))
        };
        match mode {
            "VALID" => (0, 0),
            "SAME_UPPER" => (total() / 2, total().div_ceil(2)),
            "SAME_LOWER" => (total().div_ceil(2), total() / 2),
            _ => (pads[axis], pads[rank + axis]),
        }
    };
    Ok(Pool { padding: (0..rank).map(padding).collect(), size, strides, dilations, ceil_mode: mode == "NOTSET" })
}
