//! The `MODEL` argument: an ONNX file, or a built-in name with its weights.

use std::path::{Path, PathBuf};

use anyhow::{Result, bail};
use clap::Args;
use tenure::data::hub::{Hub, HubError};
use tenure::data::{Interpolation, Preprocess};
use tenure::ir::Parameter;
use tenure::{
    Array, BUILTINS, Builtin, Checkpoint, Graph, InputSpec, Mode, OwnWeights, RandomWeights, Shapes, WeightError,
    Weights, onnx,
};

use crate::report::Usage;
use crate::terminal;

/// The metadata in which a trained model keeps how its photos were prepared, and the names of its classes.
pub const PREPROCESS_NOTE: &str = "tenure_preprocess_v1";
pub const LABELS_NOTE: &str = "tenure_labels_v1";

#[derive(Args)]
pub struct ModelArgs {
    #[arg(help = format!("An .onnx file, or one of {}", builtin_names()))]
    pub model: String,
    /// A built-in's weights: FILE.safetensors, hf:OWNER/REPO or random
    #[arg(long, value_name = "SOURCE")]
    weights: Option<String>,
    /// The width of a built-in's last layer [default: that of the weights]
    #[arg(long, value_name = "N", value_parser = crate::shapes::size)]
    classes: Option<usize>,
    /// Return this inner tensor, and drop all that follows it; `tenure inspect` lists the names
    #[arg(long = "output", value_name = "LAYER")]
    pub outputs: Vec<String>,
}

/// What a command does about a built-in's weights.
#[derive(Clone, Copy, PartialEq)]
pub enum WeightUse {
    /// Shapes are enough, so nothing is downloaded.
    Unused,
    RandomByDefault,
    PretrainedByDefault,
    /// Random by default. The last layer gets the data's `width`, and is replaced if the weights have another.
    Training {
        width: Option<usize>,
        seed: u64,
    },
}

pub struct Model {
    pub network: Network,
    outputs: Vec<String>,
}

pub enum Network {
    Onnx(onnx::Model),
    Builtin {
        builtin: &'static Builtin,
        classes: usize,
        classes_from_data: bool,
        weights: BuiltinWeights,
        repository: Option<String>,
    },
}

pub struct BuiltinWeights {
    checkpoint: Option<Checkpoint>,
    random: RandomWeights,
    /// What the names start with that are random although there is a checkpoint.
    new_head: Option<&'static str>,
}

impl Weights for BuiltinWeights {
    fn get(&self, parameter: &Parameter) -> Result<Array, WeightError> {
        match &self.checkpoint {
            Some(checkpoint) if self.new_head.is_none_or(|head| !parameter.name.starts_with(head)) => {
                checkpoint.get(parameter)
            }
            _ => self.random.get(parameter),
        }
    }
}

impl ModelArgs {
    pub fn open(&self, weight_use: WeightUse) -> Result<Model> {
        let network = match Builtin::named(&self.model) {
            Some(builtin) => self.builtin(builtin, weight_use)?,
            None if !Path::new(&self.model).exists() => {
                bail!("`{}` is neither a file nor one of {}", self.model, builtin_names())
            }
            None if self.weights.is_some() || self.classes.is_some() => {
                bail!(Usage("--weights and --classes are for built-in models; an ONNX file holds its own".into()))
            }
            None => Network::Onnx(onnx::Model::open(&self.model)?),
        };
        Ok(Model { network, outputs: self.outputs.clone() })
    }

