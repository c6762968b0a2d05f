//! A model's plans, compiled now or read from its artifact.

use crate::failure::{Failure, Result};
use crate::ir::Parameter;
use crate::model::language::{Body, LanguageModel};
use crate::model::{Gradients, Model, Network};
use crate::{
    Array, Artifact, Bytes, Executor, Graph, Manifest, Planner, Precision, Program, Remedy, Session, Setting, Shapes,
    Weights,
};

pub enum Compiled<'a> {
    Now { program: Box<Program>, weights: &'a dyn Weights },
    Earlier(&'a Artifact),
}

impl<'a> Compiled<'a> {
    /// With one plan for each of `variants`; an artifact has those that it has.
    pub fn of(model: &'a Model, gradients: &Gradients, variants: &[Shapes], planner: &Planner) -> Result<Self> {
        if let (Network::Artifact(artifact), None) = (&model.network, &gradients.request) {
            return Self::of_artifact(artifact, planner);
        }
        gradients.check_suits(model)?;
        Self::of_graphs(&gradients.graphs(model, variants)?, &model.weights, planner)
    }

    pub(crate) fn of_language(model: &'a LanguageModel, planner: &Planner) -> Result<Self> {
        match &model.body {
            Body::Network(network) => {
                Ok(Self::Now { program: network.compile(planner)?.into(), weights: network.weights() })
            }
            Body::Artifact(artifact) => Self::of_artifact(artifact, planner),
        }
    }

    /// An artifact's memory is fixed, so a budget can only refuse it.
    pub(super) fn check_fits(artifact: &Artifact, budget: Option<Bytes>) -> Result<()> {
        let planned = artifact.plan().total_bytes();
        let Some(budget) = budget.filter(|&budget| planned > budget) else { return Ok(()) };
        let remedy = Remedy::Give(Setting::Budget).recompiled();
        Err(Failure::unsuitable(format!("cannot fit in {budget}; the artifact takes {planned}")).trying([remedy]))
    }

    pub fn of_artifact(artifact: &'a Artifact, planner: &Planner) -> Result<Self> {
        Self::check_fits(artifact, planner.options.budget)?;
        let fixed = [
            (Setting::Tune, planner.tune_on.is_some()),
            (Setting::Precision, planner.options.precision != Precision::F32),
        ];
        if let Some((setting, _)) = fixed.into_iter().find(|(_, is_given)| *is_given) {
            let remedies = [Remedy::Omit(setting.clone()), Remedy::Give(setting).recompiled()];
            return Err(Failure::settings("an artifact's kernels are fixed when it is compiled").trying(remedies));
        }
        Ok(Self::Earlier(artifact))
    }

    pub fn of_graphs(graphs: &[Graph], weights: &'a dyn Weights, planner: &Planner) -> Result<Self> {
        Ok(Self::Now { program: planner.compile(graphs, weights)?.into(), weights })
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
        match self {
            Self::Now { program, weights } => session.load(program, *weights),
            Self::Earlier(artifact) => session.load_artifact(artifact),
        }
    }
}
