//! Integer expressions over a kernel's loop variables. Every variable has a range, which lets most divisions cancel:
//! a chain of reshapes and transpositions usually comes out as a few multiplications.

use std::fmt;
use std::ops::{Add, Mul};
use std::rc::Rc;

use tenure_core::shape::gcd;

use super::expr::ExprId;

/// `constant + sum(coefficient * atom)`, with the atoms sorted and distinct.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(crate) struct Index {
    pub terms: Vec<(Atom, i64)>,
    pub constant: i64,
}

/// An atom is never negative, and neither is what it divides, so unsigned arithmetic computes it exactly.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(crate) enum Atom {
    /// A parameter of the generated function, below `extent`.
    Variable {
        name: &'static str,
        extent: i64,
    },
    /// A value that the kernel computes, below `extent`.
    Value {
        expr: ExprId,
        extent: i64,
    },
    Quotient(Rc<Index>, i64),
    Remainder(Rc<Index>, i64),
}

impl Atom {
    fn range(&self) -> (i64, i64) {
        match self {
            Self::Variable { extent, .. } | Self::Value { extent, .. } | Self::Remainder(_, extent) => (0, extent - 1),
            Self::Quotient(index, divisor) => {
                let (low, high) = index.range();
                (low / divisor, high / divisor)
            }
        }
    }
}

impl From<usize> for Index {
    fn from(constant: usize) -> Self {
        Self { terms: Vec::new(), constant: constant as i64 }
    }
}

impl From<Atom> for Index {
    fn from(atom: Atom) -> Self {
        match atom.range() {
            (low, high) if low == high => Self::default() + low,
            _ => Self { terms: vec![(atom, 1)], constant: 0 },
        }
    }
}

impl Index {
    pub fn variable(name: &'static str, extent: usize) -> Self {
        Atom::Variable { name, extent: extent as i64 }.into()
    }

    /// The least and greatest value.
    pub fn range(&self) -> (i64, i64) {
        self.terms.iter().fold((self.constant, self.constant), |(low, high), (atom, coefficient)| {
            let (least, most) = atom.range();
            let (a, b) = (least * coefficient, most * coefficient);
            (low + a.min(b), high + a.max(b))
        })
    }

    /// The quotient, rounded down, and the remainder.
    pub fn div_rem(&self, divisor: usize) -> (Self, Self) {
        let divisor = divisor as i64;
        let (whole, rest) = self.split(divisor);
        let (quotient, remainder) = rest.divide_rest(divisor);
        (whole + quotient, remainder)
    }

    /// `(self / 4, self % 4)`, if the remainder is the same for all values of the variables.
    pub fn as_component(&self) -> Option<(Self, usize)> {
        self.within_block(4)
    }

    /// The same for blocks of any `length`.
    pub fn within_block(&self, length: usize) -> Option<(Self, usize)> {
        let (vector, rest) = self.split(length as i64);
        rest.terms.is_empty().then_some((vector, rest.constant as usize))
    }

    /// `whole` and `rest` with `self = whole * divisor + rest`, where the least value of `rest` is in `0..divisor`.
    fn split(&self, divisor: i64) -> (Self, Self) {
        let (whole, rest): (Vec<_>, _) = self.terms.iter().cloned().partition(|(_, factor)| factor % divisor == 0);
        let rest = Self { terms: rest, constant: self.constant };
        let carried = rest.range().0.div_euclid(divisor);
        let terms = whole.into_iter().map(|(atom, factor)| (atom, factor / divisor)).collect();
        (Self { terms, constant: carried }, rest + -carried * divisor)
    }

