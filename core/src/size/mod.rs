//! Sizes that are known only when a plan runs.
//!
//! A *dimension* is a named whole number within a range, such as the length of a text. A [`Size`] is a formula of
//! dimensions. [`Ranges`] says for which of their values a graph or a plan holds.

mod assumptions;
mod cover;
mod interval;
mod ranges;
mod spelling;
mod stored;

use std::collections::BTreeMap;
use std::ops::{Add, Mul, Neg, Sub};
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::shape::gcd;
pub use assumptions::Assumptions;
pub use cover::Cover;
pub use ranges::{Condition, Range, Ranges, Test};
pub use spelling::Notation;

/// A whole number that may depend on dimensions: a sum of products, kept in one form so that `==` is meaningful.
///
/// ```
/// use tenure_core::Size;
///
/// let height = Size::dim(0);
/// let halved = (&height + 2 - 3).div_floor(2) + 1; // after a 3 x 3 filter with stride 2 and padding 1
/// assert_eq!(halved, (height + 1).div_floor(2));
/// assert_eq!(halved.at(&[225]), 113);
/// ```
#[derive(Clone, Default, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Size {
    /// Each product with its coefficient, which is not 0. Products and their factors are sorted.
    terms: Vec<(Vec<Factor>, i64)>,
    constant: i64,
}

#[derive(Clone, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
enum Factor {
    Dim(usize),
    /// Rounded down. The divisor is above 1.
    Quotient(Arc<Size>, i64),
    Least(Arc<Size>, Arc<Size>),
}

impl Size {
    /// The dimension at this position of the [`Ranges`].
    pub fn dim(position: usize) -> Self {
        Self::of(Factor::Dim(position))
    }

    fn of(factor: Factor) -> Self {
        Self { terms: vec![(vec![factor], 1)], constant: 0 }
    }

    fn sum_of(products: impl IntoIterator<Item = (Vec<Factor>, i64)>) -> Self {
        let mut sums = BTreeMap::<_, i64>::new();
        for (mut factors, coefficient) in products {
            factors.sort();
            let sum = sums.entry(factors).or_default();
            *sum = sum.saturating_add(coefficient);
        }
        let constant = sums.remove(&Vec::new()).unwrap_or(0);
        Self { terms: sums.into_iter().filter(|term| term.1 != 0).collect(), constant }
    }

    /// The terms, and the constant as a product of nothing.
    fn products(&self) -> impl Iterator<Item = (Vec<Factor>, i64)> {
        self.terms.iter().cloned().chain((self.constant != 0).then(|| (Vec::new(), self.constant)))
    }

    /// Its value, if it depends on no dimension.
    pub fn fixed(&self) -> Option<i64> {
        self.terms.is_empty().then_some(self.constant)
    }

    pub fn is_fixed(&self) -> bool {
        self.terms.is_empty()
    }

    /// Which dimension it is, if it is exactly one.
    pub fn as_dim(&self) -> Option<usize> {
        match self.lone_factor() {
            Some((&Factor::Dim(position), 0)) => Some(position),
            _ => None,
        }
    }

    /// The parts of a size of the form `factor + constant`.
    fn lone_factor(&self) -> Option<(&Factor, i64)> {
        match &self.terms[..] {
            [(factors, 1)] if factors.len() == 1 => Some((&factors[0], self.constant)),
            _ => None,
        }
    }

    /// Its value where the dimensions have these.
    pub fn at(&self, dims: &[usize]) -> i64 {
        let value = |factor: &Factor| match factor {
            Factor::Dim(position) => dims[*position] as i64,
            Factor::Quotient(size, divisor) => size.at(dims).div_euclid(*divisor),
            Factor::Least(left, right) => left.at(dims).min(right.at(dims)),
        };
        let product =
            |(factors, start): &(Vec<Factor>, i64)| factors.iter().map(value).fold(*start, i64::saturating_mul);
        self.terms.iter().map(product).fold(self.constant, i64::saturating_add)
    }

    /// As the length of an axis, which is never below 0.
    pub fn length_at(&self, dims: &[usize]) -> usize {
        self.at(dims).max(0).try_into().unwrap_or(usize::MAX)
    }

    /// The shape that these sizes have there.
    pub fn shape_at(sizes: &[Self], dims: &[usize]) -> Vec<usize> {
        sizes.iter().map(|size| size.length_at(dims)).collect()
    }

    pub fn all(shape: &[usize]) -> Vec<Self> {
        shape.iter().map(Self::from).collect()
    }

    pub fn depends_on(&self, dim: usize) -> bool {
        self.dims() >> dim & 1 == 1
    }

    /// One bit for each dimension that it mentions.
    fn dims(&self) -> u32 {
        let bits = |factor: &Factor| match factor {
            Factor::Dim(position) => 1 << position,
            Factor::Quotient(size, _) => size.dims(),
            Factor::Least(left, right) => left.dims() | right.dims(),
        };
        self.terms.iter().flat_map(|term| &term.0).fold(0, |all, factor| all | bits(factor))
    }

    /// The same formula of other sizes.
    pub fn substitute(&self, dim: &impl Fn(usize) -> Self) -> Self {
        self.map_factors(&|factor| match factor {
            Factor::Dim(position) => dim(*position),
            Factor::Quotient(size, divisor) => size.substitute(dim).div_floor(*divisor),
            Factor::Least(left, right) => left.substitute(dim).least(right.substitute(dim)),
        })
    }

