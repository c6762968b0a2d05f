//! The options that bound a job's memory, and what a command compiles for.

use anyhow::{Context, Result};
use tenure::{Bytes, Graph, Options, Target};

use crate::report::Usage;
use crate::terminal;

#[derive(Clone, Copy, PartialEq)]
pub enum Batch {
    Rows(usize),
    Max,
}

pub struct Goal {
    pub target: Target,
    pub options: Options,
}

impl Goal {
    /// The rows that `--batch` asks for. For `max` they are a multiple of `step` up to `most`, and are then compiled as one batch.
    pub fn rows(
        &mut self,
        batch: Option<Batch>,
        (step, most): (usize, usize),
        graphs_for: impl Fn(usize) -> Result<Vec<Graph>>,
    ) -> Result<Option<usize>> {
        match batch {
            None => Ok(None),
            Some(Batch::Rows(rows)) => Ok(Some(rows)),
            Some(Batch::Max) => {
                let budget = self.options.budget.context(Usage("--batch max needs a --budget".into()))?;
                let _spinner = terminal::spinner("finding the largest batch");
                self.options.whole_batch = true;
                tenure::largest_batch(graphs_for, (step, most), budget, &self.target).map(Some)
            }
        }
    }
}

pub fn batch(text: &str) -> Result<Batch, String> {
    if text == "max" { Ok(Batch::Max) } else { crate::shapes::size(text).map(Batch::Rows) }
}

pub fn budget(text: &str) -> Result<Bytes, &'static str> {
    text.trim().parse().map_err(|_| "write it as 512MiB, 8GB or a number of bytes")
}
