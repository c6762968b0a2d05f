//! Appends a loss, its gradients and an optimiser's update to a graph, so that a training step is one static plan.

mod average;
mod doubts;
mod optimizer;
mod pullback;
mod step;
mod traced;

use std::collections::{HashMap, HashSet};

use tenure_core::{Diagnosis, Remedy, Setting};

pub use average::Average;
pub use optimizer::{Group, Optimizer, Rule, Settings};
pub use step::UPDATES_NOW;
pub use tenure_core::plan::{GRADIENT_PREFIX, LEARNING_RATE};
pub use traced::TracedGroup;

use tenure_core::{DType, Kind, Parameter};

use self::step::Step;
use crate::ir::{Batching, Graph, NodeId, Op};
use crate::{Tensor, TraceError, Tracer};

/// The input that [`Loss::CrossEntropy`] and [`Loss::Mse`] add.
pub const TARGET: &str = "target";
/// The output that a loss adds.
pub const LOSS: &str = "loss";

/// Of the graph's first output.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum Loss {
    /// The target holds `i64` labels.
    CrossEntropy,
    Mse,
    InfoNce {
        temperature: f32,
    },
    /// The output is the loss.
    Output,
}

/// What to append. The default gives the gradient of the summed outputs for every trainable weight.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Backward {
    pub loss: Option<Loss>,
    /// Weights, inputs, and layers that stand for all their weights. Empty for all trainable weights.
    pub wrt: Vec<String>,
    /// With one, weights are updated on the device, and their gradients are not returned.
    pub optimizer: Option<Optimizer>,
    /// Weights that have a rule of their own, in place of the optimiser's.
    pub groups: Vec<Group>,
    /// And weights whose rule is a graph.
    pub traced_groups: Vec<TracedGroup>,
    /// Before an update, all gradients are scaled down together until their norm is at most this.
    pub clip_norm: Option<f32>,
    /// Each step adds its gradients, divided by this count, to sums. Those take the gradients' place in the steps whose
    /// input [`UPDATES_NOW`] is true, and the other steps update nothing.
    pub accumulation: Option<usize>,
    pub averages: Vec<Average>,
}

impl Backward {
    pub fn loss(self, loss: Loss) -> Self {
        Self { loss: Some(loss), ..self }
    }

    pub fn wrt(self, names: impl IntoIterator<Item = impl Into<String>>) -> Self {
        Self { wrt: names.into_iter().map(Into::into).collect(), ..self }
    }

    pub fn optimizer(self, optimizer: Optimizer) -> Self {
        Self { optimizer: Some(optimizer), ..self }
    }

    /// Also asks for the gradients of the group's weights.
    pub fn group(mut self, group: Group) -> Self {
        self.wrt.extend(group.weights.iter().cloned());
        self.groups.push(group);
        self
    }

    /// As [`group`](Self::group).
    pub fn traced_group(mut self, group: TracedGroup) -> Self {
        self.wrt.extend(group.weights.iter().cloned());
        self.traced_groups.push(group);
        self
    }
}

impl Graph {
    /// This graph with its backward pass. A step of an optimiser that fails, by a label out of range or a loss that is
    /// not finite, changes no state.
    pub fn backward(mut self, request: &Backward) -> Result<Self, TraceError> {
        let needed = self.ancestors(self.outputs.iter().map(|output| output.node));
        let mut wrt = self.requested(&request.wrt).map_err(TraceError::of_graph)?;
        wrt.retain(|id| needed.contains(id) || !request.wrt.is_empty());
        let trains = request.optimizer.is_some() || !request.groups.is_empty() || !request.traced_groups.is_empty();
        self.refuse_doubts(&request.wrt, &wrt, trains).map_err(TraceError::of_graph)?;
        if trains {
            self.make_trainable(&wrt);
        }
        self.batching = Batching::Refused("a gradient is of the whole batch".into());

        let tracer = Tracer::resume(self);
        let wrt = Vec::from_iter(wrt.into_iter().map(|id| tracer.tensor(id)));
        let losses = losses(&tracer, request.loss, &wrt)?;
        let step = trains.then(|| tracer.scope("optimizer", || Step::begin(request, &losses)));
        append_gradients(&losses, &wrt, request, step);
        tracer.finish()
    }

    fn name_of(&self, id: NodeId) -> String {
        let input = || self.inputs.iter().find(|input| input.node == id).map(|input| input.name.clone());
        self.parameter_at(id).map(|parameter| parameter.name.clone()).or_else(input).unwrap_or_default()
    }

