//! Operations on positions: finding them, and reading and writing at them. Positions are `i32`.

use tenure_core::shape::{permuted, with};
use tenure_core::{Array, Condition, DType, Size, Type};

use super::Tensor;
use super::sorting::SHORT;
use crate::ir::{Op, Reduction};

impl Tensor<'_> {
    /// Each element's position along `axis`, shaped to broadcast against this tensor.
    pub fn coordinates(self, axis: isize) -> Self {
        let length = self.size(axis);
        self.along(axis, |axis| self.tracer.iota(&length).reshape(with(&vec![1.into(); self.rank()], axis, length)))
    }

    /// The position of the first or the last greatest element, or of a NaN. The axis stays, with size 1.
    pub fn arg_max(self, axis: isize, takes_last: bool) -> Self {
        self.position_of(self.reduce(Reduction::Max, &[axis], true), axis, takes_last)
    }

    pub fn arg_min(self, axis: isize, takes_last: bool) -> Self {
        self.position_of(self.reduce(Reduction::Min, &[axis], true), axis, takes_last)
    }

    fn position_of(self, value: Self, axis: isize, takes_last: bool) -> Self {
        let kind = if takes_last { Reduction::Max } else { Reduction::Min };
        let (is_hit, none) = (
            self.equal(value).maximum(self.is_nan()),
            if takes_last { 0 } else { self.tracer.greatest(&self.size(axis)) },
        );
        is_hit.select(self.coordinates(axis), self.tracer.int(none)).reduce(kind, &[axis], true)
    }

    /// The `count` largest or smallest elements in order, and their positions.
    pub fn top_k(self, count: impl Into<Size>, axis: isize, takes_largest: bool) -> (Self, Self) {
        let (count, length, tracer) = (count.into(), self.size(axis), self.tracer);
        if !tracer.ask(Condition::at_most(&count, &length)) {
            return (tracer.fail(format!("cannot take {} of {} elements", tracer.pin(&count), self.dim(axis))), self);
        }
        let positions = self.transpose(axis, -1).sorting_order(count, takes_largest).transpose(axis, -1);
        (self.along(axis, |axis| self.pick_elements(axis, positions)), positions)
    }

    /// The running sum, product or extreme, in as many passes as the length has bits.
    pub fn cumulative(self, kind: Reduction, axis: isize) -> Self {
        self.tracer.doublings(&self.size(axis)).fold(self, |x, distance| {
            let earlier = x.shifted(axis, distance, kind);
            let both = x.map(kind.func(), &[earlier]);
            // A later factor that is infinite must leave the gradients of earlier results alone.
            let is_product = kind == Reduction::Product && x.dtype().is_float();
            if is_product { both.with_slopes(&[(x, earlier), (earlier, x)]) } else { both }
        })
    }

    /// The scalar of its element type that changes no result of the reduction.
    pub fn identity(self, kind: Reduction) -> Self {
        self.tracer.constant(Array::from_scalars(Type::new(self.dtype(), []), [kind.identity(self.dtype())]))
    }

    /// Moved on by `distance`, behind the identity of `kind`.
    pub fn shifted(self, axis: isize, distance: usize, kind: Reduction) -> Self {
        let fill = self.identity(kind);
        let padded = self.along(axis, |axis| self.pad(&with(&vec![(0, 0); self.rank()], axis, (distance, 0)), fill));
        padded.narrow(axis, 0, self.size(axis))
    }

    /// PyTorch's `gather`: each index replaces its own coordinate along `axis`.
    pub fn gather_elements(self, axis: isize, indices: Self) -> Self {
        self.along(axis, |axis| self.pick_elements(axis, indices.positions_below(&self.sizes()[axis])))
    }

    /// PyTorch's `scatter` or, with a reduction, `scatter_reduce`. Of several updates to one place the last counts.
    pub fn scatter(self, axis: isize, indices: Self, updates: Self, reduction: Option<Reduction>) -> Self {
        let (shape, given) = (self.sizes(), indices.sizes());
        let Some(axis) = self.axis(axis) else { return self };
        if !self.holds(indices, axis) || !self.tracer.same(&updates.sizes(), &given) {
            return self.tracer.fail(format!("cannot scatter {} by {} into {}", updates.ty(), indices.ty(), self.ty()));
        }
        // Becomes [row, position, 1], with an index that names no place where the indices have no row.
        let margins = Vec::from_iter(
            (0..shape.len()).map(|at| (0.into(), if at == axis { 0.into() } else { &shape[at] - &given[at] })),
        );
        let order = Vec::from_iter((0..shape.len()).filter(|&at| at != axis).chain([axis]));
        let count: Size = permuted(&shape, &order[..shape.len() - 1]).iter().product();
        let rows = |x: Self| x.permute(&*order).reshape(vec![count.clone(), x.size(axis as isize), 1.into()]);
        let positions = rows(indices.positions_below(&shape[axis]).pad_by(&margins, -1.0));
        let result = rows(self).scatter_rows(positions, rows(updates.pad_by(&margins, 0.0)), reduction);
        result.reshape(permuted(&shape, &order)).permute(tenure_core::shape::inverse(&order))
    }

    /// Of `[row, place, width]`, by positions `[row, update, 1]` and updates `[row, update, width]`.
    pub fn scatter_rows(self, positions: Self, updates: Self, reduction: Option<Reduction>) -> Self {
        let (tracer, [rows, places, count]) = (self.tracer, [self.size(0), self.size(1), positions.size(1)]);
        if count == 0.into() {
            return self;
        }
        let has_table = |_: &Array| places.is_fixed() && tracer.reserve_table(&[self.dim(0), self.dim(1)]).is_ok();
        let known = reduction.is_none().then(|| positions.value().filter(has_table)).flatten();
        if known.is_none() && tracer.greatest(&places) > SHORT && tracer.bounded(&count) > SHORT {
            let [is_hit, new] = updates.combined_by_place(positions.reshape(vec![rows, count]), places, reduction);
            return is_hit.select(reduction.map_or(new, |kind| self.map(kind.func(), &[new])), self);
        }
        // [row, place, update, 1]
        let is_hit = || self.coordinates(1).unsqueeze(-1).equal(positions.detach().unsqueeze(1));
        if let Some(kind) = reduction {
            let identity = self.identity(kind);
            return self.map(kind.func(), &[is_hit().select(updates.unsqueeze(1), identity).reduce(kind, &[2], false)]);
        }
        let last = match known {
            Some(known) => {
                let [rows, places, count] = [self.dim(0), self.dim(1), positions.dim(1)];
                let mut last = vec![-1; rows * places];
                // A position out of range has failed its check already.
                let known = known.as_ints().unwrap_or_default().iter().enumerate();
                for (at, &place) in known.filter(|it| (0..places as i64).contains(it.1)) {
                    last[at / count * places + place as usize] = (at % count) as i64;
                }
                tracer.constant(Array::from_data(Type::new(DType::I32, [rows, places, 1]), last))
            }
            None => is_hit().select(positions.coordinates(1).unsqueeze(1), -1.0).max_over(&[2], false),
        };
        let sources =
            (self.coordinates(0) * tracer.size(&count) + last.maximum(0.0)).reshape(vec![rows.clone(), places]);
        last.less(0.0).select(self, updates.reshape(vec![rows * count, self.size(2)]).pick(0, sources))
    }

    /// These indices as positions on an axis of `size`. A negative one counts from the end; one out of range is an error.
    pub fn positions_below(self, size: impl Into<Size>) -> Self {
        if self.dtype().is_float() || self.dtype() == DType::Bool {
            return self.tracer.fail(format!("indices must be integers, not {}", self.dtype()));
        }
        let (size, wide) = (size.into(), self.cast(DType::I64));
        let bound = |sign: i64| self.tracer.size(&size * sign).cast(DType::I64);
        let is_inside = wide.less(bound(1)).minimum(wide.greater_equal(bound(-1)));
        self.tracer
            .require(is_inside, &format!("an index is outside an axis of size {}", size.spell(&self.tracer.ranges())));
        let indices = self.cast(DType::I32);
        indices.less(0.0).select(indices + self.tracer.size(size), indices)
    }

    /// These numbers as `i32`, to compare with positions. A constant beyond that type stops at its ends.
    pub fn saturated_positions(self) -> Self {
        self.cast(DType::I64).clamp(i32::MIN as f32, self.tracer.int(i32::MAX).cast(DType::I64)).cast(DType::I32)
    }

    /// [`gather`](Self::gather) at positions that are sure to be in range.
    pub fn pick(self, axis: usize, positions: Self) -> Self {
        self.tracer.push(Op::Gather { axis }, &[self, positions])
    }

    pub fn pick_elements(self, axis: usize, positions: Self) -> Self {
        if !self.holds(positions, axis) {
            return self.tracer.fail(format!("cannot gather from {} by {}", self.ty(), positions.ty()));
        }
        let (shape, others) = (self.sizes(), (0..self.rank()).filter(|&at| at != axis));
        let stride = |at: usize| self.tracer.size(shape[at + 1..].iter().product::<Size>());
        let flat =
            others.fold(positions * stride(axis), |flat, at| flat + positions.coordinates(at as isize) * stride(at));
        self.flatten(0).pick(0, flat)
    }

    /// Whether `other` has as many axes, and none but `axis` is longer.
    fn holds(self, other: Self, axis: usize) -> bool {
        let is_within = |at: usize| self.tracer.ask(Condition::at_most(&other.sizes()[at], &self.sizes()[at]));
        other.rank() == self.rank() && (0..self.rank()).all(|at| at == axis || is_within(at))
    }
}
