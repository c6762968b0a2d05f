//! The axis along which a tensor is taken apart.

use tenure_core::shape::with;

use crate::Tensor;

/// An axis, read as `outer` repetitions of the positions that are cut. A reshape can merge the batch into another axis.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Cut {
    pub axis: usize,
    pub outer: usize,
}

impl Cut {
    pub const fn along(axis: usize) -> Self {
        Self { axis, outer: 1 }
    }

    /// How many positions there are to cut.
    pub fn length(self, shape: &[usize]) -> usize {
        shape[self.axis] / self.outer
    }

    /// The shape of `length` of those positions.
    pub fn shape(self, shape: &[usize], length: usize) -> Vec<usize> {
        with(shape, self.axis, self.outer * length)
    }

    /// The same positions after a reshape, if they lie in one axis there.
    pub(super) fn regrouped(self, from: &[usize], to: &[usize]) -> Option<Self> {
        let before = from[..self.axis].iter().product::<usize>() * self.outer;
        let axis = (0..to.len()).find(|&axis| to[..=axis].iter().product::<usize>() > before)?;
        let earlier: usize = to[..axis].iter().product();
        let outer = before / earlier;
        (outer * earlier == before && to[axis].is_multiple_of(outer)).then_some(Self { axis, outer })
    }

    /// Applies an operation on the cut positions, which it is given as an axis of their own.
    pub fn apply<'t>(
        self,
        tensors: &[Tensor<'t>],
        operation: impl FnOnce(&[Tensor<'t>], isize) -> Tensor<'t>,
    ) -> Tensor<'t> {
        self.merged(operation(&Vec::from_iter(tensors.iter().map(|&x| self.exposed(x))), self.exposed_axis()))
    }

    pub fn exposed(self, x: Tensor<'_>) -> Tensor<'_> {
        let (shape, axis) = (x.shape(), self.axis);
        match shape.get(axis) {
            Some(size) if self.outer > 1 => {
                x.reshape([&shape[..axis], &[self.outer, size / self.outer], &shape[axis + 1..]].concat())
            }
            _ => x,
        }
    }

    pub fn exposed_axis(self) -> isize {
        (self.axis + usize::from(self.outer > 1)) as isize
    }

    pub fn merged(self, x: Tensor<'_>) -> Tensor<'_> {
        let (shape, axis) = (x.shape(), self.axis);
        match shape.get(axis + 1) {
            Some(size) if self.outer > 1 => {
                x.reshape([&shape[..axis], &[self.outer * size], &shape[axis + 2..]].concat())
            }
            _ => x,
        }
    }

    pub fn join<'t>(self, parts: &[Tensor<'t>]) -> Tensor<'t> {
        self.apply(parts, |parts, axis| parts[0].tracer().concat(parts, axis))
    }
}
