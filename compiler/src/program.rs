//! A plan, together with how to compute the tensors that it keeps on the device.

use std::collections::HashMap;

use crate::fuse::{Home, Kernels, Recipe, TensorId};
use crate::interp::{Evaluator, InterpretError};
use crate::{Array, Graph, Plan, Weights};

/// What [`compile`](crate::compile) makes. No weight has been read yet, so it is cheap to make and to keep.
pub struct Program {
    plan: Plan,
    graph: Graph,
    residents: Vec<(TensorId, Recipe)>,
}

impl Program {
    pub(crate) fn new(plan: Plan, graph: Graph, kernels: &Kernels) -> Self {
        let residents = kernels.tensors().filter_map(|(id, tensor)| match &tensor.home {
            Home::Weights(recipe) | Home::State(recipe) => Some((id, recipe.clone())),
            Home::Arena | Home::Replacing(_) => None,
        });
        Self { plan, graph, residents: residents.collect() }
    }

    pub fn plan(&self) -> &Plan {
        &self.plan
    }

    /// The graph after folding and splitting.
    pub fn graph(&self) -> &Graph {
        &self.graph
    }

    /// The weights and the first state, folded and laid out as the kernels read them. They are computed one at a
    /// time, so the host never holds a second copy of the model.
    pub fn residents<'a>(
        &'a self,
        weights: &'a dyn Weights,
    ) -> impl ExactSizeIterator<Item = Result<(TensorId, Array), InterpretError>> {
        let mut last_need = HashMap::new();
        for (position, (_, recipe)) in self.residents.iter().enumerate() {
            last_need.extend(self.graph.ancestors([recipe.node]).into_iter().map(|node| (node, position)));
        }
        let mut evaluator = Evaluator::new(&self.graph, weights);
        self.residents.iter().enumerate().map(move |(position, (id, recipe))| {
            let value = evaluator.value(recipe.node)?;
            evaluator.values.retain(|node, _| last_need[node] > position);
            Ok((*id, recipe.form.arrange(&value)))
        })
    }
}
