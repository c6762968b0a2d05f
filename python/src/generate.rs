//! The library's `Generator` behind a lock. Each call is short and runs without the GIL, so Python handles signals.

use std::sync::{Mutex, PoisonError};

use pyo3::prelude::*;
use tenure::data::text::Message;
use tenure::jobs::{Ending, Prompt};
use tenure::{Cause, Failure, ModelSource};

use crate::choices::Choices;
use crate::device;
use crate::error::{FileError, message, raised};
use crate::plan::Plan;

#[derive(FromPyObject)]
enum Given {
    Raw(String),
    /// Roles and their texts.
    Chat(Vec<(String, String)>),
}

impl From<Given> for Prompt {
    fn from(given: Given) -> Self {
        match given {
            Given::Raw(text) => Self::Raw(text),
            Given::Chat(turns) => Self::Chat(turns.into_iter().map(|(role, text)| Message::new(role, text)).collect()),
        }
    }
}

#[derive(FromPyObject)]
struct Sampling {
    max_tokens: Option<usize>,
    temperature: Option<f32>,
    top_k: Option<usize>,
    top_p: Option<f32>,
    seed: Option<u64>,
}

/// A piece of text, the id that gave it, and why the reply ends there.
type Step = (String, Option<u32>, Option<&'static str>);

/// It holds None only while it is dropped.
#[pyclass(frozen)]
pub struct Generator(Option<Mutex<tenure::Generator>>);

impl Drop for Generator {
    fn drop(&mut self) {
        if device::is_forked() {
            std::mem::forget(self.0.take());
        }
    }
}

impl Generator {
    fn locked<T: Send>(
        &self,
        py: Python<'_>,
        work: impl Send + FnOnce(&mut tenure::Generator) -> Result<T, Failure>,
    ) -> PyResult<T> {
        device::refuse_fork()?;
        let state = self.0.as_ref().expect("the generator is alive");
        py.detach(|| work(&mut state.lock().unwrap_or_else(PoisonError::into_inner))).map_err(raised_of_files)
    }
}

/// Nothing is traced here, so what does not suit is a model's file.
fn raised_of_files(failure: Failure) -> PyErr {
    match failure.cause() {
        Cause::Unsuitable | Cause::Download(_) | Cause::Text(_) | Cause::Weights(_) => {
            FileError::new_err(message(&failure))
        }
        _ => raised(failure),
    }
}

#[pymethods]
impl Generator {
    #[new]
    fn new(py: Python<'_>, model: &str, context: Option<usize>, choices: Choices) -> PyResult<Self> {
        let mut source = ModelSource::from(model);
        source.context = context;
        let opened = py.detach(|| tenure::Generator::open(source, choices.open()?).map_err(raised_of_files))?;
        Ok(Self(Some(opened.into())))
    }

    fn load(&self, py: Python<'_>) -> PyResult<Plan> {
        self.locked(py, |it| {
            let budget = it.session().planner.options.budget;
            Ok(Plan::fitting(it.load()?, budget))
        })
    }

    /// Gives the counts of the prompt's tokens, and of those that the cache has.
    fn begin(&self, py: Python<'_>, prompt: Given, asked: Sampling) -> PyResult<(usize, usize)> {
        let mut sampling = tenure::jobs::Sampling::default();
        (sampling.max_tokens, sampling.temperature, sampling.seed) = (asked.max_tokens, asked.temperature, asked.seed);
        (sampling.top_k, sampling.top_p) = (asked.top_k, asked.top_p);
        self.locked(py, |it| {
            it.begin(&prompt.into(), &sampling).map(|()| (it.reply().prompt_tokens, it.reply().cached_tokens))
        })
    }

    fn advance(&self, py: Python<'_>) -> PyResult<Step> {
        self.locked(py, |it| {
            let (known, piece) = (it.reply().tokens.len(), it.advance()?.unwrap_or_default());
            Ok((piece, it.reply().tokens.get(known).copied(), it.reply().ending.map(Ending::name)))
        })
    }

    fn tokens(&self, py: Python<'_>, prompt: Given) -> PyResult<Vec<u32>> {
        self.locked(py, |it| it.tokens(&prompt.into()))
    }

    fn scores(&self, py: Python<'_>, tokens: Vec<u32>) -> PyResult<Vec<f32>> {
        self.locked(py, |it| it.scores(&tokens))
    }
}
