//! A CPU does not foresee loads that step through many rows at once, and waits for memory at each. So while a
//! workgroup sums its rows, it loads a word from each cache line of the next one's, in order.

use tenure_shaders::{Extent, ReadAhead};

use super::bindings::Bindings;
use crate::kernel::{ExprId, Exprs};

const WORDS_PER_LINE: usize = 16;

/// For the largest tensor that the terms read, where each item takes the next equal share of it.
pub(super) fn of(
    exprs: &Exprs,
    terms: &[ExprId],
    [items, steps]: [&Extent; 2],
    bindings: &Bindings<'_>,
) -> Option<ReadAhead> {
    let loads = || exprs.loads(terms.iter().copied()).map(|(tensor, index)| (tensor, index.range()));
    let (tensor, (_, last)) = loads().max_by_key(|(_, range)| range.1)?;
    let first = loads().filter(|load| load.0 == tensor).map(|(_, range)| range.0.max(0)).min()?;
    let bound = bindings.of(tensor);
    let [first, last] = [first, last].map(|element| element as usize / bound.elements_per_entry());
    let per_line = WORDS_PER_LINE * bound.encoding.elements_per_word() / bound.elements_per_entry();
    let per_workgroup = (last + 1 - first).div_ceil(items.length()) * ReadAhead::WORKGROUP_SIZE;
    Some(ReadAhead {
        binding: bound.name.clone(),
        has_vectors: bound.entry().starts_with("vec"),
        first,
        last,
        per_workgroup,
        per_line,
        lines_per_step: per_workgroup.div_ceil(per_line * steps.length()).min((last - first) / per_line + 1),
    })
}
