//! Decides which updates of rows happen in their slot. Any other becomes a scatter, which writes a whole tensor.

use std::collections::HashSet;

use tenure_core::{Kind, Target};
use tenure_graph::ir::{Commit, Graph, NodeId, Op};
use tenure_graph::rebuild::{prune, rewrite};

use super::Ceilings;
use crate::CompileError;

pub(crate) fn settle_updates(graph: Graph, ceilings: Ceilings, target: &Target) -> Result<Graph, CompileError> {
    // A slot that may wait on the host, or lie in pieces, is written whole.
    let limit = if ceilings.tile.is_some() { Default::default() } else { target.largest_tensor() };
    let (uses, is_update) = (graph.use_counts(), |id: NodeId| matches!(graph[id].op, Op::Update { .. }));
    let is_in_place = |&&Commit { slot, value }: &&Commit| {
        // The commit and the update are the only readers of the present value.
        is_update(value)
            && graph[value].inputs[0] == slot
            && uses[slot.0] == 2
            && graph[slot].ty.device_bytes() <= limit
    };
    let in_place = HashSet::<_>::from_iter(graph.commits.iter().filter(is_in_place).map(|commit| commit.value));
    for (id, cache) in
        graph.nodes().filter_map(|(id, _)| Some((id, graph.slot_at(id).filter(|it| it.kind == Kind::Cache)?)))
    {
        let (name, ty) = (cache.name.clone(), cache.ty.clone());
        if ty.device_bytes() > limit {
            return Err(CompileError::TooLarge { name, bytes: ty.device_bytes(), ty, limit });
        }
        if graph.commits.iter().any(|commit| commit.slot == id && !in_place.contains(&commit.value)) {
            let cause = "a run that writes a cache may read only what `write_rows` gives; read that, or use `state`";
            return Err(CompileError::Unsupported { layer: name, cause: cause.into() });
        }
    }
    if graph.nodes().all(|(id, _)| !is_update(id) || in_place.contains(&id)) {
        return Ok(graph);
    }
    Ok(prune(&rewrite(&graph, |id, operands| match (&graph[id].op, operands) {
        (&Op::Update { axis }, &[x, positions, rows]) if !in_place.contains(&id) => {
            Some(x.scatter_along(axis, positions, rows))
        }
        _ => None,
    })?)?)
}
