//! The values that a loop variable takes, where only some positions of a padded tensor are present.

use serde::Serialize;
use tenure_core::{Notation, Size};

/// `length` positions, of which the first `present` are visited. That is never below 0 or above `length`.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
struct Run {
    length: usize,
    present: Size,
}

/// A variable whose digits, innermost first, each have a bound. A kernel counts through the present values without
/// gaps, and *spreads* each count to the value that it stands for.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize)]
#[serde(into = "Spelled")]
pub struct Extent(Vec<Run>);

impl Extent {
    pub fn all(length: usize) -> Self {
        Self::first(length.into(), length)
    }

    pub fn first(present: Size, length: usize) -> Self {
        Self(vec![Run { length, present }])
    }

    /// Loops within each other, the outermost first, as one.
    pub fn nested(loops: impl DoubleEndedIterator<Item = Self>) -> Self {
        let mut runs = Self::all(1).0;
        for run in loops.rev().flat_map(|extent| extent.0) {
            match runs.last_mut() {
                Some(inner) if inner.present == inner.length.into() || run.length == 1 => {
                    *inner = Run { length: inner.length * run.length, present: &inner.present * run.present }
                }
                _ => runs.push(run),
            }
        }
        Self(runs)
    }

    /// The variable that counts groups of `width` neighbours. One is visited if any of its members would be.
    pub fn in_groups_of(mut self, width: usize) -> Self {
        while self.0.len() > 1 && !self.0[0].length.is_multiple_of(width) {
            let inner = self.0.remove(0);
            self.0[0] = Run { length: self.0[0].length * inner.length, present: &self.0[0].present * inner.length };
        }
        self.0[0] = Run { length: self.0[0].length.div_ceil(width), present: self.0[0].present.div_ceil(width as i64) };
        Self::nested(self.0.into_iter().rev().map(|run| Self(vec![run])))
    }

    /// All values up to the last that is present.
    pub fn without_gaps(&self) -> Self {
        let outer = &self.0[self.0.len() - 1];
        Self::first(&outer.present * (self.length() / outer.length), self.length())
    }

    /// With the padding.
    pub fn length(&self) -> usize {
        self.0.iter().map(|run| run.length).product()
    }

    /// How many values are visited.
    pub fn count(&self) -> Size {
        self.0.iter().map(|run| &run.present).product()
    }

    pub fn varies(&self) -> bool {
        self.0.iter().any(|run| !run.present.is_fixed())
    }
}

impl std::fmt::Display for Extent {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{:?}", self.count())
    }
}

/// Sizes as `i32` expressions of the uniform `dims`.
pub struct Wgsl;

impl Notation for Wgsl {
    fn dim(&self, position: usize) -> String {
        format!("dims[{}].{}", position / 4, ["x", "y", "z", "w"][position % 4])
    }

    fn quotient(&self, size: &str, divisor: i64) -> String {
        format!("floor_quotient({size}, {divisor})")
    }
}

/// An extent as the templates read it. The expressions are `u32`.
#[derive(Serialize)]
struct Spelled {
    length: usize,
    count: String,
    varies: bool,
    /// Innermost first, and without the outermost, which needs no division.
    gaps: Vec<Gap>,
}

#[derive(Serialize)]
struct Gap {
    length: usize,
    present: String,
    /// A bound on the quotient by `present`.
    outside: usize,
}

impl From<Extent> for Spelled {
    fn from(extent: Extent) -> Self {
        let spell =
            |size: &Size| size.fixed().map_or_else(|| format!("u32({})", size.spell(&Wgsl)), |it| format!("{it}u"));
        let (runs, varies) = (&extent.0, extent.varies());
        let gap = |(at, run): (usize, &Run)| Gap {
            length: run.length,
            present: spell(&run.present),
            outside: runs[at + 1..].iter().map(|it| it.length).product(),
        };
        let factors = Vec::from_iter(runs.iter().map(|run| spell(&run.present)));
        let count = if varies { factors.join(" * ") } else { spell(&extent.count()) };
        Self {
            length: extent.length(),
            count,
            varies,
            gaps: runs[..runs.len() - 1].iter().enumerate().map(gap).collect(),
        }
    }
}
