//! Gives each tensor and each step to one layer. It goes by their names, which artifacts have too.

use std::collections::{HashMap, HashSet};

use super::names::{is_unnamed, outwards, parent, stem};
use crate::Plan;
use crate::plan::{Event, GRADIENT_PREFIX, PlacedTensor, Role, Space, Step, TensorId};

const INPUTS: &str = "(inputs)";
const OUTSIDE: &str = "(outside the layers)";

pub struct Owners<'a> {
    plan: &'a Plan,
    layers: HashSet<&'a str>,
    /// The names of weights and of state, which are no layers.
    parameters: HashSet<&'a str>,
    optimizer_state: HashSet<&'a str>,
    /// By a tensor's name, the first layer whose kernel reads or writes it.
    first_users: HashMap<&'a str, &'a str>,
}

impl<'a> Owners<'a> {
    pub fn new(plan: &'a Plan) -> Self {
        let dispatches = plan.dispatches();
        let is_computed = |it: &&PlacedTensor| matches!(it.role, Role::Activation | Role::Saved | Role::Gradient);
        let computed = plan.tensors.iter().filter(is_computed).map(|it| &*it.name);
        let computing = HashSet::from_iter(computed.chain(dispatches.iter().map(|(it, _)| &*it.layer)));

        let parameters = parameters(plan, &computing);
        let own = computing.into_iter().map(stem).filter(|&it| !is_unnamed(it) && !parameters.contains(it));
        let layers = HashSet::from_iter(own.flat_map(outwards));
        let mut first_users = HashMap::new();
        for (dispatch, _) in dispatches.into_iter().rev().filter(|(it, _)| layers.contains(stem(&it.layer))) {
            first_users.extend(dispatch.bound().map(|id| (stem(&plan[id].name), stem(&dispatch.layer))));
        }
        let optimizer_state = plan.tensors.iter().filter(|it| it.role == Role::Optimizer).map(|it| stem(&it.name));
        let mut owners = Self { plan, layers, parameters, optimizer_state: optimizer_state.collect(), first_users };
        // No kernel touches an output that the host puts together.
        for (step, _) in plan.flat_steps() {
            if let Step::Transfer(transfer) = step {
                let source = owners.of_tensor(transfer.from);
                owners.first_users.entry(stem(&plan[transfer.to].name)).or_insert(source);
            }
        }
        owners
    }

    pub fn of_tensor(&self, id: TensorId) -> &'a str {
        let tensor = &self.plan[id];
        if tensor.role == Role::Input { INPUTS } else { self.of_name(stem(&tensor.name)) }
    }

    pub fn of_step(&self, event: &Event<'a>) -> &'a str {
        match event.dispatch.filter(|(it, _)| !is_unnamed(&it.layer)) {
            Some((dispatch, _)) => self.of_name(stem(&dispatch.layer)),
            None => event.writes.first().or(event.reads.first()).map_or(OUTSIDE, |&id| self.of_tensor(id)),
        }
    }

    /// A weight is of the layer that it is named after, or else of the one that it was folded into.
    fn of_name(&self, name: &'a str) -> &'a str {
        let name = self.weight_of(name).unwrap_or(name);
        let named = [name].into_iter().chain(parent(name)).find(|it| self.layers.contains(it));
        named.or_else(|| self.first_users.get(name).copied()).unwrap_or(OUTSIDE)
    }

    /// An optimiser's state ends in its weight's name, as `optimizer.mean.fc.bias` does.
    fn weight_of(&self, state: &'a str) -> Option<&'a str> {
        let state = self.optimizer_state.get(state)?;
        state.match_indices('.').map(|(dot, _)| &state[dot + 1..]).find(|end| self.parameters.contains(end))
    }
}

/// A frozen weight that is made of several has its layer's name, which is not among these.
fn parameters<'a>(plan: &'a Plan, computing: &HashSet<&str>) -> HashSet<&'a str> {
    let around = HashSet::<&str>::from_iter(plan.tensors.iter().flat_map(|it| outwards(stem(&it.name)).skip(1)));
    let is_parameter = |it: &&PlacedTensor| match plan.buffers[it.location.buffer].space {
        Space::State | Space::HostState => true,
        Space::Weights | Space::Streamed => !computing.contains(stem(&it.name)) && !around.contains(stem(&it.name)),
        Space::Arena | Space::Host => it.name.starts_with(GRADIENT_PREFIX),
    };
    plan.tensors.iter().filter(is_parameter).map(|it| stem(&it.name)).collect()
}
