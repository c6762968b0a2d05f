//! Update rules, with PyTorch's formulas and defaults.

use tenure_core::{Array, DType, Init, Kind, Parameter, Type};

use super::step::{Guard, widened};
use crate::Tensor;

const BETAS: [f64; 2] = [0.9, 0.999];
const EPSILON: f32 = 1e-8;

/// The learning rate is not here: it is an input of each step.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum Optimizer {
    Sgd { momentum: f32, weight_decay: f32 },
    Adam { weight_decay: f32 },
    AdamW { weight_decay: f32 },
}

/// Weights with one rule, all of whose [`Settings`] are an input of each step, so that a schedule may change any.
#[derive(Clone, Debug)]
pub struct Group {
    pub weights: Vec<String>,
    pub rule: Rule,
    /// The name of that input.
    pub settings: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Rule {
    Sgd { has_momentum: bool, is_nesterov: bool },
    Adam { is_decoupled: bool, is_amsgrad: bool },
}

/// One step's numbers for a [`Group`].
#[derive(Clone, Copy, Debug)]
pub struct Settings {
    pub learning_rate: f64,
    pub weight_decay: f64,
    /// Adam's betas, or SGD's momentum and dampening.
    pub betas: [f64; 2],
    pub epsilon: f64,
    /// Counted from 1.
    pub step: u64,
}

impl Settings {
    const COUNT: usize = 7;

    /// The group's input.
    pub fn to_array(self, rule: Rule) -> Array {
        let [first, second] = self.betas;
        let shares = match rule {
            Rule::Sgd { .. } => [first, if self.step == 1 { 1.0 } else { 1.0 - second }],
            Rule::Adam { .. } => [1.0 - first, 1.0 - second],
        };
        let corrections = self.betas.map(|beta| 1.0 - beta.powf(self.step as f64));
        let numbers = [&[self.learning_rate, self.weight_decay, self.epsilon][..], &shares, &corrections].concat();
        Array::from_data(Type::new(DType::F32, [Self::COUNT]), Vec::from_iter(numbers.iter().map(|&it| it as f32)))
    }
}

/// The part of a step that several weights share.
pub(super) struct Update<'t> {
    rule: Rule,
    guard: Guard<'t>,
    rate: Tensor<'t>,
    decay: Option<Tensor<'t>>,
    epsilon: Tensor<'t>,
    /// For SGD, the shares of the velocity and of the gradient. For Adam, `1 - beta`.
    shares: [Tensor<'t>; 2],
    /// For Adam, `1 - beta^step`.
    corrections: [Tensor<'t>; 2],
}

impl<'t> Update<'t> {
    pub fn new(optimizer: Optimizer, rate: Tensor<'t>, guard: Guard<'t>) -> Self {
        let (adam, averaging) =
            (|is_decoupled| Rule::Adam { is_decoupled, is_amsgrad: false }, BETAS.map(|it| (1.0 - it) as f32));
        let (rule, decay, shares) = match optimizer {
            Optimizer::Sgd { momentum, weight_decay } => {
                (Rule::Sgd { has_momentum: momentum != 0.0, is_nesterov: false }, weight_decay, [momentum, 1.0])
            }
            Optimizer::Adam { weight_decay } => (adam(false), weight_decay, averaging),
            Optimizer::AdamW { weight_decay } => (adam(true), weight_decay, averaging),
        };
        let number = |value: f32| rate.full_like(value);
        let (decay, shares, one) = ((decay != 0.0).then(|| number(decay)), shares.map(number), number(1.0));
        let mut update = Self { rule, guard, rate, decay, epsilon: number(EPSILON), shares, corrections: [one; 2] };
        if let Rule::Adam { .. } = rule {
            // The running mean of ones is that power, without the digits that subtracting it from 1 would lose.
            let like = Parameter::new("", Type::new(DType::F32, []), Init::Fill(0.0), Kind::Training);
            update.corrections =
                [0, 1].map(|at| update.average(&like, &format!("correction{}", at + 1), one, shares[at]));
        }
        update
    }

    pub fn of_group(group: &Group, guard: Guard<'t>) -> Self {
        let settings = guard.0.tracer().input(&group.settings, [Settings::COUNT]);
        let [rate, decay, epsilon, first, second, early, late] = std::array::from_fn(|at| settings.at(0, at));
        Self {
            rule: group.rule,
            guard,
            rate,
            decay: Some(decay),
            epsilon,
            shares: [first, second],
            corrections: [early, late],
        }
    }

    pub fn apply(&self, parameter: &Parameter, weight: Tensor<'t>, gradient: Tensor<'t>) {
        let (stored, weight) = (weight, widened(weight));
        let typed = |scalar: Tensor<'t>| scalar.cast(weight.dtype());
        let (rate, decay, [kept, added]) = (typed(self.rate), self.decay.map(typed), self.shares.map(typed));
        let decayed = || decay.map_or(gradient, |decay| gradient + weight * decay);
        let next = match self.rule {
            Rule::Sgd { has_momentum: false, .. } => weight - rate * decayed(),
            Rule::Sgd { is_nesterov, .. } => {
                let velocity = self.guard.slot(parameter, "momentum");
                let velocity = self.guard.commit(velocity, widened(velocity) * kept + decayed() * added);
                weight - rate * if is_nesterov { decayed() + velocity * kept } else { velocity }
            }
            Rule::Adam { is_decoupled: false, .. } => weight - self.adam_step(parameter, decayed()),
            Rule::Adam { .. } => {
                decay.map_or(weight, |decay| weight * (1.0 - rate * decay)) - self.adam_step(parameter, gradient)
            }
        };
        self.guard.commit(stored, next);
    }

    fn adam_step(&self, parameter: &Parameter, gradient: Tensor<'t>) -> Tensor<'t> {
        let mean = self.average(parameter, "mean", gradient, self.shares[0]);
        let mut square = self.average(parameter, "square", gradient * gradient, self.shares[1]);
        if let Rule::Adam { is_amsgrad: true, .. } = self.rule {
            let greatest = self.guard.slot(parameter, "greatest_square");
            square = self.guard.commit(greatest, widened(greatest).maximum(square));
        }
        let [size, scale, epsilon] = [self.rate / self.corrections[0], 1.0 / self.corrections[1].sqrt(), self.epsilon]
            .map(|scalar| scalar.cast(gradient.dtype()));
        size * mean / (square.sqrt() * scale + epsilon)
    }

    fn average(&self, parameter: &Parameter, name: &str, value: Tensor<'t>, share: Tensor<'t>) -> Tensor<'t> {
        let slot = self.guard.slot(parameter, name);
        let average = widened(slot);
        self.guard.commit(slot, average + (value - average) * share.cast(value.dtype()))
    }
}
