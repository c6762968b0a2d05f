//! Runs a model once, on photos or on arrays.

mod files;

use std::path::PathBuf;

use tenure_core::movement::concat;

pub(super) use self::files::GRADIENTS;
use self::files::RUN_NOTE;
use super::compiled::Compiled;
use super::inputs::Inputs;
use super::predictions::{Prediction, likeliest};
use super::present_weights::{MODEL, PresentWeights};
use crate::data::Preprocess;
use crate::failure::{Failure, Result};
use crate::monitor::{Notice, Unit};
use crate::training::GRADIENT_PREFIX;
use crate::{
    Array, Bytes, Choices, Gradients, InputError, Model, ModelSource, Outputs, PhotoSettings, Remedy, Session, Setting,
    Shapes, Sizes, WeightUse,
};

type Arrays = Vec<(String, Array)>;

#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Run {
    pub model: ModelSource,
    /// Photos, or one `.npy` file for each input, as `FILE` or `NAME=FILE`.
    pub files: Vec<PathBuf>,
    /// Where to write the outputs, the gradients, and the weights after an optimiser's step.
    pub folder: Option<PathBuf>,
    pub sizes: Sizes,
    pub gradients: Gradients,
    pub photos: PhotoSettings,
}

#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Ran {
    pub outputs: Arrays,
    /// Under the names of what they are of.
    pub gradients: Arrays,
    /// For photos through a classifier, each one's likeliest classes.
    pub predictions: Vec<(PathBuf, Vec<Prediction>)>,
    pub written: Vec<PathBuf>,
    pub planned: Bytes,
}

impl Run {
    pub fn new(model: impl Into<ModelSource>, files: Vec<PathBuf>) -> Self {
        let (sizes, gradients, photos) = Default::default();
        Self { model: model.into(), files, folder: None, sizes, gradients, photos }
    }

    pub fn run(&self, choices: &Choices) -> Result<Ran> {
        let model = self.model.open(WeightUse::PretrainedByDefault, &choices.monitor)?;
        let Inputs { mut arrays, photos } = self.inputs(&model, choices)?;
        let mut ran = match &photos {
            None => self.on_arrays(&model, arrays, choices)?,
            // A gradient is of the whole batch.
            Some((name, files)) if self.gradients.request.is_some() => {
                arrays.insert(0, (name.clone(), batch_of(files, &self.photos.preprocess(&model)?)?));
                self.on_arrays(&model, arrays, choices)?
            }
            Some((name, files)) => self.on_photos(&model, name, files, &arrays, choices)?,
        };
        if let Some((_, files)) = &photos {
            ran.predictions = predictions(&model, files, &ran.outputs).unwrap_or_default();
        }
        if let Some(folder) = &self.folder {
            ran.written.splice(..0, files::write(folder, &ran.outputs, &ran.gradients)?);
        }
        Ok(ran)
    }

    fn inputs(&self, model: &Model, choices: &Choices) -> Result<Inputs> {
        let mut inputs = Inputs::read(&self.files, &self.gradients.input_names(model))?;
        inputs.arrays.extend(self.gradients.rate_input());
        if let Some(spec) = model.inputs().iter().find(|spec| !inputs.has(&spec.name)) {
            return Err(InputError::Missing { name: spec.name.clone(), expected: spec.describe() }.into());
        }
        if inputs.photos.is_none() && self.photos.is_any_given() {
            let warning = "the options for photos do not change an .npy file, which is used as it is";
            choices.monitor.notice(Notice::Warning(warning.into()));
        }
        Ok(inputs)
    }

    fn on_arrays(&self, model: &Model, arrays: Arrays, choices: &Choices) -> Result<Ran> {
        let session = choices.open()?;
        let compiled = self.compiled(model, &self.sizes.variants_for(&model.inputs(), &arrays)?, &session)?;
        let mut executor = compiled.load(&session)?;
        let _task = choices.monitor.begin("running", Unit::Nothing);
        let (outputs, gradients) = apart(executor.run(&compiled.taken(arrays))?);
        let mut ran = Ran { outputs, gradients, planned: executor.plan().total_bytes(), ..Ran::default() };
        if let (Some(folder), Some(_)) = (&self.folder, self.gradients.optimizer()) {
            let mut present =
                PresentWeights { executor: &mut executor, parameters: compiled.parameters(), weights: model.weights() };
            let counts = present.advanced(&present.batch_counts(), 1);
            present.write(&folder.join(MODEL), false, &[(RUN_NOTE, "step".into())], &counts)?;
            ran.written.push(folder.join(MODEL));
        }
        Ok(ran)
    }

