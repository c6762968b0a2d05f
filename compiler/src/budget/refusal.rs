//! Says why a budget cannot be met, and what would help.

use std::fmt;

use super::Fitted;
use crate::cut::Chunking;
use crate::ir::Op;
use crate::plan::{self, Space};
use crate::{Bytes, CompileError, Graph, Plan, Target};

#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub struct OverBudget {
    pub budget: Bytes,
    /// The smallest plan that was found. A budget of its total is met.
    pub smallest: Plan,
    /// The layer that needs all rows, and how many there are.
    coupling: Option<(String, usize)>,
    /// Whether that layer updates running statistics, as a batch norm in training does.
    is_batch_norm: bool,
}

pub(super) fn refuse(graphs: &[Graph], smallest: &Fitted, budget: Bytes, target: &Target) -> CompileError {
    let mut plans = match plan::assemble(&smallest.lowered, &smallest.placement, target) {
        Ok(plans) => plans,
        Err(error) => return error,
    };
    let largest = (0..plans.len()).rev().max_by_key(|&plan| plans[plan].lower_bound).unwrap_or(0);
    let graph = &graphs[largest];
    let coupling = Chunking::new(graph).and_then(|chunking| Some((chunking.coupling?.to_string(), chunking.batch)));
    let has_state =
        |layer: &str| graph.nodes().any(|(_, node)| matches!(node.op, Op::State(_)) && *node.layer == *layer);
    let is_batch_norm = coupling.as_ref().is_some_and(|(layer, _)| has_state(layer));
    CompileError::OverBudget(Box::new(OverBudget {
        budget,
        smallest: plans.swap_remove(largest),
        coupling,
        is_batch_norm,
    }))
}

impl fmt::Display for OverBudget {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (plan, timeline) = (&self.smallest, self.smallest.timeline());
        let (total, state) = (plan.total_bytes(), plan.bytes_in(Space::State));
        writeln!(f, "cannot fit in {}; the smallest plan found needs {total}", self.budget)?;
        if let Some(peak) = timeline.events.get(timeline.peak()) {
            writeln!(f, "  its arena is fullest at `{}`, with {}", peak.name, peak.live_bytes)?;
        }
        if 4 * state.0 > total.0 {
            writeln!(f, "  the trained weights and the optimiser's state take {state}, and must stay on the device")?;
        }
        if let Some((layer, batch)) = &self.coupling {
            let verb = if self.is_batch_norm { "normalises over" } else { "needs" };
            writeln!(f, "  `{layer}` {verb} the whole batch of {batch}, so the batch cannot be chunked")?;
        }
        write!(f, "  try --budget {}", rounded_up(total))?;
        match (&self.coupling, state > self.budget) {
            (_, true) => write!(f, ", an optimiser with less state, or fewer weights in --wrt"),
            (Some(_), _) if self.is_batch_norm => write!(f, ", a smaller --batch, or --freeze-norm"),
            (Some(_), _) => write!(f, ", or a smaller --batch"),
            (None, _) => write!(f, ", or a smaller input"),
        }
    }
}

/// As a budget is written, and within 1% above.
fn rounded_up(bytes: Bytes) -> String {
    let units = [("GiB", 1 << 30), ("MiB", 1 << 20), ("KiB", 1 << 10)];
    let (name, size) = units.into_iter().find(|&(_, size)| bytes.0 >= 100 * size).unwrap_or(("B", 1));
    format!("{}{name}", bytes.0.div_ceil(size))
}
