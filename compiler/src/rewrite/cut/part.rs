//! A range of one node, from ranges of its operands.

use std::ops::Range;

use tenure_core::shape::{gcd, with};
use tenure_core::{Array, Scalar, Type};
use tenure_graph::axes::{Cut, Link, resized};
use tenure_graph::ir::{Conv, Graph, NodeId, Op, Reduction};
use tenure_graph::{Tensor, Tracer};

/// Some of the positions along a cut.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) struct Share {
    pub cut: Cut,
    pub range: Range<usize>,
}

impl Share {
    pub fn of<'t>(&self, x: Tensor<'t>) -> Tensor<'t> {
        self.cut.apply(&[x], |x, axis| x[0].narrow(axis, self.range.start, self.range.len()))
    }

    /// What an empty range of a tensor of this type holds.
    pub fn empty<'t>(&self, tracer: &'t Tracer, ty: &Type) -> Tensor<'t> {
        tracer.constant(Array::from_scalars(Type::new(ty.dtype, self.cut.shape(&ty.shape, 0)), []))
    }

    pub fn is_all_of(&self, shape: &[usize]) -> bool {
        self.range.len() == self.cut.length(shape)
    }
}

/// How the results of parts along a summed axis are put together.
pub(super) fn combination(op: &Op) -> Reduction {
    if let Op::Reduce { kind, .. } = op { *kind } else { Reduction::Sum }
}

pub(super) fn combine<'t>(op: &Op, a: Tensor<'t>, b: Tensor<'t>) -> Tensor<'t> {
    a.map(combination(op).func(), &[b])
}

pub(super) struct Part {
    /// None for an operand that is needed whole.
    pub needs: Vec<Option<Share>>,
    op: Op,
    /// A gather's positions, counted from the start of its share.
    positions: Option<Array>,
    /// Where the op gives more than was asked for: what to keep, and the shape of that.
    excess: Option<(Share, Vec<usize>)>,
}

