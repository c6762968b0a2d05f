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
    let largest = (0..plans.len()).rev().max_by_key(|&plan| plans[plan].lower_bound).unwrap_or(0);
    let (smallest, coupling) = (plans.swap_remove(largest), coupling(&graphs[largest]));
    CompileError::OverBudget(Box::new(OverBudget { budget, smallest, coupling }))
}

fn coupling(graph: &Graph) -> Option<CoupledLayer> {
    let chunking = Chunking::new(graph)?;
    let layer = chunking.coupling?;
    let is_batch_norm = graph.nodes().any(|(_, node)| matches!(node.op, Op::State(_)) && node.layer == layer);
    Some(CoupledLayer { layer: layer.to_string(), batch: chunking.batch, is_batch_norm })
}
