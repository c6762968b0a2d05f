//! Primitives whose shapes are formulas of dimensions. The compiler replaces them before it plans.

use serde::{Deserialize, Serialize};
use tenure_core::{DType, Size, Type};

use super::Op;

/// An [`Op`] of the same name, with sizes in place of numbers. It is used only where a size or an operand varies.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Sized {
    Input { position: usize, dtype: DType, shape: Vec<Size> },
    Iota(Size),
    Reshape(Vec<Size>),
    Broadcast(Vec<Size>),
    Slice { starts: Vec<Size>, steps: Vec<isize>, shape: Vec<Size> },
    Pad { before: Vec<Size>, after: Vec<Size> },
    Fold { axis: usize, length: Size, stride: usize, dilation: usize },
}

impl Sized {
    /// The same op, if it has such a form.
    pub fn of(op: &Op) -> Option<Self> {
        Some(match op {
            Op::Sized(sized) => sized.clone(),
            Op::Input { position, ty } => {
                Self::Input { position: *position, dtype: ty.dtype, shape: Size::all(&ty.shape) }
            }
            Op::Iota(length) => Self::Iota(length.into()),
            Op::Reshape(shape) => Self::Reshape(Size::all(shape)),
            Op::Broadcast(shape) => Self::Broadcast(Size::all(shape)),
            Op::Slice { starts, steps, shape } => {
                Self::Slice { starts: Size::all(starts), steps: steps.clone(), shape: Size::all(shape) }
            }
            Op::Pad { before, after } => Self::Pad { before: Size::all(before), after: Size::all(after) },
            &Op::Fold { axis, length, stride, dilation } => {
                Self::Fold { axis, length: length.into(), stride, dilation }
            }
            _ => return None,
        })
    }

    pub fn sizes(&self) -> Vec<&Size> {
        match self {
            Self::Iota(length) | Self::Fold { length, .. } => vec![length],
            Self::Input { shape, .. } | Self::Reshape(shape) | Self::Broadcast(shape) => shape.iter().collect(),
            Self::Slice { starts: first, shape: second, .. } | Self::Pad { before: first, after: second } => {
                first.iter().chain(second).collect()
            }
        }
    }

    /// The op where the dimensions have these values.
    pub fn at(&self, dims: &[usize]) -> Op {
        let at = |sizes: &[Size]| Size::shape_at(sizes, dims);
        match self {
            Self::Input { position, dtype, shape } => {
                Op::Input { position: *position, ty: Type::new(*dtype, at(shape)) }
            }
            Self::Iota(length) => Op::Iota(length.length_at(dims)),
            Self::Reshape(shape) => Op::Reshape(at(shape)),
            Self::Broadcast(shape) => Op::Broadcast(at(shape)),
            Self::Slice { starts, steps, shape } => {
                Op::Slice { starts: at(starts), steps: steps.clone(), shape: at(shape) }
            }
            Self::Pad { before, after } => Op::Pad { before: at(before), after: at(after) },
            &Self::Fold { axis, ref length, stride, dilation } => {
                Op::Fold { axis, length: length.length_at(dims), stride, dilation }
            }
        }
    }
}

/// A shape as an argument: an array, slice or vector of numbers, or a slice or vector of [`Size`]s.
#[derive(Clone, Debug)]
pub struct Shape(pub Vec<Size>);

macro_rules! shapes {
    ($([$($generic:tt)*] $list:ty),*) => {$(
        impl<$($generic)*> From<$list> for Shape {
            fn from(list: $list) -> Self {
                Self(list.iter().map(Size::from).collect())
            }
        }
    )*};
}
shapes!([const N: usize] [usize; N], [const N: usize] &[usize; N]);
shapes!([] &[usize], [] Vec<usize>, [] &Vec<usize>, [] &[Size], [] Vec<Size>);
