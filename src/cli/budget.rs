//! The options that bound a job's memory, and what a command compiles for.

use crate::{Bytes, Device, Graph, Options, Program, Target, Weights};
use anyhow::{Context, Result};

use crate::cli::report::Usage;
use crate::cli::terminal;

#[derive(Clone, Copy, PartialEq)]
pub enum Batch {
    Rows(usize),
    Max,
}

pub struct Goal {
    pub target: Target,
    pub options: Options,
    pub tune_on: Option<Device>,
}

impl Goal {
    pub fn compile(&self, graphs: &[Graph], weights: &dyn Weights) -> Result<Program> {
        let mut target = self.target.clone();
        if let Some(device) = &self.tune_on {
            let bar = terminal::counter("tuning", 0);
            target = crate::tune(graphs, weights, &self.options, &target, device, terminal::progress(&bar))?;
        }
        let _spinner = terminal::spinner("compiling");
        Ok(crate::compile_all(graphs, &self.options, &target)?)
    }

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
                self.options.budget.context(Usage("--batch max needs a --budget".into()))?;
                let _spinner = terminal::spinner("finding the largest batch");
                self.options.whole_batch = true;
                crate::largest_batch(graphs_for, (step, most), &self.options, &self.target).map(Some)
            }
        }
    }
}

pub fn batch(text: &str) -> Result<Batch, String> {
    if text == "max" { Ok(Batch::Max) } else { crate::cli::shapes::size(text).map(Batch::Rows) }
}

pub fn budget(text: &str) -> Result<Bytes, &'static str> {
    text.trim().parse().map_err(|_| "write it as 512MiB, 8GB or a number of bytes")
}
