//! Places blocks with fixed lifetimes in as little address space as it can.
//!
//! Given an order, each block takes the lowest offset that is free of those before it. A few sorted orders usually
//! reach the lower bound. Otherwise a search moves blocks that stick out forward in the order; it is bounded in steps
//! and seeded, so a build is reproducible.

use std::cmp::Reverse;

use crate::plan::Span;

/// The search looks at about this many pairs of blocks.
const SEARCH_EFFORT: usize = 4_000_000;
const MOST_ROUNDS: usize = 2_000;

type Priority = fn(Span, u64) -> (u64, u64);

/// The most bytes that are live at one step.
pub(super) fn peak(blocks: impl Iterator<Item = (Span, u64)>) -> u64 {
    let mut changes: Vec<_> =
        blocks.flat_map(|(span, size)| [(span.first, size as i64), (span.last + 1, -(size as i64))]).collect();
    changes.sort_unstable();
    changes.into_iter().fold((0, 0), |(live, peak), (_, change)| (live + change, peak.max(live + change))).1 as u64
}

/// An offset for each block. None crosses a multiple of `buffer_size`, which no block exceeds.
pub(super) fn pack(blocks: &[(Span, u64)], buffer_size: u64) -> Vec<u64> {
    let problem = Problem::new(blocks, buffer_size);
    let bound = peak(blocks.iter().copied());
    let keys: [Priority; 3] = [
        |span, size| (size, span.length() as u64),
        |span, size| (size.saturating_mul(span.length() as u64), size),
        |span, size| (span.length() as u64, size),
    ];
    let sorted = keys.map(|key| {
        let mut order = Vec::from_iter(0..blocks.len());
        order.sort_by_key(|&block| Reverse(key(blocks[block].0, blocks[block].1)));
        problem.place(order)
    });
    let mut best = sorted.into_iter().min_by_key(|packing| packing.height).expect("there are three orders");

    let pairs: usize = problem.neighbours.iter().map(|neighbours| neighbours.len() + 1).sum();
    let mut random = fastrand::Rng::with_seed(0);
    for _ in 0..(SEARCH_EFFORT / pairs.max(1)).min(MOST_ROUNDS) {
        if best.height <= bound {
            break;
        }
        let is_above = |&position: &usize| problem.end(&best.offsets, best.order[position]) > bound;
        let above: Vec<_> = (0..blocks.len()).filter(is_above).collect();
        let mut order = best.order.clone();
        let position = above[random.usize(..above.len())];
        order[random.usize(..=position)..=position].rotate_right(1);
        let tried = problem.place(order);
        if (tried.height, problem.excess(&tried, bound)) <= (best.height, problem.excess(&best, bound))
            || tried.height == best.height && random.bool()
        {
            best = tried;
        }
    }
    best.offsets
}

struct Problem<'a> {
    blocks: &'a [(Span, u64)],
    /// For each block, those that are live at the same time.
    neighbours: Vec<Vec<usize>>,
    buffer_size: u64,
}

struct Packing {
    order: Vec<usize>,
    offsets: Vec<u64>,
    height: u64,
}

impl<'a> Problem<'a> {
    fn new(blocks: &'a [(Span, u64)], buffer_size: u64) -> Self {
        let mut by_start = Vec::from_iter(0..blocks.len());
        by_start.sort_by_key(|&block| blocks[block].0.first);
        let (mut neighbours, mut live) = (vec![Vec::new(); blocks.len()], Vec::<usize>::new());
        for block in by_start {
            live.retain(|&other| blocks[other].0.last >= blocks[block].0.first);
            live.iter().for_each(|&other| neighbours[other].push(block));
            neighbours[block].extend(&live);
            live.push(block);
        }
        Self { blocks, neighbours, buffer_size }
    }

    fn end(&self, offsets: &[u64], block: usize) -> u64 {
        offsets[block] + self.blocks[block].1
    }

    fn excess(&self, packing: &Packing, bound: u64) -> u64 {
        (0..self.blocks.len()).map(|block| self.end(&packing.offsets, block).saturating_sub(bound)).sum()
    }

    fn place(&self, order: Vec<usize>) -> Packing {
        let (mut offsets, mut is_placed) = (vec![0; order.len()], vec![false; order.len()]);
        let mut taken = Vec::new();
        for &block in &order {
            let size = self.blocks[block].1;
            let placed = self.neighbours[block].iter().filter(|&&other| is_placed[other]);
            taken.clear();
            taken.extend(placed.map(|&other| (offsets[other], self.end(&offsets, other))));
            taken.sort_unstable();
            let mut offset = 0;
            for &(start, end) in &taken {
                if offset + size <= start {
                    break;
                }
                offset = within_one_buffer(offset.max(end), size, self.buffer_size);
            }
            (offsets[block], is_placed[block]) = (offset, true);
        }
        let height = (0..order.len()).map(|block| self.end(&offsets, block)).max().unwrap_or(0);
        Packing { order, offsets, height }
    }
}

/// `offset`, or the start of the next buffer if `size` bytes from there would cross into it.
pub(super) fn within_one_buffer(offset: u64, size: u64, buffer_size: u64) -> u64 {
    if offset % buffer_size + size > buffer_size { offset.next_multiple_of(buffer_size) } else { offset }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn blocks_that_are_live_together_never_overlap_or_straddle_buffers() {
        let mut random = fastrand::Rng::with_seed(7);
        for _ in 0..20 {
            let block = |_| {
                let first = random.usize(..30);
                (Span { first, last: first + random.usize(..8) }, random.u64(1..=100))
            };
            let blocks: Vec<_> = (0..40).map(block).collect();
            let offsets = pack(&blocks, 250);
            for (a, b) in (0..40).flat_map(|a| (0..a).map(move |b| (a, b))) {
                let together = blocks[a].0.first <= blocks[b].0.last && blocks[b].0.first <= blocks[a].0.last;
                let apart = offsets[a] + blocks[a].1 <= offsets[b] || offsets[b] + blocks[b].1 <= offsets[a];
                assert!(apart || !together);
            }
            assert!(offsets.iter().zip(&blocks).all(|(offset, block)| offset % 250 + block.1 <= 250));
        }
    }

    #[test]
    fn a_chain_that_defeats_largest_first_reaches_its_bound() {
        let blocks: Vec<_> =
            (0..).zip([5, 3, 4, 5, 2, 6]).map(|(first, size)| (Span { first, last: first + 1 }, size)).collect();
        let height = pack(&blocks, u64::MAX).iter().zip(&blocks).map(|(offset, block)| offset + block.1).max();
        assert_eq!(height, Some(9));
    }
}
