//! The `MODEL` argument: a built-in name, an ONNX file or an artifact.

use std::path::{Path, PathBuf};

use crate::data::{Interpolation, Preprocess};
use crate::foreign::{PHOTO, SAFETENSORS};
use crate::{Artifact, ArtifactError, BUILTINS, Builtin, Checkpoint, Dim, Graph, InputSpec, Mode, Rows, Shapes, onnx};
use anyhow::{Context, Result, bail, ensure};
use clap::Args;
use serde::de::DeserializeOwned;

use crate::cli::inputs::format_of;
use crate::cli::report::Usage;
use crate::cli::weights::{ChosenWeights, WeightArgs, WeightUse};

/// The notes in which trained weights and artifacts keep, as JSON, how photos are prepared and what the classes are
/// called; and in which an artifact keeps the names of its dimensions, whether it may be a classifier, and the
/// fingerprint of its weights.
pub const PREPROCESS_NOTE: &str = "tenure_preprocess_v1";
pub const LABELS_NOTE: &str = "tenure_labels_v1";
pub const INPUTS_NOTE: &str = "tenure_inputs_v1";
pub const CLASSIFIER_NOTE: &str = "tenure_classifier_v1";
pub const FINGERPRINT_NOTE: &str = "tenure_fingerprint_v1";

#[derive(Args)]
pub struct ModelArgs {
    #[arg(help = format!("An .onnx file, a .tenure artifact, or one of {}", builtin_names()))]
    pub model: String,
    #[command(flatten)]
    weights: WeightArgs,
    /// Return this inner tensor, and drop all that follows it; `tenure inspect` lists the names
    #[arg(long = "output", value_name = "LAYER")]
    outputs: Vec<String>,
}

pub struct Model {
    /// As the user gave it.
    pub name: String,
    pub network: Network,
    pub weights: ChosenWeights,
    pub outputs: Vec<String>,
    /// Whether an ONNX file's tensors are trained as they are, even if they are not its source model's.
    is_taken_as_it_is: bool,
}

pub enum Network {
    Builtin(&'static Builtin),
    Onnx(onnx::Model),
    Artifact(Artifact),
}

impl ModelArgs {
    pub fn open(&self, weight_use: WeightUse) -> Result<Model> {
        let (network, weights) = match Builtin::named(&self.model) {
            Some(builtin) => (Network::Builtin(builtin), self.weights.for_builtin(builtin, weight_use)?),
            None => self.open_file(Path::new(&self.model))?,
        };
        Ok(Model {
            name: self.model.clone(),
            network,
            weights,
            outputs: self.outputs.clone(),
            is_taken_as_it_is: false,
        })
    }

    /// What may name the files of the model and its weights.
    pub fn sources(&self) -> Vec<PathBuf> {
        let in_folder = self.weights.weights.iter().map(|folder| Path::new(folder).join(Checkpoint::WHOLE));
        self.weights.weights.iter().chain([&self.model]).map(PathBuf::from).chain(in_folder).collect()
    }

    fn open_file(&self, path: &Path) -> Result<(Network, ChosenWeights)> {
        ensure!(path.is_file(), "`{}` is neither a file nor one of {}", self.model, builtin_names());
        match format_of(path) {
            Some(PHOTO) => bail!("`{}` is {PHOTO}, and the model comes first; try resnet18", self.model),
            Some(SAFETENSORS) => {
                bail!("`{}` is {SAFETENSORS}; name the network first, and give this as --weights", self.model)
            }
            _ => {}
        }
        match Artifact::open(path) {
            Err(ArtifactError::Foreign(_) | ArtifactError::Io(_))
                if path.extension().is_none_or(|it| it != "tenure") =>
            {
                let model = onnx::Model::open(path)?;
                if model.has_doubles() {
                    eprintln!("warning: the model has float64 values, which are computed in float32");
                }
                let weights = self.weights.for_onnx(&model)?;
                Ok((Network::Onnx(model), weights))
            }
            _ if self.weights.is_any_given() || !self.outputs.is_empty() => {
                bail!(Usage(
                    "an artifact's weights, classes and outputs are fixed; give these to `tenure compile`".into()
                ))
            }
            opened => Ok((
                Network::Artifact(opened.with_context(|| format!("cannot read `{}`", self.model))?),
                Default::default(),
            )),
        }
    }
}

impl Model {
    /// A built-in returns its pooled features, unless `--output` says otherwise.
    pub fn with_features_by_default(mut self) -> Self {
        if let (Network::Builtin(builtin), []) = (&self.network, &self.outputs[..]) {
            self.outputs.extend(builtin.features().map(String::from));
        }
        self
    }

