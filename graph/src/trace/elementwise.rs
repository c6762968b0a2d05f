//! Scalar functions, operators and activations.

use std::f32::consts::{FRAC_1_SQRT_2, FRAC_2_PI};
use std::ops;

use tenure_core::{DType, Scalar};

use super::Tensor;
use crate::ir::{Func, Op, Sized};

/// A tensor, or a number, which takes the element type of the tensor that it meets.
pub trait Operand<'t>: Copy {
    const IS_NUMBER: bool = false;

    fn beside(self, other: Tensor<'t>) -> Tensor<'t>;
}

impl<'t> Operand<'t> for Tensor<'t> {
    fn beside(self, _: Tensor<'t>) -> Tensor<'t> {
        self
    }
}

impl<'t> Operand<'t> for f32 {
    const IS_NUMBER: bool = true;

    fn beside(self, other: Tensor<'t>) -> Tensor<'t> {
        let (dtype, number) = (other.dtype(), Scalar::Float(self));
        if dtype.is_float() {
            // Narrow floats are computed in f32, so the number keeps all its digits.
            return other
                .tracer
                .constant(tenure_core::Array::from_scalars(tenure_core::Type::new(dtype, []), [number]));
        }
        if number.cast(dtype).to_f64() != number.to_f64() {
            return other.tracer.fail(format!("{self} is not a value of {dtype}; cast the tensor first"));
        }
        other.tracer.scalar(dtype, number)
    }
}

macro_rules! functions {
    ($($name:ident: $func:ident),*; $($binary:ident: $binary_func:ident),*) => {
        $(pub fn $name(self) -> Self {
            self.map(Func::$func, &[])
        })*

        $(pub fn $binary(self, other: impl Operand<'t>) -> Self {
            self.map(Func::$binary_func, &[other.beside(self)])
        })*
    };
}

impl<'t> Tensor<'t> {
    functions!(
        abs: Abs, floor: Floor, ceil: Ceil, round: Round, sqrt: Sqrt, exp: Exp, log: Log, sin: Sin, cos: Cos,
        atan: Atan, tanh: Tanh, sigmoid: Sigmoid, erf: Erf, detach: Detach;
        equal: Equal, less: Less, less_equal: LessEqual
    );

    /// Equal tensors share the gradient. A number is a bound, at which there is none.
    pub fn maximum(self, other: impl Operand<'t>) -> Self {
        self.extreme(Func::Max, other)
    }

    /// Ties are as in [`maximum`](Self::maximum).
    pub fn minimum(self, other: impl Operand<'t>) -> Self {
        self.extreme(Func::Min, other)
    }

    fn extreme<O: Operand<'t>>(self, func: Func, other: O) -> Self {
        let other = other.beside(self);
        let value = self.map(func, &[other]);
        if O::IS_NUMBER || !value.dtype().is_float() {
            return value;
        }
        let share = |own: Self| (!self.equal(other)).select(own.equal(value).cast(value.dtype()), 0.5);
        value.with_slopes(&[(self, share(self)), (other, share(other))])
    }

    pub fn pow(self, exponent: impl Operand<'t>) -> Self {
        let exponent = exponent.beside(self);
        let constant = match &self.tracer.graph()[exponent.id].op {
            Op::Constant(array) if array.shape().is_empty() => Some(array.get(0)),
            _ => None,
        };
        // A device's pow goes through a logarithm, which loses digits that a product keeps.
        match constant.map(Scalar::to_f64) {
            Some(2.0) => self * self,
            Some(3.0) => self * self * self,
            _ => self.map(Func::Pow, &[exponent]),
        }
    }

    /// This function of `x`, with `slope` as its derivative. The steps that compute it then need no finite gradients.
    pub fn with_slope(self, x: Self, slope: impl Operand<'t>) -> Self {
        self.map(Func::Slope, &[x, slope.beside(x)])
    }

    /// As [`with_slope`](Self::with_slope), for a function of several operands.
    pub fn with_slopes(self, slopes: &[(Self, Self)]) -> Self {
        let paths = slopes.iter().map(|&(x, slope)| self.with_slope(x, slope));
        paths.reduce(|sum, path| self.with_slope(sum + path, 1.0)).unwrap_or(self)
    }

    pub fn greater(self, other: impl Operand<'t>) -> Self {
        other.beside(self).less(self)
    }

    pub fn greater_equal(self, other: impl Operand<'t>) -> Self {
        other.beside(self).less_equal(self)
    }

    /// `if_true` where this `bool` tensor holds, and `if_false` elsewhere.
    pub fn select(self, if_true: Self, if_false: impl Operand<'t>) -> Self {
        self.map(Func::Select, &[if_true, if_false.beside(if_true)])
    }

    /// A tensor of this one's type and shape, full of `value`.
    pub fn full_like(self, value: f32) -> Self {
        value.beside(self).broadcast_to(self.sizes())
    }

    /// By its bits, since a driver may assume that `x == x`.
    pub fn is_nan(self) -> Self {
        if !self.dtype().is_float() {
            return !self.equal(self);
        }
        self.magnitude_bits().greater(self.tracer.int(f32::INFINITY.to_bits()))
    }

    /// By its bits, since a driver may assume that there is no infinity. Every integer is finite.
    pub fn is_finite(self) -> Self {
        self.magnitude_bits().less(self.tracer.int(f32::INFINITY.to_bits()))
    }

