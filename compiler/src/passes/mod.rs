//! Passes from graph to graph, and the choice of layouts.

mod fold_affine;
mod layout;
mod rows;
mod share;
mod split;

pub(crate) use layout::{Layout, choose_layouts};
pub use rows::RowsInteract;
pub(crate) use rows::with_smaller_batches;
pub(crate) use share::share_state;

use crate::ir::{Commit, Func, Graph, Named, NodeId, Op};
use crate::{Target, Tensor, TraceError, Tracer};

pub(crate) fn simplify(graph: &Graph, target: &Target) -> Result<Graph, TraceError> {
    let graph = drop_markers(graph)?;
    let graph = fold_affine::fold_affine(&graph)?;
    let graph = split::split_to_limits(&graph, target)?;
    copy_returned_slots(prune(&graph)?)
}

/// A slot has a layout of its own and changes during the run, so the host gets a copy.
fn copy_returned_slots(graph: Graph) -> Result<Graph, TraceError> {
    let tracer = Tracer::resume(graph);
    let mut outputs = tracer.graph().outputs.clone();
    for output in &mut outputs {
        if matches!(tracer.graph()[output.node].op, Op::State(_)) {
            output.node = tracer.tensor(output.node).detach().id;
        }
    }
    tracer.edit(|graph| graph.outputs = outputs);
    tracer.finish()
}

/// Drops what only the earlier stages need. A detach stays where it keeps work from being done ahead of time.
fn drop_markers(graph: &Graph) -> Result<Graph, TraceError> {
    rewrite(graph, |id, operands| {
        let is_idle = match graph[id].op {
            Op::Map(Func::Detach) => !graph[graph[id].inputs[0]].is_known,
            Op::Reduce { .. } => graph[id].ty == operands[0].ty(),
            _ => false,
        };
        is_idle.then(|| operands[0])
    })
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
        tracer.set_backward(node.is_backward);
        let operands: Vec<_> = node.inputs.iter().map(|input| tracer.tensor(new[input.0])).collect();
        new[id.0] = rule(id, &operands).unwrap_or_else(|| tracer.push(node.op.clone(), &operands)).id;
        tracer.status()?;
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
