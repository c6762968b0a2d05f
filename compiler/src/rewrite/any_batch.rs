//! Serves every batch of a graph whose rows are independent: a smaller one by its own plan, a larger one in parts.

use std::collections::BTreeSet;

use tenure_core::Rows;
use tenure_graph::{Graph, RowsInteract};

use crate::Options;

/// The graph for the plan at `position`, whose batch varies if every batch is asked for and possible. `rows` holds for
/// the plans before it, and then for this one too.
pub(crate) fn for_any_batch(graph: &Graph, position: usize, options: &Options, rows: &mut Rows) -> Graph {
    let refusal = || Err(RowsInteract("no other batch was asked for".into()));
    match (if options.any_batch { graph.with_any_batch() } else { refusal() }, &mut *rows) {
        (Ok((graph, names)), Rows::Independent { inputs, .. }) => {
            *inputs = Vec::from_iter(BTreeSet::from_iter(inputs.drain(..).chain(names)));
            return graph;
        }
        (Ok((graph, inputs)), Rows::Fixed { .. }) => {
            *rows = Rows::Independent { inputs, whole_only: Vec::from_iter(0..position) };
            return graph;
        }
        (Err(_), Rows::Independent { whole_only, .. }) => whole_only.push(position),
        (Err(RowsInteract(cause)), Rows::Fixed { reason }) if position == 0 => *reason = cause,
        (Err(_), Rows::Fixed { .. }) => {}
    }
    graph.clone()
}
