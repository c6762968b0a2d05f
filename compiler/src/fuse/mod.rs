//! From a graph to kernels.
//!
//! [`partition`] decides which nodes are stored, which gives one job per stored value. A job that reads a product
//! or reduction that nobody else reads absorbs it, and becomes its epilogue. [`lower`] turns each job into a kernel.

mod commit;
mod element;
mod expr;
mod index;
mod kernel;
mod lower;
mod partition;
mod print;
mod product;
mod recipe;
mod registry;
mod tiling;
mod verify;

use std::collections::{BTreeSet, HashMap, HashSet};

pub(crate) use expr::{Expr, ExprId};
pub(crate) use index::{Atom, Index};
pub use kernel::TensorId;
pub(crate) use kernel::{Anchor, Home, Kernel, Kernels, Store};
pub(crate) use recipe::{Form, Recipe};
pub(crate) use tiling::WIDEST_PANEL;

use self::element::Lowering;
use self::partition::{Partition, kernel_region};
use self::registry::{Key, Registry};
use crate::ir::{Graph, Named, NodeId, Op, RegionId};
use crate::passes::Layout;
use crate::plan::{Port, Role};
use crate::{CompileError, Target};

/// Writes the elements of `value` into a tensor.
struct Job {
    value: NodeId,
    destination: Key,
    /// The node whose shape and layout the destination has.
    like: NodeId,
    offset: Option<(usize, Offset)>,
    region: Option<RegionId>,
}

/// Where along an axis of the destination a job's elements start.
#[derive(Clone, Copy)]
enum Offset {
    Fixed(usize),
    /// After the earlier iterations' elements, by this counter.
    Advancing(NodeId),
}

impl Job {
    fn own(graph: &Graph, id: NodeId) -> Self {
        Self {
            value: id,
            destination: Key::Value(id),
            like: id,
            offset: None,
            region: kernel_region(graph, &graph[id]),
        }
    }

    /// Whether the job defines its value, and so cannot load it.
    fn defines_value(&self) -> bool {
        self.destination == Key::Value(self.value)
    }

    fn reads(&self, partition: &Partition) -> BTreeSet<NodeId> {
        if self.defines_value() { partition.read_to_compute(self.value) } else { partition.read_through(self.value) }
    }
}

pub(crate) fn fuse(graph: &Graph, layouts: &[Layout], target: &Target) -> Result<Kernels, CompileError> {
    let partition = Partition::new(graph, target);
    let mut registry = Registry::new(graph, layouts);
    registry.committed = commit::computed_in_place(graph, layouts, &partition);
    let jobs = jobs(graph, &partition, &registry.committed);
    let anchors = anchors_to_absorb(graph, &partition, &jobs);
    let absorbed: HashSet<_> = anchors.iter().flatten().collect();

    let inputs = graph.inputs.iter().map(|input| port(&mut registry, input)).collect();
    let mut kernels = Vec::new();
    for (job, &anchor) in jobs.iter().zip(&anchors) {
        if job.defines_value() && absorbed.contains(&job.value) {
            continue;
        }
        let mut lower = |job: &Job, anchor| Lowering::new(&mut registry, &partition, target).kernel(job, anchor);
        let kernel = match anchor.map(|anchor| lower(job, Some(anchor))).transpose()?.flatten() {
            Some(fused) => Some(fused),
            None => {
                if let Some(anchor) = anchor {
                    kernels.extend(lower(&Job::own(graph, anchor), Some(anchor))?);
                }
                lower(job, Some(job.value).filter(|&id| job.defines_value() && graph[id].op.is_anchor()))?
            }
        };
        kernels.push(kernel.ok_or_else(|| CompileError::Internal(format!("no kernel for {}", job.value)))?);
    }
    commit::make_safe(&mut kernels, &mut registry);
    for read in kernels.iter().filter(|kernel| kernel.is_backward).flat_map(Kernel::reads) {
        let role = &mut registry.tensors[read.0].role;
        *role = if *role == Role::Activation { Role::Saved } else { *role };
    }
    let outputs = graph.outputs.iter().map(|output| port(&mut registry, output)).collect();
    let requirements = graph.requirements.iter().map(|requirement| port(&mut registry, requirement)).collect();
    Ok(Kernels { tensors: registry.tensors, kernels, regions: graph.regions.clone(), inputs, outputs, requirements })
}

fn port(registry: &mut Registry<'_>, named: &Named) -> Port {
    Port { name: named.name.clone(), tensor: registry.tensor(Key::Value(named.node)) }
}

fn jobs(graph: &Graph, partition: &Partition, committed: &HashMap<NodeId, NodeId>) -> Vec<Job> {
    let mut jobs = Vec::new();
    for (id, node) in graph.nodes().filter(|(id, node)| partition.is_stored[id.0] && !node.is_known) {
        let own = || Job::own(graph, id);
        match node.op {
            Op::Input { .. } | Op::State(_) => {}
            Op::Concat { axis } => {
                let mut start = 0;
                for &value in &node.inputs {
                    jobs.push(Job { value, offset: Some((axis, Offset::Fixed(start))), ..own() });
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
            Op::Carry { .. } => jobs.push(Job { value: node.inputs[0], ..own() }),
            Op::Final => jobs.push(Job { value: node.inputs[1], ..own() }),
            _ => jobs.push(own()),
        }
    }
    let copied = graph.commits.iter().filter(|commit| committed.get(&commit.value) != Some(&commit.slot));
    jobs.extend(copied.map(|commit| Job {
        value: commit.value,
        destination: Key::Committed(commit.slot),
        ..Job::own(graph, commit.slot)
    }));
    jobs
}

/// For each job, the latest anchor that only it reads. Taking the latest leaves the earlier one to be overwritten.
fn anchors_to_absorb(graph: &Graph, partition: &Partition, jobs: &[Job]) -> Vec<Option<NodeId>> {
    let mut readers = vec![0; graph.nodes.len()];
    let ports = graph.outputs.iter().chain(&graph.requirements).map(|named| named.node);
    jobs.iter().flat_map(|job| job.reads(partition)).chain(ports).for_each(|id| readers[id.0] += 1);
    let choose = |job: &Job| {
        let is_free = |id: &NodeId| {
            graph[*id].op.is_anchor() && !graph[*id].is_known && readers[id.0] == 1 && graph[*id].region == job.region
        };
        let has_anchor = job.defines_value() && graph[job.value].op.is_anchor();
        let mut candidates = job.reads(partition).into_iter().rev().filter(is_free);
        candidates.find(|&anchor| !has_anchor && lower::path(graph, partition, job, anchor).is_some())
    };
    jobs.iter().map(choose).collect()
}