    /// Runs one batch of photos at a time. A shorter last batch gets a plan of its own, so nothing is padded.
    fn on_photos(
        &self,
        model: &Model,
        input: &str,
        files: &[PathBuf],
        others: &Arrays,
        choices: &Choices,
    ) -> Result<Ran> {
        let preprocess = self.photos.preprocess(model)?;
        choices.monitor.notice(Notice::Photos(preprocess.settings()));
        let (mut session, specs) = (choices.open()?, model.inputs());
        let graphs_for =
            |sizes: &Sizes| self.gradients.graphs(model, &sizes.variants_or_photo(&specs, preprocess.size())?);
        let rows = self.sizes.settled(&mut session.planner, (1, files.len()), graphs_for)?.rows()?.unwrap_or(1);
        let inputs_of = |batch: &[PathBuf]| -> Result<Arrays> {
            Ok([vec![(input.to_owned(), batch_of(batch, &preprocess)?)], others.clone()].concat())
        };

        let (full, short) = files.split_at(files.len() / rows * rows);
        let (mut results, mut planned) = (Vec::new(), Bytes(0));
        for files in [full, short].into_iter().filter(|files| !files.is_empty()) {
            let first = inputs_of(&files[..rows.min(files.len())])?;
            let compiled = self.compiled(model, &self.sizes.with_rows(None).variants_for(&specs, &first)?, &session)?;
            let mut executor = compiled.load(&session)?;
            planned = planned.max(executor.plan().total_bytes());
            let progress = choices.monitor.begin("running", Unit::Items);
            for (number, batch) in files.chunks(rows).enumerate() {
                progress.set((number * rows) as u64, files.len() as u64);
                results.push(executor.run(&compiled.taken(inputs_of(batch)?))?);
            }
        }
        let outputs = results[0].iter().map(|(name, _)| Ok((name.to_owned(), joined(&results, name, files.len())?)));
        let (outputs, gradients) = apart(outputs.collect::<Result<Arrays>>()?);
        Ok(Ran { outputs, gradients, planned, ..Ran::default() })
    }

    /// It also makes sure that the results can be written.
    fn compiled<'a>(&self, model: &'a Model, variants: &[Shapes], session: &Session) -> Result<Compiled<'a>> {
        let compiled = Compiled::of(model, &self.gradients, variants, &session.planner)?;
        if let Some(folder) = &self.folder {
            let sources = [self.model.files(), Inputs::paths(&self.files)].concat();
            files::check_all(folder, &compiled.manifest().plans[0], self.gradients.optimizer().is_some(), &sources)?;
        }
        Ok(compiled)
    }
}

/// The outputs, and the gradients under the names of what they are of.
pub(super) fn apart(results: impl IntoIterator<Item = (String, Array)>) -> (Arrays, Arrays) {
    let (gradients, outputs): (Arrays, _) = results.into_iter().partition(|it| it.0.starts_with(GRADIENT_PREFIX));
    (outputs, gradients.into_iter().map(|(name, array)| (name[GRADIENT_PREFIX.len()..].into(), array)).collect())
}

fn batch_of(files: &[PathBuf], preprocess: &Preprocess) -> Result<Array> {
    let photos = files.iter().map(|file| preprocess.load(file)).collect::<Result<Vec<_>, _>>()?;
    Ok(concat(&Vec::from_iter(&photos), 0))
}

/// One output's rows from all batches.
fn joined(batches: &[Outputs], name: &str, photos: usize) -> Result<Array> {
    let parts = Vec::from_iter(batches.iter().map(|outputs| &outputs[name]));
    if let [only] = parts[..] {
        return Ok(only.clone());
    }
    let row = parts[0].shape().get(1..);
    if row.is_none() || parts.iter().any(|part| part.shape().get(1..) != row) {
        let remedy = Remedy::set(Setting::Batch, photos).to("run all photos at once");
        return Err(Failure::unsuitable(format!("the output `{name}` has no row per photo")).trying([remedy]));
    }
    Ok(concat(&parts, 0))
}

/// None unless the only output is one row of class scores for each photo.
fn predictions(model: &Model, files: &[PathBuf], outputs: &Arrays) -> Option<Vec<(PathBuf, Vec<Prediction>)>> {
    let [(_, scores)] = &outputs[..] else { return None };
    let &[rows, classes] = scores.shape() else { return None };
    let scores = scores.as_floats().filter(|_| model.may_classify() && rows == files.len() && classes > 1)?;
    let labels = model.labels(classes);
    Some(files.iter().cloned().zip(scores.chunks(classes).map(|row| likeliest(row, &labels))).collect())
}
