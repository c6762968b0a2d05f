//! Where a model's weights come from.

use std::path::{Path, PathBuf};

use crate::data::hub::{Hub, HubError, Repository};
use crate::ir::Parameter;
use crate::{Array, Builtin, Checkpoint, RandomWeights, WeightError, Weights, onnx};
use anyhow::{Result, bail, ensure};
use clap::Args;

use crate::cli::report::Usage;
use crate::cli::terminal;

#[derive(Args)]
pub struct WeightArgs {
    /// FILE.safetensors or the index or folder of its shards, or for a built-in also hf:OWNER/REPO or random
    #[arg(long, value_name = "SOURCE")]
    pub weights: Option<String>,
    /// The width of a built-in's last layer [default: that of the weights]
    #[arg(long, value_name = "N", value_parser = crate::cli::shapes::size)]
    classes: Option<usize>,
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

#[derive(Default)]
pub struct ChosenWeights {
    pub checkpoint: Option<Checkpoint>,
    repository: Option<String>,
    /// The width of a built-in's last layer, and whether only the data's labels say so.
    pub classes: usize,
    pub are_classes_guessed: bool,
    /// For all that the checkpoint does not give. An ONNX file's own values come before these.
    random: RandomWeights,
    /// What the names start with that the checkpoint does not give.
    new_head: Option<&'static str>,
}

impl Weights for ChosenWeights {
    fn get(&self, parameter: &Parameter) -> Result<Array, WeightError> {
        match &self.checkpoint {
            Some(checkpoint) if self.new_head.is_none_or(|head| !parameter.name.starts_with(head)) => {
                checkpoint.get(parameter)
            }
            _ => self.random.get(parameter),
        }
    }
}

impl ChosenWeights {
    /// The file that says how photos are prepared for weights from the Hub, unless the built-in knows that.
    pub fn timm_config(&self, builtin: &Builtin) -> Result<Option<PathBuf>> {
        let Some(name) = self.repository.as_deref().filter(|&it| Some(it) != builtin.pretrained) else {
            return Ok(None);
        };
        let hub = Hub::from_env();
        let mut repository = hub.repository(name)?;
        // They are cached by now, and fix the commit.
        fetch_weights(&mut repository)?;
        match fetch(&mut repository, "config.json") {
            Err(HubError::Refused { status: 404, .. }) => Ok(None),
            other => Ok(Some(other?)),
        }
    }
}

impl WeightArgs {
    pub fn is_any_given(&self) -> bool {
        self.weights.is_some() || self.classes.is_some()
    }

    pub fn for_onnx(&self, model: &onnx::Model) -> Result<ChosenWeights> {
        let is_file = self.weights.as_ref().is_none_or(|source| source != "random" && !source.starts_with("hf:"));
        ensure!(
            is_file && self.classes.is_none(),
            Usage("an ONNX model takes no --classes, and only a file as --weights".into())
        );
        let checkpoint = self.weights.as_deref().map(existing).transpose()?.map(Checkpoint::open).transpose()?;
        checkpoint.iter().try_for_each(|file| file.check_all_among(model.weights()))?;
        Ok(ChosenWeights { checkpoint, ..ChosenWeights::default() })
    }

    pub fn for_builtin(&self, builtin: &'static Builtin, weight_use: WeightUse) -> Result<ChosenWeights> {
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
                Some(fetch_weights(&mut Hub::from_env().repository(repository)?)?)
            }
            (None, file) => file.filter(|&file| file != "random").map(existing).transpose()?,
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
        Ok(ChosenWeights {
            checkpoint,
            repository: repository.map(String::from),
            classes,
            are_classes_guessed: self.classes.is_none() && stored != Some(classes),
            random: RandomWeights { seed },
            new_head: replaced.and(builtin.head_prefix()),
        })
    }
}

fn existing(file: &str) -> Result<PathBuf> {
    ensure!(Path::new(file).exists(), "`{file}` is no file; give --weights FILE.safetensors, or hf:OWNER/REPO");
    Ok(file.into())
}

/// The file of the weights or, after all of their shards, their index.
fn fetch_weights(repository: &mut Repository<'_>) -> Result<PathBuf> {
    let (whole, index) = (Checkpoint::WHOLE, Checkpoint::INDEX);
    let path = match repository.cached(index).filter(|_| repository.cached(whole).is_none()) {
        Some(_) => fetch(repository, index)?,
        None => match fetch(repository, whole) {
            Err(missing @ HubError::Refused { status: 404, .. }) => match fetch(repository, index) {
                Err(HubError::Refused { status: 404, .. }) => bail!(missing),
                other => other?,
            },
            other => return Ok(other?),
        },
    };
    Checkpoint::shards(&path)?.iter().try_for_each(|shard| fetch(repository, shard).map(drop))?;
    Ok(path)
}

fn fetch(repository: &mut Repository<'_>, file: &str) -> Result<PathBuf, HubError> {
    let bar = terminal::download(&format!("fetching {file}"));
    repository.fetch(file, |done, total| {
        bar.set_length(total);
        bar.set_position(done);
    })
}
