//! Compiles graphs for one target, within one budget.

use std::sync::Arc;

use super::plan_cache::{Entry, PlanCache};
use super::tuning::tune;
use crate::failure::{Failure, Result};
use crate::monitor::{Monitor, Unit};
use crate::{Device, Graph, Options, Program, Remedy, Setting, Target, Weights};

/// How many rows run at once.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Batch {
    Fixed(usize),
    /// The largest that the budget holds whole.
    Max,
}

#[derive(Clone)]
pub struct Planner {
    pub target: Target,
    /// For people.
    pub target_name: String,
    pub options: Options,
    pub(crate) tune_on: Option<Device>,
    pub(crate) cache: Option<PlanCache>,
    pub(crate) monitor: Arc<dyn Monitor>,
}

impl Planner {
    /// Only tuning reads the weights.
    pub fn compile(&self, graphs: &[Graph], weights: &dyn Weights) -> Result<Program> {
        let mut target = self.target.clone();
        if let Some(device) = &self.tune_on {
            let progress = self.monitor.begin("tuning", Unit::Items);
            target = tune(graphs, weights, &self.options, &target, device, |done, total| {
                progress.set(done as u64, total as u64)
            })?;
        }
        let entry = self.cache.as_ref().and_then(|cache| cache.entry(graphs, (&self.options, format!("{target:?}"))));
        if let Some(program) = entry.as_ref().and_then(Entry::read) {
            return Ok(program);
        }
        let _task = self.monitor.begin("compiling", Unit::Nothing);
        let program = crate::compile_all(graphs, &self.options, &target)?;
        entry.inspect(|entry| entry.write(&program));
        Ok(program)
    }

    /// The rows that `batch` asks for. The largest batch is a multiple of `step` up to `most`, and from then on this
    /// planner keeps each batch whole.
    pub fn rows(
        &mut self,
        batch: Option<Batch>,
        (step, most): (usize, usize),
        graphs_for: impl Fn(usize) -> Result<Vec<Graph>>,
    ) -> Result<Option<usize>> {
        match batch {
            None => Ok(None),
            Some(Batch::Fixed(0)) => Err(Failure::settings("a batch needs at least one row")),
            Some(Batch::Fixed(rows)) => Ok(Some(rows)),
            Some(Batch::Max) if self.options.budget.is_none() => {
                Err(Failure::settings("the largest batch needs a budget").trying([Remedy::set(Setting::Budget, "8GB")]))
            }
            Some(Batch::Max) => {
                let _task = self.monitor.begin("finding the largest batch", Unit::Nothing);
                self.options.whole_batch = true;
                crate::largest_batch(graphs_for, (step, most), &self.options, &self.target).map(Some)
            }
        }
    }
}
