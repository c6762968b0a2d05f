//! Places blocks in the order of their first steps, each in the smallest gap that holds it. It never compares two
//! blocks, so it serves where too many are live together for [`pack`](super::pack)'s search.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet, BinaryHeap};

use tenure_core::plan::Span;

use super::pack::within_one_buffer;

pub(super) fn best_fit(blocks: &[(Span, u64)], buffer_size: u64) -> Vec<u64> {
    let mut order = Vec::from_iter(0..blocks.len());
    order.sort_by_key(|&block| (blocks[block].0.first, Reverse(blocks[block].0.last)));
    let mut gaps = Gaps { by_start: BTreeMap::new(), by_size: BTreeSet::new(), top: 0, buffer_size };
    let (mut offsets, mut live) = (vec![0; blocks.len()], BinaryHeap::<Reverse<(usize, usize)>>::new());
    for block in order {
        let (span, size) = blocks[block];
        while let Some(&Reverse((_, dead))) = live.peek().filter(|earliest| earliest.0.0 < span.first) {
            gaps.free(offsets[dead], offsets[dead] + blocks[dead].1);
            live.pop();
        }
        offsets[block] = gaps.take(size);
        live.push(Reverse((span.last, block)));
    }
    offsets
}

/// The free ranges below `top`. None crosses from one buffer into the next.
struct Gaps {
    /// To its end.
    by_start: BTreeMap<u64, u64>,
    by_size: BTreeSet<(u64, u64)>,
    top: u64,
    buffer_size: u64,
}

impl Gaps {
    fn take(&mut self, size: u64) -> u64 {
        if let Some(&(_, start)) = self.by_size.range((size, 0)..).next() {
            let end = self.remove(start);
            self.free(start + size, end);
            return start;
        }
        let (below, start) = (self.top, within_one_buffer(self.top, size, self.buffer_size));
        self.top = start + size;
        self.free(below, start);
        start
    }

    fn free(&mut self, mut start: u64, mut end: u64) {
        if start == end {
            return;
        }
        let before = self.by_start.range(..start).next_back().filter(|gap| *gap.1 == start).map(|gap| *gap.0);
        if let Some(before) = before.filter(|_| !start.is_multiple_of(self.buffer_size)) {
            self.remove(before);
            start = before;
        }
        if self.by_start.contains_key(&end) && !end.is_multiple_of(self.buffer_size) {
            end = self.remove(end);
        }
        if end == self.top {
            self.top = start;
        } else {
            self.by_start.insert(start, end);
            self.by_size.insert((end - start, start));
        }
    }

    /// Gives the gap's end.
    fn remove(&mut self, start: u64) -> u64 {
        let end = self.by_start.remove(&start).expect("a gap starts there");
        self.by_size.remove(&(end - start, start));
        end
    }
}
