//! Places blocks with fixed lifetimes in as little address space as it can.
//!
//! A few sorted orders, in which each block takes the lowest free offset, usually reach the lower bound. Otherwise a
//! search anneals the priorities of another placement, which always places next the block that can lie lowest. The
//! search is seeded and bounded in steps, so a build is reproducible.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use tenure_core::plan::Span;

use super::best_fit::best_fit;

/// The search looks at about this many blocks and pairs of blocks.
const EFFORT: usize = 400_000_000;
/// Listing more pairs of blocks that are live together would take memory and time that grow with their square.
const MOST_PAIRS: usize = 3_000_000;
const MOST_ROUNDS: usize = 24_000;
/// Nearer to the bound than this share, the search is shorter, since a plan should be quick to make.
const WIDE_GAP: f64 = 0.05;
/// The worsening, as a share of the bound, that the search at first readily accepts.
const TEMPERATURE: f64 = 0.0015;

type Priority = fn(Span, u64) -> (u64, u64);

/// The most bytes that are live at one step.
pub fn peak(blocks: impl Iterator<Item = (Span, u64)>) -> u64 {
    let mut changes: Vec<_> =
        blocks.flat_map(|(span, size)| [(span.first, size as i64), (span.last + 1, -(size as i64))]).collect();
    changes.sort_unstable();
    changes.into_iter().fold((0, 0), |(live, peak), (_, change)| (live + change, peak.max(live + change))).1 as u64
}

/// An offset for each block, given as its steps and its size. None crosses a multiple of `buffer_size`, which no block exceeds.
pub fn pack(blocks: &[(Span, u64)], buffer_size: u64) -> Vec<u64> {
    pack_toward(blocks, buffer_size, None)
}

/// With a `goal`, the search ends at that height.
pub(super) fn pack_toward(blocks: &[(Span, u64)], buffer_size: u64, goal: Option<u64>) -> Vec<u64> {
    let Some(problem) = Problem::new(blocks, buffer_size) else { return best_fit(blocks, buffer_size) };
    let bound = peak(blocks.iter().copied());
    let keys: [Priority; 4] = [
        |span, size| (size, span.length() as u64),
        |span, size| (size.saturating_mul(span.length() as u64), size),
        |span, size| (span.length() as u64, size),
        // Blocks of one size, as the pieces of large tensors are, leave no gap in the order of their first steps.
        |span, size| (size, u64::MAX - span.first as u64),
    ];
    let sorted = keys.map(|key| {
        let mut order = Vec::from_iter(0..blocks.len());
        order.sort_by_key(|&block| Reverse(key(blocks[block].0, blocks[block].1)));
        problem.place(order)
    });
    let best = sorted.into_iter().min_by_key(|packing| packing.height).expect("there are some orders");
    let enough = bound.max(goal.unwrap_or(0));
    if best.height <= enough { best.offsets } else { problem.anneal(best, bound, enough).offsets }
}

struct Problem<'a> {
    blocks: &'a [(Span, u64)],
    /// For each block, those that are live at the same time.
    neighbours: Vec<Vec<usize>>,
    buffer_size: u64,
}

#[derive(Clone)]
struct Packing {
    offsets: Vec<u64>,
    height: u64,
}

impl<'a> Problem<'a> {
    fn new(blocks: &'a [(Span, u64)], buffer_size: u64) -> Option<Self> {
        let mut by_start = Vec::from_iter(0..blocks.len());
        by_start.sort_by_key(|&block| blocks[block].0.first);
        let (mut neighbours, mut live) = (vec![Vec::new(); blocks.len()], Vec::<usize>::new());
        let mut pairs_left = MOST_PAIRS;
        for block in by_start {
            live.retain(|&other| blocks[other].0.last >= blocks[block].0.first);
            pairs_left = pairs_left.checked_sub(live.len())?;
            live.iter().for_each(|&other| neighbours[other].push(block));
            neighbours[block].extend(&live);
            live.push(block);
        }
        Some(Self { blocks, neighbours, buffer_size })
    }

    fn end(&self, offsets: &[u64], block: usize) -> u64 {
        offsets[block] + self.blocks[block].1
    }

