//! Attention, and the operators that language models put around it.

use tenure_core::{DType, Scalar, Size};
use tenure_graph::Tensor;
use tenure_graph::ir::Conv;

use super::Operator;
use crate::node::{Node, Result, size, steps};

pub(super) const OPERATORS: &[(&str, Operator)] = &[
    ("Attention", attention),
    ("CausalConvWithState", causal_conv),
    ("LinearAttention", linear_attention),
    ("RotaryEmbedding", rotary_embedding),
];

/// An input as `[batch, head, position, feature]`. One of three axes has its heads, of which `count` says how many,
/// side by side.
fn heads<'t>(node: &Node<'t>, input: usize, count: &'static str) -> Result<Tensor<'t>> {
    node.ignore(&[count]);
    if node.input(input)?.rank() == 4 { node.input(input) } else { split_heads(node, input, node.count(count, None)?) }
}

fn split_heads<'t>(node: &Node<'t>, input: usize, count: usize) -> Result<Tensor<'t>> {
    let (x, [batch, length, _]) = node.sized(input)?;
    Ok(x.reshape(vec![batch, length, count.into(), (x.dim(2) / count).into()]).transpose(1, 2))
}

/// `x`, laid out as the first input is.
fn as_given<'t>(node: &Node<'t>, x: Tensor<'t>) -> Result<Tensor<'t>> {
    Ok(if node.input(0)?.rank() == 4 { x } else { x.transpose(1, 2).flatten(2) })
}

/// Each head, repeated for all the query heads that share it.
fn shared(x: Tensor<'_>, count: usize) -> Tensor<'_> {
    let (sizes, own) = (x.sizes(), x.dim(1));
    let with_heads = |heads: &[usize]| [&sizes[..1], &Size::all(heads), sizes.get(2..).unwrap_or_default()].concat();
    x.unsqueeze(2).broadcast_to(with_heads(&[own, count / own.max(1)])).reshape(with_heads(&[count]))
}

fn attention<'t>(node: &Node<'t>) -> Result<Tensor<'t>> {
    // The softmax is in f32 whatever this says.
    node.ignore(&["softmax_precision"]);
    let (query, tracer) = (heads(node, 0, "q_num_heads")?, node.tracer);
    let cached = |input, past| -> Result<_> {
        Ok(tracer
            .concat(&Vec::from_iter(node.optional(past).into_iter().chain([heads(node, input, "kv_num_heads")?])), 2))
    };
    let (keys, values) = (cached(1, 4)?, cached(2, 5)?);
    let scale = node.float("scale", (query.dim(3) as f32).sqrt().recip())?;
    let raw = (query * scale).matmul(shared(keys, query.dim(1)).transpose(2, 3));
    let cap = node.float("softcap", 0.0)?;
    let capped = if cap > 0.0 { (raw / cap).tanh() * cap } else { raw };
    let scores = masked(node, capped)?;

    // A row that may attend to nothing gets zeros.
    let greatest = scores.softmax_shift(&[3]);
    let powers = (scores - greatest.greater(f32::NEG_INFINITY).select(greatest, 0.0)).exp();
    let total = powers.sum(&[3], true);
    let weights = powers / (!total.equal(0.0)).select(total, 1.0);
    let stage = [raw, capped, scores, weights].get(size(node.int("qk_matmul_output_mode", 0)?)?).copied();
    node.also_give([keys, values, stage.ok_or("`qk_matmul_output_mode` is from 0 to 3")?]);
    as_given(node, weights.cast(values.dtype()).matmul(shared(values, query.dim(1))).cast(query.dtype()))
}

fn masked<'t>(node: &Node<'t>, mut scores: Tensor<'t>) -> Result<Tensor<'t>> {
    let (tracer, queries, keys) = (node.tracer, scores.size(2), scores.size(3));
    let mut allowed = Vec::new();
    if let Some(mask) = node.optional(3) {
        // From opset 24 on, even a last axis of 1 is padded.
        let broadcasts = mask.sizes().last().is_none_or(|last| *last == 1.into() && node.opset < 24);
        let missing = Vec::from_iter((!broadcasts).then(|| (0.into(), tracer.most(keys - mask.size(-1), 0))));
        match mask.dtype() {
            DType::Bool => allowed.push(mask.pad_by(&missing, 0.0)),
            _ => scores = scores + mask.cast(scores.dtype()).pad_by(&missing, f32::NEG_INFINITY),
        }
    }
    let lengths = node
        .optional(6)
        .map(|lengths| lengths.saturated_positions().reshape([vec![lengths.elements()], Size::all(&[1; 3])].concat()));
    allowed.extend(lengths.map(|lengths| scores.coordinates(3).less(lengths)));
    let offset = match (node.optional(4), lengths) {
        (None, Some(lengths)) => lengths - tracer.size(queries),
        (past, _) => tracer.size(past.map_or(0.into(), |past| past.size(2))),
    };
    // Detached, so that kernels compute it and no table of all pairs is stored.
    let ahead = scores.coordinates(3) - (scores.coordinates(2) + offset.detach());
    let right = [node.flag("is_causal", false)?.then_some(0), node.optional_int("right_window_size")?];
    allowed.extend(
        right.into_iter().flatten().filter(|&reach| reach >= 0).map(|reach| ahead.less_equal(tracer.int(reach))),
    );
    let left = node.optional_int("left_window_size")?.filter(|&reach| reach >= 0);
    allowed.extend(left.map(|reach| ahead.greater_equal(tracer.int(-reach))));
    Ok(allowed.into_iter().fold(scores, |scores, is_allowed| is_allowed.select(scores, f32::NEG_INFINITY)))
}