    fn builtin(&self, builtin: &'static Builtin, weight_use: WeightUse) -> Result<Network> {
        if self.classes.is_some() && builtin.default_classes().is_none() {
            bail!(Usage(format!("{} has no classes; leave out --classes", builtin.name)));
        }
        let wants_pretrained = self.weights.is_none() && weight_use == WeightUse::PretrainedByDefault;
        let repository = match self.weights.as_deref() {
            Some(source) => source.strip_prefix("hf:"),
            None => builtin.pretrained.filter(|_| wants_pretrained),
        };
        let path = match (repository, self.weights.as_deref()) {
            (Some(_), _) if weight_use == WeightUse::Unused => None,
            (Some(repository), _) => {
                eprintln!("weights: hf:{repository}");
                Some(fetch(repository, "model.safetensors")?)
            }
            (None, file) => file.filter(|&file| file != "random").map(PathBuf::from),
        };
        if wants_pretrained && path.is_none() {
            eprintln!("warning: {} has no pretrained weights, so these are random; give --weights", builtin.name);
        }
        let checkpoint = path.map(|path| builtin.open_checkpoint(path)).transpose()?;
        let stored = checkpoint.as_ref().and_then(|checkpoint| builtin.classes_in(checkpoint));
        let (width, seed) =
            if let WeightUse::Training { width, seed } = weight_use { (width, seed) } else { (None, 0) };
        let classes = self.classes.or(width).or(stored).or(builtin.default_classes()).unwrap_or(0);
        let replaced = stored.filter(|&stored| stored != classes);
        match (replaced, weight_use) {
            (Some(stored), WeightUse::PretrainedByDefault) => {
                bail!("the weights have {stored} classes, not {classes}; leave out --classes, or give other --weights")
            }
            (Some(stored), _) => {
                eprintln!("note: the weights have {stored} classes, so the head is replaced by a new one of {classes}")
            }
            (None, _) => {}
        }
        let weights = BuiltinWeights {
            checkpoint,
            random: RandomWeights { seed },
            new_head: replaced.and(builtin.head_prefix()),
        };
        let classes_from_data = self.classes.is_none() && stored != Some(classes);
        Ok(Network::Builtin { builtin, classes, classes_from_data, weights, repository: repository.map(String::from) })
    }
}

impl Model {
    pub fn inputs(&self) -> Vec<InputSpec> {
        match &self.network {
            Network::Onnx(model) => model.inputs().to_vec(),
            Network::Builtin { builtin, .. } => vec![builtin.input()],
        }
    }

    pub fn graph_in(&self, mode: Mode, shapes: &Shapes) -> Result<Graph> {
        match &self.network {
            Network::Onnx(model) => Ok(model.import(shapes, &Vec::from_iter(self.outputs.iter().map(String::as_str)))?),
            Network::Builtin { builtin, classes, .. } => {
                let graph = builtin.graph_in(mode, shapes.resolve(&self.inputs())?.remove(0).shape, *classes)?;
                Ok(if self.outputs.is_empty() { graph } else { graph.select_outputs(&self.outputs)? })
            }
        }
    }

    pub fn weights(&self) -> &dyn Weights {
        match &self.network {
            Network::Onnx(_) => &OwnWeights,
            Network::Builtin { weights, .. } => weights,
        }
    }

    /// How the model's photos were prepared, where that is known.
    pub fn preprocess(&self) -> Result<Option<Preprocess>> {
        let Network::Builtin { builtin, repository, .. } = &self.network else { return Ok(None) };
        if let Some(trained_with) = self.note(PREPROCESS_NOTE).and_then(|json| serde_json::from_str(json).ok()) {
            return Ok(Some(trained_with));
        }
        let other_recipe = repository.as_deref().filter(|&repository| Some(repository) != builtin.pretrained);
        match other_recipe.map(|repository| fetch(repository, "config.json")) {
            None | Some(Err(HubError::Refused { status: 404, .. })) => {
                let interpolation =
                    if builtin.wants_bicubic() { Interpolation::Bicubic } else { Interpolation::Bilinear };
                Ok(Some(Preprocess::imagenet(builtin.image, builtin.crop_share(), interpolation)))
            }
            Some(config) => Ok(Some(Preprocess::from_timm_config(config?)?)),
        }
    }

    /// The names that it was trained with, or else ImageNet's for 1,000 classes.
    pub fn labels(&self, classes: usize) -> Vec<String> {
        let own: Option<Vec<String>> = self.note(LABELS_NOTE).and_then(|json| serde_json::from_str(json).ok());
        let named = own.unwrap_or_else(|| tenure::imagenet_labels().into_iter().map(String::from).collect());
        if named.len() == classes { named } else { (0..classes).map(|index| format!("class {index}")).collect() }
    }

    fn note(&self, key: &str) -> Option<&str> {
        let Network::Builtin { weights, .. } = &self.network else { return None };
        weights.checkpoint.as_ref()?.note(key)
    }

    /// Whether a result with one row for each photo is a row of class scores.
    pub fn may_classify(&self) -> bool {
        self.outputs.is_empty() && !matches!(self.network, Network::Builtin { builtin, .. } if !builtin.is_classifier())
    }
}

fn builtin_names() -> String {
    tenure::shape::join(BUILTINS.iter().map(|builtin| builtin.name), ", ")
}

fn fetch(repository: &str, file: &str) -> Result<PathBuf, HubError> {
    let bar = terminal::download(&format!("fetching {file}"));
    Hub::from_env().fetch(repository, file, |done, total| {
        bar.set_length(total);
        bar.set_position(done);
    })
}
