//! The options that append a loss, gradients and an optimiser.

use clap::{Args, ValueEnum};

use crate::{Backward, Failure, Gradients, Loss, Optimizer};

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum LossKind {
    CrossEntropy,
    Mse,
    InfoNce,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum OptimizerKind {
    Sgd,
    Adam,
    Adamw,
}

#[derive(Args)]
#[command(next_help_heading = "Backward")]
pub struct BackwardArgs {
    /// Also compute the gradient of the summed outputs
    #[arg(long)]
    backward: bool,
    /// Only for this weight, input, or layer's weights; may be repeated [default: all weights]
    #[arg(long, value_name = "NAME")]
    wrt: Vec<String>,
    /// Append a loss; cross-entropy and mse add the input `target`
    #[arg(long)]
    loss: Option<LossKind>,
    /// What info-nce divides the cosines by [default: 1]
    #[arg(long, value_parser = positive)]
    temperature: Option<f32>,
    /// Append the update of the weights
    #[arg(long)]
    pub optimizer: Option<OptimizerKind>,
    /// The learning rate [default: 0.001]
    #[arg(long, value_parser = non_negative)]
    pub lr: Option<f32>,
    /// SGD's momentum [default: 0]
    #[arg(long, value_parser = non_negative)]
    momentum: Option<f32>,
    /// [default: 0, and 0.01 for adamw]
    #[arg(long, value_parser = non_negative)]
    weight_decay: Option<f32>,
    /// Under a loss, a built-in's batch norm uses its stored statistics, not the batch's
    #[arg(long)]
    freeze_norm: bool,
}

impl BackwardArgs {
    pub fn gradients(self) -> Result<Gradients, Failure> {
        self.check_together()?;
        let is_asked = self.backward || !self.wrt.is_empty() || self.loss.is_some() || self.optimizer.is_some();
        let mut request = Backward::default().wrt(&self.wrt);
        (request.loss, request.optimizer) =
            (self.loss.map(|it| self.loss_of(it)), self.optimizer.map(|it| self.optimizer_of(it)));
        let learning_rate = self.lr.unwrap_or(Gradients::default().learning_rate);
        Ok(Gradients { request: is_asked.then_some(request), learning_rate, freeze_norm: self.freeze_norm })
    }

    fn check_together(&self) -> Result<(), Failure> {
        if self.momentum.is_some() && self.optimizer != Some(OptimizerKind::Sgd) {
            Err(Failure::settings("--momentum needs --optimizer sgd"))
        } else if self.lr.or(self.weight_decay).is_some() && self.optimizer.is_none() {
            Err(Failure::settings("--lr and --weight-decay need --optimizer"))
        } else if self.temperature.is_some() && self.loss != Some(LossKind::InfoNce) {
            Err(Failure::settings("--temperature needs --loss info-nce"))
        } else {
            Ok(())
        }
    }

    fn loss_of(&self, kind: LossKind) -> Loss {
        match kind {
            LossKind::CrossEntropy => Loss::CrossEntropy,
            LossKind::Mse => Loss::Mse,
            LossKind::InfoNce => Loss::InfoNce { temperature: self.temperature.unwrap_or(1.0) },
        }
    }

    fn optimizer_of(&self, kind: OptimizerKind) -> Optimizer {
        let weight_decay = self.weight_decay.unwrap_or(0.0);
        match kind {
            OptimizerKind::Sgd => Optimizer::Sgd { momentum: self.momentum.unwrap_or(0.0), weight_decay },
            OptimizerKind::Adam => Optimizer::Adam { weight_decay },
            OptimizerKind::Adamw => Optimizer::AdamW { weight_decay: self.weight_decay.unwrap_or(0.01) },
        }
    }
}

fn non_negative(text: &str) -> Result<f32, &'static str> {
    text.parse().ok().filter(|value: &f32| value.is_finite() && *value >= 0.0).ok_or("it must be a number from 0 up")
}

fn positive(text: &str) -> Result<f32, &'static str> {
    non_negative(text).ok().filter(|&value| value > 0.0).ok_or("it must be a number above 0")
}
