//! Backward passes for a caller who computes the loss itself, and hands in the gradients of the outputs.

use std::collections::HashMap;

use super::GRADIENT_PREFIX;
use crate::ir::{Batching, Graph, NodeId};
use crate::{TraceError, Tracer};

impl Graph {
    /// This graph with its backward pass. Each of `seeds` names an output, and the input to add for its gradient. Those
    /// of `wrt`, which names inputs and parameters, that the seeds depend on get an output `gradient:NAME`.
    ///
    /// Outputs that are gradients already are dropped, so the result can be differentiated in turn. If the new inputs'
    /// names start with `gradient:` too, its plan can [pause](tenure_core::Plan::pause) for them.
    pub fn pullback(mut self, seeds: &[(String, String)], wrt: &[String]) -> Result<Self, TraceError> {
        let missing = |name: &String| TraceError::of_graph(format!("the graph has nothing named `{name}`"));
        let output = |name: &String| self.outputs.iter().find(|it| it.name == *name).ok_or_else(|| missing(name));
        let results = seeds.iter().map(|(name, _)| Ok(output(name)?.node)).collect::<Result<Vec<_>, TraceError>>()?;
        let leaves = self.leaves();
        let wrt = Vec::from_iter(wrt.iter().filter_map(|name| Some((*leaves.get(name)?, name))));
        self.outputs.retain(|output| !output.name.starts_with(GRADIENT_PREFIX));
        self.batching = Batching::Refused("a gradient is of the whole batch".into());

        let (tracer, mut found) = (Tracer::resume(self), HashMap::new());
        let seed = |(id, (_, input)): (NodeId, &(String, String))| {
            let result = tracer.tensor(id);
            (result, Some(tracer.input_of(input, result.dtype(), result.sizes())))
        };
        let seeds = Vec::from_iter(results.into_iter().zip(seeds).map(seed));
        let tensors = Vec::from_iter(wrt.iter().map(|&(id, _)| tracer.tensor(id)));
        tracer.backpropagate(&seeds, &tensors, |tensor, gradient| _ = found.insert(tensor.id, gradient));
        for (gradient, name) in wrt.iter().filter_map(|(id, name)| Some((*found.get(id)?, name))) {
            tracer.output(&format!("{GRADIENT_PREFIX}{name}"), gradient);
        }
        tracer.finish()
    }

    /// With these parameters stored as trained weights are, for a caller who sends new values before each run.
    pub fn with_changing(mut self, names: &[String]) -> Self {
        let leaves = self.leaves();
        self.make_trainable(&Vec::from_iter(names.iter().filter_map(|name| leaves.get(name).copied())));
        self
    }

    /// The inputs and parameters, by name.
    fn leaves(&self) -> HashMap<String, NodeId> {
        self.nodes().filter(|(_, node)| node.inputs.is_empty()).map(|(id, _)| (self.name_of(id), id)).collect()
    }
}
