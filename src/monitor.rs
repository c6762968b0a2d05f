//! How a job tells its user what it is doing. The library itself prints nothing.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use crate::{Diagnosis, PlainWords, Remedy, Words};

/// Every method does nothing by default.
pub trait Monitor: Send + Sync {
    fn notice(&self, _notice: Notice) {}

    /// The task lasts until the result is dropped.
    fn begin(&self, _task: &str, _unit: Unit) -> Box<dyn Progress> {
        Box::new(Silent)
    }

    /// A job that can stop early and keep its work asks for this when it starts, and stops once it is set.
    fn stop_flag(&self) -> std::io::Result<Arc<AtomicBool>> {
        Ok(Arc::default())
    }
}

pub trait Progress {
    fn set(&self, _done: u64, _total: u64) {}

    /// Replaces the name of the task.
    fn describe(&self, _state: String) {}
}

/// What a task counts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Unit {
    Nothing,
    Items,
    Photos,
    Bytes,
}

#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Notice {
    /// A line of the job's log.
    Info(String),
    /// How photos are prepared.
    Photos(Remedy),
    /// Something that the user may not expect.
    Note(String),
    /// Something that is likely a mistake.
    Warning(Diagnosis),
}

impl Notice {
    pub fn worded(&self, words: &dyn Words) -> String {
        match self {
            Self::Info(line) => line.clone(),
            Self::Photos(settings) => format!("photos: {}", settings.worded(words)),
            Self::Note(line) => format!("note: {line}"),
            Self::Warning(diagnosis) => format!("warning: {}", diagnosis.worded(words)),
        }
    }
}

/// Shows nothing.
pub struct Silent;

impl Monitor for Silent {}

impl Progress for Silent {}

/// Prints the notices on stderr, and no progress.
pub struct Stderr;

impl Monitor for Stderr {
    fn notice(&self, notice: Notice) {
        eprintln!("{}", notice.worded(&PlainWords));
    }
}
