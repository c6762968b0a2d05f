//! Splits sums that are too long for one invocation.
//!
//! Mesa 22.3 silently ends an invocation's loops after 65,535 iterations in all, and a long running sum in `f32`
//! loses digits on any device.

use tenure_core::shape::{permuted, with};
use tenure_core::{Array, DeviceClass, Target, Type};
use tenure_graph::ir::{Conv, FoldTerms, Graph, Op, Reduction};
use tenure_graph::rebuild::{prune, rewrite};
use tenure_graph::{Tensor, TraceError};

const LONGEST_REDUCTION: usize = 4096;
const LONGEST_MATMUL: usize = 32_768;
const LONGEST_CONV: usize = 16_384;
const LONGEST_FOLD: usize = 16;
const SHORTEST_PART: usize = 512;

pub(crate) fn split_long_sums(graph: &Graph, target: &Target) -> Result<Graph, TraceError> {
    let split = rewrite(graph, |id, operands| match (&graph[id].op, operands) {
        _ if graph[id].is_known => None,
        (Op::Reduce { kind, axes }, &[x]) => Some(reduce(x, *kind, axes)),
        (Op::MatMul, &[a, b]) => Some(matmul(a, b, target)),
        (&Op::Fold { axis, length, stride, dilation }, &[x]) => Some(fold(x, axis, length, stride, dilation)),
        (Op::Conv(settings), &[x, weight]) => Some(conv(x, weight, settings)),
        _ => None,
    })?;
    prune(&split)
}

fn reduce<'t>(x: Tensor<'t>, kind: Reduction, axes: &[usize]) -> Tensor<'t> {
    let shape = x.shape();
    let length: usize = permuted(&shape, axes).iter().product();
    if length <= LONGEST_REDUCTION {
        return x.tracer().push(Op::Reduce { kind, axes: axes.to_vec() }, &[x]);
    }
    let kept: Vec<_> = (0..shape.len()).filter(|axis| !axes.contains(axis)).collect();
    let rows = x.permute([&kept, axes].concat()).reshape([permuted(&shape, &kept), vec![length]].concat());
    let identity = Array::from_scalars(Type::new(x.dtype(), []), [kind.identity(x.dtype())]);
    let partials =
        blocks(rows, kept.len(), LONGEST_REDUCTION / 4, x.tracer().constant(identity)).reduce(kind, &[-1], false);
    reduce(partials, kind, &[kept.len()]).reshape(axes.iter().fold(shape, |shape, &axis| with(&shape, axis, 1)))
}

/// Turns `axis` into two: equal blocks of at most `longest`, the last of them filled up.
fn blocks<'t>(x: Tensor<'t>, axis: usize, longest: usize, fill: impl tenure_graph::trace::Operand<'t>) -> Tensor<'t> {
    let shape = x.shape();
    let count = shape[axis].div_ceil(longest);
    let length = shape[axis].div_ceil(count).next_multiple_of(4);
    let padding = with(&vec![(0, 0); shape.len()], axis, (0, count * length - shape[axis]));
    x.pad(&padding, fill).reshape([&shape[..axis], &[count, length], &shape[axis + 1..]].concat())
}

/// A deep product with few results, as a weight's gradient is, is split too, so that it gives the device enough to do.
fn matmul<'t>(a: Tensor<'t>, b: Tensor<'t>, target: &Target) -> Tensor<'t> {
    let (rank, depth) = (a.rank(), a.dim(-1));
    let enough_results = match target.class {
        // Frozen weights are cut alike for every batch, so that plans share them.
        _ if b.tracer().graph()[b.id].is_known => 0,
        DeviceClass::Gpu => 1 << 19,
        // On a CPU the parts must be short enough for their operands to stay in a core's cache.
        DeviceClass::Software => 1 << 21,
    };
    let wanted_parts = enough_results / (a.ty().elements() / depth).saturating_mul(b.dim(-1));
    let longest = match wanted_parts.min(depth / SHORTEST_PART) {
        parts @ 2.. if a.dim(-2) > 1 => depth.div_ceil(parts).min(LONGEST_MATMUL),
        _ => LONGEST_MATMUL,
    };
    if depth <= longest {
        return a.tracer().push(Op::MatMul, &[a, b]);
    }
    let shape = with(&a.shape(), rank - 1, b.dim(-1));
    let a = blocks(a, rank - 1, longest, 0.0).transpose(-3, -2);
    let partials = a.tracer().push(Op::MatMul, &[a, blocks(b, rank - 2, longest, 0.0)]);
    reduce(partials, Reduction::Sum, &[rank - 2]).reshape(shape)
}

/// Halves the longest axis of the filters until each part is short enough, and adds the parts.
fn conv<'t>(x: Tensor<'t>, weight: Tensor<'t>, settings: &Conv) -> Tensor<'t> {
    let filters = weight.shape();
    if filters[1..].iter().product::<usize>() <= LONGEST_CONV {
        return x.conv(weight, settings.clone());
    }
    let x = x.pad(&settings.padding, 0.0);
    let settings = Conv { padding: vec![(0, 0); settings.padding.len()], ..settings.clone() };
    let (shape, axis) = (x.shape(), (1..filters.len()).max_by_key(|&axis| filters[axis]).unwrap_or(1));
    let part = |start: usize, length: usize| {
        let seen = if axis == 1 {
            let grouped = x.reshape([&[shape[0], settings.groups, filters[1]], &shape[2..]].concat());
            grouped.narrow(2, start, length).reshape(with(&shape, 1, settings.groups * length))
        } else {
            let dilation = settings.dilations[axis - 2];
            x.narrow(axis as isize, start * dilation, shape[axis] - (filters[axis] - length) * dilation)
        };
        conv(seen, weight.narrow(axis as isize, start, length), &settings)
    };
    let half = filters[axis] / 2;
    part(0, half) + part(half, filters[axis] - half)
}

/// A fold's terms are written out, so a long window is folded in halves.
fn fold(x: Tensor<'_>, axis: usize, length: usize, stride: usize, dilation: usize) -> Tensor<'_> {
    let taps = x.dim(-1);
    if FoldTerms::new(x.shape()[axis], taps, stride, dilation).count <= LONGEST_FOLD {
        return x.tracer().push(Op::Fold { axis, length, stride, dilation }, &[x]);
    }
    let part = |start: usize, count: usize| {
        let margins = (start * dilation, (taps - start - count) * dilation);
        let folded = fold(x.narrow(-1, start, count), axis, length - margins.0 - margins.1, stride, dilation);
        folded.pad(&with(&vec![(0, 0); folded.rank()], axis, margins), 0.0)
    };
    part(0, taps / 2) + part(taps / 2, taps - taps / 2)
}
