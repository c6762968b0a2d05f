//! Makes several graphs agree on their parameters.

use std::collections::HashMap;

use crate::ir::{Graph, InvalidGraph, Op, Parameter};

pub(crate) fn share_state(graphs: &[Graph]) -> Result<Vec<Graph>, InvalidGraph> {
    if graphs.is_empty() {
        return Err(InvalidGraph("there is no graph to compile".into()));
    }
    let mut types = HashMap::new();
    for Parameter { name, ty, .. } in graphs.iter().flat_map(|graph| &graph.parameters) {
        if let Some(other) = types.insert(name, ty).filter(|&other| other != ty) {
            return Err(InvalidGraph(format!("`{name}` is {other} in one graph and {ty} in another")));
        }
    }
    let mut slots: HashMap<&str, &Parameter> = HashMap::new();
    for graph in graphs {
        for (_, node) in graph.nodes() {
            if let Op::State(index) = node.op {
                slots.entry(&graph.parameters[index].name).or_insert(&graph.parameters[index]);
            }
        }
    }
    let shared = |graph: &Graph| {
        let mut graph = graph.clone();
        graph.thaw(|parameter| slots.get(parameter.name.as_str()).map(|&slot| slot.clone()));
        graph
    };
    Ok(graphs.iter().map(shared).collect())
}