    /// `i32` numbers in the same order, with NaN above all.
    pub(crate) fn order_keys(self) -> Self {
        let size = self.magnitude_bits();
        self.is_nan().select(self.tracer.int(i32::MAX), self.less(0.0).select(-size, size))
    }

    fn magnitude_bits(self) -> Self {
        self.cast(DType::F32).map(Func::Reinterpret, &[]).map(Func::BitAnd, &[self.tracer.int(i32::MAX)])
    }

    pub fn cast(self, dtype: DType) -> Self {
        self.map(Func::Cast(dtype), &[])
    }

    pub fn clamp(self, low: impl Operand<'t>, high: impl Operand<'t>) -> Self {
        self.maximum(low).minimum(high)
    }

    pub fn relu(self) -> Self {
        self.maximum(0.0)
    }

    pub fn leaky_relu(self, slope: impl Operand<'t>) -> Self {
        self.greater(0.0).select(self, self * slope)
    }

    pub fn silu(self) -> Self {
        self.swish(1.0)
    }

    /// `x * sigmoid(alpha * x)`.
    pub fn swish(self, alpha: f32) -> Self {
        let scaled = if alpha == 1.0 { self } else { self * alpha };
        let gate = scaled.sigmoid();
        (self * gate).with_slope(self, gate * (scaled * (1.0 - gate) + 1.0))
    }

    pub fn gelu(self) -> Self {
        self * 0.5 * ((self * FRAC_1_SQRT_2).erf() + 1.0)
    }

    /// GELU's approximation through tanh.
    pub fn gelu_tanh(self) -> Self {
        self * 0.5 * (((self + self.pow(3.0) * 0.044715) * FRAC_2_PI.sqrt()).tanh() + 1.0)
    }

    pub fn softplus(self) -> Self {
        // Only a negative number is exponentiated, so nothing overflows.
        let is_negative = self.less(0.0);
        let small = is_negative.select(self, -self).exp();
        let series = [1.0, -1.0 / 2.0, 1.0 / 3.0, -1.0 / 4.0, 1.0 / 5.0, -1.0 / 6.0];
        let value = (!is_negative).select(self, 0.0) + small.near_zero(|x| x, &series, (small + 1.0).log());
        value.with_slope(self, self.sigmoid())
    }

    /// `elsewhere`, but below 0.1, where a number beside 1 loses its digits, `self` times a polynomial in `variable`.
    /// The caller gives it [a slope](Self::with_slope), since the branch that is not taken may overflow.
    pub fn near_zero(self, variable: fn(Self) -> Self, coefficients: &[f32], elsewhere: Self) -> Self {
        let terms = coefficients.iter().rev().map(|coefficient| coefficient.beside(self));
        let series = terms.reduce(|sum, term| sum * variable(self) + term).map_or(self, |sum| sum * self);
        self.abs().less(0.1).select(series, elsewhere)
    }

    /// The number that fills a constant.
    pub fn only_number(self) -> Option<Scalar> {
        let source = match &self.tracer.graph()[self.id].op {
            Op::Constant(array) => return array.uniform(),
            Op::Broadcast(_) | Op::Reshape(_) | Op::Sized(Sized::Broadcast(_) | Sized::Reshape(_)) => {
                self.operands()[0]
            }
            _ => return None,
        };
        source.only_number()
    }

    pub fn map(self, func: Func, others: &[Self]) -> Self {
        let Some(shape) =
            others.iter().try_fold(self.sizes(), |shape, other| self.tracer.broadcast(&shape, &other.sizes()))
        else {
            let others = tenure_core::shape::join(others.iter().map(|other| other.ty()), " and ");
            return self.tracer.fail(format!("{} cannot broadcast {} with {others}", Op::Map(func), self.ty()));
        };
        if let (Func::Div | Func::Rem, [divisor]) = (func, others)
            && !divisor.dtype().is_float()
        {
            self.tracer.require(!divisor.equal(0.0), "an integer is divided by zero");
        }
        // Mesa takes a division by a literal zero for undefined.
        if let (Func::Div, [divisor]) = (func, others)
            && let Some(Scalar::Float(zero @ 0.0)) = divisor.only_number()
        {
            return self * zero.recip().beside(*divisor).broadcast_to(shape);
        }
        let operands: Vec<_> = [&[self], others].concat().iter().map(|x| x.broadcast_to(&*shape)).collect();
        self.tracer.push(Op::Map(func), &operands)
    }
}

macro_rules! operators {
    ($($operator:ident $method:ident),*) => {$(
        impl<'t, T: Operand<'t>> ops::$operator<T> for Tensor<'t> {
            type Output = Self;

            fn $method(self, other: T) -> Self {
                self.map(Func::$operator, &[other.beside(self)])
            }
        }

        impl<'t> ops::$operator<Tensor<'t>> for f32 {
            type Output = Tensor<'t>;

            fn $method(self, other: Tensor<'t>) -> Tensor<'t> {
                self.beside(other).map(Func::$operator, &[other])
            }
        }
    )*};
}

operators!(Add add, Sub sub, Mul mul, Div div, Rem rem);

impl ops::Neg for Tensor<'_> {
    type Output = Self;

    fn neg(self) -> Self {
        self.map(Func::Neg, &[])
    }
}

impl ops::Not for Tensor<'_> {
    type Output = Self;

    fn not(self) -> Self {
        self.equal(0.0)
    }
}
