//! Sorting, and the scattering that is built on it. Both take a time that grows little faster than the length.

use tenure_core::{Array, DType, Size, Type};

use super::{Tensor, Tracer};
use crate::ir::{Func, Reduction};

/// Up to this length, comparing each element with every other is faster than the many passes of a sort.
pub(super) const SHORT: usize = 256;

impl Tensor<'_> {
    /// Along the last axis, the positions of the first `count` elements in order. Equal ones stay in their own order.
    pub(super) fn sorting_order(self, count: Size, descends: bool) -> Self {
        let keys = if self.dtype().is_float() { self.order_keys() } else { self };
        if self.tracer.bounded(&self.size(-1)) <= SHORT {
            keys.order_by_ranks(self.tracer.iota(self.size(-1)), count, descends)
        } else {
            keys.order_by_network(descends).narrow(-1, 0, count)
        }
    }

    /// Of a long vector, the positions of its `count` greatest elements in order, in a few passes. They lie in the
    /// `count` blocks whose own greatest are greatest, and so on for blocks of blocks.
    pub fn greatest_few(self, count: usize) -> Self {
        const BLOCK: usize = 16;
        let (tracer, length) = (self.tracer, self.dim(0));
        let ranked = |keys: Self, positions: Self| keys.order_by_ranks(positions, count.min(length).into(), true);
        if length <= SHORT.max(count * BLOCK) {
            return ranked(self, tracer.iota(length));
        }
        let filled = self.pad(&[(0, length.next_multiple_of(BLOCK) - length)], f32::NEG_INFINITY);
        let blocks = filled.reshape([length.div_ceil(BLOCK), BLOCK]);
        let best = blocks.reduce(Reduction::Max, &[1], false).greatest_few(count);
        let positions = (best.unsqueeze(1) * BLOCK as f32 + tracer.iota(BLOCK)).flatten(0);
        ranked(blocks.pick(0, best).flatten(0), positions)
    }

    fn precedes(self, other: Self, descends: bool, is_earlier: Self) -> Self {
        let is_better = if descends { self.greater(other) } else { self.less(other) };
        is_better.maximum(self.equal(other).minimum(is_earlier))
    }

    /// `order` has the elements' positions.
    fn order_by_ranks(self, order: Self, count: Size, descends: bool) -> Self {
        // Known tensors are stored, and this one would be as large as all the comparisons.
        let is_earlier = order.less(order.detach().unsqueeze(1));
        let ranks = self.unsqueeze(-2).precedes(self.unsqueeze(-1), descends, is_earlier).cast(DType::I32);
        let is_holder = ranks.sum(&[-1], false).unsqueeze(-2).equal(self.tracer.iota(count).unsqueeze(1));
        is_holder.select(order, 0.0).sum(&[-1], false)
    }

    /// Batcher's bitonic network, over a length that is filled up to a power of two.
    fn order_by_network(self, descends: bool) -> Self {
        let (tracer, axis, length) = (self.tracer, self.rank() - 1, self.size(-1));
        let padded = tracer.greatest(&length).next_power_of_two();
        // In each pass, places that differ in one bit are compared, and another bit gives the direction.
        let passes = (1..=padded.ilog2()).flat_map(|run| (0..run).rev().map(move |gap| (1 << gap, 1 << run)));
        let (gaps, runs): (Vec<i64>, Vec<i64>) = passes.unzip();
        let (count, places) = (gaps.len(), tracer.iota(padded));
        let (first, length) = (self.pad_axis(axis, 0, Size::from(padded) - &length), tracer.size(length));
        tracer.repeat(count, |body| {
            let [gap, run] = [gaps, runs].map(|bits| body.chunk(tracer.table(bits), 0));
            let (keys, order) = (body.carry(first), body.carry(places.in_rows_of(first.equal(first))));
            let partners = places.map(Func::BitXor, &[gap]);
            let [other_keys, other_order] = [keys, order].map(|own| own.pick(axis, partners));
            let (is_earlier, are_real) = (other_order.less(order), other_order.maximum(order).less(length));
            let precedes = are_real.select(other_keys.precedes(keys, descends, is_earlier), is_earlier);
            let [is_lower, rises] = [gap, run].map(|bit| places.map(Func::BitAnd, &[bit]).equal(0.0));
            let swaps = precedes.equal(is_lower.equal(rises));
            body.update(order, swaps.select(other_order, order));
            body.update(keys, swaps.select(other_keys, keys));
        })[0]
    }

    /// Of updates `[row, update, width]` and their positions `[row, update]`: for each of `places`, whether any names
    /// it, and their reduction or else the last of them.
    pub(super) fn combined_by_place(self, positions: Self, places: Size, reduction: Option<Reduction>) -> [Self; 2] {
        let (tracer, [rows, count, width]) = (self.tracer, [0, 1, 2].map(|axis| self.size(axis)));
        let at = |x: Self, own: Self| {
            x.reshape(vec![&rows * &count, width.clone()]).pick(0, own.coordinates(0) * tracer.size(&count) + own)
        };
        let order = positions.sorting_order(count.clone(), false);
        let (sorted, mut updates) = (positions.pick_elements(1, order), at(self, order));
        // Each update takes in those before it that have its place, so the last of them ends with all.
        for (kind, distance) in
            reduction.into_iter().flat_map(|kind| tracer.doublings(&count).map(move |it| (kind, it)))
        {
            let is_same = sorted.equal(sorted.shifted(1, distance, Reduction::Max)).unsqueeze(-1);
            updates = is_same.select(updates.map(kind.func(), &[updates.shifted(1, distance, kind)]), updates);
        }
        let places = tracer.iota(&places).broadcast_to(vec![rows.clone(), places]);
        let last = sorted.last_up_to(places);
        [sorted.pick_elements(1, last).equal(places).unsqueeze(-1), at(updates, last)]
    }

    /// In sorted rows, the position of the last element that is at most each value, or else 0.
    fn last_up_to(self, values: Self) -> Self {
        let (tracer, end) = (self.tracer, self.tracer.size(self.size(1) - 1));
        let mut steps = Vec::from_iter(tracer.doublings(&self.size(1)).map(|step| step as i64));
        steps.reverse();
        tracer.repeat(steps.len(), |body| {
            let found = body.carry(values.full_like(0.0));
            let tried = (found + body.chunk(tracer.table(steps), 0)).minimum(end);
            body.update(found, self.pick_elements(1, tried).less_equal(values).select(tried, found));
        })[0]
    }
}

impl Tracer {
    /// The powers of two that can be below `length`.
    pub(super) fn doublings(&self, length: &Size) -> impl Iterator<Item = usize> + use<> {
        let greatest = self.greatest(length);
        std::iter::successors(Some(1), |distance| Some(2 * distance)).take_while(move |&distance| distance < greatest)
    }

    fn table(&self, values: Vec<i64>) -> Tensor<'_> {
        self.constant(Array::from_data(Type::new(DType::I32, [values.len()]), values))
    }
}
