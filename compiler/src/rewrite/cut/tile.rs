//! Runs the layers whose tensors are too large on one band at a time: rows of an image, or positions of a sequence.
//! Each band is widened by the halo that its windows read, so neighbours compute their overlap twice.

use std::ops::RangeInclusive;

use tenure_core::Bytes;
use tenure_core::plan::Measure;
use tenure_graph::TraceError;
use tenure_graph::axes::Cut;
use tenure_graph::ir::{Graph, NodeId, Op};
use tenure_graph::rebuild::{Rebuild, prune};

use super::part::{Share, combine};
use super::split::Split;

/// Each tile has kernels of its own.
const MOST_TILES: usize = 24;
/// The share of the room that a tensor may take which is stored whole, before or after a tiled stretch.
const BOUNDARY: f64 = 0.4;
/// How much more than its even share of the memory a tile is taken to need, for its halo.
const HALO: f64 = 1.15;

/// Tiles each stretch of layers that seems to need more than `room`.
pub(crate) fn tile(graph: &Graph, room: Bytes) -> Result<(Graph, Vec<Measure>), TraceError> {
    let (kept, room) = (kept_bytes(graph), room.0 as f64);
    let (mut measures, mut start) = (Vec::new(), 0);
    let tiled = Rebuild::run(graph, |rebuild| {
        while start < kept.len() {
            let is_boundary = |&end: &usize| kept[end] <= BOUNDARY * room && !has_epilogue(graph, NodeId(end));
            let end = (start..kept.len()).find(is_boundary).unwrap_or(kept.len() - 1);
            let stretch = std::mem::replace(&mut start, end + 1)..=end;
            let before = |at: usize| at.checked_sub(1).map_or(0.0, |at| kept[at]);
            let need = |at: usize| match &graph.nodes[at] {
                node if node.op.is_anchor() && !node.is_known => before(at) + node.ty.device_bytes().0 as f64,
                _ => kept[at],
            };
            let need = stretch.clone().map(need).fold(0.0, f64::max);
            let Some(split) = split_of(graph, &stretch).filter(|_| need > room) else { continue };
            let workspace = (room - before(*stretch.start()) - kept[end]).max(room * (1.0 - 2.0 * BOUNDARY));
            let count = ((HALO * need / workspace).ceil() as usize).min(MOST_TILES);
            build(&split, rebuild, count);
            let mut layers = split.members().map(|id| graph[id].layer.to_string());
            let first = layers.next().unwrap_or_default();
            measures.push(Measure::Tiles { last: layers.next_back().unwrap_or(first.clone()), first, count });
        }
    })?;
    Ok((prune(&tiled)?, measures))
}

pub(super) fn build(split: &Split<'_>, rebuild: &mut Rebuild<'_>, count: usize) {
    let (graph, sinks) = (split.graph, split.passes().concat());
    split.prepare(rebuild, &sinks);
    let tile = |number: usize| {
        let range_of = |length: usize| length * number / count..length * (number + 1) / count;
        split.build(rebuild, &sinks, range_of, |whole, share: &Share| share.of(whole))
    };
    let tiles = Vec::from_iter((0..count).map(tile));
    for (position, &sink) in sinks.iter().enumerate() {
        let parts = Vec::from_iter(tiles.iter().filter_map(|tile| tile[position]));
        rebuild.tracer.follow(&graph[sink]);
        let whole = match split.link(sink).result {
            Some(cut) => cut.join(&parts),
            None => parts[1..].iter().fold(parts[0], |total, &part| combine(&graph[sink].op, total, part)),
        };
        rebuild.set(sink, whole);
    }
}

/// Along the axis of the stretch's largest tensor that leaves the least to store whole.
fn split_of<'g>(graph: &'g Graph, stretch: &RangeInclusive<usize>) -> Option<Split<'g>> {
    let computed = stretch.clone().map(NodeId).filter(|&id| takes_memory(graph, id));
    let seed = computed.max_by_key(|&id| graph[id].ty.elements())?;
    let shape = &graph[seed].ty.shape;
    let along = |axis: usize| {
        let mut split = Split::new(graph, seed, Cut::along(axis), |id, link| {
            stretch.contains(&id.0) && graph[id].region == graph[seed].region && link.length(graph, id) > 1
        });
        split.separate_passes(false);
        let members = Vec::from_iter(split.members());
        let whole =
            stretch.clone().map(NodeId).filter(|&id| takes_memory(graph, id) && members.binary_search(&id).is_err());
        let stored: usize = whole.chain(split.passes().concat()).map(|id| graph[id].ty.elements()).sum();
        (!members.is_empty()).then_some(((stored, std::cmp::Reverse(shape[axis])), split))
    };
    (0..shape.len()).filter(|&axis| shape[axis] > 1).filter_map(along).min_by_key(|it| it.0).map(|it| it.1)
}

fn takes_memory(graph: &Graph, id: NodeId) -> bool {
    let node = &graph[id];
    !node.is_known && !node.op.is_view() && !matches!(node.op, Op::Input { .. } | Op::State(_))
}

/// Whether the next node that computes is an elementwise function of this one, and so part of its kernel.
fn has_epilogue(graph: &Graph, id: NodeId) -> bool {
    let next = (id.0 + 1..graph.nodes.len()).map(NodeId).find(|&next| takes_memory(graph, next));
    next.is_some_and(|next| matches!(graph[next].op, Op::Map(_)))
}

/// For each node, the bytes of computed tensors that later nodes read. Ports take none, since they move in parts.
fn kept_bytes(graph: &Graph) -> Vec<f64> {
    let mut last_reader = Vec::from_iter(0..graph.nodes.len());
    for (id, node) in graph.nodes().rev() {
        let reader = if node.op.is_view() { last_reader[id.0] } else { id.0 };
        node.inputs.iter().for_each(|input| last_reader[input.0] = last_reader[input.0].max(reader));
    }
    let mut changes = vec![0.0; graph.nodes.len()];
    for (id, node) in graph.nodes().filter(|&(id, _)| takes_memory(graph, id)) {
        changes[id.0] += node.ty.device_bytes().0 as f64;
        changes[last_reader[id.0]] -= node.ty.device_bytes().0 as f64;
    }
    let running = changes.into_iter().scan(0.0, |kept, change| {
        *kept += change;
        Some(*kept)
    });
    running.collect()
}
