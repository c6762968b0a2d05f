//! A model's plans, compiled now or read from its artifact.

use crate::ir::Parameter;
use crate::{Array, Artifact, Executor, Graph, Manifest, Precision, Program, Shapes, Weights};
use anyhow::{Result, ensure};

use crate::cli::backward::BackwardArgs;
use crate::cli::budget::Goal;
use crate::cli::device::Session;
use crate::cli::model::{Model, Network};
use crate::cli::report::Usage;
use crate::cli::terminal;

pub enum Compiled<'a> {
    Now { program: Program, weights: &'a dyn Weights },
    Earlier(&'a Artifact),
}

impl<'a> Compiled<'a> {
    /// With one plan for each of `variants`; an artifact has those that it has.
    pub fn of(model: &'a Model, backward: &BackwardArgs, variants: &[Shapes], goal: &Goal) -> Result<Self> {
        if let (Network::Artifact(artifact), None) = (&model.network, backward.request()?) {
            return Self::of_artifact(artifact, goal);
        }
        backward.check_suits(model)?;
        Self::of_graphs(&backward.graphs(model, variants)?, &model.weights, goal)
    }

    /// An artifact's memory is fixed, so a budget can only refuse it.
    pub fn of_artifact(artifact: &'a Artifact, goal: &Goal) -> Result<Self> {
        let planned = artifact.plan().total_bytes();
        let budget = goal.options.budget.unwrap_or(planned);
        ensure!(
            planned <= budget,
            "cannot fit in {budget}; the artifact takes {planned}\n  compile it with this --budget"
        );
        let changes_kernels = goal.tune_on.is_some() || goal.options.precision != Precision::F32;
        let fixed = "an artifact's kernels are fixed; give --tune and --precision to `tenure compile`";
        ensure!(!changes_kernels, Usage(fixed.into()));
        Ok(Self::Earlier(artifact))
    }

    pub fn of_graphs(graphs: &[Graph], weights: &'a dyn Weights, goal: &Goal) -> Result<Self> {
        Ok(Self::Now { program: goal.compile(graphs, weights)?, weights })
    }

    pub fn manifest(&self) -> &Manifest {
        match self {
            Self::Now { program, .. } => program.manifest(),
            Self::Earlier(artifact) => artifact.manifest(),
        }
    }

    pub fn parameters(&self) -> &[Parameter] {
        if let Self::Now { program, .. } = self { program.graph().parameters() } else { &[] }
    }

    /// The arrays that were not compiled in as shapes or axes.
    pub fn taken(&self, mut arrays: Vec<(String, Array)>) -> Vec<(String, Array)> {
        arrays.retain(|(name, _)| self.manifest().plans[0].inputs.iter().any(|port| port.name == *name));
        arrays
    }

    pub fn load(&self, session: &Session) -> Result<Executor> {
        let bar = terminal::counter("loading", 0);
        let progress = terminal::progress(&bar);
        Ok(match self {
            Self::Now { program, weights } => {
                Executor::load_with_progress(program, *weights, &session.device, progress)
            }
            Self::Earlier(artifact) => Executor::new_with_progress(artifact, &session.device, progress),
        }?)
    }
}
