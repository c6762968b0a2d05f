//! Passes from graph to graph, and the choice of layouts.

mod fold_affine;
mod layout;
mod split;

pub(crate) use layout::{Layout, choose_layouts};

use crate::ir::{Commit, Graph, Named, NodeId};
use crate::{Target, Tensor, TraceError, Tracer};

pub(crate) fn simplify(graph: &Graph, target: &Target) -> Result<Graph, TraceError> {
    let graph = prune(graph)?;
    let graph = fold_affine::fold_affine(&graph)?;
    let graph = split::split_to_limits(&graph, target)?;
    prune(&graph)
}

fn prune(graph: &Graph) -> Result<Graph, TraceError> {
    rewrite(graph, |_, _| None)
}

/// Builds the live part of `graph` again. `rule` gets each old node with its new operands, and may give its new value.
fn rewrite(
    graph: &Graph,
    mut rule: impl for<'t> FnMut(NodeId, &[Tensor<'t>]) -> Option<Tensor<'t>>,
) -> Result<Graph, TraceError> {
    let tables = Graph { parameters: graph.parameters.clone(), regions: graph.regions.clone(), ..Graph::default() };
    let tracer = Tracer::resume(tables);
    let mut new = vec![NodeId(usize::MAX); graph.nodes.len()];
    for id in graph.ancestors(graph.roots().chain(graph.inputs.iter().map(|input| input.node))) {
        let node = &graph[id];
        tracer.enter(node.layer.clone());
        let operands: Vec<_> = node.inputs.iter().map(|input| tracer.tensor(new[input.0])).collect();
        new[id.0] = rule(id, &operands).unwrap_or_else(|| tracer.push(node.op.clone(), &operands)).id;
    }
    let renamed = |list: &[Named]| list.iter().map(|old| Named { node: new[old.node.0], ..old.clone() }).collect();
    tracer.edit(|rebuilt| {
        rebuilt.inputs = renamed(&graph.inputs);
        rebuilt.outputs = renamed(&graph.outputs);
        rebuilt.requirements = renamed(&graph.requirements);
        let commit = |old: &Commit| Commit { slot: new[old.slot.0], value: new[old.value.0] };
        rebuilt.commits = graph.commits.iter().map(commit).collect();
    });
    tracer.finish()
}
