//! A language model as the Hub stores it, or as an artifact.

use std::path::{Path, PathBuf};

use tenure_models::language::{Config, Decoder, FILLED};

use super::weights::{WeightUse, fetch, fetch_weights, is_missing};
use super::{ModelSource, notes};
use crate::data::hub::{Hub, Repository};
use crate::data::read_text;
use crate::data::text::{Habits, TextFiles};
use crate::failure::{Cause, Failure, Result};
use crate::monitor::Monitor;
use crate::{
    Artifact, Builtin, Checkpoint, CompileError, DType, Manifest, Planner, Precision, Program, RandomWeights, Remedy,
    Setting, Weights,
};

/// Unless the model's own is shorter.
const DEFAULT_CONTEXT: usize = 2048;
/// How many tokens of a prompt run at once: the first of these that the budget holds.
const CHUNKS: [usize; 2] = [128, 16];

pub(crate) struct LanguageModel {
    pub files: TextFiles,
    pub habits: Habits,
    /// The most tokens of a prompt and its reply together.
    pub context: usize,
    pub body: Body,
}

pub(crate) enum Body {
    Network(Box<LanguageNetwork>),
    Artifact(Artifact),
}

pub(crate) struct LanguageNetwork {
    config: Config,
    /// None where no values are needed.
    checkpoint: Option<Checkpoint>,
    context: usize,
    repetition_penalty: f32,
}

enum Place<'a> {
    Folder(&'a Path),
    Hub(Repository<'a>),
}

impl Place<'_> {
    fn file(&mut self, name: &str, monitor: &dyn Monitor) -> Result<Option<PathBuf>> {
        match self {
            Self::Folder(folder) => Ok(Some(folder.join(name)).filter(|path| path.exists())),
            Self::Hub(repository) => match fetch(repository, name, monitor) {
                Err(error) if is_missing(&error) && name != TextFiles::CONFIG => Ok(None),
                other => Ok(Some(other?)),
            },
        }
    }

    /// Weights are downloaded only for their values.
    fn checkpoint(&mut self, are_needed: bool, monitor: &dyn Monitor) -> Result<Option<Checkpoint>> {
        let path = match self {
            Self::Folder(folder) => {
                let is_there = [Checkpoint::WHOLE, Checkpoint::INDEX].iter().any(|name| folder.join(name).exists());
                (are_needed || is_there).then(|| folder.to_path_buf())
            }
            Self::Hub(repository) => are_needed.then(|| fetch_weights(repository, monitor)).transpose()?,
        };
        Ok(path.map(Checkpoint::open).transpose()?)
    }
}

impl ModelSource {
    /// Whether it names a repository of the Hub, or a folder with such a one's files.
    pub(crate) fn is_repository(&self) -> bool {
        let is_folder = Builtin::named(&self.name).is_none() && Path::new(&self.name).join(TextFiles::CONFIG).is_file();
        is_folder || self.name.starts_with("hf:")
    }

    /// None for any other kind of model. Only pretrained weights bring their tokenizer.
    pub(crate) fn language_model(&self, weight_use: WeightUse, monitor: &dyn Monitor) -> Result<Option<LanguageModel>> {
        let artifact = Artifact::open(&self.name).ok().filter(|it| it.note(notes::TEXT).is_some());
        if artifact.is_none() && !self.is_repository() {
            return Ok(None);
        }
        let others = [
            (Setting::Weights, self.weights.is_some()),
            (Setting::Classes, self.classes.is_some()),
            (Setting::Output, !self.outputs.is_empty()),
        ];
        if let Some((setting, _)) = others.into_iter().find(|(_, is_given)| *is_given) {
            return Err(Failure::settings("a language model's files say what it is").trying([Remedy::Omit(setting)]));
        }
        let opened = match artifact {
            Some(artifact) => self.language_artifact(artifact),
            None => self.language_network(weight_use == WeightUse::PretrainedByDefault, monitor),
        };
        opened.map(Some).map_err(|failure| failure.within(&self.name))
    }

    /// For one that is no [language model](Self::language_model).
    pub(crate) fn why_it_cannot_generate(&self) -> Failure {
        match Artifact::open(&self.name) {
            Err(error) if self.name.ends_with(".tenure") => {
                Failure::from(error).within(format!("cannot read `{}`", self.name))
            }
            _ => Failure::unsuitable(format!(
                "`{}` is no language model; give hf:OWNER/REPO, a folder with config.json and safetensors, or an artifact of one",
                self.name
            )),
        }
    }

