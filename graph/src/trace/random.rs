//! Random tensors. Each element is a hash of the seed, the run's number, the draw's and its own position, so it is the
//! same on every device and after a restart.

use tenure_core::{DType, Init, Kind, Parameter, Scalar, Type};

use super::{Tensor, Tracer};
use crate::ir::{Func, Op, Shape};

impl Tracer {
    /// Uniform in `[0, 1)`, and new in each run and each iteration of a repeat.
    pub fn uniform(&self, shape: impl Into<Shape>, seed: u64) -> Tensor<'_> {
        let (runs, draw) =
            self.draws.get().map_or_else(|| (self.run_counter(), 0), |(id, draw)| (self.tensor(id), draw));
        self.draws.set(Some((runs.id, draw + 1)));
        let number = |value: i64| self.scalar(DType::I32, Scalar::Int(value));
        let regions = Vec::from_iter(self.graph().enclosing(self.region.get()));
        let iterations = regions.into_iter().map(|region| self.push(Op::Carry { region, position: 0 }, &[number(0)]));
        let parts = [number(seed as i64), number((seed >> 32) as i64), number(draw)].into_iter().chain(iterations);
        let key = parts.fold(runs, |key, part| key.map(Func::Hash, &[part]));
        let positions = self.positions(shape);
        (key.map(Func::Hash, &[positions]) / 128.0).cast(DType::F32) / 16_777_216.0
    }

    fn run_counter(&self) -> Tensor<'_> {
        let counter = Parameter::new("random.runs", Type::new(DType::I32, []), Init::Fill(0.0), Kind::Training);
        let runs = self.parameter(Op::State, counter);
        self.commit(runs, runs + 1.0);
        runs
    }
}

impl Tensor<'_> {
    /// Where the [`Mode`](super::Mode) drops, zeroes each element with this probability and scales up the rest.
    pub fn dropout(self, probability: f32) -> Self {
        match self.tracer.mode().dropout_seed {
            _ if !(0.0..1.0).contains(&probability) => {
                self.tracer.fail(format!("dropout needs a probability from 0 to below 1, not {probability}"))
            }
            Some(seed) if probability > 0.0 => self
                .tracer
                .uniform(self.sizes(), seed)
                .greater_equal(probability)
                .select(self / (1.0 - probability), 0.0),
            _ => self,
        }
    }
}
