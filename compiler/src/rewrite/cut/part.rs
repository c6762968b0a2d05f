//! A range of one node, from ranges of its operands.

use std::ops::Range;

use tenure_core::shape::{gcd, with};
use tenure_core::{Array, Scalar, Type};
use tenure_graph::axes::{Cut, Link, resized};
use tenure_graph::ir::{Conv, Graph, NodeId, Op, Present, Reduction};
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

/// How to compute one range of a node.
pub(super) struct Part {
    /// None for an operand that is needed whole.
    pub needs: Vec<Option<Share>>,
    pub op: Op,
    /// A gather's positions, counted from the start of its share.
    positions: Option<Array>,
    /// Where the op gives more than was asked for: what to keep.
    excess: Option<Share>,
    shape: Vec<usize>,
    present: Option<Present>,
}

impl Part {
    /// `range` is along the link, and not empty.
    pub fn new(graph: &Graph, id: NodeId, link: &Link, range: Range<usize>) -> Self {
        let node = &graph[id];
        let shape = link.result.map_or(node.ty.shape.clone(), |cut| cut.shape(&node.ty.shape, range.len()));
        // Unless the op says otherwise below, it needs the same range of each operand.
        let same = |cut: &Option<Cut>| cut.map(|cut| Share { cut, range: range.clone() });
        let (needs, op) = (link.operands.iter().map(same).collect(), resized(&node.op, shape.clone()));
        let (cut, length) = loop_cut(graph, id, link);
        let present = node.present.as_ref().map(|present| present.narrowed(cut.axis, length / cut.outer, &range));
        let mut part = Self { needs, op, positions: None, excess: None, shape, present };
        match (&node.op, link.result, link.operands[0]) {
            (Op::Reshape(_), Some(to), Some(from)) => part.regroup(graph, id, [from, to], range),
            (_, Some(cut), _) if link.shifts => part.shift(graph, id, cut.axis, range),
            _ => {}
        }
        part
    }

    fn need(&mut self, operand: usize, range: Range<usize>) {
        self.needs[operand].iter_mut().for_each(|need| need.range = range.clone());
    }

    fn keep(&mut self, axis: usize, range: Range<usize>) {
        self.excess = Some(Share { cut: Cut::along(axis), range });
        // The op now has other positions than the part.
        self.present = None;
    }

    /// For a reshape. Where the range ends inside one of the source's positions, it takes all of that and trims the rest.
    fn regroup(&mut self, graph: &Graph, id: NodeId, [from, to]: [Cut; 2], range: Range<usize>) {
        let (ty, source_shape) = (&graph[id].ty, &graph[graph[id].inputs[0]].ty.shape);
        let (length, source_length) = (to.length(&ty.shape), from.length(source_shape));
        let needed = range.start * source_length / length..(range.end * source_length).div_ceil(length);
        let before = source_shape[..from.axis].iter().product::<usize>() * from.outer;
        let [step, source_step] = [length, source_length].map(|length| ty.elements() / before / length);
        if needed.len() * source_step != range.len() * step {
            // What lies inside both steps stays an axis, so that it can be cut too.
            let inner = gcd(step as i64, source_step as i64) as usize;
            let (step, source_step) = (step / inner, source_step / inner);
            self.op = Op::Reshape(vec![before, needed.len() * source_step, inner]);
            let skipped = needed.start * source_step;
            self.keep(1, range.start * step - skipped..range.end * step - skipped);
        }
        self.need(0, needed);
    }

