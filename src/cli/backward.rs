//! The options that append a loss, gradients and an optimiser.

use std::path::Path;

use crate::training::{GRADIENT_PREFIX, LEARNING_RATE, TARGET};
use crate::{Array, Backward, DType, Graph, Loss, Mode, Optimizer, Scalar, Shapes};
use anyhow::{Result, ensure};
use clap::{Args, ValueEnum};

use crate::cli::model::{Model, Network};
use crate::cli::report::Usage;
use crate::cli::results::RUN_NOTE;

pub const GRADIENTS: &str = "gradients.safetensors";

type Arrays = Vec<(String, Array)>;

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum LossKind {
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

#[derive(Args, Clone)]
#[command(next_help_heading = "Backward")]
pub struct BackwardArgs {
    /// Also compute the gradient of the summed outputs
    #[arg(long)]
    backward: bool,
    /// Only for this weight, input, or layer's weights; may be repeated [default: all weights]
    #[arg(long, value_name = "NAME")]
    pub wrt: Vec<String>,
    /// Append a loss; cross-entropy and mse add the input `target`
    #[arg(long)]
    pub loss: Option<LossKind>,
    /// What info-nce divides the cosines by [default: 1]
    #[arg(long, value_parser = positive)]
    temperature: Option<f32>,
    /// Append the update of the weights
    #[arg(long)]
    pub optimizer: Option<OptimizerKind>,
    /// The learning rate [default: 0.001]
    #[arg(long, value_parser = non_negative)]
    lr: Option<f32>,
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
    /// None where nothing asks for gradients.
    pub fn request(&self) -> Result<Option<Backward>> {
        let needs = |is_given: bool, is_met: bool, message: &str| {
            ensure!(!is_given || is_met, Usage(message.into()));
            Ok(())
        };
        needs(self.momentum.is_some(), self.optimizer == Some(OptimizerKind::Sgd), "--momentum needs --optimizer sgd")?;
        needs(
            self.lr.or(self.weight_decay).is_some(),
            self.optimizer.is_some(),
            "--lr and --weight-decay need --optimizer",
        )?;
        needs(self.temperature.is_some(), self.loss == Some(LossKind::InfoNce), "--temperature needs --loss info-nce")?;

        let mut request = Backward::default().wrt(&self.wrt);
        request.loss = self.loss.map(|kind| match kind {
            LossKind::CrossEntropy => Loss::CrossEntropy,
            LossKind::Mse => Loss::Mse,
            LossKind::InfoNce => Loss::InfoNce { temperature: self.temperature.unwrap_or(1.0) },
        });
        let weight_decay = self.weight_decay.unwrap_or(0.0);
        request.optimizer = self.optimizer.map(|kind| match kind {
            OptimizerKind::Sgd => Optimizer::Sgd { momentum: self.momentum.unwrap_or(0.0), weight_decay },
            OptimizerKind::Adam => Optimizer::Adam { weight_decay },
            OptimizerKind::Adamw => Optimizer::AdamW { weight_decay: self.weight_decay.unwrap_or(0.01) },
        });
        let is_asked = self.backward || !self.wrt.is_empty() || self.loss.is_some() || self.optimizer.is_some();
        Ok(is_asked.then_some(request))
    }

    /// A built-in is in training mode under a loss.
    pub fn mode(&self, seed: u64) -> Mode {
        Mode { batch_statistics: self.loss.is_some() && !self.freeze_norm, dropout_seed: self.loss.map(|_| seed) }
    }

    pub fn append_to(&self, graph: Graph) -> Result<Graph> {
        Ok(match self.request()? {
            Some(request) => graph.backward(&request)?,
            None => graph,
        })
    }

    pub fn graphs(&self, model: &Model, variants: &[Shapes]) -> Result<Vec<Graph>> {
        variants.iter().map(|shapes| self.append_to(model.graph_in(self.mode(0), shapes)?)).collect()
    }

    /// What a batch must be a multiple of.
    pub fn batch_step(&self) -> usize {
        if self.loss == Some(LossKind::InfoNce) { 2 } else { 1 }
    }

    pub fn check_suits(&self, model: &Model) -> Result<()> {
        let has_batch_statistics = matches!(&model.network, Network::Onnx(onnx) if onnx.has_batch_statistics());
        ensure!(
            self.optimizer.is_none() || !has_batch_statistics,
            "the file's batch norm is in training mode, and ONNX cannot update its running statistics; \
             export it after model.eval(), which keeps them as they are"
        );
        Ok(())
    }

    pub fn has_target(&self) -> bool {
        matches!(self.loss, Some(LossKind::CrossEntropy | LossKind::Mse))
    }

    /// The inputs that files fill: the model's, and then the loss's.
    pub fn input_names(&self, model: &Model) -> Vec<String> {
        model.inputs().into_iter().map(|spec| spec.name).chain(self.has_target().then(|| TARGET.into())).collect()
    }

    /// The input that an optimiser adds.
    pub fn learning_rate(&self) -> Option<(String, Array)> {
        let rate = Array::scalar(DType::F32, Scalar::Float(self.lr.unwrap_or(0.001)));
        self.optimizer.map(|_| (LEARNING_RATE.into(), rate))
    }
}

/// The outputs, and the gradients under the names of what they are of.
pub fn apart(results: impl IntoIterator<Item = (String, Array)>) -> (Arrays, Arrays) {
    let (gradients, outputs): (Arrays, _) = results.into_iter().partition(|it| it.0.starts_with(GRADIENT_PREFIX));
    (outputs, gradients.into_iter().map(|(name, array)| (name[GRADIENT_PREFIX.len()..].into(), array)).collect())
}

pub fn write_gradients(path: &Path, gradients: &[(String, Array)]) -> Result<()> {
    let types = Vec::from_iter(gradients.iter().map(|(name, array)| (name.clone(), array.ty().clone())));
    let value = |name: &str| Ok(gradients.iter().find(|it| it.0 == name).expect("the name is listed").1.clone());
    let notes = [(RUN_NOTE, "gradients".into())];
    Ok(crate::data::write_atomically(path, |file| crate::Checkpoint::write(file, &notes, &types, value))?)
}

fn non_negative(text: &str) -> Result<f32, &'static str> {
    text.parse().ok().filter(|value: &f32| value.is_finite() && *value >= 0.0).ok_or("it must be a number from 0 up")
}

fn positive(text: &str) -> Result<f32, &'static str> {
    non_negative(text).ok().filter(|&value| value > 0.0).ok_or("it must be a number above 0")
}
