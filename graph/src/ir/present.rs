//! Which elements of a padded tensor are real.

use std::ops::Range;

use serde::{Deserialize, Serialize};
use tenure_core::Size;
use tenure_core::shape::strides;

/// A bound on one digit of a position: along `axis`, position `p` is present if `p / stride % length < size`. An axis
/// has several digits where a reshape has merged several that vary.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Digit {
    pub axis: usize,
    pub stride: usize,
    pub length: usize,
    /// It may lie outside `0..=length`, in a part that was cut from a tensor.
    pub size: Size,
}

/// The positions of a node's loops that matter: those of its result, but for a reduction those of its operand, and for
/// a matrix product the summed axis too, as one after the result's last. A kernel may skip all others. Their results
/// are read by nothing but masks, and their terms are masked already.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Present {
    pub digits: Vec<Digit>,
    /// Whether all results within the bounds are real. If not, some may be computed from whatever memory held.
    pub is_exact: bool,
}

impl Digit {
    /// After how many positions its pattern repeats.
    pub fn period(&self) -> usize {
        self.stride * self.length
    }

    /// The same bound on groups of `stride` positions, of which one is present if any of its positions is.
    fn coarsened(&self, stride: usize) -> Self {
        let size = (&self.size * self.stride).div_ceil(stride as i64);
        Self { axis: self.axis, stride, length: self.period() / stride, size }
    }
}

impl Present {
    pub fn exactly(digits: Vec<Digit>) -> Self {
        Self { digits, is_exact: true }
    }

    /// With each axis renumbered, and without the bounds of those that get no number.
    pub fn on_axes(&self, renumbered: impl Fn(usize) -> Option<usize>) -> Self {
        let moved = |digit: &Digit| Some(Digit { axis: renumbered(digit.axis)?, ..digit.clone() });
        Self { digits: self.digits.iter().filter_map(moved).collect(), ..*self }
    }

    /// After a reshape. A digit that straddles axes bounds the outermost of them.
    pub fn reshaped(&self, from: &[usize], to: &[usize]) -> Self {
        let (old, new, mut is_exact) = (strides(from), strides(to), self.is_exact);
        let mut regrouped = |digit: &Digit| {
            let flat = Digit { stride: digit.stride * old[digit.axis], ..digit.clone() };
            let was_exact = std::mem::replace(&mut is_exact, false);
            let axis = (0..to.len()).find(|&axis| new[axis] < flat.period() || new[axis] == flat.stride)?;
            let stride = flat.stride.max(new[axis]);
            let pairs = [
                (flat.stride, stride),
                (new[axis], stride),
                (stride, flat.period()),
                (flat.period(), new[axis] * to[axis]),
            ];
            pairs.iter().all(|&(part, whole)| whole.is_multiple_of(part)).then_some(())?;
            let coarse = flat.coarsened(stride);
            is_exact = was_exact && &coarse.size * stride == &flat.size * flat.stride;
            Some(Digit { axis, stride: stride / new[axis], ..coarse })
        };
        Self { digits: self.digits.iter().filter_map(&mut regrouped).collect(), is_exact }
    }

    /// For the positions in `range` of every `whole` positions along `axis`.
    pub fn narrowed(&self, axis: usize, whole: usize, range: &Range<usize>) -> Self {
        let part = range.len();
        let is_aligned = |step: usize| range.start.is_multiple_of(step) && part.is_multiple_of(step);
        let (mut digits, mut is_exact) = (Vec::<Digit>::new(), self.is_exact);
        // Outer digits come first, since one that is cut anywhere leaves no room for those inside it.
        let mut own = Vec::from_iter(self.digits.iter().filter(|digit| digit.axis == axis));
        own.sort_by_key(|digit| std::cmp::Reverse(digit.stride));
        for digit in own {
            let (period, start) = (digit.period(), range.start % digit.period());
            let stride = if is_aligned(digit.stride) { digit.stride } else { 1 };
            let narrowed = if digit.stride.is_multiple_of(whole) {
                Some(Digit { stride: digit.stride / whole * part, ..digit.clone() })
            } else if !whole.is_multiple_of(period) {
                None
            } else if is_aligned(period) {
                Some(digit.clone())
            } else {
                let size = &digit.size * (digit.stride / stride) - start / stride;
                (start + part <= period).then(|| Digit { axis, stride, length: part / stride, size })
            };
            let fits = |new: &Digit| digits.last().is_none_or(|outer| new.period() <= outer.stride);
            let narrowed = narrowed.filter(fits);
            is_exact &= narrowed.is_some();
            digits.extend(narrowed);
        }
        digits.extend(self.digits.iter().filter(|digit| digit.axis != axis).cloned());
        Self { digits, is_exact }
    }
}