    fn language_artifact(&self, artifact: Artifact) -> Result<LanguageModel> {
        let files = serde_json::from_str(artifact.note(notes::TEXT).unwrap_or_default())?;
        let context = greatest(artifact.manifest(), FILLED).unwrap_or(0);
        if self.context.is_some_and(|asked| asked != context) {
            let remedies = [Remedy::Omit(Setting::Context), Remedy::Give(Setting::Context).recompiled()];
            return Err(Failure::settings(format!("it was compiled for a context of {context}")).trying(remedies));
        }
        Ok(LanguageModel { habits: Habits::of(&files)?, files, context, body: Body::Artifact(artifact) })
    }

    fn language_network(&self, is_whole: bool, monitor: &dyn Monitor) -> Result<LanguageModel> {
        let (hub, mut files) = (Hub::from_env(), TextFiles::default());
        let mut place = match self.name.strip_prefix("hf:") {
            Some(name) => Place::Hub(hub.repository(name)?),
            None => Place::Folder(Path::new(&self.name)),
        };
        let of_tokenizer = TextFiles::OF_THE_TOKENIZER.into_iter().filter(|_| is_whole);
        for name in [TextFiles::CONFIG, TextFiles::GENERATION].into_iter().chain(of_tokenizer) {
            files.0.extend(
                place.file(name, monitor)?.map(|path| read_text(&path)).transpose()?.map(|text| (name.into(), text)),
            );
        }
        let config = Config::from_json(files.0.get(TextFiles::CONFIG).map_or("", String::as_str))
            .map_err(|error| Failure::unsuitable(format!("`{}`: {error}", TextFiles::CONFIG)))?;
        let (habits, longest) = (Habits::of(&files)?, config.longest_context);
        let context = self.context.unwrap_or(DEFAULT_CONTEXT.min(longest));
        if !(1..=longest).contains(&context) {
            let problem = format!("it takes a context of 1 to {longest} tokens, not {context}");
            return Err(Failure::settings(problem).trying([Remedy::set(Setting::Context, longest)]));
        }
        let (checkpoint, repetition_penalty) = (place.checkpoint(is_whole, monitor)?, habits.repetition_penalty);
        let body = Body::Network(LanguageNetwork { config, checkpoint, context, repetition_penalty }.into());
        Ok(LanguageModel { files, habits, context, body })
    }
}

impl LanguageNetwork {
    pub fn weights(&self) -> &dyn Weights {
        self.checkpoint.as_ref().map_or(&RandomWeights { seed: 0 }, |checkpoint| checkpoint)
    }

    /// A plan for one token and one for a chunk of a prompt, over one arena, one cache and one copy of the weights.
    pub fn compile(&self, planner: &Planner) -> Result<Program> {
        let mut planner = planner.clone();
        (planner.options.holds_weights_as_given, planner.options.any_batch) = (true, false);
        let decoder = Decoder {
            config: &self.config,
            checkpoint: self.checkpoint.as_ref(),
            context: self.context,
            cache: if planner.options.precision == Precision::F32 { DType::F32 } else { DType::F16 },
            is_packed: matches!(planner.options.precision, Precision::Q8 | Precision::Q4),
            repetition_penalty: self.repetition_penalty,
        };
        let of_a_token = decoder.graph(1)?;
        decoder.check_uses_all(&of_a_token)?;
        let with_chunk = |chunk: usize| {
            let of_a_chunk = (self.context > 1).then(|| decoder.graph(chunk.min(self.context))).transpose()?;
            planner.compile(&Vec::from_iter([of_a_token.clone()].into_iter().chain(of_a_chunk)), self.weights())
        };
        let is_too_large = |failure: &Failure| {
            matches!(failure.cause(), Cause::Compile(CompileError::OverBudget(_) | CompileError::TooLarge { .. }))
        };
        let is_tight = planner.options.budget.is_some_and(|budget| budget < decoder.bytes_for(CHUNKS[0]));
        let compiled = if is_tight {
            with_chunk(CHUNKS[1])
        } else {
            with_chunk(CHUNKS[0]).or_else(|it| if is_too_large(&it) { with_chunk(CHUNKS[1]) } else { Err(it) })
        };
        compiled.map_err(|it| if is_too_large(&it) { it.trying([Remedy::Lower(Setting::Context)]) } else { it })
    }
}

/// The greatest value that any plan takes for the named dimension.
pub(crate) fn greatest(manifest: &Manifest, dim: &str) -> Option<usize> {
    let ranges = manifest.plans.iter().flat_map(|plan| &plan.ranges.dims);
    ranges.filter(|range| range.name == dim).map(|range| range.greatest).max()
}
