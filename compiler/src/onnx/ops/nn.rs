//! Products, convolution, pooling and batch normalisation.

use super::Operator;
use crate::Tensor;
use crate::ir::Conv;
use crate::onnx::node::{Node, Result, size, sizes};
use crate::trace::Pool;

pub(super) fn find(name: &str) -> Option<Operator> {
    Some(match name {
        "AveragePool" => |node| Ok(node.input(0)?.avg_pool(&pool(node)?, node.flag("count_include_pad", false)?)),
        "BatchNormalization" => batch_norm,
        "Conv" => conv,
        "ConvTranspose" => conv_transpose,
        "Gemm" => gemm,
        "MatMul" => |node| Ok(node.input(0)?.matmul(node.input(1)?)),
        "MaxPool" => max_pool,
        _ => return None,
    })
}

fn batch_norm<'t>(node: &Node<'t>) -> Result<Tensor<'t>> {
    if !node.flag("spatial", true)? {
        return Err("only statistics per channel are supported".into());
    }
    let (x, epsilon, momentum) = (node.input(0)?, node.float("epsilon", 1e-5)?, node.float("momentum", 0.9)?);
    let stored = [node.input(1)?, node.input(2)?, node.input(3)?, node.input(4)?];
    let converted @ [weight, bias, ..] = stored.map(|values| values.cast(x.dtype()));
    if !node.flag("training_mode", false)? {
        return Ok(x.batch_norm(converted, epsilon));
    }
    let (y, statistics) = x.batch_norm_training([weight, bias], epsilon);
    let running = |(old, new): (&Tensor<'t>, Tensor<'t>)| *old * momentum + new.cast(old.dtype()) * (1.0 - momentum);
    node.also_give(stored[2..].iter().zip(statistics).map(running));
    Ok(y)
}

fn conv<'t>(node: &Node<'t>) -> Result<Tensor<'t>> {
    // The weights have the kernel's shape too.
    node.ignore(&["kernel_shape"]);
    let (x, weight) = (node.input(0)?, node.input(1)?);
    let Pool { strides, dilations, padding, .. } = window(node, weight.shape().into_iter().skip(2).collect())?;
    let y = x.conv(weight, Conv { strides, dilations, padding, groups: size(node.int("group", 1)?)? });
    Ok(node.optional(2).map_or(y, |bias| y + bias.per_channel_of(y)))
}

fn conv_transpose<'t>(node: &Node<'t>) -> Result<Tensor<'t>> {
    node.ignore(&["kernel_shape"]);
    node.choice("auto_pad", &["NOTSET", "VALID"])?;
    let (x, weight) = (node.input(0)?, node.input(1)?);
    let Pool { size: kernel, strides, dilations, padding, .. } =
        window(node, weight.shape().into_iter().skip(2).collect())?;
    let extra = sizes(&node.ints("output_padding")?.unwrap_or(vec![0; kernel.len()]))?;
    let length = |axis: usize| {
        let reach = x.dim(axis as isize + 2).checked_sub(1)? * strides[axis] + (kernel[axis] - 1) * dilations[axis] + 1;
        (reach + extra.get(axis)?).checked_sub(padding[axis].0 + padding[axis].1)
    };
    let image = (0..kernel.len()).map(length).collect::<Option<Vec<_>>>().ok_or("its pads leave no output")?;
    let y =
        x.conv_transpose(weight, &Conv { strides, dilations, padding, groups: size(node.int("group", 1)?)? }, &image);
    Ok(node.optional(2).map_or(y, |bias| y + bias.per_channel_of(y)))
}

fn gemm<'t>(node: &Node<'t>) -> Result<Tensor<'t>> {
    let operand = |position, flag| -> Result<_> {
        Ok(node.input(position)?.permute(if node.flag(flag, false)? { [1, 0] } else { [0, 1] }))
    };
    let scaled = |x: Tensor<'t>, factor: f32| if factor == 1.0 { x } else { x * factor };
    let product = scaled(operand(0, "transA")?.matmul(operand(1, "transB")?), node.float("alpha", 1.0)?);
    let beta = node.float("beta", 1.0)?;
    Ok(node.optional(2).filter(|_| beta != 0.0).map_or(product, |bias| product + scaled(bias, beta)))
}

fn max_pool<'t>(node: &Node<'t>) -> Result<Tensor<'t>> {
    // It orders the indices alone, which are not supported.
    node.ignore(&["storage_order"]);
    Ok(node.input(0)?.max_pool(&pool(node)?))
}

fn pool(node: &Node<'_>) -> Result<Pool> {
    let pool = window(node, sizes(&node.ints("kernel_shape")?.ok_or("`kernel_shape` is missing")?)?)?;
    Ok(Pool { ceil_mode: node.flag("ceil_mode", false)? && pool.ceil_mode, ..pool })
}

/// `ceil_mode` says whether that mode can apply: automatic padding fixes the output's size itself.
fn window(node: &Node<'_>, size: Vec<usize>) -> Result<Pool> {
    let (image, rank) = (Vec::from_iter(node.input(0)?.shape().into_iter().skip(2)), size.len());
    let list = |name, default, length| node.ints(name)?.map_or(Ok(vec![default; length]), |values| sizes(&values));
    let (strides, dilations, pads) =
        (list("strides", 1, rank)?, list("dilations", 1, rank)?, list("pads", 0, 2 * rank)?);
    let is_consistent = [image.len(), strides.len(), dilations.len()] == [rank; 3] && pads.len() == 2 * rank;
    if !is_consistent || [&size, &strides, &dilations].iter().any(|list| list.contains(&0)) {
        let input = node.input(0)?.ty();
        return Err(format!("a window of {size:?}, with its strides, dilations and pads, does not suit {input}").into());
    }
    let mode = node.choice("auto_pad", &["NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"])?;
    let padding = |axis: usize| {
        let last_start = image[axis].saturating_sub(1) / strides[axis] * strides[axis];
        let total = (last_start + (size[axis] - 1) * dilations[axis] + 1).saturating_sub(image[axis]);
        match mode {
            "VALID" => (0, 0),
            "SAME_UPPER" => (total / 2, total.div_ceil(2)),
            "SAME_LOWER" => (total.div_ceil(2), total / 2),
            _ => (pads[axis], pads[rank + axis]),
        }
    };
    Ok(Pool { padding: (0..rank).map(padding).collect(), size, strides, dilations, ceil_mode: mode == "NOTSET" })
}
