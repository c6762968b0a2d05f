//! Computes attention for a block of queries at a time, so that its scores take memory linear in the sequence.
//!
//! Attention is known by its structure, however it was spelled: a product that is much larger than its operands, and
//! that reaches nothing but other products.

use std::cell::LazyCell;
use std::collections::BTreeSet;

use tenure_core::Target;
use tenure_graph::TraceError;
use tenure_graph::axes::Cut;
use tenure_graph::ir::{Graph, NodeId, Op};
use tenure_graph::rebuild::{Rebuild, prune};

use super::split::Split;
use super::tile;
use crate::kernel::attentions;

const QUERIES: usize = 64;
/// Scaling, masks and a softmax take far fewer nodes.
const MOST_NODES: usize = 96;

pub(crate) fn attend_in_blocks(graph: &Graph, target: &Target) -> Result<Graph, TraceError> {
    let mut readers = vec![Vec::new(); graph.nodes.len()];
    graph.nodes().for_each(|(id, node)| node.inputs.iter().for_each(|input| readers[input.0].push(id)));
    let fused =
        LazyCell::new(|| BTreeSet::from_iter(attentions(graph, target).into_iter().flat_map(|it| it.inner_products)));
    let blocks = |id: NodeId| {
        let (split, count) = split_at(graph, id, &readers)?;
        // A GPU's kernel stores no scores. They are cut only so far that no later stage makes pieces of them.
        let to_bind = graph[id].ty.device_bytes().0.div_ceil(target.largest_tensor().0).next_power_of_two() as usize;
        Some((split, if fused.contains(&id) { count.min(to_bind) } else { count })).filter(|it| it.1 > 1)
    };
    let splits = Vec::from_iter(graph.nodes().filter_map(|(id, _)| blocks(id)));
    if splits.is_empty() {
        return Ok(graph.clone());
    }
    prune(&Rebuild::run(graph, |rebuild| splits.iter().for_each(|(split, count)| tile::build(split, rebuild, *count)))?)
}

/// With the number of blocks.
fn split_at<'g>(graph: &'g Graph, scores: NodeId, readers: &[Vec<NodeId>]) -> Option<(Split<'g>, usize)> {
    let node = &graph[scores];
    let (Op::MatMul, &[.., queries, keys]) = (&node.op, &node.ty.shape[..]) else { return None };
    let depth = graph[node.inputs[0]].ty.shape[node.ty.shape.len() - 1];
    let is_weight = |&id: &NodeId| graph.is_frozen(id);
    if queries <= QUERIES || keys < 2 * depth || node.is_backward || node.inputs.iter().any(is_weight) {
        return None;
    }
    let (mut reached, mut pending) = (BTreeSet::from([scores]), readers[scores.0].clone());
    while let Some(id) = pending.pop().filter(|_| reached.len() <= MOST_NODES) {
        if reached.insert(id) && !graph[id].op.is_contraction() {
            pending.extend(&readers[id.0]);
        }
    }
    // Backward would need the scores after the blocks.
    if reached.iter().any(|&id| graph[id].is_backward) {
        return None;
    }
    let rows = Cut::along(node.ty.shape.len() - 2);
    let mut split = Split::new(graph, scores, rows, |id, _| reached.contains(&id) && graph[id].region == node.region);
    split.separate_passes(false);
    let is_closing = |&sink: &NodeId| sink != scores && graph[sink].op.is_contraction() && !graph[sink].is_backward;
    let is_attention = split.members().eq(reached) && split.passes().concat().iter().all(is_closing);
    is_attention.then(|| (split, queries.div_ceil(QUERIES)))
}
