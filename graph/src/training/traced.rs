//! Update rules that are given as a graph, such as those traced from PyTorch's optimisers.

use std::collections::HashMap;
use std::sync::Arc;

use tenure_core::Parameter;

use super::step::Guard;
use crate::Tensor;
use crate::ir::{Graph, NodeId, Op};

/// Weights of one type, whose update is a graph of fixed sizes without repeats.
#[derive(Clone, Debug)]
pub struct TracedGroup {
    pub weights: Vec<String>,
    /// Its inputs are the weight, its gradient, a vector of numbers, and then the slots that each weight has, which are
    /// named after them. Its outputs are the next values of the weight and of those slots.
    pub update: Arc<Graph>,
    /// The name of the step's input that gives the numbers.
    pub settings: String,
}

pub(super) struct TracedUpdate<'t> {
    update: Arc<Graph>,
    settings: Tensor<'t>,
    guard: Guard<'t>,
}

impl<'t> TracedUpdate<'t> {
    pub fn new(TracedGroup { update, settings, .. }: &TracedGroup, guard: Guard<'t>) -> Self {
        let (tracer, is_plain) = (guard.0.tracer(), update.parameters.is_empty() && update.regions.is_empty());
        let settings = match &update.inputs[..] {
            [_, _, numbers, slots @ ..] if is_plain && update.outputs.len() == 1 + slots.len() => {
                tracer.typed_input(settings, update.type_of(numbers).clone())
            }
            _ => tracer
                .fail("an update takes a weight, its gradient, numbers and slots, and gives the first and the last"),
        };
        Self { update: update.clone(), settings, guard }
    }

    pub fn apply(&self, parameter: &Parameter, weight: Tensor<'t>, gradient: Tensor<'t>) {
        let (update, tracer) = (&*self.update, weight.tracer());
        let slots = Vec::from_iter(update.inputs.iter().skip(3).map(|input| {
            let ty = update.type_of(input).clone();
            let innermost = parameter.innermost.filter(|_| ty.shape == parameter.ty.shape);
            self.guard.slot(&Parameter { ty, innermost, ..parameter.clone() }, &input.name)
        }));
        let given = [&[weight, gradient.cast(weight.dtype()), self.settings], &slots[..]].concat();
        let mut values = HashMap::<NodeId, Tensor<'t>>::new();
        for id in update.ancestors(update.roots()) {
            let node = &update[id];
            let value = match node.op {
                Op::Input { position, .. } => given[position],
                _ => tracer.push(node.op.clone(), &Vec::from_iter(node.inputs.iter().map(|input| values[input]))),
            };
            values.insert(id, value);
        }
        for (slot, output) in [weight].into_iter().chain(slots).zip(&update.outputs) {
            self.guard.commit(slot, values[&output.node]);
        }
    }
}
