//! Recognises the same value in different graphs.

use std::collections::HashMap;

use super::{Graph, Op};

#[derive(Default)]
pub(crate) struct ValueNumbers<'a>(HashMap<Value<'a>, usize>);

#[derive(PartialEq, Eq, Hash)]
enum Value<'a> {
    Parameter(&'a str),
    Computed(&'a Op, Vec<usize>),
}

impl<'a> ValueNumbers<'a> {
    /// A number for each node, which is the same in all graphs for the same function of the same parameters.
    pub fn of(&mut self, graph: &'a Graph) -> Vec<usize> {
        let mut numbers: Vec<usize> = Vec::new();
        for (id, node) in graph.nodes() {
            let value = match graph.parameter_at(id) {
                Some(parameter) => Value::Parameter(&parameter.name),
                None => Value::Computed(&node.op, node.inputs.iter().map(|input| numbers[input.0]).collect()),
            };
            let next = self.0.len();
            numbers.push(*self.0.entry(value).or_insert(next));
        }
        numbers
    }
}
