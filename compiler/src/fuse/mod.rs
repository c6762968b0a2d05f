//! From a graph to kernels.
//!
//! [`partition`] decides which nodes are stored, which gives one job per stored value. A job that reads a product
//! or reduction that nobody else reads absorbs it, and becomes its epilogue. [`lower`] turns each job into a kernel.

mod commit;
mod element;
mod expr;
mod halves;
mod index;
mod kernel;
mod lower;
mod partition;
mod ports;
mod print;
mod product;
mod recipe;
mod registry;
mod rows;
mod tiling;
mod verify;

use std::collections::{BTreeSet, HashMap, HashSet};

pub(crate) use expr::{Expr, ExprId};
pub(crate) use index::{Atom, Index};
pub use kernel::TensorId;
pub(crate) use kernel::{Anchor, Home, Kernel, Kernels, Store, Stored};
pub(crate) use ports::Ports;
pub(crate) use product::{flops, packed_bytes};
pub(crate) use recipe::{Form, Recipe};
pub(crate) use tiling::variants;

use self::element::Lowering;
use self::partition::{Partition, kernel_region};
use self::registry::{Key, Registry};
use crate::ir::{Graph, Node, NodeId, Op, RegionId};
use crate::limits::MAX_ELEMENTS;
use crate::passes::Layout;
use crate::plan::Role;
use crate::{Bytes, CompileError, Target};

/// Writes the elements of `value` into a tensor.
struct Job {
    value: NodeId,
    destination: Key,
    /// The node whose shape and layout the destination has.
    like: NodeId,
    offset: Option<(usize, Offset)>,
    region: Option<RegionId>,
    /// The job runs where this node stands.
    place: NodeId,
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
            place: id,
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

/// In order, the nodes that some kernel could not index or bind, or whose weights take more than `largest_weight`.
pub(crate) fn too_large(graph: &Graph, ports: &Ports, largest_weight: Bytes, target: &Target) -> Vec<NodeId> {
    let partition = Partition::new(graph, ports, target);
    let mut is_bound = ports.is_handed_over.clone();
    let jobs = jobs(graph, &partition, ports, &HashMap::new());
    jobs.iter()
        .flat_map(|job| job.reads(&partition).into_iter().chain([job.like]))
        .for_each(|id| is_bound[id.0] = true);
    let is_too_large = |&(id, node): &(NodeId, &Node)| {
        let limit = if node.is_known { largest_weight } else { target.largest_tensor() };
        is_bound[id.0] && (node.ty.device_bytes() > limit || packed_bytes(graph, id) > Some(largest_weight))
            || node.ty.elements() > MAX_ELEMENTS && !matches!(node.op, Op::Broadcast(_))
    };
    graph.nodes().filter(is_too_large).map(|(id, _)| id).collect()
}

pub(crate) fn fuse(graph: &Graph, layouts: &[Layout], ports: &Ports, target: &Target) -> Result<Kernels, CompileError> {
    let partition = Partition::new(graph, ports, target);
    let mut registry = Registry::new(graph, layouts);
    registry.committed = commit::computed_in_place(graph, layouts, &partition, ports);
    let jobs = jobs(graph, &partition, ports, &registry.committed);
    let anchors = anchors_to_absorb(graph, &partition, ports, &jobs);
    let absorbed: HashSet<_> = anchors.iter().flatten().collect();

    let inputs = ports.inputs(&mut registry);
    let (mut kernels, mut transfers) = (Vec::new(), ports.transfers(&mut registry).into_iter().peekable());
    for (job, &anchor) in jobs.iter().zip(&anchors) {
        kernels.extend(std::iter::from_fn(|| transfers.next_if(|it| it.0 < job.place).map(|it| it.1)));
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
    kernels.extend(transfers.map(|it| it.1));
    commit::make_safe(&mut kernels, &mut registry);
    for read in kernels.iter().filter(|kernel| kernel.is_backward).flat_map(Kernel::reads) {
        let role = &mut registry.tensors[read.0].role;
        *role = if *role == Role::Activation { Role::Saved } else { *role };
    }
    let (outputs, requirements) = (ports.outputs(&mut registry), Ports::requirements(&mut registry));
    Ok(Kernels { tensors: registry.tensors, kernels, regions: graph.regions.clone(), inputs, outputs, requirements })
}

fn jobs(graph: &Graph, partition: &Partition, ports: &Ports, committed: &HashMap<NodeId, NodeId>) -> Vec<Job> {
    let (mut jobs, uses) = (Vec::new(), graph.use_counts());
    for (id, node) in graph.nodes().filter(|(id, node)| partition.is_stored[id.0] && !node.is_known) {
        let own = || Job::own(graph, id);
        match node.op {
            _ if ports.needs_no_kernel(graph, id) => {}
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

/// For each job, the latest anchor that only it reads. Taking the latest leaves the earlier one to be overwritten.
fn anchors_to_absorb(graph: &Graph, partition: &Partition, ports: &Ports, jobs: &[Job]) -> Vec<Option<NodeId>> {
    let mut readers = Vec::from_iter(ports.is_handed_over.iter().map(|&is_read| usize::from(is_read)));
    jobs.iter().flat_map(|job| job.reads(partition)).for_each(|id| readers[id.0] += 1);
    let choose = |job: &Job| {
        let is_free = |id: &NodeId| {
            graph[*id].op.is_anchor() && !graph[*id].is_known && readers[id.0] == 1 && graph[*id].region == job.region
        };
        let has_anchor =
            job.defines_value() && (graph[job.value].op.is_anchor() || partition.stages.contains_key(&job.value));
        let mut candidates = job.reads(partition).into_iter().rev().filter(is_free);
        candidates.find(|&anchor| !has_anchor && lower::path(graph, partition, job, anchor).is_some())
    };
    jobs.iter().map(choose).collect()
}
