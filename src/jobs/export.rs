//! Compiles a model into an artifact, with no device.

use std::io;
use std::path::PathBuf;

use serde_json::json;

use super::results::{ResultKind, check_replaceable};
use super::shader_files::ShaderFiles;
use crate::data::text::{ChatTemplate, Tokenizer};
use crate::data::{Preprocess, write_atomically};
use crate::failure::{Failure, Result};
use crate::limits::MAX_ELEMENTS;
use crate::model::language::{Body, LanguageModel};
use crate::model::notes;
use crate::monitor::Unit;
use crate::{
    Artifact, Bytes, Choices, Gradients, Graph, Manifest, Model, ModelSource, PhotoSettings, Program, Sizes, WeightUse,
    Weights,
};

const ARTIFACT: ResultKind =
    ResultKind { description: "artifact", is_one: |_, start| start.starts_with(Artifact::MAGIC) };

#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Export {
    pub model: ModelSource,
    pub artifact: PathBuf,
    /// Where to also write each shader, as `PLAN-SHADER.wgsl`.
    pub shader_folder: Option<PathBuf>,
    pub sizes: Sizes,
    /// With a request, the artifact is a backward pass or a training step.
    pub gradients: Gradients,
    pub photos: PhotoSettings,
}

#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Exported {
    pub manifest: Manifest,
    pub file_size: Bytes,
}

impl Export {
    pub fn new(model: impl Into<ModelSource>, artifact: impl Into<PathBuf>) -> Self {
        let (sizes, gradients, photos) = Default::default();
        Self { model: model.into(), artifact: artifact.into(), shader_folder: None, sizes, gradients, photos }
    }

    pub fn run(&self, choices: &Choices) -> Result<Exported> {
        check_replaceable(&self.artifact, ARTIFACT, &self.model.files())?;
        let language = self.model.language_model(WeightUse::PretrainedByDefault, &*choices.monitor)?;
        if let Some(LanguageModel { files, body: Body::Network(network), .. }) = language {
            self.sizes.refuse_any(&self.gradients)?;
            if self.photos.is_any_given() {
                return Err(Failure::settings("a language model takes no photos; leave out their options"));
            }
            // A file that cannot be read is better found now than where the artifact runs.
            Tokenizer::of(&files).and(ChatTemplate::of(&files))?;
            let notes = [(notes::TEXT, serde_json::to_string(&files)?)];
            return self.write(&network.compile(&choices.planner()?)?, network.weights(), &notes, choices);
        }
        let model = self.model.open(WeightUse::PretrainedByDefault, &choices.monitor)?;
        let preprocess =
            if self.photos.is_any_given() { Some(self.photos.preprocess(&model)?) } else { model.preprocess()? };
        let (specs, mut planner) = (model.inputs(), choices.planner()?);
        let graphs_for = |sizes: &Sizes| {
            let variants = sizes.variants_or_photo(&specs, preprocess.as_ref().and_then(Preprocess::size))?;
            match self.gradients.request {
                Some(_) => self.gradients.graphs(&model, &variants),
                None => model.branches(&variants, |shapes| model.graph_for_any_batch(shapes)),
            }
        };
        self.gradients.check_suits(&model)?;
        let batches = (self.gradients.batch_step(), MAX_ELEMENTS);
        let graphs = graphs_for(&self.sizes.settled(&mut planner, batches, graphs_for)?)?;
        planner.options.any_batch = self.gradients.request.is_none();
        let program = planner.compile(&graphs, model.weights())?;
        self.write(&program, model.weights(), &notes_of(&model, preprocess.as_ref(), &graphs[0])?, choices)
    }

    fn write(
        &self,
        program: &Program,
        weights: &dyn Weights,
        notes: &[(&str, String)],
        choices: &Choices,
    ) -> Result<Exported> {
        let _task = choices.monitor.begin("writing", Unit::Nothing);
        let shaders = ShaderFiles::new(program.manifest(), self.shader_folder.as_deref())?;
        write_atomically(&self.artifact, |file| {
            Artifact::write(file, program, weights, notes).map_err(io::Error::from)
        })?;
        shaders.write()?;
        Ok(Exported { manifest: program.manifest().clone(), file_size: Bytes(self.artifact.metadata()?.len()) })
    }
}

fn notes_of(model: &Model, preprocess: Option<&Preprocess>, graph: &Graph) -> Result<[(&'static str, String); 5]> {
    let notes = [
        (notes::PREPROCESS, json!(preprocess)),
        (notes::LABELS, json!(model.own_labels())),
        (notes::INPUTS, json!(model.inputs())),
        (notes::CLASSIFIER, json!(model.may_classify())),
        (notes::FINGERPRINT, json!(model.fingerprint(Some(graph))?)),
    ];
    Ok(notes.map(|(key, value)| (key, value.to_string())))
}
