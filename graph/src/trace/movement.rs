//! Operations that rearrange elements.

use tenure_core::shape::with;

use super::{Operand, Tensor, Tracer};
use crate::ir::Op;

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
    pub fn reshape(self, shape: impl Into<Vec<usize>>) -> Self {
        self.apply(Op::Reshape(shape.into()))
    }

    /// Merges `from` and all later axes into one.
    pub fn flatten(self, from: isize) -> Self {
        let shape = self.shape();
        self.along(from, |from| self.reshape([&shape[..from], &[shape[from..].iter().product()]].concat()))
    }

    pub fn unsqueeze(self, axis: isize) -> Self {
        let shape = self.shape();
        let axis = self.position(axis, shape.len() + 1).unwrap_or(0);
        self.reshape([&shape[..axis], &[1], &shape[axis..]].concat())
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

    pub fn broadcast_to(self, shape: impl Into<Vec<usize>>) -> Self {
        let (own, shape) = (self.shape(), shape.into());
        self.reshape([vec![1; shape.len().saturating_sub(own.len())], own].concat()).apply(Op::Broadcast(shape))
    }

    /// `length` consecutive positions of an axis.
    pub fn narrow(self, axis: isize, start: usize, length: usize) -> Self {
        self.slice(axis, start, length, 1)
    }

    /// One position of an axis, without that axis.
    pub fn at(self, axis: isize, position: usize) -> Self {
        let shape = self.shape();
        self.along(axis, |at| self.narrow(axis, position, 1).reshape([&shape[..at], &shape[at + 1..]].concat()))
    }

    /// `length` positions of an axis, `step` apart; a negative step runs backwards from `start`.
    pub fn slice(self, axis: isize, start: usize, length: usize, step: isize) -> Self {
        let (rank, step) = (self.rank(), if length > 1 { step } else { 1 });
        self.along(axis, |axis| {
            let (starts, steps) = (with(&vec![0; rank], axis, start), with(&vec![1; rank], axis, step));
            self.apply(Op::Slice { starts, steps, shape: with(&self.shape(), axis, length) })
        })
    }

    /// Adds `(before, after)` elements of `fill` to each of the last `padding.len()` axes, in the axes' order.
    pub fn pad(self, padding: &[(usize, usize)], fill: impl Operand<'t>) -> Self {
        let untouched = std::iter::repeat_n((0, 0), self.rank().saturating_sub(padding.len()));
        let (before, after) = untouched.chain(padding.iter().copied()).unzip();
        self.tracer.push(Op::Pad { before, after }, &[self, fill.beside(self)])
    }

    /// Sliding windows: `axis` becomes the window's position, and a new last axis runs through the window.
    pub fn unfold(self, axis: isize, size: usize, stride: usize, dilation: usize) -> Self {
        self.along(axis, |axis| self.apply(Op::Unfold { axis, size, stride, dilation }))
    }

    /// Adds windows such as [`unfold`](Self::unfold) gives back onto an axis of `length`.
    pub fn fold(self, axis: usize, length: usize, stride: usize, dilation: usize) -> Self {
        self.apply(Op::Fold { axis, length, stride, dilation })
    }

    /// Replaces `axis` by the axes of `indices`. A negative index counts from the end; one out of range is an error.
    pub fn gather(self, axis: isize, indices: Self) -> Self {
        self.along(axis, |axis| self.pick(axis, indices.positions_below(self.shape()[axis])))
    }

    /// Resizes the last `sizes.len()` axes, as PyTorch's `interpolate` does in its `nearest` mode.
    pub fn resize_nearest(self, sizes: &[usize]) -> Self {
        sizes.iter().zip(-(sizes.len() as isize)..).fold(self, |x, (&size, axis)| {
            let length = x.dim(axis);
            let scale = length as f32 / size as f32;
            let source = |position| ((position as f32 * scale) as i64).min(length as i64 - 1);
            x.gather(axis, self.tracer.ints((0..size).map(source)))
        })
    }

    pub fn along(self, axis: isize, operation: impl FnOnce(usize) -> Self) -> Self {
        self.axis(axis).map_or(self, operation)
    }
}
