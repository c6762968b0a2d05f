//! Which values of the dimensions still lack a plan.

use super::interval::{Search, Verdict, search};
use super::{Range, Ranges};

/// How many parts of the ranges the search for a gap may look at.
const SEARCH_PARTS: usize = 1 << 22;

/// The declared ranges, and the regions of them that are dealt with. A model that branches on a size is traced once
/// for each branch, at a [gap](Self::gap) that the traces before have left.
#[derive(Clone, Debug)]
pub struct Cover {
    declared: Ranges,
    regions: Vec<Ranges>,
}

impl Cover {
    pub fn new(dims: Vec<Range>) -> Self {
        Self { declared: Ranges { dims, conditions: Vec::new() }, regions: Vec::new() }
    }

    pub fn add(&mut self, region: Ranges) {
        self.regions.push(region);
    }

    /// Values in no region, large ones first. `None` also where the regions interlock too finely to tell: a call
    /// that falls between them is refused, since every plan checks its own conditions.
    pub fn gap(&self) -> Option<Vec<usize>> {
        let outside = |part: &[_]| Verdict::all(self.regions.iter().map(|region| region.verdict(part).opposite()));
        match search(self.declared.intervals(), SEARCH_PARTS, outside) {
            Search::At(dims) => Some(dims),
            Search::Nowhere | Search::GaveUp => None,
        }
    }
}
