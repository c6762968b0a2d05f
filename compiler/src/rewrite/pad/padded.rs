//! A tensor with padding, and where its present elements lie.

use tenure_core::shape::with;
use tenure_core::{DType, Ranges, Size};
use tenure_graph::Tensor;
use tenure_graph::ir::{Digit, Func, Op, Present};

use super::mask::masked;

/// `length` positions, of which the first `size` are present.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct Run {
    pub length: usize,
    pub size: Size,
}

/// How the positions of an axis lie in its padded form.
#[derive(Clone, Debug, PartialEq)]
pub(super) enum Axis {
    /// As the digits of a number, outermost first: a reshape that merges a batch and a length moves no element. Only
    /// the first run may be fixed. With one run, the axis is *dense*.
    Runs(Vec<Run>),
    /// This many copies of one position, which alone is stored. It takes whichever layout its reader has.
    Copies(Size),
}

impl Run {
    pub fn fixed(length: usize) -> Self {
        Self { length, size: length.into() }
    }
}

impl Axis {
    pub fn fixed(length: usize) -> Self {
        Self::Runs(vec![Run::fixed(length)])
    }

    pub fn dense(size: &Size, ranges: &Ranges) -> Self {
        let size = ranges.simplify(size);
        Self::Runs(vec![Run { length: ranges.greatest(&size) as usize, size }])
    }

    /// Merges each fixed run into the one outside it.
    pub fn of(runs: impl IntoIterator<Item = Run>) -> Self {
        let mut merged = vec![Run::fixed(1)];
        for run in runs {
            match merged.last_mut() {
                Some(outer) if run.size.is_fixed() || *outer == Run::fixed(1) => {
                    *outer = Run { length: outer.length * run.length, size: &outer.size * run.size }
                }
                _ => merged.push(run),
            }
        }
        Self::Runs(merged)
    }

    /// The layout to which the others are brought: the one with the most runs.
    pub fn common<'a>(axes: impl IntoIterator<Item = &'a Self>) -> Self {
        axes.into_iter().min_by_key(|axis| std::cmp::Reverse(axis.runs().len())).map_or(Self::fixed(1), Self::clone)
    }

    /// With a position for each copy.
    pub fn stored(&self, ranges: &Ranges) -> Self {
        if let Self::Copies(size) = self { Self::dense(size, ranges) } else { self.clone() }
    }

    pub fn runs(&self) -> &[Run] {
        if let Self::Runs(runs) = self { runs } else { &[] }
    }

    pub fn length(&self) -> usize {
        self.runs().iter().map(|run| run.length).product()
    }

    pub fn size(&self) -> Size {
        if let Self::Copies(size) = self { size.clone() } else { self.runs().iter().map(|run| &run.size).product() }
    }

    pub fn digits(&self, axis: usize) -> Vec<Digit> {
        let strides = tenure_core::shape::strides(&Vec::from_iter(self.runs().iter().map(|run| run.length)));
        let varying = self.runs().iter().zip(strides).filter(|(run, _)| !run.size.is_fixed());
        varying.map(|(run, stride)| Digit { axis, stride, length: run.length, size: run.size.clone() }).collect()
    }

    pub fn shape(axes: &[Self]) -> Vec<usize> {
        axes.iter().map(Self::length).collect()
    }

    pub fn present(axes: &[Self]) -> Present {
        Present::exactly(axes.iter().enumerate().flat_map(|(at, axis)| axis.digits(at)).collect())
    }
}

#[derive(Clone)]
pub(super) struct Padded<'t> {
    pub x: Tensor<'t>,
    pub axes: Vec<Axis>,
}

