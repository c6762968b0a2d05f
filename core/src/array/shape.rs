//! Shapes, and the type of a whole tensor.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::limits::{MAX_ELEMENTS, MAX_RANK};
use crate::{ArrayError, Bytes, DType, Encoding};

/// An element type and a static shape.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Type {
    pub dtype: DType,
    pub shape: Vec<usize>,
}

impl Type {
    pub fn new(dtype: DType, shape: impl Into<Vec<usize>>) -> Self {
        Self { dtype, shape: shape.into() }
    }

    pub fn elements(&self) -> usize {
        self.shape.iter().product()
    }

    /// In the [plain](Encoding::plain) encoding.
    pub fn device_bytes(&self) -> Bytes {
        Encoding::plain(self.dtype).bytes(self.elements())
    }
}

impl fmt::Display for Type {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}[{}]", self.dtype, join(&self.shape, "x"))
    }
}

/// The element count, if an array can have this shape. Empty axes count as 1 towards the limit.
pub fn checked_elements(shape: &[usize]) -> Result<usize, ArrayError> {
    if shape.len() > MAX_RANK {
        return Err(ArrayError::Rank(shape.len()));
    }
    elements_within(shape, MAX_ELEMENTS).ok_or_else(|| ArrayError::TooLarge(shape.into()))
}

pub fn elements_within(shape: &[usize], limit: usize) -> Option<usize> {
    let bound = shape.iter().try_fold(1usize, |count, &size| count.checked_mul(size.max(1)))?;
    (bound <= limit).then(|| shape.iter().product())
}

/// Row-major strides, in elements.
pub fn strides(shape: &[usize]) -> Vec<usize> {
    (0..shape.len()).map(|axis| shape[axis + 1..].iter().product()).collect()
}

/// `items[order[0]], items[order[1]], ...`
pub fn permuted<T: Clone>(items: &[T], order: &[usize]) -> Vec<T> {
    order.iter().map(|&axis| items[axis].clone()).collect()
}

pub fn inverse(order: &[usize]) -> Vec<usize> {
    let mut inverse = vec![0; order.len()];
    for (position, &axis) in order.iter().enumerate() {
        inverse[axis] = position;
    }
    inverse
}

pub fn gcd(a: i64, b: i64) -> i64 {
    if b == 0 { a } else { gcd(b, a % b) }
}

/// A copy of `items` with one of them replaced.
pub fn with<T: Clone>(items: &[T], axis: usize, item: T) -> Vec<T> {
    let mut items = items.to_vec();
    items[axis] = item;
    items
}

pub fn join<T: ToString>(items: impl IntoIterator<Item = T>, separator: &str) -> String {
    items.into_iter().map(|item| item.to_string()).collect::<Vec<_>>().join(separator)
}
