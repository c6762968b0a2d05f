//! Finds out why a budget cannot be met.

use tenure_core::{Bytes, Target};
use tenure_graph::Graph;
use tenure_graph::ir::Op;

use super::goal::Fitted;
use crate::error::CoupledLayer;
use crate::rewrite::Chunking;
use crate::{CompileError, OverBudget, emit};

pub(super) fn refuse(graphs: &[Graph], smallest: &Fitted, budget: Bytes, target: &Target) -> CompileError {
    let mut plans = match emit::plans(&smallest.schedules, &smallest.placement, target) {
        Ok(plans) => plans,
        Err(error) => return error,
    };
    // Plans that offload all fill the arena, and the first is the one that was asked for.
    let most = plans.iter().map(|plan| plan.lower_bound.0).max().unwrap_or(0);
    let shown = plans.iter().position(|plan| plan.lower_bound.0 >= most - most / 8).unwrap_or(0);
    let (smallest, coupling) = (plans.swap_remove(shown), coupling(&graphs[shown]));
    CompileError::OverBudget(Box::new(OverBudget { budget, smallest, coupling }))
}

fn coupling(graph: &Graph) -> Option<CoupledLayer> {
    let chunking = Chunking::new(graph)?;
    let layer = chunking.coupling?;
    let is_batch_norm = graph.nodes().any(|(_, node)| matches!(node.op, Op::State(_)) && node.layer == layer);
    Some(CoupledLayer { layer: layer.to_string(), batch: chunking.batch, is_batch_norm })
}
