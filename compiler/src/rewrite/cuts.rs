//! A choice of how to cut a graph, and the stages that carry it out. Each adds what it has done to `measures`.

use serde::{Deserialize, Serialize};
use tenure_core::plan::Measure;
use tenure_core::{Bytes, Target};
use tenure_graph::Graph;

use super::cut::{Chunking, MOST_NODES, cut_into_pieces, sweep, tile};
use crate::kernel::{Ports, too_large};
use crate::{CompileError, Precision};

/// Cutting changes which views the kernels store, so it may take a few rounds.
const MOST_ROUNDS: usize = 4;
/// As many as attention needs, in training under a mask.
const MOST_BOUND_TILES: usize = 9;

/// The default cuts only what the target cannot bind.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
pub(crate) struct Cuts {
    /// The rows of the batch that run at a time.
    pub chunk_rows: Option<usize>,
    /// The bytes that tiles bring the live tensors down to.
    pub tile_bytes: Option<Bytes>,
    pub ceilings: Ceilings,
}

/// Limits below the target's own.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) struct Ceilings {
    /// The bytes above which a frozen weight is cut into pieces.
    pub weight: Option<Bytes>,
    /// The bytes above which an input or output stays on the host, and moves box by box.
    pub port: Option<Bytes>,
    /// The bytes above which any other tensor is cut, slots too. Only a program that offloads has this one.
    pub tile: Option<Bytes>,
    /// Whether frozen matrices are stored once, as the model has them, and not arranged for each product.
    pub holds_as_given: bool,
}

impl Ceilings {
    pub fn for_ports(self, target: &Target) -> Bytes {
        self.port.into_iter().fold(target.largest_tensor(), Bytes::min)
    }

    /// With more bindings, one kernel would add up as many tiles' sums, and need them all on the device at once.
    pub fn for_kernels(self, target: &Target) -> Target {
        target.with(|it| it.max_bindings = self.tile.map_or(it.max_bindings, |_| it.max_bindings.min(MOST_BOUND_TILES)))
    }

    fn for_weights(self, target: &Target) -> Bytes {
        self.weight.into_iter().fold(target.largest_tensor(), Bytes::min)
    }
}

pub(crate) fn in_chunks(
    graph: &Graph,
    rows: Option<usize>,
    precision: Precision,
    measures: &mut Vec<Measure>,
) -> Result<Graph, CompileError> {
    let Some(rows) = rows else { return Ok(graph.clone()) };
    let Some(chunking) = Chunking::new(graph) else { return Ok(graph.clone()) };
    // What memory held must not overflow a narrow encoding.
    let (chunked, done) = chunking.apply(rows, precision.narrow_encoding().is_some())?;
    measures.extend(done);
    Ok(chunked)
}

pub(crate) fn in_tiles(graph: Graph, room: Option<Bytes>, measures: &mut Vec<Measure>) -> Result<Graph, CompileError> {
    let Some(room) = room else { return Ok(graph) };
    let (tiled, done) = tile(&graph, room)?;
    measures.extend(done);
    Ok(tiled)
}

pub(crate) fn in_sweeps(graph: Graph, ceilings: Ceilings, measures: &mut Vec<Measure>) -> Result<Graph, CompileError> {
    let Some(tile) = ceilings.tile else { return Ok(graph) };
    let (swept, done) = sweep(graph, tile)?;
    measures.extend(done);
    Ok(swept)
}

/// Halves each tensor that is too large until all can be bound.
pub(crate) fn in_pieces(
    mut graph: Graph,
    ceilings: Ceilings,
    target: &Target,
    measures: &mut Vec<Measure>,
) -> Result<Graph, CompileError> {
    let target = &target.with(|it| it.max_binding = ceilings.tile.into_iter().fold(it.max_binding, Bytes::min));
    let limit = target.largest_tensor();
    for round in 0.. {
        // A weight above its ceiling alone is no fault, so it gets one try.
        let largest_weight = if round == 0 { ceilings.for_weights(target) } else { limit };
        let ports = Ports::new(&graph, ceilings.for_ports(target));
        let too_large = too_large(&graph, &ports, largest_weight, target);
        let Some(node) = too_large.first().map(|&id| &graph[id]) else { break };
        if round == MOST_ROUNDS || graph.nodes.len() >= MOST_NODES {
            let (name, ty) = (node.layer.to_string(), node.ty.clone());
            return Err(CompileError::TooLarge { name, bytes: ty.device_bytes(), ty, limit });
        }
        graph = cut_into_pieces(&graph, &ports, &too_large, largest_weight, target)?;
        if !measures.contains(&Measure::Pieces) {
            measures.push(Measure::Pieces);
        }
    }
    Ok(graph)
}
