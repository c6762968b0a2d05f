//! Makes graphs ready to compile: checked against the limits, agreed on their state, and simplified.

use tenure_core::Size;
use tenure_core::limits::MAX_NODES;
use tenure_core::shape::checked_elements;
use tenure_graph::ir::{Func, Graph, InvalidGraph, NodeId, Op};
use tenure_graph::rebuild::{prune, rewrite};
use tenure_graph::{TraceError, Tracer};

use super::{centred_sums, fold_affine, pad, share, unpack, wide};
use crate::{CompileError, Options};

/// The graphs of one program, simplified and agreed on their state.
pub(crate) fn prepare(graphs: &[Graph], options: &Options) -> Result<Vec<Graph>, CompileError> {
    if graphs.is_empty() {
        return Err(InvalidGraph("there is no graph to compile".into()).into());
    }
    let all = Vec::from_iter(graphs);
    graphs.iter().map(|graph| prepare_shared(&share::share_state(graph, &all)?, options)).collect()
}

/// For a graph that joins a program which has these already.
pub(crate) fn prepare_later(graph: &Graph, earlier: &[&Graph], options: &Options) -> Result<Graph, CompileError> {
    prepare_shared(
        &share::share_state(graph, earlier).map_err(|InvalidGraph(cause)| CompileError::NotShared(cause))?,
        options,
    )
}

fn prepare_shared(graph: &Graph, options: &Options) -> Result<Graph, CompileError> {
    graph.verify()?;
    check_size(graph)?;
    let graph = simplify(graph)?;
    let refusal =
        |(id, cause): (NodeId, String)| CompileError::Unsupported { layer: graph[id].layer.to_string(), cause };
    tenure_graph::interp::check_folding(&graph).map_err(refusal)?;
    let graph = unpack::quantize(graph, options.precision)?;
    Ok(if options.holds_weights_as_given { unpack::hold_as_given(graph)? } else { graph })
}

fn check_size(graph: &Graph) -> Result<(), CompileError> {
    if graph.nodes.len() > MAX_NODES {
        let cause = format!("{} primitives are above the limit of {MAX_NODES}; run it in parts", graph.nodes.len());
        return Err(CompileError::Unsupported { layer: "the model".into(), cause });
    }
    graph.inputs.iter().chain(&graph.outputs).try_for_each(|port| {
        let refusal = |error| CompileError::Unsupported { layer: port.name.clone(), cause: format!("{error}") };
        let greatest = |size: &Size| graph.ranges().greatest(size) as usize;
        checked_elements(&Vec::from_iter(graph[port.node].sizes().iter().map(greatest))).map(drop).map_err(refusal)
    })
}

fn simplify(graph: &Graph) -> Result<Graph, TraceError> {
    let graph = drop_markers(graph)?;
    let graph = centred_sums::drop_centred_terms(graph)?;
    let graph = wide::check_wide_integers(&graph)?;
    let graph = fold_affine::fold_affine(&graph)?;
    copy_returned_slots(pad::pad_to_greatest(prune(&graph)?)?)
}

/// A slot has a layout of its own and changes during the run, so the host gets a copy.
fn copy_returned_slots(graph: Graph) -> Result<Graph, TraceError> {
    let tracer = Tracer::resume(graph);
    let mut outputs = tracer.graph().outputs.clone();
    for output in &mut outputs {
        if matches!(tracer.graph()[output.node].op, Op::State(_) | Op::Update { .. }) {
            output.node = tracer.tensor(output.node).detach().id;
        }
    }
    tracer.edit(|graph| graph.outputs = outputs);
    tracer.finish()
}

/// Drops what only the earlier stages need. A detach stays where it keeps work from being done ahead of time.
fn drop_markers(graph: &Graph) -> Result<Graph, TraceError> {
    let is_known = pad::known_once_padded(graph);
    rewrite(graph, |id, operands| {
        let is_idle = match graph[id].op {
            Op::Map(Func::Detach) => !is_known[graph[id].inputs[0].0],
            Op::Map(Func::Slope | Func::Marked(_)) => true,
            Op::Reduce { .. } => graph[id].sizes() == operands[0].sizes(),
            _ => false,
        };
        is_idle.then(|| operands[0])
    })
}
