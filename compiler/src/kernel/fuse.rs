//! Turns the jobs into kernels, each with the product or reduction that it alone reads.

use std::collections::{HashMap, HashSet};

use tenure_core::limits::MAX_ELEMENTS;
use tenure_core::plan::Role;
use tenure_core::{Bytes, Target};
use tenure_graph::ir::{Graph, Node, NodeId, Op};

use super::element::Lowering;
use super::fused::{Kernel, Kernels};
use super::job::{Job, jobs};
use super::layout::Layout;
use super::partition::Partition;
use super::ports::Ports;
use super::product::packed_bytes;
use super::registry::Registry;
use super::{commit, lower};
use crate::CompileError;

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
        kernels.extend(kernels_of(job, anchor, &mut registry, &partition, target)?);
    }
    kernels.extend(transfers.map(|it| it.1));
    commit::make_safe(&mut kernels, &mut registry);
    mark_saved(&kernels, &mut registry);
    let (outputs, requirements) = (ports.outputs(&mut registry), Ports::requirements(&mut registry));
    Ok(Kernels { tensors: registry.tensors, kernels, regions: graph.regions.clone(), inputs, outputs, requirements })
}

/// One kernel with the job as the anchor's epilogue or, where the two do not fit into one, a kernel for each.
fn kernels_of(
    job: &Job,
    anchor: Option<NodeId>,
    registry: &mut Registry<'_>,
    partition: &Partition,
    target: &Target,
) -> Result<Vec<Kernel>, CompileError> {
    let graph = registry.graph;
    let mut lower = |job: &Job, anchor| Lowering::new(registry, partition, target).kernel(job, anchor);
    let mut kernels = Vec::new();
    if let Some(anchor) = anchor {
        if let Some(fused) = lower(job, Some(anchor))? {
            return Ok(vec![fused]);
        }
        kernels.extend(lower(&Job::own(graph, anchor), Some(anchor))?);
    }
    let is_own_anchor = job.defines_value() && graph[job.value].op.is_anchor();
    let own = lower(job, is_own_anchor.then_some(job.value))?;
    kernels.push(own.ok_or_else(|| CompileError::Internal(format!("no kernel for {}", job.value)))?);
    Ok(kernels)
}

/// Gives the activations that backward reads their role.
fn mark_saved(kernels: &[Kernel], registry: &mut Registry<'_>) {
    for read in kernels.iter().filter(|kernel| kernel.is_backward).flat_map(Kernel::reads) {
        let tensor = &mut registry.tensors[read.0];
        if tensor.role == Role::Activation {
            tensor.role = Role::Saved;
        }
    }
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