fn linear_attention<'t>(node: &Node<'t>) -> Result<Tensor<'t>> {
    // It is a hint for speed.
    node.ignore(&["chunk_size"]);
    let (query, count) = (split_heads(node, 0, node.count("q_num_heads", None)?)?, node.count("kv_num_heads", None)?);
    let (keys, values) = (split_heads(node, 1, count)?, split_heads(node, 2, count)?);
    let rule = node.choice("update_rule", &["gated_delta", "linear", "gated", "delta"])?;
    let decay = rule.contains("gated").then(|| split_heads(node, 4, count)).transpose()?;
    let rates = rule.contains("delta").then(|| split_heads(node, 5, node.input(5)?.dim(-1).max(1))).transpose()?;
    let zeros =
        node.tracer.scalar(keys.dtype(), Scalar::Int(0)).broadcast_to([keys.dim(0), count, keys.dim(3), values.dim(3)]);
    let (mut state, mut outputs) = (node.optional(3).map_or(zeros, |past| past.cast(keys.dtype())), Vec::new());
    for step in 0..steps(query.dim(2))? {
        let now = |x: Tensor<'t>| x.narrow(2, step, 1);
        state = decay.map_or(state, |decay| state * now(decay).exp().transpose(2, 3));
        let news = rates.map_or(now(values), |rates| now(rates) * (now(values) - now(keys).matmul(state)));
        state = state + now(keys).transpose(2, 3) * news;
        outputs.push(now(query).matmul(shared(state, query.dim(1))));
    }
    node.also_give([state.cast(node.optional(3).map_or(state.dtype(), Tensor::dtype))]);
    let scale =
        Some(node.float("scale", 0.0)?).filter(|&scale| scale != 0.0).unwrap_or((query.dim(3) as f32).sqrt().recip());
    as_given(node, node.tracer.concat(&outputs, 2) * scale)
}

fn causal_conv<'t>(node: &Node<'t>) -> Result<Tensor<'t>> {
    let ((x, [_, _, length]), (weight, [_, _, taps])) = (node.sized(0)?, node.ranked(1)?);
    let earlier = taps.saturating_sub(1);
    let padded = node.optional(3).map_or_else(|| x.pad_axis(2, earlier, 0), |past| node.tracer.concat(&[past, x], 2));
    node.also_give([padded.narrow(2, length, earlier)]);
    let y = padded.conv(weight, Conv { strides: vec![1], dilations: vec![1], padding: vec![(0, 0)], groups: x.dim(1) });
    let y = node.optional(2).map_or(y, |bias| y + bias.per_channel_of(y));
    Ok(if node.choice("activation", &["none", "silu", "swish"])? == "none" { y } else { y.silu() })
}

fn rotary_embedding<'t>(node: &Node<'t>) -> Result<Tensor<'t>> {
    let (x, tracer) = (heads(node, 0, "num_heads")?, node.tracer);
    let half = Some(size(node.int("rotary_embedding_dim", 0)?)?).filter(|&width| width > 0).unwrap_or(x.dim(3)) / 2;
    let table =
        |input| node.input(input).map(|table| node.optional(3).map_or(table, |ids| table.gather(0, ids)).unsqueeze(1));
    let (cos, sin, is_interleaved) = (table(1)?, table(2)?, node.flag("interleaved", false)?);
    let [a, b] =
        [0, 1].map(|part| if is_interleaved { x.slice(3, part, half, 2) } else { x.narrow(3, part * half, half) });
    let rotated = tracer.stack(&[cos * a - sin * b, sin * a + cos * b], if is_interleaved { 4 } else { 3 }).flatten(3);
    as_given(node, tracer.concat(&[rotated, x.narrow(3, 2 * half, x.dim(3).saturating_sub(2 * half))], 3))
}