    fn divide_rest(self, divisor: i64) -> (Self, Self) {
        if self.range().1 < divisor {
            return (Self::default(), self);
        }
        // What stays below a common factor cannot carry: (4a + 3) / 8 is a / 2.
        for factor in self.terms.iter().map(|(_, factor)| gcd(factor.abs(), divisor)).filter(|&factor| factor > 1) {
            let (coarse, fine) = self.split(factor);
            if fine.range().1 < factor {
                let (quotient, remainder) = coarse.div_rem((divisor / factor) as usize);
                return (quotient, remainder * factor + fine);
            }
        }
        match self.as_atom() {
            Some(Atom::Remainder(inner, modulus)) if modulus % divisor == 0 => {
                let (quotient, remainder) = inner.div_rem(divisor as usize);
                (quotient.div_rem((modulus / divisor) as usize).1, remainder)
            }
            Some(Atom::Quotient(inner, earlier)) => {
                (Atom::Quotient(inner.clone(), earlier * divisor).into(), Atom::Remainder(self.into(), divisor).into())
            }
            _ => {
                let shared = Rc::new(self);
                (Atom::Quotient(shared.clone(), divisor).into(), Atom::Remainder(shared, divisor).into())
            }
        }
    }

    fn as_atom(&self) -> Option<&Atom> {
        match &self.terms[..] {
            [(atom, 1)] if self.constant == 0 => Some(atom),
            _ => None,
        }
    }

    /// Replaces each `x / d * d + x % d` by `x`.
    fn recombined(self) -> Self {
        for (atom, factor) in &self.terms {
            let Atom::Remainder(inner, divisor) = atom else { continue };
            let quotient = inner.div_rem(*divisor as usize).0 * (factor * divisor);
            if !quotient.terms.is_empty() && quotient.terms.iter().all(|term| self.terms.contains(term)) {
                let parts = quotient + Self::from(atom.clone()) * *factor;
                let whole = Self::clone(inner) * *factor;
                return (self + parts * -1 + whole).recombined();
            }
        }
        self
    }

    /// Calls `visit` with each computed value that the index depends on.
    pub fn for_each_value(&self, visit: &mut impl FnMut(ExprId)) {
        for (atom, _) in &self.terms {
            match atom {
                Atom::Variable { .. } => {}
                Atom::Value { expr, .. } => visit(*expr),
                Atom::Quotient(inner, _) | Atom::Remainder(inner, _) => inner.for_each_value(visit),
            }
        }
    }
}

/// The row-major position of `coordinates` in `shape`.
pub(crate) fn ravel(coordinates: &[Index], shape: &[usize]) -> Index {
    let step =
        |flat: Index, (coordinate, &size): (&Index, &usize)| (flat * size as i64 + coordinate.clone()).recombined();
    coordinates.iter().zip(shape).fold(Index::default(), step)
}

/// The coordinates in `shape` of a row-major position.
pub(crate) fn unravel(flat: Index, shape: &[usize]) -> Vec<Index> {
    let mut coordinates = vec![Index::default(); shape.len()];
    let Some(outermost) = shape.iter().position(|&size| size > 1) else { return coordinates };
    let mut rest = flat;
    for axis in (outermost + 1..shape.len()).rev() {
        (rest, coordinates[axis]) = rest.div_rem(shape[axis]);
    }
    coordinates[outermost] = rest;
    coordinates
}

/// The coordinates in `to` of the element that a reshape takes from `coordinates` in `from`. Each run of axes with
/// the same element count on both sides is converted alone, so an axis that the reshape keeps stays as it is.
pub(crate) fn reshaped(coordinates: &[Index], from: &[usize], to: &[usize]) -> Vec<Index> {
    let (mut result, mut start) = (Vec::new(), 0);
    for end in 1..=from.len() {
        let (done, count) = (result.len(), from[start..end].iter().product::<usize>());
        if let Some(stop) = (done..=to.len()).find(|&stop| to[done..stop].iter().product::<usize>() == count) {
            result.extend(unravel(ravel(&coordinates[start..end], &from[start..end]), &to[done..stop]));
            start = end;
        }
    }
    result.resize(to.len(), Index::default());
    result
}

impl Add for Index {
    type Output = Self;

