//! State of which a run writes only some rows.

use tenure_core::shape::with;
use tenure_core::{Condition, DType, Init, Kind, Parameter, Size, Type};

use super::{Tensor, Tracer};
use crate::ir::{Op, Reduction};

/// Up to this many positions are compared with each other, to find those that name one row.
const MOST_COMPARED: usize = 4096;

impl Tracer {
    /// A slot of `f16` or `f32` that starts as zeros, and that [`write_rows`](Tensor::write_rows) changes.
    ///
    /// ```
    /// # use tenure_core::DType;
    /// # let tracer = tenure_graph::Tracer::new();
    /// let filled = tracer.length("filled", 1..=100);
    /// let seen = tracer.cache("seen", DType::F16, [100, 8]).write_rows(0, &filled - 1, tracer.input("x", [1, 8]));
    /// tracer.output("mean", seen.narrow(0, 0, filled).cast(DType::F32).mean(&[0], false));
    /// # tracer.finish()?;
    /// # Ok::<(), tenure_graph::TraceError>(())
    /// ```
    pub fn cache(&self, name: &str, dtype: DType, shape: impl Into<Vec<usize>>) -> Tensor<'_> {
        let ty = Type::new(dtype, shape);
        let has_whole_vectors = ty.shape.last().is_some_and(|length| length.is_multiple_of(4));
        if dtype != DType::F32 && !(dtype == DType::F16 && has_whole_vectors) {
            return self.fail(format!("a cache cannot be {ty}; take f32, or f16 with a last axis that 4 divides"));
        }
        self.parameter(Op::State, Parameter::new(self.path(name), ty, Init::Fill(0.0), Kind::Cache))
    }
}

impl Tensor<'_> {
    /// Writes `rows` into this slot from `start` on, along any axis but the last. Gives the slot with them.
    pub fn write_rows(self, axis: isize, start: impl Into<Size>, rows: Self) -> Self {
        let (tracer, start, count) = (self.tracer, start.into(), rows.size(axis));
        let is_inside = tracer.ask(Condition::at_most(0, &start))
            && tracer.ask(Condition::at_most(&start + &count, self.size(axis)));
        let Some(axis) = self.axis(axis).filter(|axis| is_inside && axis + 1 < self.rank()) else {
            return tracer.fail(format!(
                "cannot write {} into {} there; rows lie within an axis before the last",
                rows.ty(),
                self.ty()
            ));
        };
        let positions = tracer.iota(count) + tracer.size(start);
        let written = tracer.push(Op::Update { axis }, &[self, positions, rows.cast(self.dtype())]);
        tracer.commit(self, written);
        written
    }

    /// PyTorch's `index_copy`. Of several rows for one place the last counts. A slot that is given the result, and that
    /// nothing else reads, gets only these rows.
    pub fn index_copy(self, axis: isize, indices: Self, rows: Self) -> Self {
        self.along(axis, |axis| {
            let (tracer, positions) = (self.tracer, indices.positions_below(&self.sizes()[axis]));
            let count = tracer.greatest(&positions.size(0));
            if !matches!(self.node().op, Op::State(_)) || !(1..=MOST_COMPARED).contains(&count) {
                return self.scatter_along(axis, positions, rows);
            }
            let order = tracer.iota(positions.size(0));
            let last =
                || positions.unsqueeze(1).equal(positions).select(order, 0.0).reduce(Reduction::Max, &[1], false);
            let distinct = if count == 1 { positions } else { last().equal(order).select(positions, -1.0) };
            tracer.push(Op::Update { axis }, &[self, distinct, rows])
        })
    }

    /// What [`Op::Update`] gives, by primitives that write all of it.
    pub fn scatter_along(self, axis: usize, positions: Self, rows: Self) -> Self {
        let width: Size = with(&self.sizes(), axis, 1.into()).iter().product();
        let in_front = |x: Self| x.transpose(0, axis as isize);
        let flat = |x: Self| in_front(x).reshape(vec![1.into(), x.size(axis as isize), width.clone()]);
        let positions = positions.reshape(vec![1.into(), positions.size(0), 1.into()]);
        in_front(flat(self).scatter_rows(positions, flat(rows), None).reshape(in_front(self).sizes()))
    }
}
