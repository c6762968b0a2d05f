//! The `MODEL` argument: an ONNX file, or a built-in name with its weights.

use std::path::{Path, PathBuf};

use anyhow::{Result, bail};
use clap::Args;
use tenure::data::hub::{Hub, HubError};
use tenure::data::{Interpolation, Preprocess};
use tenure::{BUILTINS, Builtin, Checkpoint, Graph, InputSpec, OwnWeights, RandomWeights, Shapes, Weights, onnx};

use crate::report::Usage;
use crate::terminal;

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
}

pub struct Model {
    pub network: Network,
    outputs: Vec<String>,
}

pub enum Network {
    Onnx(onnx::Model),
    Builtin { builtin: &'static Builtin, classes: usize, checkpoint: Option<Checkpoint>, repository: Option<String> },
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
        if let Some((asked, stored)) = self.classes.zip(stored).filter(|(asked, stored)| asked != stored) {
            bail!("the weights have {stored} classes, not {asked}; leave out --classes, or give other --weights");
        }
        let classes = self.classes.or(stored).or(builtin.default_classes()).unwrap_or(0);
        Ok(Network::Builtin { builtin, classes, checkpoint, repository: repository.map(String::from) })
    }
}

impl Model {
    pub fn inputs(&self) -> Vec<InputSpec> {
        match &self.network {
            Network::Onnx(model) => model.inputs().to_vec(),
            Network::Builtin { builtin, .. } => vec![builtin.input()],
        }
    }

    pub fn graph(&self, shapes: &Shapes) -> Result<Graph> {
        match &self.network {
            Network::Onnx(model) => Ok(model.import(shapes, &Vec::from_iter(self.outputs.iter().map(String::as_str)))?),
            Network::Builtin { builtin, classes, .. } => {
                let graph = builtin.graph(shapes.resolve(&self.inputs())?.remove(0).shape, *classes)?;
                Ok(if self.outputs.is_empty() { graph } else { graph.select_outputs(&self.outputs)? })
            }
        }
    }

    pub fn weights(&self) -> &dyn Weights {
        match &self.network {
            Network::Onnx(_) => &OwnWeights,
            Network::Builtin { checkpoint: Some(checkpoint), .. } => checkpoint,
            Network::Builtin { .. } => &RandomWeights { seed: 0 },
        }
    }

    /// How the model's photos were prepared, where that is known.
    pub fn preprocess(&self) -> Result<Option<Preprocess>> {
        let Network::Builtin { builtin, repository, .. } = &self.network else { return Ok(None) };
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
