//! The primitives. Every operator that users see is a short function over these.

use serde::{Deserialize, Serialize};
use tenure_core::{Array, DType, Scalar, Size, Type};

use super::{RegionId, Sized};

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Op {
    /// The graph's input at `position`.
    Input {
        position: usize,
        ty: Type,
    },
    /// A parameter that no run changes, so it may be folded and repacked ahead of time.
    Weight(usize),
    /// A parameter that commits change, as it was when the run began. It is never folded.
    State(usize),
    Constant(Array),
    /// The `i32` numbers from 0 up to this one. A kernel computes them, so they take no memory.
    Iota(usize),
    /// The present value of a size, as an `i32` scalar.
    Size(Size),
    /// For each of `length` positions, whether it is below the present value of `size`. It takes no memory either.
    Below {
        length: usize,
        size: Size,
    },
    Sized(Sized),
    /// A scalar function of operands that all have the result's shape.
    Map(Func),
    Reshape(Vec<usize>),
    /// Axis `i` of the result is axis `order[i]` of the operand.
    Permute(Vec<usize>),
    /// Repeats axes of size 1; the rank stays.
    Broadcast(Vec<usize>),
    Slice {
        starts: Vec<usize>,
        steps: Vec<isize>,
        shape: Vec<usize>,
    },
    /// Surrounds the first operand with the second, a scalar.
    Pad {
        before: Vec<usize>,
        after: Vec<usize>,
    },
    Concat {
        axis: usize,
    },
    /// Sliding windows: `axis` becomes the window's position, and a new last axis runs through the window.
    Unfold {
        axis: usize,
        size: usize,
        stride: usize,
        dilation: usize,
    },
    /// The adjoint of [`Op::Unfold`]: adds each element of each window to its place on an axis of `length`.
    Fold {
        axis: usize,
        length: usize,
        stride: usize,
        dilation: usize,
    },
    /// Replaces `axis` of the first operand by the axes of the second, which holds positions along it.
    Gather {
        axis: usize,
    },
    /// The first operand, with the rows along `axis` at the positions of the second replaced by the third. No two
    /// positions name one row, and one outside the axis names none. A slot that is given this gets only those rows.
    Update {
        axis: usize,
    },
    /// Of known groups `[groups, size]`: for each, the `bf16` scale at which codes of so many bits stand for it best.
    Scales {
        bits: u32,
    },
    /// Of such groups and their scales: the nearest codes.
    Codes {
        bits: u32,
    },
    /// The reduced axes stay, with size 1.
    Reduce {
        kind: Reduction,
        axes: Vec<usize>,
    },
    /// `[..., M, K]` by `[..., K, N]`, with equal leading axes.
    MatMul,
    /// `[N, C, ...]` by `[O, C / groups, ...]`, padded with zeros.
    Conv(Conv),
    /// A variable of a region: the operand at first, and then what its [`Op::Final`] gave in the iteration before.
    /// Position 0 counts the iterations.
    Carry {
        region: RegionId,
        position: usize,
    },
    /// Of a carry and its next value: the carry after the last iteration.
    Final,
    /// Of a region's counter and a tensor: this iteration's equal share of `axis`.
    Chunk {
        axis: usize,
    },
    /// Of a region's counter and a tensor: its values in all iterations, joined along `axis`.
    Collect {
        axis: usize,
    },
}

impl Op {
    /// Those of its sizes that may vary.
    pub fn sizes(&self) -> Vec<&Size> {
        match self {
            Op::Size(size) | Op::Below { size, .. } => vec![size],
            Op::Sized(sized) => sized.sizes(),
            _ => Vec::new(),
        }
    }

    /// The op where the dimensions have these values.
    pub fn at(&self, dims: &[usize]) -> Self {
        match self {
            Op::Sized(sized) => sized.at(dims),
            Op::Size(size) => Op::Constant(Array::scalar(DType::I32, Scalar::Int(size.at(dims)))),
            Op::Below { length, size } => {
                let flags = (0..*length as i64).map(|position| i64::from(position < size.at(dims)));
                Op::Constant(Array::from_data(Type::new(DType::Bool, [*length]), Vec::from_iter(flags)))
            }
            _ => self.clone(),
        }
    }

    /// Whether the op only picks elements, which makes it index arithmetic in whatever kernel reads it.
    pub fn is_movement(&self) -> bool {
        use Op::*;
        matches!(
            self,
            Reshape(_)
                | Permute(_)
                | Broadcast(_)
                | Slice { .. }
                | Pad { .. }
                | Unfold { .. }
                | Gather { .. }
                | Chunk { .. }
        )
    }

