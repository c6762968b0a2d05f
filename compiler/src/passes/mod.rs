//! Passes from graph to graph, and the choice of layouts.

mod fold_affine;
mod layout;
mod long_sums;
mod masks;
mod rebuild;
mod rows;
mod share;
mod wide;

pub(crate) use layout::{Layout, choose_layouts};
pub(crate) use long_sums::split_long_sums;
pub(crate) use masks::save_masks_as_bits;
pub(crate) use rebuild::{Rebuild, prune, rewrite};
pub use rows::RowsInteract;
pub(crate) use rows::with_smaller_batches;

use crate::ir::{Func, Graph, InvalidGraph, Op};
use crate::limits::MAX_NODES;
use crate::shape::checked_elements;
use crate::{CompileError, TraceError, Tracer};

/// The graphs of one program, simplified and agreed on their state.
pub(crate) fn prepare(graphs: &[Graph]) -> Result<Vec<Graph>, CompileError> {
    if graphs.is_empty() {
        return Err(InvalidGraph("there is no graph to compile".into()).into());
    }
    let all = Vec::from_iter(graphs);
    graphs.iter().map(|graph| prepare_beside(graph, &all)).collect()
}

pub(crate) fn prepare_beside(graph: &Graph, others: &[&Graph]) -> Result<Graph, CompileError> {
    let graph = share::share_state(graph, others)?;
    graph.verify()?;
    check_size(&graph)?;
    let graph = simplify(&graph)?;
    crate::interp::check_folding(&graph)?;
    Ok(graph)
}

fn check_size(graph: &Graph) -> Result<(), CompileError> {
    if graph.nodes.len() > MAX_NODES {
        let cause = format!("{} primitives are above the limit of {MAX_NODES}; run it in parts", graph.nodes.len());
        return Err(CompileError::Unsupported { layer: "the model".into(), cause });
    }
    graph.inputs.iter().chain(&graph.outputs).try_for_each(|port| {
        let refusal = |error| CompileError::Unsupported { layer: port.name.clone(), cause: format!("{error}") };
        checked_elements(&graph[port.node].ty.shape).map(drop).map_err(refusal)
    })
}

pub(crate) fn simplify(graph: &Graph) -> Result<Graph, TraceError> {
    let graph = drop_markers(graph)?;
    let graph = wide::check_wide_integers(&graph)?;
    let graph = fold_affine::fold_affine(&graph)?;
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
            Op::Map(Func::Slope) => true,
            Op::Reduce { .. } => graph[id].ty == operands[0].ty(),
            _ => false,
        };
        is_idle.then(|| operands[0])
    })
}
