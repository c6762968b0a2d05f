//! A model's tensors as they are now: trained ones from the device, and frozen ones from the weights it started with.

use std::io;
use std::path::Path;

use crate::data::write_atomically;
use crate::failure::{Cause, Failure, Result};
use crate::ir::{Init, Kind, Parameter};
use crate::{Array, Checkpoint, DType, Executor, Explain, Remedy, Scalar, Setting, Type, Weights};

/// What the trained weights are called in a folder of results.
pub const MODEL: &str = "model.safetensors";
pub const COUNT: &str = "num_batches_tracked";

pub struct PresentWeights<'a> {
    pub executor: &'a mut Executor,
    /// Of the graph with the update.
    pub parameters: &'a [Parameter],
    pub weights: &'a dyn Weights,
}

impl PresentWeights<'_> {
    /// The parameters, with those of the optimiser or without.
    fn types(&self, with_training: bool) -> Vec<(String, Type)> {
        let listed = self.parameters.iter().filter(|parameter| with_training || parameter.kind != Kind::Training);
        listed.map(|parameter| (parameter.name.clone(), parameter.ty.clone())).collect()
    }

    /// Refuses a trained tensor that is not finite, so that it never replaces a good file.
    fn read(&mut self, name: &str) -> Result<Array> {
        if !self.is_on_device(name) {
            let parameter =
                self.parameters.iter().find(|parameter| parameter.name == name).expect("the name is listed");
            return Ok(parameter.load(self.weights)?);
        }
        let array = self.executor.read_state(name)?;
        if array.as_floats().is_some_and(|values| !values.iter().all(|value| value.is_finite())) {
            let problem = format!("`{name}` has turned NaN or infinite");
            return Err(Failure::new(Cause::WrongResult, problem).trying([Remedy::Lower(Setting::LearningRate)]));
        }
        Ok(array)
    }

    /// PyTorch's count of batches beside each running mean, as the weights have it.
    pub fn batch_counts(&self) -> Vec<(String, i64)> {
        let count = |parameter: &Parameter| {
            let layer = parameter.name.strip_suffix("running_mean")?;
            let stored =
                Parameter::new(format!("{layer}{COUNT}"), Type::new(DType::I64, []), Init::Fill(0.0), Kind::Buffer);
            Some((layer.into(), stored.load(self.weights).ok().and_then(|it| Some(it.as_ints()?[0])).unwrap_or(0)))
        };
        self.parameters.iter().filter_map(count).collect()
    }

    /// Those counts as tensors, after `steps` more for the statistics that are trained.
    pub fn advanced(&self, counts: &[(String, i64)], steps: usize) -> Vec<(String, Array)> {
        let tensor = |(layer, count): &(String, i64)| {
            let more = if self.is_on_device(&format!("{layer}running_mean")) { steps as i64 } else { 0 };
            (format!("{layer}{COUNT}"), Array::scalar(DType::I64, Scalar::Int(count.saturating_add(more))))
        };
        counts.iter().map(tensor).collect()
    }

    /// Writes the listed parameters, and `extras`.
    pub fn write(
        &mut self,
        path: &Path,
        with_training: bool,
        notes: &[(&str, String)],
        extras: &[(String, Array)],
    ) -> Result<()> {
        let mut types = self.types(with_training);
        types.extend(extras.iter().map(|(name, array)| (name.clone(), array.ty().clone())));

        let value = |name: &str| match extras.iter().find(|(extra, _)| extra == name) {
            Some((_, array)) => Ok(array.clone()),
            None => self.read(name).map_err(|failure| io::Error::other(failure.diagnosis())),
        };
        Ok(write_atomically(path, |file| Checkpoint::write(file, notes, &types, value))?)
    }

    fn is_on_device(&self, name: &str) -> bool {
        self.executor.slots().iter().any(|slot| slot.name == name)
    }
}