impl Part {
    /// `range` is along the link, and not empty.
    pub fn new(graph: &Graph, id: NodeId, link: &Link, range: Range<usize>) -> Self {
        let (node, Range { start, end }) = (&graph[id], range.clone());
        let shape = link.result.map_or(node.ty.shape.clone(), |cut| cut.shape(&node.ty.shape, range.len()));
        let (axis, from) = (link.result.map_or(0, |cut| cut.axis), &graph[node.inputs[0]].ty.shape);
        let mut part = Self { needs: Vec::new(), op: resized(&node.op, shape.clone()), positions: None, excess: None };
        let excess = |axis, range| Some((Share { cut: Cut::along(axis), range }, shape.clone()));
        let mut ranges = vec![range.clone(); node.inputs.len()];
        match (&mut part.op, link.result, link.operands[0]) {
            (Op::Reshape(reshaped), Some(to), Some(cut)) => {
                let (length, source_length) = (to.length(&node.ty.shape), cut.length(from));
                ranges[0] = start * source_length / length..(end * source_length).div_ceil(length);
                let before = from[..cut.axis].iter().product::<usize>() * cut.outer;
                let [step, source_step] = [length, source_length].map(|length| node.ty.elements() / before / length);
                if ranges[0].len() * source_step != range.len() * step {
                    // What lies inside both steps stays an axis, so that it can be cut too.
                    let inner = gcd(step as i64, source_step as i64) as usize;
                    let (step, source_step) = (step / inner, source_step / inner);
                    *reshaped = vec![before, ranges[0].len() * source_step, inner];
                    let skipped = ranges[0].start * source_step;
                    part.excess = excess(1, start * step - skipped..end * step - skipped);
                }
            }
            _ if !link.shifts => {}
            (Op::Slice { starts, steps, .. }, ..) => {
                let [first, last] =
                    [start, end - 1].map(|at| starts[axis].wrapping_add_signed(at as isize * steps[axis]));
                ranges[0] = first.min(last)..first.max(last) + 1;
                starts[axis] = first - ranges[0].start;
            }
            (Op::Pad { before, after }, ..) => {
                (ranges[0], (before[axis], after[axis])) = within(range, before[axis], from[axis]);
            }
            (Op::Concat { .. }, ..) => {
                let mut offset = 0;
                for (own, &input) in ranges.iter_mut().zip(&node.inputs) {
                    *own = within(range.clone(), offset, graph[input].ty.shape[axis]).0;
                    offset += graph[input].ty.shape[axis];
                }
            }
            (Op::Unfold { axis: along, size, stride, dilation }, ..) => {
                let (windows, taps) = if axis == *along { (range, 0..*size) } else { (0..shape[*along], range) };
                (ranges[0], *size) = (reach(&windows, &taps, *stride, *dilation), taps.len());
            }
            (Op::Fold { length, stride, dilation, .. }, ..) => {
                let span = (from[from.len() - 1] - 1) * *dilation;
                let first = start.saturating_sub(span).div_ceil(*stride).min(start / *stride).min(from[axis] - 1);
                ranges[0] = first..end.div_ceil(*stride).min(from[axis]);
                *length = ranges[0].len() * *stride + span;
                part.excess = excess(axis, start - first * *stride..end - first * *stride);
            }
            (Op::Gather { .. }, ..) => {
                let all = tenure_graph::interp::constant(graph, node.inputs[1]).and_then(Result::ok);
                let picked = &all.as_ref().and_then(Array::as_ints).expect("the link has known positions")[range];
                let (low, high) = picked.iter().fold((i64::MAX, 0), |(low, high), &at| (low.min(at), high.max(at)));
                ranges[0] = low as usize..high as usize + 1;
                let ty = Type::new(graph[node.inputs[1]].ty.dtype, [picked.len()]);
                part.positions = Some(Array::from_scalars(ty, picked.iter().map(|at| Scalar::Int(at - low))));
            }
            (Op::Conv(Conv { groups, .. }), ..) if axis == 1 => {
                let (outputs, inputs) = (node.ty.shape[1] / *groups, from[1] / *groups);
                let (first, after) = (start / outputs, end.div_ceil(outputs));
                *groups = after - first;
                ranges = vec![first * inputs..after * inputs, first * outputs..after * outputs];
                part.excess = excess(1, start - first * outputs..end - first * outputs);
            }
            (Op::Conv(Conv { strides, dilations, padding, .. }), ..) => {
                let taps = 0..graph[node.inputs[1]].ty.shape[axis];
                let seen = reach(&range, &taps, strides[axis - 2], dilations[axis - 2]);
                (ranges[0], padding[axis - 2]) = within(seen, padding[axis - 2].0, from[axis]);
            }
            (other, ..) => unreachable!("{other} shifts no position"),
        }
        part.needs = link.operands.iter().zip(ranges).map(|(cut, range)| Some(Share { cut: (*cut)?, range })).collect();
        part
    }

    /// The op on the shares that it needs, which [`trimmed`](Self::trimmed) makes the part of.
    pub fn untrimmed<'t>(&self, operands: &[Tensor<'t>]) -> Tensor<'t> {
        let tracer = operands[0].tracer();
        match &self.positions {
            Some(positions) => tracer.push(self.op.clone(), &with(operands, 1, tracer.constant(positions.clone()))),
            None => tracer.push(self.op.clone(), operands),
        }
    }

    /// `take` gives a share of a tensor.
    pub fn trimmed<'t>(&self, x: Tensor<'t>, take: impl FnOnce(Tensor<'t>, &Share) -> Tensor<'t>) -> Tensor<'t> {
        self.excess.as_ref().map_or(x, |(share, shape)| take(x, share).reshape(&**shape))
    }
}

/// The positions that these taps of these windows read.
fn reach(windows: &Range<usize>, taps: &Range<usize>, stride: usize, dilation: usize) -> Range<usize> {
    windows.start * stride + taps.start * dilation..(windows.end - 1) * stride + (taps.end - 1) * dilation + 1
}

/// Of an axis on which `length` positions lie from `offset` on: those of them in `range`, and how much of it lies before
/// and after them.
fn within(range: Range<usize>, offset: usize, length: usize) -> (Range<usize>, (usize, usize)) {
    let [start, end] = [range.start, range.end].map(|at| at.saturating_sub(offset).min(length));
    let before = offset.saturating_sub(range.start).min(range.len());
    (start..end, (before, range.len() - before - (end - start)))
}
