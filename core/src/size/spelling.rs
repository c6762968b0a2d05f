//! Sizes as text, for people and for shaders.

use std::fmt;

use super::{Condition, Factor, Range, Ranges, Size, Test};
use crate::shape::join;

/// How to write the parts of a size that are no sum or product.
pub trait Notation {
    fn dim(&self, position: usize) -> String;

    fn quotient(&self, size: &str, divisor: i64) -> String {
        if size.contains(' ') { format!("(({size}) // {divisor})") } else { format!("({size} // {divisor})") }
    }
}

impl Notation for Ranges {
    fn dim(&self, position: usize) -> String {
        self.dims.get(position).map_or_else(|| format!("d{position}"), |range| range.name.clone())
    }
}

impl Size {
    pub fn spell(&self, notation: &impl Notation) -> String {
        let spell = |factor: &Factor| match factor {
            Factor::Dim(position) => notation.dim(*position),
            Factor::Quotient(size, divisor) => notation.quotient(&size.spell(notation), *divisor),
            Factor::Least(left, right) => format!("min({}, {})", left.spell(notation), right.spell(notation)),
        };
        let mut text = String::new();
        for (factors, times) in self.products() {
            text += match (text.is_empty(), times < 0) {
                (true, false) => "",
                (true, true) => "-",
                (false, false) => " + ",
                (false, true) => " - ",
            };
            let number = (times.unsigned_abs() != 1 || factors.is_empty()).then(|| times.unsigned_abs().to_string());
            text += &join(number.into_iter().chain(factors.iter().map(spell)), " * ");
        }
        if text.is_empty() { "0".into() } else { text }
    }
}

impl fmt::Debug for Size {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.spell(&Ranges::default()))
    }
}

impl Condition {
    pub fn spell(&self, notation: &impl Notation) -> String {
        let (added, taken): (Vec<_>, Vec<_>) = self.size.products().partition(|product| product.1 > 0);
        let relation = match self.test {
            Test::Zero => "==",
            Test::NotZero => "!=",
            Test::NotNegative => ">=",
        };
        format!("{} {relation} {}", Size::sum_of(added).spell(notation), (-Size::sum_of(taken)).spell(notation))
    }
}

impl fmt::Display for Range {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}={}", self.name, self.least)?;
        if self.least < self.greatest { write!(f, "..{}", self.greatest) } else { Ok(()) }
    }
}

impl fmt::Display for Ranges {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let conditions = self.conditions.iter().map(|condition| condition.spell(self));
        f.write_str(&join(self.dims.iter().map(Range::to_string).chain(conditions), ", "))
    }
}
