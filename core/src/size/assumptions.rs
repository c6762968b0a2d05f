//! Answers to a model's questions about sizes, and the ranges within which they stay true.

use serde::{Deserialize, Serialize};

use super::{Condition, Range, Ranges, Size};

/// A model is traced at one value of each dimension, its *example*. Whatever it asks about a size is answered there,
/// and the ranges shrink to the values with the same answer.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Assumptions {
    pub ranges: Ranges,
    pub example: Vec<usize>,
}

impl Assumptions {
    pub fn add(&mut self, range: Range, example: usize) -> Size {
        self.ranges.dims.push(range);
        self.example.push(example);
        Size::dim(self.example.len() - 1)
    }

    pub fn ask(&mut self, question: Condition) -> bool {
        let answer = question.holds_at(&self.example);
        let fact = if answer { question } else { question.opposite() };
        if !self.ranges.proves(&fact) {
            self.ranges.narrow(fact);
        }
        answer
    }

    /// The size as a number, which keeps it from varying.
    pub fn pin(&mut self, size: &Size) -> i64 {
        let value = size.at(&self.example);
        if size.dims().count_ones() > 1 && !self.ranges.proves(&Condition::equal(size, value)) {
            for dim in (0..self.example.len()).filter(|&dim| size.depends_on(dim)) {
                self.ask(Condition::equal(Size::dim(dim), self.example[dim]));
            }
        }
        self.ask(Condition::equal(size, value));
        value
    }

    /// The quotient rounded down, by a divisor that is above 0. Where no formula has it, the divisor is pinned.
    pub fn divide(&mut self, size: &Size, divisor: &Size) -> Size {
        if let Some(quotient) = size.div_exact(divisor) {
            return quotient;
        }
        let quotient = size.at(&self.example).div_euclid(divisor.at(&self.example));
        let ends =
            [Condition::at_most(divisor * quotient, size), Condition::at_most(size + 1, divisor * (quotient + 1))];
        if ends.iter().all(|end| self.ranges.proves(end)) { quotient.into() } else { size.div_floor(self.pin(divisor)) }
    }
}