    /// Whether the op is applied wherever its result is read, so that it takes no memory.
    pub fn is_view(&self) -> bool {
        self.is_movement() || matches!(self, Op::Map(Func::Mask | Func::Unpack) | Op::Below { .. } | Op::Size(_))
    }

    /// Whether each element of an operand goes into exactly one element of the result, and the reverse.
    pub fn is_one_to_one(&self) -> bool {
        matches!(self, Op::Map(_) | Op::Reshape(_) | Op::Permute(_))
            && !matches!(self, Op::Map(Func::Mask | Func::Unpack))
    }

    pub fn is_contraction(&self) -> bool {
        matches!(self, Op::MatMul | Op::Conv(_))
    }

    /// Whether the op sums or compares many elements, and so gives its kernel its structure.
    pub fn is_anchor(&self) -> bool {
        self.is_contraction() || matches!(self, Op::Reduce { .. })
    }
}

/// How the terms of one element of a [`Op::Fold`] are found. Its place is `window * stride + tap * dilation`, and
/// either the windows or the taps are tried in turn.
pub struct FoldTerms {
    pub tries_windows: bool,
    pub count: usize,
}

impl FoldTerms {
    pub fn new(windows: usize, taps: usize, stride: usize, dilation: usize) -> Self {
        let count = |choices: usize, step, other_step| if step == 1 { choices.div_ceil(other_step) } else { choices };
        let (by_window, by_tap) = (count(windows, stride, dilation), count(taps, dilation, stride));
        Self { tries_windows: by_window < by_tap, count: by_window.min(by_tap) }
    }
}

/// One entry per spatial axis in each list.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Conv {
    pub strides: Vec<usize>,
    pub dilations: Vec<usize>,
    pub padding: Vec<(usize, usize)>,
    pub groups: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Func {
    Neg,
    Abs,
    Floor,
    Ceil,
    /// Halves go to the even neighbour.
    Round,
    Sqrt,
    Exp,
    Log,
    Sin,
    Cos,
    Atan,
    Tanh,
    Sigmoid,
    Erf,
    Add,
    Sub,
    Mul,
    /// Integers truncate.
    Div,
    /// The remainder of a truncating division.
    Rem,
    Pow,
    /// NaN if either operand is; on `bool`, or.
    Max,
    /// NaN if either operand is; on `bool`, and.
    Min,
    Equal,
    Less,
    LessEqual,
    /// Condition, value if true, value if false.
    Select,
    /// A select that hides the padding of a tensor. It is applied wherever the tensor is read, and never stored.
    Mask,
    Cast(DType),
    /// The operand itself, but with no gradient, and never computed ahead of time.
    Detach,
    /// Of a value, what it was computed from, and its derivative by that: the value, whose gradient goes by the derivative.
    Slope,
    /// The operand itself, as a node that is merged with no other, so that a gradient can be taken at it or replaced.
    Marked(usize),
    /// 31 well-mixed bits of two `i32`s.
    Hash,
    BitAnd,
    BitXor,
    /// The same 32 bits, from `f32` to `i32` or back.
    Reinterpret,
    /// Of a stored weight, or its integer codes, and scales: their product. It is computed wherever it is read, and
    /// never ahead of time.
    Unpack,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Reduction {
    Sum,
    Product,
    Max,
    Min,
}

impl Reduction {
    pub fn func(self) -> Func {
        match self {
            Self::Sum => Func::Add,
            Self::Product => Func::Mul,
            Self::Max => Func::Max,
            Self::Min => Func::Min,
        }
    }

    /// The result over no elements. Wide integers take the extremes that a device can hold.
    pub fn identity(self, dtype: DType) -> Scalar {
        let (lowest, highest) = match dtype {
            DType::Bool => (0, 1),
            DType::U8 => (0, u8::MAX.into()),
            DType::I8 => (i8::MIN.into(), i8::MAX.into()),
            DType::U16 => (0, u16::MAX.into()),
            DType::I16 => (i16::MIN.into(), i16::MAX.into()),
            DType::U32 | DType::U64 => (0, i32::MAX),
            _ => (i32::MIN, i32::MAX),
        };
        match self {
            Self::Sum => Scalar::Int(0).cast(dtype),
            Self::Product => Scalar::Int(1).cast(dtype),
            Self::Max if dtype.is_float() => Scalar::Float(f32::NEG_INFINITY),
            Self::Min if dtype.is_float() => Scalar::Float(f32::INFINITY),
            Self::Max => Scalar::Int(lowest.into()),
            Self::Min => Scalar::Int(highest.into()),
        }
    }
}