    /// For an op whose positions along `axis` read other positions than their own. Each case changes the op's numbers to
    /// those of the part, and says what that reads.
    fn shift(&mut self, graph: &Graph, id: NodeId, axis: usize, range: Range<usize>) {
        let (node, Range { start, end }) = (&graph[id], range.clone());
        let from = &graph[node.inputs[0]].ty.shape;
        match &mut self.op {
            Op::Slice { starts, steps, .. } => {
                let [first, last] =
                    [start, end - 1].map(|at| starts[axis].wrapping_add_signed(at as isize * steps[axis]));
                starts[axis] = first - first.min(last);
                self.need(0, first.min(last)..first.max(last) + 1);
            }
            Op::Pad { before, after } => {
                let (inside, padding) = within(range, before[axis], from[axis]);
                (before[axis], after[axis]) = padding;
                self.need(0, inside);
            }
            Op::Concat { .. } => {
                let mut offset = 0;
                for (operand, &input) in node.inputs.iter().enumerate() {
                    self.need(operand, within(range.clone(), offset, graph[input].ty.shape[axis]).0);
                    offset += graph[input].ty.shape[axis];
                }
            }
            Op::Unfold { axis: along, size, stride, dilation } => {
                let (windows, taps) = if axis == *along { (range, 0..*size) } else { (0..self.shape[*along], range) };
                *size = taps.len();
                let seen = reach(&windows, &taps, *stride, *dilation);
                self.need(0, seen);
            }
            &mut Op::Fold { ref mut length, stride, dilation, .. } => {
                let span = (from[from.len() - 1] - 1) * dilation;
                let first = start.saturating_sub(span).div_ceil(stride).min(start / stride).min(from[axis] - 1);
                let windows = first..end.div_ceil(stride).min(from[axis]);
                *length = windows.len() * stride + span;
                self.need(0, windows);
                self.keep(axis, start - first * stride..end - first * stride);
            }
            Op::Gather { .. } => self.pick(graph, node.inputs[1], range),
            // Along the channels, a part takes whole groups.
            Op::Conv(Conv { groups, .. }) if axis == 1 => {
                let (outputs, inputs) = (node.ty.shape[1] / *groups, from[1] / *groups);
                let (first, after) = (start / outputs, end.div_ceil(outputs));
                *groups = after - first;
                self.need(0, first * inputs..after * inputs);
                self.need(1, first * outputs..after * outputs);
                self.keep(1, start - first * outputs..end - first * outputs);
            }
            Op::Conv(Conv { strides, dilations, padding, .. }) => {
                let taps = 0..graph[node.inputs[1]].ty.shape[axis];
                let seen = reach(&range, &taps, strides[axis - 2], dilations[axis - 2]);
                let (inside, own_padding) = within(seen, padding[axis - 2].0, from[axis]);
                padding[axis - 2] = own_padding;
                self.need(0, inside);
            }
            other => unreachable!("{other} shifts no position"),
        }
    }

    /// For a gather with known positions, which needs the source from the least of them to the greatest.
    fn pick(&mut self, graph: &Graph, positions: NodeId, range: Range<usize>) {
        let all = tenure_graph::interp::constant(graph, positions).and_then(Result::ok);
        let picked = &all.as_ref().and_then(Array::as_ints).expect("the link has known positions")[range];
        let (low, high) = picked.iter().fold((i64::MAX, 0), |(low, high), &at| (low.min(at), high.max(at)));
        self.need(0, low as usize..high as usize + 1);
        let ty = Type::new(graph[positions].ty.dtype, [picked.len()]);
        self.positions = Some(Array::from_scalars(ty, picked.iter().map(|at| Scalar::Int(at - low))));
    }

    /// The op on the shares that it needs, which [`trimmed`](Self::trimmed) makes the part of.
    pub fn untrimmed<'t>(&self, operands: &[Tensor<'t>]) -> Tensor<'t> {
        let tracer = operands[0].tracer();
        match &self.positions {
            Some(positions) => tracer.push_within(
                self.op.clone(),
                &with(operands, 1, tracer.constant(positions.clone())),
                self.present.clone(),
            ),
            None => tracer.push_within(self.op.clone(), operands, self.present.clone()),
        }
    }

    /// `take` gives a share of a tensor.
    pub fn trimmed<'t>(&self, x: Tensor<'t>, take: impl FnOnce(Tensor<'t>, &Share) -> Tensor<'t>) -> Tensor<'t> {
        self.excess.as_ref().map_or(x, |share| take(x, share).reshape(&*self.shape))
    }
}

/// The link's cut among the axes of the node's [`Present`], and the length of that axis.
pub(super) fn loop_cut(graph: &Graph, id: NodeId, link: &Link) -> (Cut, usize) {
    let node = &graph[id];
    match (link.result, link.operands[0]) {
        (Some(cut), _) => (cut, node.ty.shape[cut.axis]),
        (None, Some(cut)) => {
            let axis = if node.op.is_contraction() { node.ty.shape.len() } else { cut.axis };
            (Cut { axis, ..cut }, graph[node.inputs[0]].ty.shape[cut.axis])
        }
        (None, None) => unreachable!("a sum is cut along its first operand"),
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
