//! Copies between the host and the device in the middle of a run.

use std::borrow::Cow;
use std::ops::Range;

use super::TensorId;
use crate::shape::strides;

/// One of the two tensors is on the host. The other is on the device, and is a window of the first.
#[derive(Clone, Debug)]
pub struct Transfer {
    pub from: TensorId,
    pub to: TensorId,
    pub window: Window,
}

/// Where a part lies in a whole. Both are row-major.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Window {
    pub starts: Vec<usize>,
    /// The axis along which each iteration of the enclosing repeat moves the window on, and how far.
    pub advance: Option<(usize, usize)>,
}

impl Window {
    pub fn at_origin(rank: usize) -> Self {
        Self { starts: vec![0; rank], advance: None }
    }

    /// The part's words, out of the whole's.
    pub fn read<'a>(&self, words: &'a [u32], whole: &[usize], part: &[usize], iteration: usize) -> Cow<'a, [u32]> {
        match &self.runs(whole, part, iteration)[..] {
            [run] => words[run.clone()].into(),
            runs => runs.iter().flat_map(|run| &words[run.clone()]).copied().collect(),
        }
    }

    /// Puts the part's words into the whole's.
    pub fn write(&self, words: &mut [u32], whole: &[usize], values: &[u32], part: &[usize], iteration: usize) {
        for (number, run) in self.runs(whole, part, iteration).into_iter().enumerate() {
            words[run.clone()].copy_from_slice(&values[number * run.len()..][..run.len()]);
        }
    }

    pub fn lies_within(&self, whole: &[usize], part: &[usize], iteration: usize) -> bool {
        let fits = |axis: usize| self.start(axis, iteration).saturating_add(part[axis]) <= whole[axis];
        [self.starts.len(), part.len()] == [whole.len(); 2] && (0..whole.len()).all(fits)
    }

    /// All that the part covers in these iterations. It must [lie within](Self::lies_within) the whole in the last.
    pub(super) fn swept(&self, part: &[usize], iterations: &Range<usize>) -> Swept {
        let along = |(axis, &length): (usize, &usize)| {
            let step = self.advance.filter(|advance| advance.0 == axis).map(|advance| advance.1);
            let count = if step.is_some() { iterations.len() } else { 1 };
            Stripes { start: self.start(axis, iterations.start), length, step: step.unwrap_or(length), count }
        };
        Swept(part.iter().enumerate().map(along).collect())
    }

    fn start(&self, axis: usize, iteration: usize) -> usize {
        let step = self.advance.filter(|advance| advance.0 == axis).map_or(0, |advance| advance.1);
        self.starts[axis].saturating_add(step.saturating_mul(iteration))
    }

    /// The stretches of the whole that make up the part, in order and all of one length.
    pub fn runs(&self, whole: &[usize], part: &[usize], iteration: usize) -> Vec<Range<usize>> {
        let (strides, divided) =
            (strides(whole), (0..whole.len()).rfind(|&axis| part[axis] != whole[axis]).unwrap_or(0));
        let mut firsts = vec![(0..whole.len()).map(|axis| self.start(axis, iteration) * strides[axis]).sum::<usize>()];
        for (&size, &stride) in part[..divided].iter().zip(&strides) {
            firsts = firsts.into_iter().flat_map(|first| (0..size).map(move |at| first + at * stride)).collect();
        }
        let length: usize = part[divided..].iter().product();
        firsts.into_iter().map(|first| first..first + length).collect()
    }
}

/// A set of elements: those whose position on each axis lies on that axis's stripes.
pub(super) struct Swept(Vec<Stripes>);

/// `count` ranges of `length`, `step` apart.
struct Stripes {
    start: usize,
    length: usize,
    step: usize,
    count: usize,
}

impl Swept {
    pub fn elements(&self) -> usize {
        self.0.iter().map(|stripes| stripes.length * stripes.count).product()
    }

    pub fn overlaps_itself(&self) -> bool {
        self.0.iter().any(|stripes| stripes.count > 1 && stripes.step < stripes.length)
    }

    pub fn overlaps(&self, other: &Self) -> bool {
        self.0.iter().zip(&other.0).all(|(own, other)| own.ranges().any(|range| other.meets(&range)))
    }
}

impl Stripes {
    fn ranges(&self) -> impl Iterator<Item = Range<usize>> {
        (0..self.count).map(|number| self.start + number * self.step).map(|start| start..start + self.length)
    }

    fn meets(&self, range: &Range<usize>) -> bool {
        // The first stripe that ends after the range starts.
        let first = (range.start + 1).saturating_sub(self.start + self.length).div_ceil(self.step.max(1));
        first < self.count && self.start + first * self.step < range.end && self.length > 0
    }
}