    fn anneal(&self, mut best: Packing, bound: u64, enough: u64) -> Packing {
        let count = self.blocks.len();
        let work: usize = self.neighbours.iter().map(|neighbours| neighbours.len() + 32).sum();
        let rounds = (EFFORT / work).min(MOST_ROUNDS);
        let mut random = fastrand::Rng::with_seed(0);
        // Long-lived blocks go first, since they are the hardest to fit in later.
        let mut order = Vec::from_iter(0..count);
        order.sort_by_key(|&block| Reverse((self.blocks[block].0.length(), self.blocks[block].1)));
        let mut priorities = tenure_core::shape::inverse(&order);
        let mut current = self.stack(&priorities);
        let mut cost = self.cost(&current, bound);
        for round in 0..=rounds {
            if current.height < best.height {
                best = current.clone();
            }
            let (progress, gap) = (round as f64 / rounds.max(1) as f64, best.height as f64 / bound as f64 - 1.0);
            if best.height <= enough || progress > (gap / WIDE_GAP) * (gap / WIDE_GAP) {
                break;
            }
            let block = random.usize(..count);
            let other = random.choice(&self.neighbours[block]).copied().unwrap_or(block);
            priorities.swap(block, other);
            let tried = self.stack(&priorities);
            let tried_cost = self.cost(&tried, bound);
            if tried_cost <= cost - TEMPERATURE * (1.0 - progress) * libm::log(random.f64()) {
                (current, cost) = (tried, tried_cost);
            } else {
                priorities.swap(block, other);
            }
        }
        best
    }

    /// The height, and so that the search has a slope to follow, how far the other blocks stick out.
    fn cost(&self, packing: &Packing, bound: u64) -> f64 {
        let excess = |block| self.end(&packing.offsets, block).saturating_sub(bound) as f64 / bound as f64;
        let squares: f64 = (0..self.blocks.len()).map(|block| excess(block) * excess(block)).sum();
        packing.height as f64 / bound as f64 + 0.4 * squares.sqrt()
    }

    /// Places next whichever block can lie lowest on those before it, and among equals the one of least priority.
    fn stack(&self, priorities: &[usize]) -> Packing {
        let (mut offsets, mut floors) = (vec![0; priorities.len()], vec![0; priorities.len()]);
        // One number orders by offset and then by priority, which makes the heap quick.
        let key = |offset: u64, block: usize| {
            Reverse(u128::from(offset) << 64 | (priorities[block] as u128) << 32 | block as u128)
        };
        let mut waiting = BinaryHeap::from_iter((0..priorities.len()).map(|block| key(0, block)));
        let mut height = 0;
        while let Some(mut lowest) = waiting.peek_mut() {
            let block = lowest.0 as u32 as usize;
            offsets[block] = within_one_buffer(floors[block], self.blocks[block].1, self.buffer_size);
            if *lowest != key(offsets[block], block) {
                *lowest = key(offsets[block], block);
                continue;
            }
            std::collections::binary_heap::PeekMut::pop(lowest);
            let end = self.end(&offsets, block);
            height = height.max(end);
            for &other in &self.neighbours[block] {
                floors[other] = floors[other].max(end);
            }
        }
        Packing { offsets, height }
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
        Packing { offsets, height }
    }
}

/// `offset`, or the start of the next buffer if `size` bytes from there would cross into it.
pub(super) fn within_one_buffer(offset: u64, size: u64, buffer_size: u64) -> u64 {
    if offset + size > buffer_size && offset % buffer_size + size > buffer_size {
        offset.next_multiple_of(buffer_size)
    } else {
        offset
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn blocks_that_are_live_together_never_overlap_or_straddle_buffers() {
        let mut random = fastrand::Rng::with_seed(7);
        for place in [pack, best_fit].repeat(20) {
            let block = |_| {
                let first = random.usize(..30);
                (Span { first, last: first + random.usize(..8) }, random.u64(1..=100))
            };
            let blocks: Vec<_> = (0..40).map(block).collect();
            let offsets = place(&blocks, 250);
            for (a, b) in (0..40).flat_map(|a| (0..a).map(move |b| (a, b))) {
                let together = blocks[a].0.first <= blocks[b].0.last && blocks[b].0.first <= blocks[a].0.last;
                let apart = offsets[a] + blocks[a].1 <= offsets[b] || offsets[b] + blocks[b].1 <= offsets[a];
                assert!(apart || !together);
            }
            assert!(offsets.iter().zip(&blocks).all(|(offset, block)| offset % 250 + block.1 <= 250));
        }
    }

    #[test]
    fn a_deep_training_step_is_packed_near_its_bound() {
        let saved = (0..4000).map(|layer| (Span { first: layer, last: 8000 - layer }, 64));
        let gradients = (4000..8000).map(|step| (Span { first: step, last: step + 1 }, 48 + step as u64 % 3 * 16));
        let blocks = Vec::from_iter(saved.chain(gradients));
        let height = pack(&blocks, u64::MAX).iter().zip(&blocks).map(|(offset, block)| offset + block.1).max();
        assert!(height <= Some(peak(blocks.into_iter()) + 160), "{height:?}");
    }

    #[test]
    fn a_chain_that_defeats_largest_first_reaches_its_bound() {
        let blocks: Vec<_> =
            (0..).zip([5, 3, 4, 5, 2, 6]).map(|(first, size)| (Span { first, last: first + 1 }, size)).collect();
        let height = pack(&blocks, u64::MAX).iter().zip(&blocks).map(|(offset, block)| offset + block.1).max();
        assert_eq!(height, Some(9));
    }
}
