//! A plan's layers as a tree, with what each takes. A layer's figures include those of the layers within it.

mod names;
mod owners;
mod tree;

use std::collections::HashMap;

use serde::Serialize;

pub(super) use self::names::shown;
use self::owners::Owners;
use self::tree::tree;
use crate::Plan;
use crate::plan::{Role, Space, TensorId, Tenure, Timeline};

pub(super) struct Layers {
    /// In the order of the forward pass, and each before those within it.
    pub rows: Vec<Layer>,
    /// The row of each tensor, and that of each step.
    pub of_tensor: Vec<usize>,
    pub of_step: Vec<usize>,
}

/// `docs/plans.md` explains the figures.
#[derive(Default, Serialize)]
pub(super) struct Layer {
    pub name: String,
    parent: Option<usize>,
    peak_bytes: u64,
    most_bytes: u64,
    weight_bytes: u64,
    optimizer_bytes: u64,
    cache_bytes: u64,
    host_bytes: u64,
    transferred_bytes: u64,
    dispatches: u64,
    flops: u64,
    estimated_ms: f64,
}

impl Layers {
    pub fn new(plan: &Plan, timeline: &Timeline<'_>) -> Self {
        let owners = Owners::new(plan);
        let of_tensor = Vec::from_iter((0..plan.tensors.len()).map(|id| owners.of_tensor(TensorId(id))));
        let of_step = Vec::from_iter(timeline.events.iter().map(|event| owners.of_step(event)));

        let rows = tree(plan, timeline, &of_tensor, &of_step);
        let rows = Vec::from_iter(rows.into_iter().map(|(name, parent)| Layer {
            name: name.into(),
            parent,
            ..Layer::default()
        }));
        let positions = HashMap::<&str, usize>::from_iter(rows.iter().map(|row| &*row.name).zip(0..));
        let [of_tensor, of_step] = [of_tensor, of_step].map(|names| names.iter().map(|name| positions[name]).collect());
        let mut layers = Self { rows, of_tensor, of_step };
        layers.count_arena(plan, timeline);
        layers.count_parameters(plan);
        layers.count_work(plan, timeline);
        layers
    }

    /// Changes a row, and those that it lies within.
    fn add(&mut self, row: usize, mut change: impl FnMut(usize, &mut Layer)) {
        let mut next = Some(row);
        while let Some(row) = next {
            change(row, &mut self.rows[row]);
            next = self.rows[row].parent;
        }
    }

    fn count_arena(&mut self, plan: &Plan, timeline: &Timeline<'_>) {
        let ends = |it: &Tenure| [(it.steps.start, true, it.tensor), (it.steps.end, false, it.tensor)];
        let mut changes = Vec::from_iter(timeline.tenures.iter().flat_map(ends));
        changes.sort();
        let mut live = vec![0u64; self.rows.len()];
        for (_, begins, id) in changes {
            self.add(self.of_tensor[id.0], |row, layer| {
                live[row] = if begins { live[row] + plan[id].bytes.0 } else { live[row] - plan[id].bytes.0 };
                layer.most_bytes = layer.most_bytes.max(live[row]);
            });
        }
        for id in timeline.live_at(timeline.peak()) {
            self.add(self.of_tensor[id.0], |_, layer| layer.peak_bytes += plan[id].bytes.0);
        }
    }

    fn count_parameters(&mut self, plan: &Plan) {
        let next_values = plan.next_values();
        for id in (0..plan.tensors.len()).map(TensorId).filter(|id| !next_values.contains(id)) {
            self.add(self.of_tensor[id.0], |_, layer| match (plan.space_of(id), plan[id].role) {
                (Space::Arena | Space::Host, _) => {}
                (Space::Streamed | Space::HostState, _) => layer.host_bytes += plan[id].bytes.0,
                (_, Role::Optimizer) => layer.optimizer_bytes += plan[id].bytes.0,
                (_, Role::Cache) => layer.cache_bytes += plan[id].bytes.0,
                _ => layer.weight_bytes += plan[id].bytes.0,
            });
        }
    }

    fn count_work(&mut self, plan: &Plan, timeline: &Timeline<'_>) {
        let add = |sum: &mut u64, each: u64, times: u64| *sum = sum.saturating_add(each.saturating_mul(times));
        for (step, event) in timeline.events.iter().enumerate() {
            self.add(self.of_step[step], |_, layer| {
                layer.estimated_ms += 1e3 * event.seconds;
                if let Some((dispatch, times)) = event.dispatch {
                    add(&mut layer.dispatches, dispatch.launch_count(), times);
                    add(&mut layer.flops, dispatch.flops, times);
                }
                if let Some((transfer, times)) = event.transfer {
                    add(&mut layer.transferred_bytes, plan.bytes_copied_by(transfer).0, times);
                }
            });
        }
    }
}
