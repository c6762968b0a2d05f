//! Splits sums that are too long for one invocation.
//!
//! Mesa 22.3 silently ends an invocation's loops after 65,535 iterations in all, and a long running sum in `f32`
//! loses digits on any device.

use std::collections::HashSet;

use tenure_core::shape::{permuted, with};
use tenure_core::{DeviceClass, Product, Target};
use tenure_graph::ir::{Conv, Digit, FoldTerms, Graph, Op, Present, Reduction};
use tenure_graph::rebuild::{prune, rewrite};
use tenure_graph::{Tensor, TraceError};

use super::pad::masked;
use crate::kernel::{attentions, depth_parts};

const LONGEST_REDUCTION: usize = 4096;
const LONGEST_MATMUL: usize = 32_768;
const LONGEST_CONV: usize = 16_384;
const LONGEST_FOLD: usize = 16;
const SHORTEST_PART: usize = 512;

pub(crate) fn split_long_sums(graph: &Graph, target: &Target) -> Result<Graph, TraceError> {
    // Attention's kernel sums in blocks itself.
    let attending = HashSet::<_>::from_iter(attentions(graph, target).iter().flat_map(|it| it.results()));
    let split = rewrite(graph, |id, operands| match (&graph[id].op, operands) {
        _ if graph[id].is_known || attending.contains(&id) => None,
        (Op::Reduce { kind, axes }, &[x]) => Some(reduce(x, *kind, axes, graph[id].present.clone())),
        (Op::MatMul, &[a, b]) => Some(matmul(a, b, graph[id].present.clone(), target)),
        (&Op::Fold { axis, length, stride, dilation }, &[x]) => {
            Some(fold(x, axis, length, stride, dilation, graph[id].present.clone()))
        }
        (Op::Conv(settings), &[x, weight]) => Some(conv(x, weight, settings, &graph[id].present)),
        _ => None,
    })?;
    prune(&split)
}

fn reduce<'t>(x: Tensor<'t>, kind: Reduction, axes: &[usize], present: Option<Present>) -> Tensor<'t> {
    let (tracer, shape) = (x.tracer(), x.shape());
    let length: usize = permuted(&shape, axes).iter().product();
    if length <= LONGEST_REDUCTION {
        return tracer.push_within(Op::Reduce { kind, axes: axes.to_vec() }, &[x], present);
    }
    let kept: Vec<_> = (0..shape.len()).filter(|axis| !axes.contains(axis)).collect();
    let (order, last) = ([&kept, axes].concat(), kept.len());
    let rows = x.permute(&*order).reshape([permuted(&shape, &kept), vec![length]].concat());
    let present = present.map(|present| {
        let moved = present.on_axes(|axis| order.iter().position(|&it| it == axis));
        // The terms are masked already, so a looser bound on them changes no result.
        Present { is_exact: present.is_exact, ..moved.reshaped(&permuted(&shape, &order), &rows.shape()) }
    });
    let blocks = Blocks::new(length, LONGEST_REDUCTION / 4, present.as_ref(), last);
    let present = present.map(|present| blocks.present(&present, last, [last, last + 1]));
    let in_blocks = Op::Reduce { kind, axes: vec![last + 1] };
    let partials = tracer.push_within(in_blocks, &[blocks.of(rows, last, x.identity(kind))], present.clone());
    let partials = partials.reshape([permuted(&shape, &kept), vec![blocks.count]].concat());
    let present = present.map(|present| present.on_axes(|axis| (axis <= last).then_some(axis)));
    combined(partials, kind, last, present).reshape(axes.iter().fold(shape, |shape, &axis| with(&shape, axis, 1)))
}

