//! The job of `tenure embed`, for a graph that Python has traced.

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, PoisonError};

use pyo3::prelude::*;
use tenure::data::Preprocess;
use tenure::jobs::Shard;
use tenure::monitor::{Monitor, Progress, Unit};
use tenure::{Batch, Embedding, Model};

use crate::array::{self, Given};
use crate::choices::Choices;
use crate::device;
use crate::error::{InputError, raised};
use crate::graph::Graph;

#[derive(FromPyObject)]
pub struct Job {
    name: String,
    fingerprint: String,
    /// As timm's `config.json` has it.
    preprocess: String,
    folder: PathBuf,
    store: PathBuf,
    batch: Option<usize>,
    checkpoint_every: usize,
    shard: Option<String>,
    files: Option<PathBuf>,
}

/// The counts of photos that were embedded and skipped, those that failed and why, a vector's shape, the photos in a
/// second, and the planned bytes.
type Done = (usize, usize, Vec<(String, String)>, Vec<usize>, f64, u64);

/// `report` gets the count of photos that are done, and of all. If it raises, the job stores what it has and stops.
#[pyfunction]
pub fn embed(
    py: Python<'_>,
    graphs: Vec<PyRef<'_, Graph>>,
    weights: Vec<(String, Given<'_>)>,
    job: Job,
    choices: Choices,
    report: Py<PyAny>,
) -> PyResult<Done> {
    device::note_use()?;
    let graphs = Vec::from_iter(graphs.iter().map(|graph| graph.0.clone()));
    let weights: HashMap<_, _> = array::all_from_python(weights)?.into_iter().collect();
    let preprocess = Preprocess::from_timm_json(job.preprocess.as_bytes())
        .map_err(|cause| InputError::new_err(format!("`preprocess` is not one of timm's data configs: {cause}")))?;
    let mut embedding = Embedding::new(&*job.name, job.folder, job.store);
    (embedding.batch, embedding.checkpoint_every) = (job.batch.map(Batch::Fixed), job.checkpoint_every);
    embedding.shard = job.shard.as_deref().map(Shard::parse).transpose().map_err(InputError::new_err)?;
    embedding.list = job.files;

    let reporter = Reporter(Arc::new(Shared { report, stop: Arc::default(), raised: Mutex::default() }));
    let choices = choices.of_library()?.monitor(reporter.clone());
    let compile = || {
        let (program, weights) = (choices.planner()?.compile(&graphs, &weights)?, weights);
        Model::of_program(&job.name, &program, &weights, (&preprocess, &job.fingerprint), choices.monitor.clone())
    };
    let done = py.detach(|| embedding.run_with(compile, &choices));
    reporter.0.raised.lock().unwrap_or_else(PoisonError::into_inner).take().map_or(Ok(()), Err)?;
    let done = done.map_err(|unfinished| raised(unfinished.failure))?;
    let failed = done.failed.into_iter().map(|it| (it.name, it.cause)).collect();
    Ok((done.embedded, done.skipped, failed, done.shape, done.photos_per_second, done.planned.0))
}

#[derive(Clone)]
struct Reporter(Arc<Shared>);

struct Shared {
    report: Py<PyAny>,
    stop: Arc<AtomicBool>,
    raised: Mutex<Option<PyErr>>,
}

impl Monitor for Reporter {
    fn begin(&self, _task: &str, unit: Unit) -> Box<dyn Progress> {
        if unit == Unit::Photos { Box::new(self.clone()) } else { Box::new(tenure::monitor::Silent) }
    }

    fn stop_flag(&self) -> std::io::Result<Arc<AtomicBool>> {
        Ok(self.0.stop.clone())
    }
}

impl Progress for Reporter {
    fn set(&self, done: u64, total: u64) {
        // Python runs the handler of a Ctrl-C during the call.
        if let Err(error) = Python::attach(|py| self.0.report.call1(py, (done, total))) {
            self.0.stop.store(true, Ordering::Relaxed);
            *self.0.raised.lock().unwrap_or_else(PoisonError::into_inner) = Some(error);
        }
    }
}
