//! Repeat regions: a body that is traced once and run many times, so a plan does not grow with the count.

use tenure_core::limits::{MAX_ELEMENTS, MAX_REPEATS};
use tenure_core::{DType, Scalar};

use super::{Tensor, Tracer};
use crate::ir::{Op, Region, RegionId};

/// The body of a [`Tracer::repeat`]. It may read any tensor from outside, which is computed only once.
pub struct Body<'t> {
    region: RegionId,
    counter: Tensor<'t>,
    /// The counter is the first.
    carries: Vec<Tensor<'t>>,
    exits: Vec<(Op, [Tensor<'t>; 2])>,
}

impl Tracer {
    /// Runs `body` `count` times. Gives one tensor for each call of [`Body::update`] and [`Body::collect`], in order.
    ///
    /// ```
    /// # let tracer = tenure_graph::Tracer::new();
    /// let rows = tracer.input("rows", [64, 8]);
    /// let zeros = tracer.constant(tenure_core::Array::new([8], vec![0.0; 8])?);
    /// let results = tracer.repeat(16, |body| {
    ///     let (chunk, total) = (body.chunk(rows, 0), body.carry(zeros));
    ///     body.update(total, total + chunk.sum(&[0], false));
    ///     body.collect(chunk.relu(), 0);
    /// });
    /// assert_eq!((results[0].shape(), results[1].shape()), (vec![8], vec![64, 8]));
    /// # Ok::<(), tenure_core::ArrayError>(())
    /// ```
    pub fn repeat<'t>(&'t self, count: usize, body: impl FnOnce(&mut Body<'t>)) -> Vec<Tensor<'t>> {
        if !(1..=MAX_ELEMENTS).contains(&count) {
            self.fail(format!("a repeat runs from 1 to {MAX_ELEMENTS} times, not {count}"));
        }
        if self.graph().enclosing(self.region.get()).count() >= MAX_REPEATS {
            self.fail(format!("repeats within each other are above the limit of {MAX_REPEATS}; merge some"));
        }
        let region = RegionId(self.graph().regions.len());
        let parent = self.region.replace(Some(region));
        self.edit(|graph| graph.regions.push(Region { count, present: None, parent }));
        let counter = self.push(Op::Carry { region, position: 0 }, &[self.scalar(DType::I32, Scalar::Int(0))]);
        let mut traced = Body { region, counter, carries: vec![counter], exits: Vec::new() };
        traced.update(counter, counter + 1.0);
        body(&mut traced);
        // The gradient reads each carry as it was in each iteration. Without one, these are never computed.
        let asked = traced.exits.len();
        traced.carries.split_off(1).into_iter().for_each(|carry| traced.collect(carry.unsqueeze(0), 0));
        self.region.set(parent);
        let (layer, is_backward) = (self.enter("".into()), self.set_backward(false));
        let leave = |(op, [first, value]): (Op, [Tensor<'t>; 2])| {
            self.follow(&value.node());
            self.push(op, &[first, value])
        };
        let results = Vec::from_iter(traced.exits.into_iter().map(leave))[1..asked].to_vec();
        self.enter(layer);
        self.set_backward(is_backward);
        results
    }

    /// For a pass: a region with the count of another, within the body that is being traced.
    pub fn region_like(&self, other: RegionId) -> RegionId {
        let region = Region { parent: self.region.get(), ..self.graph().regions[other.0].clone() };
        self.edit(|graph| graph.regions.push(region));
        RegionId(self.graph().regions.len() - 1)
    }
}

impl<'t> Body<'t> {
    /// The number of this iteration, from 0, as an `i32` scalar.
    pub fn iteration(&self) -> Tensor<'t> {
        self.counter
    }

    /// This iteration's share of `axis`, whose size must be a multiple of the count.
    pub fn chunk(&self, x: Tensor<'t>, axis: isize) -> Tensor<'t> {
        x.along(axis, |axis| x.tracer.push(Op::Chunk { axis }, &[self.counter, x]))
    }

    /// A variable that starts as `first`, and that [`update`](Self::update) changes in place.
    pub fn carry(&mut self, first: Tensor<'t>) -> Tensor<'t> {
        let carry = first.apply(Op::Carry { region: self.region, position: self.carries.len() });
        self.carries.push(carry);
        carry
    }

    /// Sets what `carry` holds in the next iteration. Its last value is a result of the repeat.
    pub fn update(&mut self, carry: Tensor<'t>, next: Tensor<'t>) {
        self.exits.push((Op::Final, [carry, next]));
    }

    /// The values of `x` in all iterations, joined along `axis`, are a result of the repeat.
    pub fn collect(&mut self, x: Tensor<'t>, axis: isize) {
        self.exits.push((Op::Collect { axis: x.axis(axis).unwrap_or(0) }, [self.counter, x]));
    }
}

impl Tensor<'_> {
    /// These values in the shape of `other`, as if they were computed from it. A carry that starts so is seen to have the
    /// rows of `other`, although only its later values depend on them.
    pub fn in_rows_of(self, other: Self) -> Self {
        other.tracer.scalar(DType::Bool, Scalar::Int(0)).select(other.cast(self.dtype()), self)
    }
}
