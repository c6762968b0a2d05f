//! From one simplified graph to scheduled kernels.

use std::sync::Arc;

use crate::fuse::{self, Kernels, Ports};
use crate::memory::{self, Lifetimes};
use crate::plan::Measure;
use crate::{Bytes, CompileError, Graph, Options, Precision, Target, cut, passes};

/// Cutting changes which views the kernels store, so it may take a few rounds.
const MOST_ROUNDS: usize = 4;

/// One graph, up to where it is placed beside the others.
#[derive(Clone)]
pub(crate) struct Lowered {
    pub graph: Arc<Graph>,
    /// In the order in which they run.
    pub kernels: Kernels,
    pub lifetimes: Lifetimes,
    pub measures: Vec<Measure>,
    pub recomputed_flops: u64,
    /// Whether half precision was asked for.
    pub has_halves: bool,
}

/// Limits below the target's own.
#[derive(Clone, Copy, Default)]
pub(crate) struct Shaping {
    /// The bytes above which a frozen weight is cut into pieces.
    pub largest_weight: Option<Bytes>,
    /// The bytes above which an input or output stays on the host, and moves in parts.
    pub largest_port: Option<Bytes>,
}

pub(crate) fn lower(
    graph: &Graph,
    shaping: Shaping,
    options: &Options,
    target: &Target,
) -> Result<Lowered, CompileError> {
    let limit = target.largest_tensor();
    let [largest_weight, largest_port] =
        [shaping.largest_weight, shaping.largest_port].map(|it| it.unwrap_or(limit).min(limit));
    let mut measures = Vec::new();
    let mut in_pieces = |mut graph: Graph| {
        for round in 0.. {
            // A weight above the lower limit is no fault, so it gets one try.
            let (ports, weight) = (Ports::new(&graph, largest_port), if round == 0 { largest_weight } else { limit });
            let too_large = fuse::too_large(&graph, &ports, weight, target);
            let Some(node) = too_large.first().map(|&id| &graph[id]) else { break };
            if round == MOST_ROUNDS || graph.nodes.len() >= cut::MOST_NODES {
                let (name, ty) = (node.layer.to_string(), node.ty.clone());
                return Err(CompileError::TooLarge { name, bytes: ty.device_bytes(), ty, limit });
            }
            (graph, measures) =
                (cut::cut_into_pieces(&graph, &ports, &too_large, weight, target)?, vec![Measure::Pieces]);
        }
        Ok(graph)
    };
    // Pieces come first, since the blocks of a long sum would straddle them. Its partial sums may need more.
    let graph = in_pieces(cut::attend_in_blocks(graph)?)?;
    let graph = in_pieces(passes::prune(&passes::split_long_sums(&graph, target)?)?)?;

    let ports = Ports::new(&graph, largest_port);
    let mut kernels = fuse::fuse(&graph, &passes::choose_layouts(&graph, &ports), &ports, target)?;
    let has_halves = options.precision == Precision::F16;
    if has_halves {
        kernels.store_halves(&graph, target);
    }
    kernels.verify(target)?;
    let (kernels, lifetimes) = memory::schedule(kernels, options);
    Ok(Lowered { graph: graph.into(), kernels, lifetimes, measures, recomputed_flops: 0, has_halves })
}