/// Reduces the results of the blocks, of which those that are not present were never computed.
fn combined(partials: Tensor<'_>, kind: Reduction, axis: usize, present: Option<Present>) -> Tensor<'_> {
    let partials =
        present.as_ref().map_or(partials, |present| masked(partials, present, &[axis], partials.identity(kind)));
    reduce(partials, kind, &[axis], present)
}

/// An axis of `total` positions as `count` equal blocks, the last of them filled up.
struct Blocks {
    total: usize,
    count: usize,
    length: usize,
}

impl Blocks {
    /// Of at most `longest` positions. Where padding recurs along `axis`, they keep in step with it if they can.
    fn new(total: usize, longest: usize, present: Option<&Present>, axis: usize) -> Self {
        let digits = present.iter().flat_map(|present| &present.digits).filter(|digit| digit.axis == axis);
        let periods = Vec::from_iter(digits.map(Digit::period).filter(|&period| period < total));
        let is_in_step = |length: &usize| {
            periods.iter().all(|period| period.is_multiple_of(*length) || length.is_multiple_of(*period))
        };
        match (longest / 4..=longest).rev().find(is_in_step).filter(|_| !periods.is_empty()) {
            Some(length) => Self { total, count: total.div_ceil(length), length },
            None => {
                let count = total.div_ceil(longest);
                Self { total, count, length: total.div_ceil(count).next_multiple_of(4) }
            }
        }
    }

    /// Turns `axis` into two.
    fn of<'t>(&self, x: Tensor<'t>, axis: usize, fill: Tensor<'t>) -> Tensor<'t> {
        let shape = x.shape();
        let padding = with(&vec![(0, 0); shape.len()], axis, (0, self.count * self.length - self.total));
        x.pad(&padding, fill).reshape([&shape[..axis], &[self.count, self.length], &shape[axis + 1..]].concat())
    }

    /// With the bounds on `axis` dealt out to the axis of the blocks and the one within a block.
    fn present(&self, present: &Present, axis: usize, to: [usize; 2]) -> Present {
        let mut own = present.on_axes(|it| (it == axis).then_some(0));
        let filled = self.count * self.length;
        if filled > self.total {
            own.digits.retain(|digit| digit.period() == self.total || self.length.is_multiple_of(digit.period()));
            for digit in own.digits.iter_mut().filter(|digit| digit.period() == self.total) {
                *digit = Digit { axis: 0, stride: 1, length: filled, size: &digit.size * digit.stride };
            }
        }
        let mut all = present.on_axes(|it| (it != axis).then_some(it));
        all.digits.extend(own.reshaped(&[filled], &[self.count, self.length]).on_axes(|it| Some(to[it])).digits);
        all
    }
}

/// A deep product with few results, as a weight's gradient is, is split too, so that it gives the device enough to do.
fn matmul<'t>(a: Tensor<'t>, b: Tensor<'t>, present: Option<Present>, target: &Target) -> Tensor<'t> {
    let (rank, depth) = (a.rank(), a.dim(-1));
    let (rows, columns) = (a.dim(-2), b.dim(-1));
    let batches = a.ty().elements() / depth / rows;
    let wanted_parts = match target.class {
        // Frozen weights are cut alike for every batch, so that plans share them.
        _ if b.tracer().graph()[b.id].is_known => 0,
        // The kernel cuts a shorter one itself.
        DeviceClass::Gpu if depth <= LONGEST_MATMUL => 0,
        DeviceClass::Gpu => depth_parts(&Product { batches, rows, columns, taps: 1, depth }, target),
        // So few rows read each operand only once.
        DeviceClass::Software if rows < 4 => 0,
        // On a CPU the parts must be short enough for their operands to stay in a core's cache.
        DeviceClass::Software => (1 << 21) / (batches * rows).saturating_mul(columns),
    };
    let longest = match wanted_parts.min(depth / SHORTEST_PART) {
        parts @ 2.. if rows > 1 => depth.div_ceil(parts).min(LONGEST_MATMUL),
        _ => LONGEST_MATMUL,
    };
    if depth <= longest {
        return a.tracer().push_within(Op::MatMul, &[a, b], present);
    }
    let (shape, zero) = (with(&a.shape(), rank - 1, b.dim(-1)), a.identity(Reduction::Sum));
    // The blocks are one more leading axis, before the rows, the columns and the depth.
    let present = present.map(|present| present.on_axes(|axis| Some(axis + usize::from(axis + 2 >= rank))));
    let blocks = Blocks::new(depth, longest, present.as_ref(), rank + 1);
    let present = present.map(|present| blocks.present(&present, rank + 1, [rank - 2, rank + 1]));
    let factors = [blocks.of(a, rank - 1, zero).transpose(-3, -2), blocks.of(b, rank - 2, zero)];
    let partials = a.tracer().push_within(Op::MatMul, &factors, present.clone());
    let present = present.map(|present| present.on_axes(|axis| (axis <= rank).then_some(axis)));
    combined(partials, Reduction::Sum, rank - 2, present).reshape(shape)
}

/// Halves the longest axis of the filters until each part is short enough, and adds the parts.
fn conv<'t>(x: Tensor<'t>, weight: Tensor<'t>, settings: &Conv, present: &Option<Present>) -> Tensor<'t> {
    let filters = weight.shape();
    if filters[1..].iter().product::<usize>() <= LONGEST_CONV {
        return x.tracer().push_within(Op::Conv(settings.clone()), &[x, weight], present.clone());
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
        conv(seen, weight.narrow(axis as isize, start, length), &settings, present)
    };
    let half = filters[axis] / 2;
    part(0, half) + part(half, filters[axis] - half)
}

/// A fold's terms are written out, so a long window is folded in halves.
fn fold(
    x: Tensor<'_>,
    axis: usize,
    length: usize,
    stride: usize,
    dilation: usize,
    present: Option<Present>,
) -> Tensor<'_> {
    let taps = x.dim(-1);
    if FoldTerms::new(x.shape()[axis], taps, stride, dilation).count <= LONGEST_FOLD {
        return x.tracer().push_within(Op::Fold { axis, length, stride, dilation }, &[x], present);
    }
    let part = |start: usize, count: usize| {
        let margins = (start * dilation, (taps - start - count) * dilation);
        let folded = fold(x.narrow(-1, start, count), axis, length - margins.0 - margins.1, stride, dilation, None);
        folded.pad(&with(&vec![(0, 0); folded.rank()], axis, margins), 0.0)
    };
    part(0, taps / 2) + part(taps / 2, taps - taps / 2)
}
