//! Operations that rearrange elements.

use tenure_core::Size;
use tenure_core::shape::{gcd, with};

use super::{Operand, Tensor, Tracer};
use crate::ir::{Op, Shape, Sized};

impl Tracer {
    pub fn concat<'t>(&'t self, parts: &[Tensor<'t>], axis: isize) -> Tensor<'t> {
        match parts.first() {
            Some(first) => first.along(axis, |axis| self.push(Op::Concat { axis }, parts)),
            None => self.fail("concat needs at least one tensor"),
        }
    }

    /// Joins the parts along a new axis.
    pub fn stack<'t>(&'t self, parts: &[Tensor<'t>], axis: isize) -> Tensor<'t> {
        self.concat(&Vec::from_iter(parts.iter().map(|part| part.unsqueeze(axis))), axis)
    }
}

impl<'t> Tensor<'t> {
    pub fn reshape(self, shape: impl Into<Shape>) -> Self {
        self.apply(Op::Sized(Sized::Reshape(shape.into().0)))
    }

    /// Merges `from` and all later axes into one.
    pub fn flatten(self, from: isize) -> Self {
        let shape = self.sizes();
        self.along(from, |from| self.reshape([&shape[..from], &[shape[from..].iter().product()]].concat()))
    }

    pub fn unsqueeze(self, axis: isize) -> Self {
        let shape = self.sizes();
        let axis = self.position(axis, shape.len() + 1).unwrap_or(0);
        self.reshape([&shape[..axis], &[1.into()], &shape[axis..]].concat())
    }

    pub fn permute(self, order: impl Into<Vec<usize>>) -> Self {
        self.apply(Op::Permute(order.into()))
    }

    pub fn transpose(self, a: isize, b: isize) -> Self {
        let (Some(a), Some(b)) = (self.axis(a), self.axis(b)) else { return self };
        let mut order = Vec::from_iter(0..self.rank());
        order.swap(a, b);
        self.permute(order)
    }

    pub fn broadcast_to(self, shape: impl Into<Shape>) -> Self {
        let (own, shape) = (self.sizes(), shape.into().0);
        let ranked = self.reshape([vec![1.into(); shape.len().saturating_sub(own.len())], own].concat());
        ranked.apply(Op::Sized(Sized::Broadcast(shape)))
    }

    /// `length` consecutive positions of an axis.
    pub fn narrow(self, axis: isize, start: impl Into<Size>, length: impl Into<Size>) -> Self {
        self.slice(axis, start, length, 1)
    }

    /// One position of an axis, without that axis.
    pub fn at(self, axis: isize, position: impl Into<Size>) -> Self {
        let shape = self.sizes();
        self.along(axis, |at| self.narrow(axis, position, 1).reshape([&shape[..at], &shape[at + 1..]].concat()))
    }

    /// `length` positions of an axis, `step` apart; a negative step runs backwards from `start`.
    pub fn slice(self, axis: isize, start: impl Into<Size>, length: impl Into<Size>, step: isize) -> Self {
        let length = length.into();
        let (rank, step) = (self.rank(), if matches!(length.fixed(), Some(..=1)) { 1 } else { step });
        self.along(axis, |axis| {
            let (starts, steps) = (with(&vec![0.into(); rank], axis, start.into()), with(&vec![1; rank], axis, step));
            self.apply(Op::Sized(Sized::Slice { starts, steps, shape: with(&self.sizes(), axis, length) }))
        })
    }

    /// Adds `(before, after)` elements of `fill` to each of the last `padding.len()` axes, in the axes' order.
    pub fn pad(self, padding: &[(usize, usize)], fill: impl Operand<'t>) -> Self {
        self.pad_by(&Vec::from_iter(padding.iter().map(|(before, after)| (before.into(), after.into()))), fill)
    }

    /// As [`pad`](Self::pad), by amounts that may vary.
    pub fn pad_by(self, padding: &[(Size, Size)], fill: impl Operand<'t>) -> Self {
        let untouched = std::iter::repeat_n(Default::default(), self.rank().saturating_sub(padding.len()));
        let (before, after) = untouched.chain(padding.iter().cloned()).unzip();
        self.tracer.push(Op::Sized(Sized::Pad { before, after }), &[self, fill.beside(self)])
    }

    /// Sliding windows: `axis` becomes the window's position, and a new last axis runs through the window.
    pub fn unfold(self, axis: isize, size: usize, stride: usize, dilation: usize) -> Self {
        self.along(axis, |axis| self.apply(Op::Unfold { axis, size, stride, dilation }))
    }

    /// Adds windows such as [`unfold`](Self::unfold) gives back onto an axis of `length`.
    pub fn fold(self, axis: usize, length: impl Into<Size>, stride: usize, dilation: usize) -> Self {
        self.apply(Op::Sized(Sized::Fold { axis, length: length.into(), stride, dilation }))
    }

    /// Replaces `axis` by the axes of `indices`. A negative index counts from the end; one out of range is an error.
    pub fn gather(self, axis: isize, indices: Self) -> Self {
        self.along(axis, |axis| self.pick(axis, indices.positions_below(&self.sizes()[axis])))
    }

    /// Resizes the last `sizes.len()` axes, as PyTorch's `interpolate` does in its `nearest` mode.
    pub fn resize_nearest(self, sizes: impl Into<Shape>) -> Self {
        let (sizes, tracer) = (sizes.into().0, self.tracer);
        sizes.iter().zip(-(sizes.len() as isize)..).fold(self, |x, (size, axis)| {
            let length = x.size(axis);
            if !(length.is_fixed() && size.is_fixed())
                && tracer.ranges().all(&[&length, size], |it| rounds_exactly(it[0], it[1]))
            {
                let [positions, _] = (tracer.iota(size) * tracer.size(length)).div_rem(size);
                return x.along(axis, |axis| x.pick(axis, positions));
            }
            let (length, size) = (x.dim(axis), tracer.pin(size));
            let scale = length as f32 / size as f32;
            let source = |position| ((position as f32 * scale) as i64).min(length as i64 - 1);
            x.gather(axis, tracer.ints((0..size).map(source)))
        })
    }

    pub fn along(self, axis: isize, operation: impl FnOnce(usize) -> Self) -> Self {
        self.axis(axis).map_or(self, operation)
    }
}

/// Whether PyTorch, which multiplies by a rounded scale, picks the positions that exact arithmetic would.
fn rounds_exactly(length: i64, size: i64) -> bool {
    // With sizes this small, rounding matters only where the exact position is whole.
    let is_hit = |at: i64| {
        let (single, double) = (at as f32 * (length as f32 / size as f32), at as f64 * (length as f64 / size as f64));
        [single as i64, double as i64] == [at * length / size; 2]
    };
    (1..1 << 22).contains(&length.saturating_mul(size))
        && (0..size).step_by((size / gcd(length, size)) as usize).all(is_hit)
}
