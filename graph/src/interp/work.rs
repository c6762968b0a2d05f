//! What it takes the host to compute known values, found before any is computed.

use std::collections::BTreeSet;

use tenure_core::limits::{MAX_FOLDED, MAX_FOLDS_PER_WEIGHT};

use crate::ir::{Graph, NodeId, Op};

/// A product's arithmetic takes no memory, so this much of it counts as one element.
const FLOPS_PER_ELEMENT: u64 = 256;

fn of_node(graph: &Graph, id: NodeId) -> u64 {
    match graph[id].op {
        Op::Weight(_) | Op::Constant(_) | Op::Reshape(_) => 0,
        _ => graph[id].ty.elements() as u64 + graph.flops_of(id) / FLOPS_PER_ELEMENT,
    }
}

pub(super) fn total(graph: &Graph, nodes: &BTreeSet<NodeId>) -> u64 {
    nodes.iter().map(|&id| of_node(graph, id)).fold(0, u64::saturating_add)
}

/// Refuses a graph whose constants would take far more to fold than its weights take to read. Gives the node that
/// takes most, and the cause.
pub fn check_folding(graph: &Graph) -> Result<(), (NodeId, String)> {
    let stored = graph.nodes().filter(|&(id, node)| node.is_known && !graph.repeats_elements(id));
    let folded = graph.ancestors(stored.map(|(id, _)| id));
    let given = folded.iter().map(|&id| &graph[id]).filter(|node| matches!(node.op, Op::Weight(_) | Op::Constant(_)));
    let limit = MAX_FOLDED + MAX_FOLDS_PER_WEIGHT * given.map(|node| node.ty.elements() as u64).sum::<u64>();
    let work = total(graph, &folded);
    match folded.iter().max_by_key(|&&id| of_node(graph, id)).filter(|_| work > limit) {
        Some(&largest) => Err((
            largest,
            format!(
                "folding the constants takes {work} elements, above the limit of {limit}; \
                 use smaller shapes, or make this {} an input",
                graph[largest].ty
            ),
        )),
        None => Ok(()),
    }
}
