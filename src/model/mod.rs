//! A model by its name or its file, with its weights, and what turns it into graphs.

mod fingerprint;
mod gradients;
pub(crate) mod language;
mod photos;
mod sizes;
mod source;
mod weights;

use std::sync::Arc;

use serde::de::DeserializeOwned;
pub(crate) use tenure_core::notes;

pub use self::gradients::Gradients;
pub use self::photos::PhotoSettings;
pub use self::sizes::Sizes;
pub use self::source::ModelSource;
pub(crate) use self::source::format_of;
use self::weights::ChosenWeights;
pub use self::weights::WeightUse;
use crate::data::{Interpolation, Preprocess};
use crate::failure::{Failure, Result};
use crate::monitor::Monitor;
use crate::{Artifact, Builtin, Graph, InputSpec, Mode, Program, Shapes, Weights, onnx};

/// What [`ModelSource::open`] gives.
pub struct Model {
    /// As the user gave it.
    pub name: String,
    pub network: Network,
    pub(crate) weights: ChosenWeights,
    /// The layers to return in place of its own outputs.
    pub outputs: Vec<String>,
    monitor: Arc<dyn Monitor>,
    /// Whether an ONNX file's tensors are trained as they are, even if they are not its source model's.
    is_taken_as_it_is: bool,
}

pub enum Network {
    Builtin(&'static Builtin),
    Onnx(onnx::Model),
    Artifact(Artifact),
}

impl Model {
    /// A program that the caller has compiled for photos. `fingerprint` tells it from all that compute something else.
    pub fn of_program(
        name: &str,
        program: &Program,
        weights: &dyn Weights,
        (preprocess, fingerprint): (&Preprocess, &str),
        monitor: Arc<dyn Monitor>,
    ) -> Result<Self> {
        let (mut bytes, fingerprint) = (Vec::new(), serde_json::to_string(fingerprint)?);
        let notes = [(notes::PREPROCESS, serde_json::to_string(preprocess)?), (notes::FINGERPRINT, fingerprint)];
        Artifact::write(&mut bytes, program, weights, &notes)?;
        let (network, weights) = (Network::Artifact(Artifact::from_bytes(bytes)?), ChosenWeights::default());
        Ok(Self { name: name.into(), network, weights, outputs: Vec::new(), monitor, is_taken_as_it_is: false })
    }

    /// A built-in returns its pooled features, unless other outputs were asked for.
    pub fn with_features_by_default(mut self) -> Self {
        if let (Network::Builtin(builtin), []) = (&self.network, &self.outputs[..]) {
            self.outputs.extend(builtin.features().map(String::from));
        }
        self
    }

    /// For a job that gives no gradient to anyone, or continues a run that has begun so.
    pub fn taken_as_it_is(self) -> Self {
        Self { is_taken_as_it_is: true, ..self }
    }

    pub fn weights(&self) -> &dyn Weights {
        &self.weights
    }

    pub fn inputs(&self) -> Vec<InputSpec> {
        match &self.network {
            Network::Builtin(builtin) => vec![builtin.input()],
            Network::Onnx(model) => model.inputs().to_vec(),
            Network::Artifact(artifact) => {
                artifact.manifest().inputs(&self.note::<Vec<_>>(notes::INPUTS).unwrap_or_default())
            }
        }
    }

    pub fn graph_in(&self, mode: Mode, shapes: &Shapes) -> Result<Graph> {
        match &self.network {
            Network::Builtin(builtin) => {
                shapes.resolve(&self.inputs())?;
                let graph = builtin.graph_for(mode, shapes, self.weights.classes);
                let graph = graph.map_err(|error| {
                    Failure::from(error).within(format!("{} cannot take an input of this size", builtin.name))
                })?;
                Ok(if self.outputs.is_empty() { graph } else { graph.select_outputs(&self.outputs)? })
            }
            Network::Onnx(model) => {
                let graph = model.import(shapes, &self.output_names())?;
                Ok(if self.is_taken_as_it_is { graph.without_doubts() } else { graph })
            }
            Network::Artifact(_) => Err(Failure::settings(
                "an artifact is compiled already, so it cannot be compiled again, trained, differentiated or given \
                 the largest batch; give the model that it was made from",
            )),
        }
    }

    /// What `trace` gives for each variant, and for each way in which the model branches within its ranges.
    pub(crate) fn branches(&self, variants: &[Shapes], trace: impl Fn(&Shapes) -> Result<Graph>) -> Result<Vec<Graph>> {
        let (specs, mut graphs) = (self.inputs(), Vec::new());
        for shapes in variants {
            graphs.extend(crate::branches(&specs, shapes, &trace)?);
        }
        Ok(graphs)
    }

    pub fn graph_for_any_batch(&self, shapes: &Shapes) -> Result<Graph> {
        match &self.network {
            Network::Onnx(model) => Ok(model.import_for_any_batch(shapes, &self.output_names())?),
            _ => self.graph_in(Mode::EVALUATION, shapes),
        }
    }

    /// How the model's photos were prepared, where that is known.
    pub fn preprocess(&self) -> Result<Option<Preprocess>> {
        let noted = self.note(notes::PREPROCESS);
        let (Network::Builtin(builtin), None) = (&self.network, &noted) else { return Ok(noted) };
        match self.weights.timm_config(builtin, &*self.monitor)? {
            None => {
                let interpolation =
                    if builtin.wants_bicubic() { Interpolation::Bicubic } else { Interpolation::Bilinear };
                Ok(Some(Preprocess::imagenet(builtin.image, builtin.crop_share(), interpolation)))
            }
            Some(config) => Ok(Some(Preprocess::from_timm_config(config)?)),
        }
    }

    /// The names of the classes, if it was trained with some.
    pub fn own_labels(&self) -> Option<Vec<String>> {
        self.note(notes::LABELS)
    }

    /// Its own, or else ImageNet's for 1,000 classes.
    pub fn labels(&self, classes: usize) -> Vec<String> {
        tenure_core::labels_for(classes, self.own_labels())
    }

    /// Whether a result with one row for each photo is a row of class scores.
    pub fn may_classify(&self) -> bool {
        match &self.network {
            Network::Builtin(builtin) => builtin.is_classifier() && self.outputs.is_empty(),
            Network::Onnx(_) => self.outputs.is_empty(),
            Network::Artifact(_) => self.note(notes::CLASSIFIER) != Some(false),
        }
    }

    fn note<T: DeserializeOwned>(&self, key: &str) -> Option<T> {
        let json = match &self.network {
            Network::Artifact(artifact) => artifact.note(key),
            _ => self.weights.checkpoint.as_ref()?.note(key),
        };
        serde_json::from_str(json?).ok()
    }

    fn output_names(&self) -> Vec<&str> {
        self.outputs.iter().map(String::as_str).collect()
    }
}
