//! Where a model's weights come from.

use std::path::{Path, PathBuf};

use super::ModelSource;
use crate::data::hub::{Hub, HubError, Repository};
use crate::failure::{Failure, Result};
use crate::ir::Parameter;
use crate::monitor::{Monitor, Notice, Unit};
use crate::{
    Array, Builtin, Checkpoint, Diagnosis, RandomWeights, Remedy, Setting, SharedBytes, WeightError, Weights, onnx,
};

/// What a job does about a built-in's weights.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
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
pub(crate) struct ChosenWeights {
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
        self.source_of(parameter).get(parameter)
    }

    fn lend(&self, parameter: &Parameter) -> Option<SharedBytes> {
        self.source_of(parameter).lend(parameter)
    }
}

impl ChosenWeights {
    fn source_of(&self, parameter: &Parameter) -> &dyn Weights {
        match &self.checkpoint {
            Some(checkpoint) if self.new_head.is_none_or(|head| !parameter.name.starts_with(head)) => checkpoint,
            _ => &self.random,
        }
    }

    /// The file that says how photos are prepared for weights from the Hub, unless the built-in knows that.
    pub fn timm_config(&self, builtin: &Builtin, monitor: &dyn Monitor) -> Result<Option<PathBuf>> {
        let Some(name) = self.repository.as_deref().filter(|&it| Some(it) != builtin.pretrained) else {
            return Ok(None);
        };
        let hub = Hub::from_env();
        let mut repository = hub.repository(name)?;
        // They are cached by now, and fix the commit.
        fetch_weights(&mut repository, monitor)?;
        match fetch(&mut repository, "config.json", monitor) {
            Err(error) if is_missing(&error) => Ok(None),
            other => Ok(Some(other?)),
        }
    }

    pub fn for_onnx(source: &ModelSource, model: &onnx::Model) -> Result<Self> {
        if source.classes.is_some() {
            return Err(Failure::settings("an ONNX model's classes are fixed").trying([Remedy::Omit(Setting::Classes)]));
        }
        let checkpoint = match WeightSource::named(source) {
            None => return Ok(Self::default()),
            Some(WeightSource::File(file)) => Checkpoint::open(existing(file)?)?,
            Some(_) => return Err(Failure::settings("an ONNX model takes weights only from a file").trying([a_file()])),
        };
        checkpoint.check_all_among(model.weights())?;
        Ok(Self { checkpoint: Some(checkpoint), ..Self::default() })
    }

    pub fn for_builtin(
        source: &ModelSource,
        builtin: &Builtin,
        weight_use: WeightUse,
        monitor: &dyn Monitor,
    ) -> Result<Self> {
        if source.classes.is_some() && builtin.default_classes().is_none() {
            return Err(
                Failure::settings(format!("{} has no classes", builtin.name)).trying([Remedy::Omit(Setting::Classes)])
            );
        }
        let origin =
            WeightSource::named(source).unwrap_or_else(|| WeightSource::by_default(builtin, weight_use, monitor));
        let checkpoint = origin.path(weight_use, monitor)?.map(|path| builtin.open_checkpoint(path)).transpose()?;
        let (width, seed) = match weight_use {
            WeightUse::Training { width, seed } => (width, seed),
            _ => (None, 0),
        };
        let stored = checkpoint.as_ref().and_then(|checkpoint| builtin.classes_in(checkpoint));
        let classes = source.classes.or(width).or(stored).or(builtin.default_classes()).unwrap_or(0);
        let replaced = stored.filter(|&stored| stored != classes);
        if let Some(stored) = replaced {
            if weight_use == WeightUse::PretrainedByDefault {
                return Err(Failure::unsuitable(format!("the weights have {stored} classes, not {classes}"))
                    .trying([Remedy::Omit(Setting::Classes), Remedy::Give(Setting::Weights).to("name others")]));
            }
            let note = format!("the weights have {stored} classes, so the head is replaced by a new one of {classes}");
            monitor.notice(Notice::Note(note));
        }
        Ok(Self {
            checkpoint,
            repository: if let WeightSource::Hub(name) = origin { Some(name.into()) } else { None },
            classes,
            are_classes_guessed: source.classes.is_none() && stored != Some(classes),
            random: RandomWeights { seed },
            new_head: replaced.and(builtin.head_prefix()),
        })
    }
}

#[derive(Clone, Copy)]
enum WeightSource<'a> {
    Random,
    File(&'a str),
    /// The name of a repository.
    Hub(&'a str),
}

impl<'a> WeightSource<'a> {
    fn named(source: &'a ModelSource) -> Option<Self> {
        Some(match source.weights.as_deref()? {
            "random" => Self::Random,
            other => other.strip_prefix("hf:").map_or(Self::File(other), Self::Hub),
        })
    }

    fn by_default(builtin: &Builtin, weight_use: WeightUse, monitor: &dyn Monitor) -> Self {
        if weight_use != WeightUse::PretrainedByDefault {
            return Self::Random;
        }
        builtin.pretrained.map(Self::Hub).unwrap_or_else(|| {
            let problem = Diagnosis::new(format!("{} has no pretrained weights, so these are random", builtin.name));
            monitor.notice(Notice::Warning(problem.trying([a_file()])));
            Self::Random
        })
    }

    /// The file, which is downloaded if it must be.
    fn path(self, weight_use: WeightUse, monitor: &dyn Monitor) -> Result<Option<PathBuf>> {
        match self {
            Self::Random => Ok(None),
            Self::File(file) => existing(file).map(Some),
            Self::Hub(_) if weight_use == WeightUse::Unused => Ok(None),
            Self::Hub(repository) => {
                monitor.notice(Notice::Info(format!("weights: hf:{repository}")));
                fetch_weights(&mut Hub::from_env().repository(repository)?, monitor).map(Some)
            }
        }
    }
}

fn a_file() -> Remedy {
    Remedy::set(Setting::Weights, "FILE.safetensors")
}

fn existing(file: &str) -> Result<PathBuf> {
    if !Path::new(file).exists() {
        let remedies = [a_file(), Remedy::set(Setting::Weights, "hf:OWNER/REPO")];
        return Err(Failure::unsuitable(format!("`{file}` is no file")).trying(remedies));
    }
    Ok(file.into())
}

/// The file of the weights or, after all of their shards, their index.
pub(super) fn fetch_weights(repository: &mut Repository<'_>, monitor: &dyn Monitor) -> Result<PathBuf> {
    let (whole, index) = (Checkpoint::WHOLE, Checkpoint::INDEX);
    let is_known_sharded = repository.cached(index).is_some() && repository.cached(whole).is_none();
    let mut fetch = |file: &str| fetch(repository, file, monitor);
    let path = match (!is_known_sharded).then(|| fetch(whole)) {
        None => fetch(index)?,
        // The name that most repositories use makes the clearer message.
        Some(Err(missing)) if is_missing(&missing) => {
            fetch(index).map_err(|error| if is_missing(&error) { missing } else { error })?
        }
        Some(unsharded) => return Ok(unsharded?),
    };
    Checkpoint::shards(&path)?.iter().try_for_each(|shard| fetch(shard).map(drop))?;
    Ok(path)
}

pub(super) fn is_missing(error: &HubError) -> bool {
    matches!(error, HubError::Refused { status: 404, .. })
}

pub(super) fn fetch(repository: &mut Repository<'_>, file: &str, monitor: &dyn Monitor) -> Result<PathBuf, HubError> {
    let progress = monitor.begin(&format!("fetching {file}"), Unit::Bytes);
    repository.fetch(file, |done, total| progress.set(done, total))
}
