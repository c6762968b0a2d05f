//! Times a model, from host array in to host array out.

use std::cmp::Reverse;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use tenure_models::language::{FILLED, TOKENS};

use super::compiled::Compiled;
use super::generate::language_inputs;
use super::inputs::Inputs;
use crate::failure::{Failure, Result};
use crate::limits::MAX_ELEMENTS;
use crate::model::language::LanguageModel;
use crate::monitor::{Monitor, Unit};
use crate::session::filler;
use crate::{Array, Bytes, Choices, Executor, Gradients, Model, ModelSource, Product, Session, Sizes, Type, WeightUse};

type Arrays = Vec<(String, Array)>;

#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Benchmark {
    pub model: ModelSource,
    /// `.npy` files. An input without one gets seeded random floats, or zeros.
    pub files: Vec<PathBuf>,
    /// How many runs to time, after one that is not counted. At least one is.
    pub runs: usize,
    /// Whether to also time each kernel.
    pub profile: bool,
    pub sizes: Sizes,
    pub gradients: Gradients,
}

#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Times {
    pub device: String,
    pub median: Duration,
    pub fastest: Duration,
    /// What the target's speed says.
    pub estimated: Duration,
    /// From the start of the job.
    pub first_result: Duration,
    pub flops: u64,
    pub planned: Bytes,
    /// The slowest first.
    pub kernels: Vec<KernelTime>,
}

/// Of all the executions of one dispatch in a run.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct KernelTime {
    pub layer: String,
    pub output: Type,
    pub product: Option<Product>,
    pub time: Duration,
    pub flops: u64,
    pub bytes: u64,
}

impl Benchmark {
    pub fn new(model: impl Into<ModelSource>) -> Self {
        let (files, sizes, gradients) = Default::default();
        Self { model: model.into(), files, runs: 10, profile: false, sizes, gradients }
    }

    pub fn run(&self, choices: &Choices) -> Result<Times> {
        let (start, monitor) = (Instant::now(), &*choices.monitor);
        let (session, mut executor, inputs) = match self.model.language_model(WeightUse::RandomByDefault, monitor)? {
            Some(model) => self.loaded_language(&model, choices)?,
            None => {
                self.loaded(&self.model.open(WeightUse::RandomByDefault, &choices.monitor)?.taken_as_it_is(), choices)?
            }
        };
        executor.run(&inputs)?;
        let first_result = start.elapsed();

        let times = self.sampled(monitor, "timing", || {
            let start = Instant::now();
            executor.run(&inputs).map(|_| start.elapsed())
        })?;
        let kernels = if self.profile { self.kernels(&mut executor, &inputs, monitor)? } else { Vec::new() };
        let parts = executor.parts_for(&inputs)?;
        Ok(Times {
            device: session.device.to_string(),
            fastest: times.iter().copied().min().unwrap_or_default(),
            median: median(times),
            estimated: parts
                .iter()
                .map(|(plan, dims)| plan.estimated_time_at(dims))
                .fold(Duration::ZERO, Duration::saturating_add),
            first_result,
            flops: parts
                .iter()
                .flat_map(|(plan, dims)| plan.work_at(dims))
                .map(|work| work.0)
                .fold(0, u64::saturating_add),
            planned: executor.plan().total_bytes(),
            kernels,
        })
    }

    fn given(&self, model: &Model) -> Result<Arrays> {
        let Inputs { mut arrays, photos } = Inputs::read(&self.files, &self.gradients.input_names(model))?;
        if photos.is_some() {
            return Err(Failure::settings("bench takes .npy files, or none"));
        }
        arrays.extend(self.gradients.rate_input());
        Ok(arrays)
    }

    /// For one token at the end of the context, unless the dimensions `tokens` and `filled` are given.
    fn loaded_language(&self, model: &LanguageModel, choices: &Choices) -> Result<(Session, Executor, Arrays)> {
        let mut sizes = self.sizes.clone();
        let [tokens, filled] = [(TOKENS, 1), (FILLED, model.context)].map(|(name, by_default)| {
            let given = sizes.dims.extract_if(.., |dim| dim.0 == name && dim.1.len() == 1).last();
            given.and_then(|mut dim| dim.1.pop_first()).unwrap_or(by_default)
        });
        sizes.refuse_any(&self.gradients)?;
        if !self.files.is_empty() {
            return Err(Failure::settings("a language model is timed without files"));
        }
        let session = choices.open()?;
        let executor = Compiled::of_language(model, &session.planner)?.load(&session)?;
        let inputs = language_inputs(executor.plan(), &vec![0; filled.max(tokens)], tokens);
        Ok((session, executor, inputs))
    }

    /// The executor, and all its inputs.
    fn loaded(&self, model: &Model, choices: &Choices) -> Result<(Session, Executor, Arrays)> {
        let (given, mut session) = (self.given(model)?, choices.open()?);
        let (specs, mut sizes) = (model.inputs(), self.sizes.clone());
        if self.files.is_empty() {
            let graphs_for = |sizes: &Sizes| self.gradients.graphs(model, &sizes.variants_for(&specs, &given)?);
            sizes = sizes.settled(&mut session.planner, (self.gradients.batch_step(), MAX_ELEMENTS), graphs_for)?;
        }
        let variants = sizes.variants_for(&specs, &given)?;
        let compiled = Compiled::of(model, &self.gradients, &variants, &session.planner)?;
        let (executor, mut inputs) = (compiled.load(&session)?, compiled.taken(given));
        let plan = executor.plan();
        let types = match compiled {
            Compiled::Earlier(_) => variants[0].resolve(&specs)?,
            Compiled::Now { .. } => plan.inputs.iter().map(|port| plan[port.tensor].ty.clone()).collect(),
        };
        for (port, ty) in plan.inputs.iter().zip(types) {
            if inputs.iter().all(|(name, _)| *name != port.name) {
                inputs.push((port.name.clone(), filler(&ty)));
            }
        }
        Ok((session, executor, inputs))
    }

    fn kernels(&self, executor: &mut Executor, inputs: &Arrays, monitor: &dyn Monitor) -> Result<Vec<KernelTime>> {
        let samples = self.sampled(monitor, "timing kernels", || executor.profile(inputs))?;
        let (plan, dims) = executor.parts_for(inputs)?.remove(0);
        let work = plan.work_at(&dims);
        let timed = plan.dispatches().into_iter().enumerate().map(|(position, (dispatch, _))| KernelTime {
            layer: dispatch.layer.clone(),
            output: plan[dispatch.output].ty.clone(),
            product: dispatch.product,
            time: median(samples.iter().map(|sample| sample[position]).collect()),
            flops: work[position].0,
            bytes: work[position].1.0,
        });
        let mut kernels = Vec::from_iter(timed);
        kernels.sort_by_key(|kernel| Reverse(kernel.time));
        Ok(kernels)
    }

    fn sampled<T>(
        &self,
        monitor: &dyn Monitor,
        task: &str,
        mut sample: impl FnMut() -> Result<T, crate::Error>,
    ) -> Result<Vec<T>> {
        let (progress, runs) = (monitor.begin(task, Unit::Items), self.runs.max(1) as u64);
        let samples = (0..runs).inspect(|&done| progress.set(done, runs)).map(|_| sample());
        Ok(samples.collect::<Result<_, _>>()?)
    }
}

fn median(mut times: Vec<Duration>) -> Duration {
    times.sort_unstable();
    (times[(times.len() - 1) / 2] + times[times.len() / 2]) / 2
}
