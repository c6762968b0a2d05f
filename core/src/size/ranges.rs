//! The values of the dimensions for which a graph or a plan holds.

use serde::{Deserialize, Serialize};

use super::interval::{Interval, Search, Verdict, search};
use super::{Factor, Size};

/// How many parts of the ranges one proof may look at. What it leaves open counts as not proved.
const PROOF_PARTS: usize = 1 << 14;

/// The values of one dimension, both ends included.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Range {
    pub name: String,
    pub least: usize,
    pub greatest: usize,
}

/// A claim about a size.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Condition {
    pub size: Size,
    pub test: Test,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Test {
    Zero,
    NotZero,
    NotNegative,
}

/// The values within each dimension's range that meet all the conditions. With no dimensions, all sizes are fixed.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Ranges {
    pub dims: Vec<Range>,
    pub conditions: Vec<Condition>,
}

impl Range {
    pub fn contains(&self, value: usize) -> bool {
        (self.least..=self.greatest).contains(&value)
    }
}

impl Condition {
    pub fn equal(left: impl Into<Size>, right: impl Into<Size>) -> Self {
        Self { size: left.into() - right, test: Test::Zero }
    }

    pub fn at_most(left: impl Into<Size>, right: impl Into<Size>) -> Self {
        Self { size: right.into() - left, test: Test::NotNegative }
    }

    pub fn opposite(&self) -> Self {
        match self.test {
            Test::Zero => Self { size: self.size.clone(), test: Test::NotZero },
            Test::NotZero => Self { size: self.size.clone(), test: Test::Zero },
            Test::NotNegative => Self::at_most(&self.size, -1),
        }
    }

    pub fn holds_at(&self, dims: &[usize]) -> bool {
        match self.test {
            Test::Zero => self.size.at(dims) == 0,
            Test::NotZero => self.size.at(dims) != 0,
            Test::NotNegative => self.size.at(dims) >= 0,
        }
    }
}

impl Ranges {
    pub fn contains(&self, dims: &[usize]) -> bool {
        self.dims.len() == dims.len()
            && self.dims.iter().zip(dims).all(|(range, &value)| range.contains(value))
            && self.conditions.iter().all(|condition| condition.holds_at(dims))
    }

    pub fn position(&self, name: &str) -> Option<usize> {
        self.dims.iter().position(|range| range.name == name)
    }

    pub(super) fn intervals(&self) -> Vec<Interval> {
        self.dims.iter().map(|range| (range.least as i64, range.greatest as i64)).collect()
    }

    /// Whether it contains a part.
    pub(super) fn verdict(&self, part: &[Interval]) -> Verdict {
        let within = self.intervals().into_iter().zip(part).enumerate().map(|(dim, (own, part))| {
            if part.1 < own.0 || own.1 < part.0 {
                Verdict::Never
            } else if own.0 <= part.0 && part.1 <= own.1 {
                Verdict::Always
            } else {
                Verdict::DependsOn(1 << dim)
            }
        });
        Verdict::all(within.chain(self.conditions.iter().map(|condition| condition.verdict(part))))
    }

    /// Whether the claim is proved for all its values.
    pub fn proves(&self, claim: &Condition) -> bool {
        if claim.size.is_fixed() {
            return claim.holds_at(&[]);
        }
        let intervals = self.intervals();
        let failure = Condition { size: claim.size.without_common_factors(&intervals), test: claim.test }.opposite();
        // Conditions on other dimensions would only multiply the parts.
        let related = Vec::from_iter(self.conditions.iter().filter(|it| it.size.dims() & failure.size.dims() != 0));
        let fails = |part: &[Interval]| Verdict::all(related.iter().chain([&&failure]).map(|it| it.verdict(part)));
        related.contains(&claim) || search(intervals, PROOF_PARTS, fails) == Search::Nowhere
    }

    /// Whether the test passes for the values of these sizes throughout. False where they are too many to try.
    pub fn all(&self, sizes: &[&Size], test: impl Fn(&[i64]) -> bool) -> bool {
        let mut points = vec![Vec::new()];
        for (dim, range) in self.dims.iter().enumerate() {
            let least = if sizes.iter().any(|size| size.depends_on(dim)) { range.least } else { range.greatest };
            if points.len().saturating_mul(range.greatest - least + 1) > PROOF_PARTS {
                return false;
            }
            points = points
                .iter()
                .flat_map(|point| (least..=range.greatest).map(move |it| [point, &[it][..]].concat()))
                .collect();
        }
        points.iter().all(|point| test(&Vec::from_iter(sizes.iter().map(|size| size.at(point)))))
    }

    /// The least number that the size is proved never to exceed.
    pub fn greatest(&self, size: &Size) -> i64 {
        let (mut low, mut high) = size.interval(&self.intervals());
        let corner = Vec::from_iter(self.dims.iter().map(|range| range.greatest));
        if self.contains(&corner) {
            low = size.at(&corner);
        }
        while low < high {
            let middle = low + (high.abs_diff(low) / 2) as i64;
            if self.proves(&Condition::at_most(size, middle)) { high = middle } else { low = middle + 1 }
        }
        high
    }

    pub fn least(&self, size: &Size) -> i64 {
        let corner = Vec::from_iter(self.dims.iter().map(|range| range.least));
        let bound = size.interval(&self.intervals()).0;
        let is_reached = self.contains(&corner) && size.at(&corner) == bound;
        if is_reached { bound } else { self.greatest(&-size.clone()).saturating_neg() }
    }

    /// The same size for all its values, without the parts that do not vary there.
    pub fn simplify(&self, size: &Size) -> Size {
        if size.is_fixed() {
            return size.clone();
        }
        let or_fixed = |size: Size| match self.least(&size) {
            least if self.proves(&Condition::at_most(&size, least)) => least.into(),
            _ => size,
        };
        or_fixed(size.map_factors(&|factor| {
            or_fixed(match factor {
                Factor::Dim(position) => Size::dim(*position),
                Factor::Quotient(size, divisor) => self.simplify(size).div_floor(*divisor),
                Factor::Least(left, right) => self.least_of(&self.simplify(left), &self.simplify(right)),
            })
        }))
    }

    /// The smaller of two sizes, which is one of them if that is so for all its values.
    pub fn least_of(&self, left: &Size, right: &Size) -> Size {
        if self.proves(&Condition::at_most(left, right)) {
            left.clone()
        } else if self.proves(&Condition::at_most(right, left)) {
            right.clone()
        } else {
            left.least(right)
        }
    }

    /// The larger of two sizes.
    pub fn most_of(&self, left: &Size, right: &Size) -> Size {
        -self.least_of(&-left.clone(), &-right.clone())
    }

    /// Keeps the values that meet the condition, of which there are some.
    pub fn narrow(&mut self, condition: Condition) {
        let size = condition.size.without_common_factors(&self.intervals());
        let dims = Vec::from_iter((0..self.dims.len()).filter(|&dim| size.depends_on(dim)));
        self.conditions.push(Condition { size, ..condition });
        for dim in dims {
            let (least, greatest) = (self.least(&Size::dim(dim)), self.greatest(&Size::dim(dim)));
            (self.dims[dim].least, self.dims[dim].greatest) = (least as usize, greatest as usize);
        }
        let ends = Self { dims: self.dims.clone(), conditions: Vec::new() };
        self.conditions.retain(|condition| !ends.proves(condition));
    }
}