    fn map_factors(&self, map: &dyn Fn(&Factor) -> Self) -> Self {
        self.products().map(|(factors, coefficient)| factors.iter().map(map).product::<Self>() * coefficient).sum()
    }

    /// The quotient by a number above 0, rounded down.
    pub fn div_floor(&self, divisor: i64) -> Self {
        assert!(divisor > 0, "a size is divided by {divisor}");
        let whole = Self::sum_of(self.products().map(|(factors, times)| (factors, times.div_euclid(divisor))));
        let rest = Self::sum_of(self.products().map(|(factors, times)| (factors, times.rem_euclid(divisor))));
        if rest.is_fixed() {
            return whole;
        }
        let common = rest.terms.iter().fold(divisor, |common, term| gcd(common, term.1));
        if common > 1 {
            return whole + rest.div_floor(common).div_floor(divisor / common);
        }
        match rest.lone_factor() {
            Some((Factor::Quotient(size, inner), offset)) if inner.checked_mul(divisor).is_some() => {
                whole + (&**size + offset * inner).div_floor(inner * divisor)
            }
            _ => whole + Self::of(Factor::Quotient(Arc::new(rest), divisor)),
        }
    }

    pub fn div_ceil(&self, divisor: i64) -> Self {
        (self + (divisor - 1)).div_floor(divisor)
    }

    /// The formula that gives this one when multiplied by `divisor`, if there is one.
    pub fn div_exact(&self, divisor: &Self) -> Option<Self> {
        let leading = |size: &Self| size.products().max_by_key(|(factors, _)| (factors.len(), factors.clone()));
        let (by_factors, by) = leading(divisor)?;
        let (mut quotient, mut rest) = (Self::default(), self.clone());
        while let Some((mut factors, coefficient)) = leading(&rest) {
            for factor in &by_factors {
                factors.remove(factors.iter().position(|it| it == factor)?);
            }
            let step = Self::sum_of([(factors, coefficient.checked_div(by)?)]);
            let before = leading(&rest).map(|it| it.0);
            rest = rest - &step * divisor;
            if leading(&rest).map(|it| it.0) == before {
                return None;
            }
            quotient = quotient + step;
        }
        Some(quotient)
    }

    /// The smaller of the two.
    pub fn least(&self, other: impl Into<Self>) -> Self {
        let other = other.into();
        match (self - &other).fixed() {
            Some(..=0) => self.clone(),
            Some(_) => other,
            None => Self::of(Factor::Least(Arc::new(self.min(&other).clone()), Arc::new(self.max(&other).clone()))),
        }
    }

    /// The larger of the two.
    pub fn most(&self, other: impl Into<Self>) -> Self {
        -(-self.clone()).least(-other.into())
    }
}

macro_rules! from_numbers {
    ($($number:ty),*) => {$(
        impl From<$number> for Size {
            fn from(number: $number) -> Self {
                Self { terms: Vec::new(), constant: i64::try_from(number as i128).unwrap_or(i64::MAX) }
            }
        }

        impl From<&$number> for Size {
            fn from(number: &$number) -> Self {
                Self::from(*number)
            }
        }
    )*};
}
from_numbers!(usize, isize, i64, i32);

impl From<&Size> for Size {
    fn from(size: &Size) -> Self {
        size.clone()
    }
}

macro_rules! arithmetic {
    ($($left:ty),*) => {$(
        impl<T: Into<Size>> Add<T> for $left {
            type Output = Size;
            fn add(self, other: T) -> Size {
                let other = other.into();
                match (self.fixed(), other.fixed()) {
                    (Some(left), Some(right)) => left.saturating_add(right).into(),
                    _ => Size::sum_of(self.products().chain(other.products())),
                }
            }
        }

        impl<T: Into<Size>> Sub<T> for $left {
            type Output = Size;
            fn sub(self, other: T) -> Size {
                self.add(-other.into())
            }
        }

        impl<T: Into<Size>> Mul<T> for $left {
            type Output = Size;
            fn mul(self, other: T) -> Size {
                multiply(&self, &other.into())
            }
        }
    )*};
}
arithmetic!(Size, &Size);

fn multiply(left: &Size, right: &Size) -> Size {
    if let (Some(left), Some(right)) = (left.fixed(), right.fixed()) {
        return left.saturating_mul(right).into();
    }
    Size::sum_of(left.products().flat_map(|(factors, times)| {
        right.products().map(move |(more, by)| ([&factors[..], &more].concat(), times.saturating_mul(by)))
    }))
}

impl Neg for Size {
    type Output = Self;
    fn neg(self) -> Self {
        self * -1
    }
}

impl<T: Into<Size>> std::iter::Sum<T> for Size {
    fn sum<I: Iterator<Item = T>>(sizes: I) -> Self {
        sizes.fold(Self::default(), Add::add)
    }
}

impl<T: Into<Size>> std::iter::Product<T> for Size {
    fn product<I: Iterator<Item = T>>(sizes: I) -> Self {
        sizes.fold(Self::from(1), Mul::mul)
    }
}

#[cfg(test)]
mod tests;