/// Gives the operands one layout along `axis`, and returns it. `dense` is that axis of their result.
pub(super) fn aligned(operands: &mut [Padded<'_>], axis: usize, dense: &Axis) -> Axis {
    let common =
        if dense.size().is_fixed() { dense.clone() } else { Axis::common(operands.iter().map(|it| &it.axes[axis])) };
    operands.iter_mut().for_each(|operand| *operand = operand.clone().laid_out(axis, &common));
    common
}

impl<'t> Padded<'t> {
    /// The op's result, which has these axes.
    pub fn apply(op: Op, operands: &[Self], axes: Vec<Axis>) -> Self {
        let (tracer, inputs) = (operands[0].x.tracer(), Vec::from_iter(operands.iter().map(|operand| operand.x)));
        let result = tracer.push_within(op.clone(), &inputs, Some(Axis::present(&axes)));
        if result.shape() == Axis::shape(&axes) || tracer.has_failed() {
            return Self { x: result, axes };
        }
        // Where two sizes are not greatest together, the op gives more positions than can be present.
        let fit = |x, (axis, length): (usize, usize)| fitted(x, axis, length);
        Self { x: Axis::shape(&axes).into_iter().enumerate().fold(tracer.push(op, &inputs), fit), axes }
    }

    pub fn masked(&self, axes: &[usize], fill: Tensor<'t>) -> Self {
        Self { x: masked(self.x, &Axis::present(&self.axes), axes, fill), axes: self.axes.clone() }
    }

    /// With a position for each copy along `axis`.
    pub fn repeated(self, axis: usize) -> Self {
        if matches!(self.axes[axis], Axis::Copies(_)) { self.dense(axis) } else { self }
    }

    pub fn dense(self, axis: usize) -> Self {
        if self.axes[axis].runs().len() == 1 {
            return self;
        }
        let dense = Axis::dense(&self.axes[axis].size(), &self.x.tracer().ranges());
        self.laid_out(axis, &dense)
    }

    pub fn all_dense(self) -> Self {
        (0..self.axes.len()).fold(self, Self::dense)
    }

    /// The same elements, in another layout along `axis`.
    pub fn laid_out(self, axis: usize, layout: &Axis) -> Self {
        let (own, axes) = (&self.axes[axis], with(&self.axes, axis, layout.clone()));
        match (own.runs(), layout.runs()) {
            _ if own == layout => self,
            ([], _) => Self::apply(Op::Broadcast(Axis::shape(&axes)), &[self], axes),
            ([_], [run]) => Self { x: fitted(self.x, axis, run.length), axes },
            (_, runs) => {
                let positions = self.x.tracer().raveled(runs.iter().map(|run| (run.length.into(), &run.size)));
                self.picked(axis, positions.flatten(0), layout)
            }
        }
    }

    /// The elements at these positions of `axis`, which then has this layout.
    pub fn picked(self, axis: usize, positions: Tensor<'t>, layout: &Axis) -> Self {
        self.gather(axis, &Self { x: positions, axes: vec![layout.clone()] })
    }

    /// The positions count present elements only.
    pub fn gather(self, axis: usize, positions: &Self) -> Self {
        let (source, tracer) = (self.repeated(axis), positions.x.tracer());
        let Axis::Runs(runs) = &source.axes[axis] else { unreachable!("copies are stored") };
        let has_padding = positions.axes.iter().any(|axis| !axis.size().is_fixed());
        let places = match &runs[..] {
            // The host refuses a position that is out of range, even in the padding.
            [run] if has_padding && positions.x.node().is_known => {
                positions.x.saturated_positions().clamp(0.0, tracer.int(run.length - 1))
            }
            [_] => positions.x,
            runs => positions.places_in(runs),
        };
        let axes = [&source.axes[..axis], &positions.axes, &source.axes[axis + 1..]].concat();
        Self::apply(Op::Gather { axis }, &[source, Self { x: places, ..positions.clone() }], axes)
    }

    /// Where these positions lie on an axis with these runs.
    fn places_in(&self, runs: &[Run]) -> Tensor<'t> {
        let tracer = self.x.tracer();
        // Unlike the operators, this adds no check for a division by zero.
        let apply = |func: Func, a: Tensor<'t>, b: Tensor<'t>| {
            tracer.push_within(Op::Map(func), &[a, b.broadcast_to(a.shape())], Some(Axis::present(&self.axes)))
        };
        let (position, mut inside, mut stride) = (self.x.cast(DType::I32), Size::from(1), 1);
        // Each step past the end of a run skips that run's padding.
        runs[1..].iter().rev().fold(position, |place, run| {
            let padding = (Size::from(run.length) - &run.size) * stride;
            (inside, stride) = (&inside * &run.size, stride * run.length);
            apply(
                Func::Add,
                place,
                apply(Func::Mul, apply(Func::Div, position, tracer.size(&inside)), tracer.size(padding)),
            )
        })
    }
}

/// With more or less padding at the end of `axis`.
pub(super) fn fitted(x: Tensor<'_>, axis: usize, length: usize) -> Tensor<'_> {
    x.pad_axis(axis, 0, length.saturating_sub(x.dim(axis as isize))).narrow(axis as isize, 0, length)
}
