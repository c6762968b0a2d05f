//! Update rules, with PyTorch's formulas and defaults.

use crate::ir::{Init, Kind, Op, Parameter};
use crate::{DType, Tensor, Type};

const BETAS: [f64; 2] = [0.9, 0.999];
const EPSILON: f32 = 1e-8;

/// The learning rate is not here: it is an input of each step.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Optimizer {
    Sgd { momentum: f32, weight_decay: f32 },
    Adam { weight_decay: f32 },
    AdamW { weight_decay: f32 },
}

/// The part of a step that all weights share.
pub(super) struct Update<'t> {
    optimizer: Optimizer,
    rate: Tensor<'t>,
    /// Whether the step counts. If not, every slot keeps its value.
    is_sound: Tensor<'t>,
    /// For Adam, `1 - beta^step`.
    corrections: Option<[Tensor<'t>; 2]>,
}

impl<'t> Update<'t> {
    pub fn new(optimizer: Optimizer, rate: Tensor<'t>, is_sound: Tensor<'t>) -> Self {
        let mut update = Self { optimizer, rate, is_sound, corrections: None };
        // The running mean of ones is that power, without the digits that subtracting it from 1 would lose.
        let correction = |number: usize| {
            let like = Parameter::new("", Type::new(DType::F32, []), Init::Fill(0.0), Kind::Training);
            update.average(&like, &format!("correction{}", number + 1), rate.full_like(1.0), BETAS[number])
        };
        update.corrections = (!matches!(optimizer, Optimizer::Sgd { .. })).then(|| [0, 1].map(correction));
        update
    }

    pub fn apply(&self, parameter: &Parameter, weight: Tensor<'t>, gradient: Tensor<'t>) {
        // The device would train more digits than a checkpoint of the weight and its moments keeps.
        if weight.dtype().size() < 4 {
            weight.tracer().fail(format!("{} weights cannot be trained; export the model in float32", weight.dtype()));
        }
        let rate = self.rate.cast(weight.dtype());
        let decayed = |decay: f32| if decay == 0.0 { gradient } else { gradient + weight * decay };
        let next = match self.optimizer {
            Optimizer::Sgd { momentum: 0.0, weight_decay } => weight - rate * decayed(weight_decay),
            Optimizer::Sgd { momentum, weight_decay } => {
                let velocity = self.slot(parameter, "momentum");
                weight - rate * self.commit(velocity, velocity * momentum + decayed(weight_decay))
            }
            Optimizer::Adam { weight_decay } => weight - self.adam_step(parameter, decayed(weight_decay)),
            Optimizer::AdamW { weight_decay } => {
                weight * (1.0 - rate * weight_decay) - self.adam_step(parameter, gradient)
            }
        };
        self.commit(weight, next);
    }

    fn adam_step(&self, parameter: &Parameter, gradient: Tensor<'t>) -> Tensor<'t> {
        let [first, second] = self.corrections.expect("Adam has corrections");
        let mean = self.average(parameter, "mean", gradient, BETAS[0]);
        let square = self.average(parameter, "square", gradient * gradient, BETAS[1]);
        let [size, root] = [self.rate / first, second.sqrt()].map(|scalar| scalar.cast(gradient.dtype()));
        size * mean / (square.sqrt() / root + EPSILON)
    }

    fn average(&self, parameter: &Parameter, name: &str, value: Tensor<'t>, beta: f64) -> Tensor<'t> {
        let average = self.slot(parameter, name);
        self.commit(average, average + (value - average) * (1.0 - beta) as f32)
    }

    /// Zeros, stored as the parameter is.
    fn slot(&self, parameter: &Parameter, name: &str) -> Tensor<'t> {
        let name = format!("optimizer.{name}.{}", parameter.name).trim_end_matches('.').to_owned();
        let slot = Parameter { name, init: Init::Fill(0.0), kind: Kind::Training, ..parameter.clone() };
        self.rate.tracer().parameter(Op::State, slot)
    }

    fn commit(&self, slot: Tensor<'t>, next: Tensor<'t>) -> Tensor<'t> {
        let next = self.is_sound.select(next, slot);
        slot.tracer().commit(slot, next);
        next
    }
}
