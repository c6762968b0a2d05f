//! Which values of the dimensions still lack a plan.

use super::interval::{Search, Verdict, search};
use super::{Condition, Range, Ranges, Size};
use crate::limits::MAX_BRANCHES;

/// How many parts of the ranges the search for a gap may look at.
const SEARCH_PARTS: usize = 1 << 22;
/// After this many graphs that each hold for one value of a dimension, all others are taken to do so too.
const PINNED_TOO_OFTEN: usize = 4;

/// The declared ranges, and the regions of them that are dealt with. A model that branches on a size is traced once
/// for each branch, at a [gap](Self::gap) that the traces before have left.
#[derive(Clone, Debug)]
pub struct Cover {
    declared: Ranges,
    served: Vec<Ranges>,
    /// Where the model fails.
    refused: Vec<Ranges>,
}

impl Cover {
    pub fn new(dims: Vec<Range>) -> Self {
        Self { declared: Ranges { dims, conditions: Vec::new() }, served: Vec::new(), refused: Vec::new() }
    }

    /// The ranges of a graph, whose dimensions are matched by name.
    pub fn add(&mut self, graph: &Ranges) {
        let mut region = self.declared.clone();
        for range in &mut region.dims {
            graph.position(&range.name).into_iter().for_each(|position| *range = graph.dims[position].clone());
        }
        let own = |dim: usize| {
            self.declared.position(&graph.dims[dim].name).map_or(graph.dims[dim].greatest.into(), Size::dim)
        };
        region
            .conditions
            .extend(graph.conditions.iter().map(|it| Condition { size: it.size.substitute(&own), test: it.test }));
        self.served.push(region);
    }

    /// The model fails at this gap, and so wherever the same keeps the graphs from holding.
    pub fn refuse(&mut self, gap: &[usize]) {
        let ends = |(dim, range): (usize, &Range)| {
            [Condition::at_most(range.least, Size::dim(dim)), Condition::at_most(Size::dim(dim), range.greatest)]
        };
        let needs =
            self.served.iter().flat_map(|it| it.dims.iter().enumerate().flat_map(ends).chain(it.conditions.clone()));
        let conditions = needs.filter(|need| !need.holds_at(gap)).map(|need| need.opposite()).collect();
        self.refused.push(Ranges { conditions, ..self.declared.clone() });
    }

    /// Values in no region, large ones first. `None` also where the regions interlock too finely to tell: a call
    /// that falls between them is refused, since every plan checks its own conditions.
    pub fn gap(&self) -> Option<Vec<usize>> {
        let regions = || self.served.iter().chain(&self.refused);
        let outside = |part: &[_]| Verdict::all(regions().map(|region| region.verdict(part).opposite()));
        match search(self.declared.intervals(), SEARCH_PARTS, outside) {
            Search::At(dims) => Some(dims),
            Search::Nowhere | Search::GaveUp => None,
        }
    }

    /// The dimension to blame, once it is clear that the gaps would take more than [`MAX_BRANCHES`] graphs.
    pub fn too_finely_split(&self) -> Option<&Range> {
        let dims = || self.declared.dims.iter().enumerate();
        let values = |dim: usize, is_counted: fn(&Range) -> bool| {
            let parts = self.served.iter().map(|region| &region.dims[dim]).filter(|range| is_counted(range));
            std::collections::HashSet::<_>::from_iter(parts).len()
        };
        let is_pinned = |&(dim, range): &(usize, &Range)| {
            range.greatest - range.least >= MAX_BRANCHES
                && values(dim, |it| it.least == it.greatest) >= PINNED_TOO_OFTEN
        };
        let most_split =
            || dims().max_by_key(|it| values(it.0, |_| true)).filter(|_| self.served.len() >= MAX_BRANCHES);
        dims().find(is_pinned).or_else(most_split).map(|it| it.1)
    }
}