    /// For a command that gives no gradient to anyone, or continues a run that has begun so.
    pub fn taken_as_it_is(self) -> Self {
        Self { is_taken_as_it_is: true, ..self }
    }

    pub fn inputs(&self) -> Vec<InputSpec> {
        match &self.network {
            Network::Builtin(builtin) => vec![builtin.input()],
            Network::Onnx(model) => model.inputs().to_vec(),
            Network::Artifact(artifact) => {
                artifact_inputs(artifact, &self.note::<Vec<_>>(INPUTS_NOTE).unwrap_or_default())
            }
        }
    }

    pub fn graph_in(&self, mode: Mode, shapes: &Shapes) -> Result<Graph> {
        match &self.network {
            Network::Builtin(builtin) => {
                let graph =
                    builtin.graph_in(mode, shapes.resolve(&self.inputs())?.remove(0).shape, self.weights.classes);
                let graph = graph.with_context(|| format!("{} cannot take an input of this size", builtin.name))?;
                Ok(if self.outputs.is_empty() { graph } else { graph.select_outputs(&self.outputs)? })
            }
            Network::Onnx(model) => {
                let graph = model.import(shapes, &self.output_names())?;
                Ok(if self.is_taken_as_it_is { graph.without_doubts() } else { graph })
            }
            Network::Artifact(_) => {
                bail!(Usage("an artifact is compiled already, so it cannot be compiled again, trained, or given --backward or --batch max; give the model that it was made from".into()))
            }
        }
    }

    pub fn graph_for_any_batch(&self, shapes: &Shapes) -> Result<Graph> {
        match &self.network {
            Network::Onnx(model) => Ok(model.import_for_any_batch(shapes, &self.output_names())?),
            _ => self.graph_in(Mode::EVALUATION, shapes),
        }
    }

    /// How the model's photos were prepared, where that is known.
    pub fn preprocess(&self) -> Result<Option<Preprocess>> {
        let noted = self.note(PREPROCESS_NOTE);
        let (Network::Builtin(builtin), None) = (&self.network, &noted) else { return Ok(noted) };
        match self.weights.timm_config(builtin)? {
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
        self.note(LABELS_NOTE)
    }

    /// Its own, or else ImageNet's for 1,000 classes.
    pub fn labels(&self, classes: usize) -> Vec<String> {
        let named =
            self.own_labels().unwrap_or_else(|| crate::imagenet_labels().into_iter().map(String::from).collect());
        if named.len() == classes { named } else { (0..classes).map(|index| format!("class {index}")).collect() }
    }

    /// Whether a result with one row for each photo is a row of class scores.
    pub fn may_classify(&self) -> bool {
        match &self.network {
            Network::Builtin(builtin) => builtin.is_classifier() && self.outputs.is_empty(),
            Network::Onnx(_) => self.outputs.is_empty(),
            Network::Artifact(_) => self.note(CLASSIFIER_NOTE) != Some(false),
        }
    }

    pub fn note<T: DeserializeOwned>(&self, key: &str) -> Option<T> {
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

/// The first plan's inputs. An axis that may have another size is named as in the source model.
fn artifact_inputs(artifact: &Artifact, sources: &[InputSpec]) -> Vec<InputSpec> {
    let (manifest, first) = (artifact.manifest(), artifact.plan());
    let mut specs =
        Vec::from_iter(first.inputs.iter().map(|port| InputSpec::fixed(&port.name, &first[port.tensor].ty)));
    for InputSpec { name: input, dims, .. } in &mut specs {
        let shapes = manifest
            .plans
            .iter()
            .flat_map(|plan| plan.inputs.iter().filter(|it| it.name == *input).map(|it| &plan[it.tensor].ty.shape));
        let shapes = Vec::from_iter(shapes);
        for (axis, dim) in dims.iter_mut().enumerate() {
            let is_batch =
                axis == 0 && matches!(&manifest.rows, Rows::Independent { inputs } if inputs.contains(input));
            let name = match sources.iter().find(|it| it.name == *input).and_then(|it| it.dims.get(axis)) {
                _ if !is_batch && shapes.iter().all(|shape| shape.get(axis) == shapes[0].get(axis)) => continue,
                Some(Dim::Named { name, .. }) => name.clone(),
                _ if is_batch => "batch".into(),
                _ => format!("{input}_{axis}"),
            };
            *dim = Dim::Named { name, default: Some(shapes[0][axis]) };
        }
    }
    specs
}

fn builtin_names() -> String {
    crate::shape::join(BUILTINS.iter().map(|builtin| builtin.name), ", ")
}
