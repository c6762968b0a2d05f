//! What to append to a model: a loss, gradients and an optimiser's update.

use super::{Model, Network};
use crate::failure::{Failure, Result};
use crate::training::{LEARNING_RATE, TARGET};
use crate::{Array, Backward, DType, Graph, Loss, Mode, Optimizer, Scalar, Shapes};

/// The default appends nothing.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Gradients {
    pub request: Option<Backward>,
    /// For the request's optimiser.
    pub learning_rate: f32,
    /// Under a loss, whether a built-in's batch norm uses its stored statistics, not the batch's.
    pub freeze_norm: bool,
}

impl Default for Gradients {
    fn default() -> Self {
        Self { request: None, learning_rate: 0.001, freeze_norm: false }
    }
}

impl From<Backward> for Gradients {
    fn from(request: Backward) -> Self {
        Self { request: Some(request), ..Self::default() }
    }
}

impl Gradients {
    pub(crate) fn loss(&self) -> Option<Loss> {
        self.request.as_ref()?.loss
    }

    pub(crate) fn optimizer(&self) -> Option<Optimizer> {
        self.request.as_ref()?.optimizer
    }

    /// A built-in is in training mode under a loss.
    pub(crate) fn mode(&self, seed: u64) -> Mode {
        Mode { batch_statistics: self.loss().is_some() && !self.freeze_norm, dropout_seed: self.loss().map(|_| seed) }
    }

    pub(crate) fn append_to(&self, graph: Graph) -> Result<Graph> {
        Ok(match &self.request {
            Some(request) => graph.backward(request)?,
            None => graph,
        })
    }

    pub(crate) fn graphs(&self, model: &Model, variants: &[Shapes]) -> Result<Vec<Graph>> {
        model.branches(variants, |shapes| self.append_to(model.graph_in(self.mode(0), shapes)?))
    }

    /// Whether each sample fills two rows, one in each half of the batch.
    pub(crate) fn is_paired(&self) -> bool {
        matches!(self.loss(), Some(Loss::InfoNce { .. }))
    }

    /// What a batch must be a multiple of.
    pub(crate) fn batch_step(&self) -> usize {
        if self.is_paired() { 2 } else { 1 }
    }

    pub(crate) fn check_suits(&self, model: &Model) -> Result<()> {
        if self.optimizer().is_some() && matches!(&model.network, Network::Onnx(onnx) if onnx.has_batch_statistics()) {
            return Err(Failure::unsuitable(
                "the file's batch norm is in training mode, and ONNX cannot update its running statistics; \
                 export it after model.eval(), which keeps them as they are",
            ));
        }
        Ok(())
    }

    pub(crate) fn has_target(&self) -> bool {
        matches!(self.loss(), Some(Loss::CrossEntropy | Loss::Mse))
    }

    /// The inputs that files fill: the model's, and then the loss's.
    pub(crate) fn input_names(&self, model: &Model) -> Vec<String> {
        model.inputs().into_iter().map(|spec| spec.name).chain(self.has_target().then(|| TARGET.into())).collect()
    }

    /// The input that an optimiser adds.
    pub(crate) fn rate_input(&self) -> Option<(String, Array)> {
        self.optimizer().map(|_| (LEARNING_RATE.into(), Array::scalar(DType::F32, Scalar::Float(self.learning_rate))))
    }
}
