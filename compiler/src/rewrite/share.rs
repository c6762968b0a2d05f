//! Makes several graphs agree on their parameters.

use std::collections::HashMap;

use tenure_core::Parameter;
use tenure_graph::ir::{Graph, InvalidGraph, Op};

/// `graph`, in which what any of the graphs changes is state.
pub(crate) fn share_state(graph: &Graph, others: &[&Graph]) -> Result<Graph, InvalidGraph> {
    let (mut types, mut slots) = (HashMap::new(), HashMap::<&str, &Parameter>::new());
    for graph in others.iter().chain([&graph]) {
        for Parameter { name, ty, .. } in &graph.parameters {
            if let Some(other) = types.insert(name, ty).filter(|&other| other != ty) {
                return Err(InvalidGraph(format!("`{name}` is {other} in one graph and {ty} in another")));
            }
        }
        for (_, node) in graph.nodes() {
            if let Op::State(index) = node.op {
                slots.entry(&graph.parameters[index].name).or_insert(&graph.parameters[index]);
            }
        }
    }
    let mut shared = graph.clone();
    shared.thaw(|parameter| Some(Parameter { is_in_pieces: false, ..(*slots.get(parameter.name.as_str())?).clone() }));
    Ok(shared)
}
