//! Finds a model: a built-in name, an ONNX file or an artifact.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use tenure_core::foreign::{self, PHOTO, SAFETENSORS};
use tenure_core::shape::join;

use super::weights::{ChosenWeights, WeightUse};
use super::{Model, Network};
use crate::failure::{Failure, Result};
use crate::monitor::{Monitor, Notice};
use crate::{Artifact, ArtifactError, BUILTINS, Builtin, Checkpoint, Remedy, Setting, onnx};

#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct ModelSource {
    /// A built-in's name, or the path of an ONNX file or an artifact. For a language model, also `hf:OWNER/REPO` or a folder.
    pub name: String,
    /// A safetensors file, or the index or folder of its shards. A built-in also takes `hf:OWNER/REPO` and `random`.
    pub weights: Option<String>,
    /// The width of a built-in's last layer; by default that of the weights.
    pub classes: Option<usize>,
    /// Inner tensors to return, in place of the outputs.
    pub outputs: Vec<String>,
    /// The most tokens that a language model holds, of a prompt and its reply together. By default up to 2,048.
    pub context: Option<usize>,
}

impl From<&str> for ModelSource {
    fn from(name: &str) -> Self {
        Self { name: name.into(), weights: None, classes: None, outputs: Vec::new(), context: None }
    }
}

impl ModelSource {
    pub fn open(&self, weight_use: WeightUse, monitor: &Arc<dyn Monitor>) -> Result<Model> {
        if self.is_repository() {
            let problem = format!(
                "`{}` is taken for a language model, which only generates text, and is planned, compiled or timed for that",
                self.name
            );
            return Err(
                Failure::settings(problem).trying([Remedy::Give(Setting::Weights).to("give a built-in these weights")])
            );
        } else if self.context.is_some() {
            return Err(
                Failure::settings("only a language model has a context").trying([Remedy::Omit(Setting::Context)])
            );
        }
        let (network, weights) = match Builtin::named(&self.name) {
            Some(builtin) => {
                (Network::Builtin(builtin), ChosenWeights::for_builtin(self, builtin, weight_use, &**monitor)?)
            }
            None => self.open_file(&**monitor)?,
        };
        let (name, outputs, monitor) = (self.name.clone(), self.outputs.clone(), monitor.clone());
        Ok(Model { name, network, weights, outputs, monitor, is_taken_as_it_is: false })
    }

    /// What may name the files of the model and its weights.
    pub(crate) fn files(&self) -> Vec<PathBuf> {
        let in_folder = self.weights.iter().map(|folder| Path::new(folder).join(Checkpoint::WHOLE));
        self.weights.iter().chain([&self.name]).map(PathBuf::from).chain(in_folder).collect()
    }

    fn open_file(&self, monitor: &dyn Monitor) -> Result<(Network, ChosenWeights)> {
        let path = Path::new(&self.name);
        self.refuse_other_files(path)?;
        let artifact = Artifact::open(path);
        let is_named_as_one = path.extension().is_some_and(|extension| extension == "tenure");
        if !is_named_as_one && matches!(artifact, Err(ArtifactError::Foreign(_) | ArtifactError::Io(_))) {
            let model = onnx::Model::open(path)?;
            if model.has_doubles() {
                monitor.notice(Notice::Warning("the model has float64 values, which are computed in float32".into()));
            }
            let weights = ChosenWeights::for_onnx(self, &model)?;
            return Ok((Network::Onnx(model), weights));
        }
        if self.weights.is_some() || self.classes.is_some() || !self.outputs.is_empty() {
            return Err(Failure::settings(
                "an artifact's weights, classes and outputs are fixed; give these to `tenure compile`",
            ));
        }
        let artifact = artifact.map_err(|error| Failure::from(error).within(format!("cannot read `{}`", self.name)))?;
        Ok((Network::Artifact(artifact), ChosenWeights::default()))
    }

    fn refuse_other_files(&self, path: &Path) -> Result<()> {
        let name = &self.name;
        if !path.is_file() {
            let builtins = join(BUILTINS.iter().map(|builtin| builtin.name), ", ");
            let failure = Failure::unsuitable(format!("`{name}` is neither a file nor one of {builtins}"));
            let is_a_name = name.chars().all(|letter| letter.is_ascii_alphanumeric() || "_-.".contains(letter))
                && path.extension().is_none_or(|ending| ending != "onnx" && ending != "tenure");
            let in_python = format!(
                "for any of timm's models, use Python: tenure.embed({name:?}, \"photos\", \"features\"), or tenure.compile"
            );
            return Err(if is_a_name { failure.noting(in_python) } else { failure });
        }
        match format_of(path) {
            Some(PHOTO) => {
                Err(Failure::unsuitable(format!("`{name}` is {PHOTO}, and the model comes first; try resnet18")))
            }
            Some(SAFETENSORS) => Err(Failure::unsuitable(format!("`{name}` is {SAFETENSORS}; name the network first"))
                .trying([Remedy::set(Setting::Weights, name)])),
            _ => Ok(()),
        }
    }
}

/// Whoever reads the file reports why it cannot be read.
pub(crate) fn format_of(path: &Path) -> Option<&'static str> {
    foreign::format(&std::fs::File::open(path).and_then(foreign::start_of).ok()?)
}
