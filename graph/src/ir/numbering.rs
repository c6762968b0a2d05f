//! Recognises the same value in different graphs.

use std::collections::HashMap;

use super::{Graph, Op};

#[derive(Default)]
pub struct ValueNumbers<'a>(HashMap<Value<'a>, usize>);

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

impl Graph {
    /// Whether both take and give the same, and change the same state in the same way.
    pub fn computes_the_same_as(&self, other: &Self) -> bool {
        let mut numbers = ValueNumbers::default();
        let [own, others] = [self, other].map(|graph| {
            let of_node = numbers.of(graph);
            let ports = graph.inputs.iter().chain(&graph.outputs).chain(&graph.requirements);
            let ports = Vec::from_iter(ports.map(|port| (&port.name, of_node[port.node.0])));
            let roots = Vec::from_iter(graph.roots().map(|root| of_node[root.0]));
            (ports, roots, Vec::from_iter(graph.parameters.iter().map(|it| (&it.name, &it.ty))))
        });
        own == others && self.ranges() == other.ranges()
    }
}