    fn add(mut self, other: Self) -> Self {
        for (atom, factor) in other.terms {
            match self.terms.binary_search_by(|term| term.0.cmp(&atom)) {
                Ok(position) => self.terms[position].1 += factor,
                Err(position) => self.terms.insert(position, (atom, factor)),
            }
        }
        self.terms.retain(|term| term.1 != 0);
        self + other.constant
    }
}

impl Add<i64> for Index {
    type Output = Self;

    fn add(self, constant: i64) -> Self {
        Self { constant: self.constant + constant, ..self }
    }
}

impl Mul<i64> for Index {
    type Output = Self;

    fn mul(self, factor: i64) -> Self {
        let terms = self.terms.into_iter().map(|(atom, own)| (atom, own * factor)).filter(|term| term.1 != 0);
        Self { terms: terms.collect(), constant: self.constant * factor }
    }
}

impl fmt::Display for Index {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let terms = self.terms.iter().map(|(atom, factor)| {
            let atom = match atom {
                Atom::Variable { name, .. } => name.to_string(),
                Atom::Value { expr, .. } => expr.to_string(),
                Atom::Quotient(inner, divisor) => format!("(({inner}) / {divisor})"),
                Atom::Remainder(inner, divisor) => format!("(({inner}) % {divisor})"),
            };
            if *factor == 1 { atom } else { format!("{factor}*{atom}") }
        });
        let constant = (self.constant != 0 || self.terms.is_empty()).then(|| self.constant.to_string());
        f.write_str(&tenure_core::shape::join(terms.chain(constant), " + "))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn evaluate(index: &Index, a: i64, b: i64) -> i64 {
        let dividend = |inner: &Index| {
            let value = evaluate(inner, a, b);
            assert!(value >= 0, "unsigned division of {value}");
            value
        };
        let term = |(atom, factor): &(Atom, i64)| {
            factor
                * match atom {
                    Atom::Variable { name: "a", .. } => a,
                    Atom::Variable { .. } | Atom::Value { .. } => b,
                    Atom::Quotient(inner, divisor) => dividend(inner) / divisor,
                    Atom::Remainder(inner, divisor) => dividend(inner) % divisor,
                }
        };
        index.terms.iter().map(term).sum::<i64>() + index.constant
    }

    #[test]
    fn a_vector_lane_survives_a_round_trip_through_coordinates() {
        let flat = Index::variable("a", 2 * 5 * 7 * 3) * 4 + 3;
        let coordinates = unravel(flat.clone(), &[2, 5, 7, 12]);
        assert_eq!(coordinates[3].as_component().map(|(_, lane)| lane), Some(3));
        assert_eq!(ravel(&coordinates, &[2, 5, 7, 12]), flat);
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 2000, failure_persistence: None, ..ProptestConfig::default() })]

        #[test]
        fn simplified_arithmetic_equals_integer_arithmetic(
            extents in (1..40usize, 1..9usize),
            steps in prop::collection::vec((-8..9i64, -8..9i64, -20..20i64, 1..13usize, 0..3), 1..5),
        ) {
            let mut index = Index::variable("a", extents.0);
            for &(scale, other, shift, divisor, pick) in &steps {
                let (quotient, remainder) = (index * scale + Index::variable("b", extents.1) * other + shift).div_rem(divisor);
                index = [quotient.clone(), remainder.clone(), ravel(&[quotient, remainder], &[1, divisor])][pick as usize].clone();
            }
            for (a, b) in (0..extents.0 as i64).flat_map(|a| (0..extents.1 as i64).map(move |b| (a, b))) {
                let expected = steps.iter().fold(a, |value, &(scale, other, shift, divisor, pick)| {
                    let sum = value * scale + b * other + shift;
                    [sum.div_euclid(divisor as i64), sum.rem_euclid(divisor as i64), sum][pick as usize]
                });
                prop_assert_eq!(evaluate(&index, a, b), expected);
                prop_assert!((index.range().0..=index.range().1).contains(&expected));
            }
        }
    }
}
