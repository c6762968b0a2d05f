//! One job for each stored value: which elements to write, and where.

use std::collections::{BTreeSet, HashMap};

use tenure_graph::ir::{Graph, NodeId, Op, RegionId};

use super::partition::{Partition, kernel_region};
use super::ports::Ports;
use super::registry::Key;

/// Writes the elements of `value` into a tensor.
pub(super) struct Job {
    pub value: NodeId,
    pub destination: Key,
    /// The node whose shape and layout the destination has.
    pub like: NodeId,
    pub offset: Option<(usize, Offset)>,
    pub region: Option<RegionId>,
    /// The job runs where this node stands.
    pub place: NodeId,
}

/// Where along an axis of the destination a job's elements start.
#[derive(Clone, Copy)]
pub(super) enum Offset {
    Fixed(usize),
    /// After the earlier iterations' elements, by this counter.
    Advancing(NodeId),
    /// At the positions that this node holds. The destination is a slot, which keeps its other rows.
    Picked(NodeId),
}

impl Job {
    pub fn own(graph: &Graph, id: NodeId) -> Self {
        Self {
            value: id,
            destination: Key::Value(id),
            like: id,
            offset: None,
            region: kernel_region(graph, &graph[id]),
            place: id,
        }
    }

    /// Whether the job defines its value, and so cannot load it.
    pub fn defines_value(&self) -> bool {
        self.destination == Key::Value(self.value)
    }

    pub fn reads(&self, partition: &Partition) -> BTreeSet<NodeId> {
        if let Some((_, Offset::Picked(_))) = self.offset {
            return partition.read_to_compute(self.like);
        }
        if self.defines_value() { partition.read_to_compute(self.value) } else { partition.read_through(self.value) }
    }
}

/// In the order in which they may run. `committed` has the values that are computed straight into their slots.
pub(super) fn jobs(
    graph: &Graph,
    partition: &Partition,
    ports: &Ports,
    committed: &HashMap<NodeId, NodeId>,
) -> Vec<Job> {
    let (mut jobs, uses) = (Vec::new(), graph.use_counts());
    for (id, node) in graph.nodes().filter(|(id, node)| partition.is_stored[id.0] && !node.is_known) {
        let own = || Job::own(graph, id);
        match node.op {
            _ if ports.needs_no_kernel(graph, id) => {}
            _ if partition.attention_of(id).is_some_and(|it| it.is_statistic(id)) => {}
            Op::Concat { axis } => {
                let mut start = 0;
                for &value in &node.inputs {
                    // A part that is computed for this alone is written at once, which frees what it reads.
                    let is_early = uses[value.0] == 1
                        && graph[value].region == node.region
                        && (graph[value].op.is_anchor() || !partition.is_stored[value.0])
                        && !graph[value].is_known;
                    let place = if is_early { value } else { id };
                    jobs.push(Job { value, offset: Some((axis, Offset::Fixed(start))), place, ..own() });
                    start += graph[value].ty.shape[axis];
                }
            }
            Op::Collect { axis } => {
                jobs.push(Job {
                    value: node.inputs[1],
                    offset: Some((axis, Offset::Advancing(node.inputs[0]))),
                    ..own()
                });
            }
            Op::Update { axis } => {
                jobs.push(Job { value: node.inputs[2], offset: Some((axis, Offset::Picked(node.inputs[1]))), ..own() });
            }
            Op::Carry { .. } => jobs.push(Job { value: node.inputs[0], ..own() }),
            Op::Final => jobs.push(Job { value: node.inputs[1], ..own() }),
            _ => jobs.push(own()),
        }
    }
    jobs.sort_by_key(|job| job.place);
    let copied = graph.commits.iter().filter(|commit| committed.get(&commit.value) != Some(&commit.slot));
    jobs.extend(copied.map(|commit| Job {
        value: commit.value,
        destination: Key::Committed(commit.slot),
        place: NodeId(graph.nodes.len()),
        ..Job::own(graph, commit.slot)
    }));
    jobs
}
