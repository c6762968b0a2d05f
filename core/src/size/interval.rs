//! Proofs about sizes: interval arithmetic, on ever smaller parts of the ranges until it decides.

use super::{Condition, Factor, Size, Test};
use crate::shape::gcd;

/// The least and the greatest value, both included.
pub(super) type Interval = (i64, i64);

impl Size {
    /// No value lies outside it, though its ends may not be reached.
    pub(super) fn interval(&self, dims: &[Interval]) -> Interval {
        let product = |(factors, times): &(Vec<Factor>, i64)| {
            factors.iter().map(|factor| factor.interval(dims)).fold((*times, *times), |(a, b), (c, d)| {
                let corners = [a.saturating_mul(c), a.saturating_mul(d), b.saturating_mul(c), b.saturating_mul(d)];
                corners.into_iter().fold((i64::MAX, i64::MIN), |(low, high), it| (low.min(it), high.max(it)))
            })
        };
        let add = |(a, b): Interval, (c, d): Interval| (a.saturating_add(c), b.saturating_add(d));
        self.terms.iter().map(product).fold((self.constant, self.constant), add)
    }

    /// A size of the same sign, without the positive factors that all terms share.
    pub(super) fn without_common_factors(&self, dims: &[Interval]) -> Self {
        let factors = self.terms.first().map_or(&[][..], |term| &term.0);
        let positive = factors.iter().filter(|factor| factor.interval(dims).0 > 0);
        let number =
            self.terms.iter().fold(self.constant.saturating_abs(), |common, term| gcd(common, term.1.saturating_abs()));
        let reduced = self.div_exact(&number.into()).unwrap_or_else(|| self.clone());
        positive.fold(reduced, |size, factor| size.div_exact(&Self::of(factor.clone())).unwrap_or(size))
    }
}

impl Factor {
    fn interval(&self, dims: &[Interval]) -> Interval {
        match self {
            Self::Dim(position) => dims[*position],
            Self::Quotient(size, divisor) => {
                let (low, high) = size.interval(dims);
                (low.div_euclid(*divisor), high.div_euclid(*divisor))
            }
            Self::Least(left, right) => {
                let (left, right) = (left.interval(dims), right.interval(dims));
                (left.0.min(right.0), left.1.min(right.1))
            }
        }
    }
}

/// What intervals tell about a claim, for all values of the dimensions within theirs.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Verdict {
    Always,
    Never,
    /// One bit for each dimension that could decide it.
    DependsOn(u32),
}

impl Verdict {
    pub fn all(verdicts: impl IntoIterator<Item = Self>) -> Self {
        let mut open = 0;
        for verdict in verdicts {
            match verdict {
                Self::Never => return Self::Never,
                Self::DependsOn(dims) => open |= dims,
                Self::Always => {}
            }
        }
        if open == 0 { Self::Always } else { Self::DependsOn(open) }
    }

    pub fn opposite(self) -> Self {
        match self {
            Self::Always => Self::Never,
            Self::Never => Self::Always,
            open => open,
        }
    }
}

impl Condition {
    pub(super) fn verdict(&self, dims: &[Interval]) -> Verdict {
        let (low, high) = self.size.interval(dims);
        let (is_zero, is_not_zero) = (low == 0 && high == 0, low > 0 || high < 0);
        let (always, never) = match self.test {
            Test::Zero => (is_zero, is_not_zero),
            Test::NotZero => (is_not_zero, is_zero),
            Test::NotNegative => (low >= 0, high < 0),
        };
        match (always, never) {
            (true, _) => Verdict::Always,
            (_, true) => Verdict::Never,
            _ => Verdict::DependsOn(self.size.dims()),
        }
    }
}

/// The answer to whether a claim holds anywhere.
#[derive(PartialEq)]
pub(super) enum Search {
    At(Vec<usize>),
    Nowhere,
    GaveUp,
}

/// Looks for values of the dimensions at which the claim holds, large ones first, in at most `parts` parts.
pub(super) fn search(dims: Vec<Interval>, parts: usize, claim: impl Fn(&[Interval]) -> Verdict) -> Search {
    let mut pending = vec![dims];
    for _ in 0..parts {
        let Some(mut part) = pending.pop() else { return Search::Nowhere };
        match claim(&part) {
            Verdict::Always => return Search::At(part.iter().map(|it| it.1 as usize).collect()),
            Verdict::Never => {}
            Verdict::DependsOn(open) => {
                let candidates = (0..part.len()).filter(|dim| open >> dim & 1 == 1);
                let widest = candidates.max_by_key(|&dim| part[dim].1 - part[dim].0).unwrap_or(0);
                let (low, high) = part[widest];
                part[widest] = (low, low.midpoint(high));
                pending.push(part.clone());
                part[widest] = (low.midpoint(high) + 1, high);
                pending.push(part);
            }
        }
    }
    Search::GaveUp
}