    fn requested(&self, names: &[String]) -> Result<Vec<NodeId>, String> {
        let is_trainable =
            |id: NodeId| self.parameter_at(id).is_some_and(|parameter| parameter.kind == Kind::Trainable);
        let is_named = |id: NodeId, wanted: &str| match self.name_of(id).strip_prefix(wanted) {
            Some(rest) => !wanted.is_empty() && (rest.is_empty() || rest.starts_with('.') && is_trainable(id)),
            None => false,
        };
        let leaves = Vec::from_iter(self.nodes().filter(|(_, node)| node.inputs.is_empty()).map(|(id, _)| id));
        if let Some(unknown) = names.iter().find(|name| !leaves.iter().any(|&id| is_named(id, name))) {
            return Err(format!(
                "the model has no weight, input or layer named `{unknown}`; `tenure inspect` lists them"
            ));
        }
        let is_wanted =
            |&id: &NodeId| names.iter().any(|name| is_named(id, name)) || names.is_empty() && is_trainable(id);
        Ok(leaves.into_iter().filter(is_wanted).collect())
    }

    /// A trained weight cannot be packed ahead of time, so it is stored with its outputs innermost, where products
    /// read them four at a time.
    fn make_trainable(&mut self, weights: &[NodeId]) {
        let mut transposed = HashSet::new();
        for (_, node) in self.nodes().filter(|(_, node)| node.op.is_contraction()) {
            let right = &self[node.inputs[1]];
            match (&node.op, &right.op) {
                (Op::Conv(_), _) => _ = transposed.insert(node.inputs[1]),
                (_, Op::Permute(_)) => _ = transposed.insert(right.inputs[0]),
                _ => {}
            }
        }
        let slot = |&id: &NodeId| {
            Some(Parameter { innermost: transposed.contains(&id).then_some(0), ..self.parameter_at(id)?.clone() })
        };
        let slots = HashMap::<_, _>::from_iter(weights.iter().filter_map(slot).map(|slot| (slot.name.clone(), slot)));
        self.thaw(|parameter| slots.get(&parameter.name).cloned());
    }
}

/// The tensors whose sum is differentiated: the appended loss, or else every float output.
fn losses<'t>(tracer: &'t Tracer, loss: Option<Loss>, wrt: &[Tensor<'t>]) -> Result<Vec<Tensor<'t>>, TraceError> {
    let outputs = Vec::from_iter(tracer.graph().outputs.iter().map(|output| tracer.tensor(output.node)));
    let floats = Vec::from_iter(outputs.into_iter().filter(|output| output.dtype().is_float()));
    let Some(&first) = floats.first() else {
        return Err(TraceError::of_graph("the model has no float output to differentiate"));
    };
    if wrt.is_empty() {
        let remedy = Remedy::set(Setting::Wrt, "INPUT");
        return Err(TraceError::of_graph(Diagnosis::new("the outputs depend on no weight").trying([remedy])));
    }
    let losses = loss.map_or(floats, |loss| vec![tracer.scope(LOSS, || append_loss(first, loss))]);
    tracer.status().map(|()| losses)
}

/// Gives each gradient to the step, or else returns it.
fn append_gradients<'t>(losses: &[Tensor<'t>], wrt: &[Tensor<'t>], request: &Backward, mut step: Option<Step<'t>>) {
    let (tracer, mut returned) = (losses[0].tracer(), HashMap::new());
    let seeds = Vec::from_iter(losses.iter().map(|&loss| (loss, None)));
    tracer.backpropagate(&seeds, wrt, |tensor, gradient| match step.as_mut().filter(|step| step.updates(tensor)) {
        Some(step) => step.take(tensor, gradient),
        None => _ = returned.insert(tensor.id, gradient),
    });
    for &tensor in wrt.iter().filter(|&&tensor| step.as_ref().is_none_or(|step| !step.updates(tensor))) {
        // A gradient that was asked for by name is returned even where the loss does not depend on its tensor.
        let zeros = (!request.wrt.is_empty()).then(|| tensor.full_like(0.0));
        if let Some(gradient) = returned.get(&tensor.id).copied().or(zeros) {
            let name = tracer.graph().name_of(tensor.id);
            tracer.output(&format!("{GRADIENT_PREFIX}{name}"), gradient);
        }
    }
    step.into_iter().for_each(Step::end);
}

fn append_loss(output: Tensor<'_>, loss: Loss) -> Tensor<'_> {
    let (tracer, shape) = (output.tracer(), output.sizes());
    let value = match loss {
        Loss::CrossEntropy if shape.len() < 2 => {
            tracer.fail(format!("cross-entropy needs rows of scores, not {}", output.ty()))
        }
        Loss::CrossEntropy => {
            output.cross_entropy(tracer.input_of(TARGET, DType::I64, [&shape[..1], &shape[2..]].concat()))
        }
        Loss::Output => return output,
        Loss::Mse => output.mse(tracer.input_of(TARGET, output.dtype(), shape)),
        Loss::InfoNce { temperature } => output.info_nce(temperature),
    };
    tracer.output(LOSS, value);
    value
}
