//! A size in a file: a flat list of numbers, so that reading one cannot recurse without end.
//!
//! A sum is its constant, the count of its terms, and each term. A term is its coefficient, the count of its factors,
//! and each factor. A factor is `0` and a dimension, `1`, a divisor and a sum, or `2` and two sums.

use std::sync::Arc;

use super::{Factor, Ranges, Size};
use crate::limits::{MAX_DIMS, MAX_ELEMENTS, MAX_NESTING};

impl Size {
    pub(crate) fn to_numbers(&self) -> Vec<i64> {
        let mut numbers = vec![self.constant, self.terms.len() as i64];
        for (factors, coefficient) in &self.terms {
            numbers.extend([*coefficient, factors.len() as i64]);
            numbers.extend(factors.iter().flat_map(|factor| match factor {
                Factor::Dim(position) => vec![0, *position as i64],
                Factor::Quotient(size, divisor) => [vec![1, *divisor], size.to_numbers()].concat(),
                Factor::Least(left, right) => [vec![2], left.to_numbers(), right.to_numbers()].concat(),
            }));
        }
        numbers
    }

    pub(crate) fn from_numbers(numbers: &[i64]) -> Option<Self> {
        let mut numbers = numbers.iter().copied();
        read_sum(&mut numbers, 0).filter(|_| numbers.next().is_none())
    }
}

fn read_sum(numbers: &mut impl Iterator<Item = i64>, depth: usize) -> Option<Size> {
    let mut products = vec![(Vec::new(), numbers.next().filter(|_| depth < MAX_NESTING)?)];
    for _ in 0..numbers.next()? {
        let coefficient = numbers.next()?;
        let factors = (0..numbers.next()?).map(|_| read_factor(numbers, depth + 1)).collect::<Option<_>>()?;
        products.push((factors, coefficient));
    }
    Some(Size::sum_of(products))
}

fn read_factor(numbers: &mut impl Iterator<Item = i64>, depth: usize) -> Option<Factor> {
    match numbers.next()? {
        0 => usize::try_from(numbers.next()?).ok().filter(|&dim| dim < MAX_DIMS).map(Factor::Dim),
        1 => {
            let divisor = numbers.next().filter(|&divisor| divisor > 1)?;
            Some(Factor::Quotient(Arc::new(read_sum(numbers, depth)?), divisor))
        }
        2 => Some(Factor::Least(Arc::new(read_sum(numbers, depth)?), Arc::new(read_sum(numbers, depth)?))),
        _ => None,
    }
}

impl Ranges {
    /// Whether the size mentions only its dimensions.
    pub fn defines(&self, size: &Size) -> bool {
        size.dims().checked_shr(self.dims.len() as u32).unwrap_or(0) == 0
    }

    /// What every other method takes for granted.
    pub(crate) fn is_well_formed(&self) -> bool {
        self.dims.len() <= MAX_DIMS
            && self.dims.iter().all(|range| range.least <= range.greatest && range.greatest <= MAX_ELEMENTS)
            && self.conditions.iter().all(|condition| self.defines(&condition.size))
    }
}
