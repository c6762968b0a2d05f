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
use super::lower::Method;
use super::partition::Partition;
use super::ports::Ports;
use super::product::packed_bytes;
use super::registry::Registry;
use super::speedups::Speedups;
use super::{column_sums, commit, lower, tiling};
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

pub(crate) fn fuse(
    graph: &Graph,
    layouts: &[Layout],
    ports: &Ports,
    speedups: &Speedups,
    target: &Target,
) -> Result<Kernels, CompileError> {
    let partition = Partition::new(graph, ports, target);
    let mut registry = Registry::new(graph, layouts);
    registry.committed = commit::computed_in_place(graph, layouts, &partition, ports);
    let jobs = jobs(graph, &partition, ports, &registry.committed);
    let anchors = anchors_to_absorb(graph, &partition, ports, &jobs);
    let absorbed: HashSet<_> = anchors.iter().flatten().collect();
    let mut sums = sums_by_source(graph, &partition);
    sums.values_mut().for_each(|sums| sums.retain(|id| !absorbed.contains(id) && !ports.is_handed_over[id.0]));

    let inputs = ports.inputs(&mut registry);
    let (mut kernels, mut transfers) = (Vec::new(), ports.transfers(&mut registry).into_iter().peekable());
    let mut fusion = Fusion { registry, partition: &partition, sums, speedups, target };
    for (job, &anchor) in jobs.iter().zip(&anchors) {
        kernels.extend(std::iter::from_fn(|| transfers.next_if(|it| it.0 < job.place).map(|it| it.1)));
        let is_done_elsewhere = absorbed.contains(&job.value) || fusion.registry.stacked.contains_key(&job.value);
        if !(job.defines_value() && is_done_elsewhere) {
            kernels.extend(fusion.kernels_of(job, anchor)?);
        }
    }
    let mut registry = fusion.registry;
    kernels.extend(transfers.map(|it| it.1));
    commit::make_safe(&mut kernels, &mut registry);
    mark_saved(&kernels, &mut registry);
    let (outputs, requirements) = (ports.outputs(&mut registry), Ports::requirements(&mut registry));
    Ok(Kernels { tensors: registry.tensors, kernels, regions: graph.regions.clone(), inputs, outputs, requirements })
}

struct Fusion<'a> {
    registry: Registry<'a>,
    partition: &'a Partition,
    /// For each stored value, the reductions that read it and have a job of their own.
    sums: HashMap<NodeId, Vec<NodeId>>,
    speedups: &'a Speedups,
    target: &'a Target,
}

impl<'a> Fusion<'a> {
    fn lowering(&mut self) -> Lowering<'_, 'a> {
        Lowering::new(&mut self.registry, self.partition, self.target)
    }

    /// With the job as the anchor's epilogue or, where the two do not fit into one, as a kernel of its own.
    fn kernels_of(&mut self, job: &Job, absorbed: Option<NodeId>) -> Result<Vec<Kernel>, CompileError> {
        let graph = self.registry.graph;
        let own_anchor = (job.defines_value() && graph[job.value].op.is_anchor()).then_some(job.value);
        let anchor = absorbed.or(own_anchor);
        let sums = anchor.map(|anchor| self.column_sums(job, anchor)).unwrap_or_default();
        let (mut kernels, method) = match anchor {
            Some(anchor) => self.preparation(anchor, &sums)?,
            None => (Vec::new(), Method::Direct(&[])),
        };
        if let Some(fused) = self.lowering().kernel(job, anchor, method)? {
            kernels.push(fused);
            return Ok(kernels);
        }
        let missing = || CompileError::Internal(format!("no kernel for {}", job.value));
        let (anchor, plain) = (absorbed.ok_or_else(missing)?, Method::Direct(&[]));
        let method = if kernels.is_empty() { plain } else { method };
        kernels.push(self.lowering().kernel(&Job::own(graph, anchor), Some(anchor), method)?.ok_or_else(missing)?);
        kernels.push(self.lowering().kernel(job, None, plain)?.ok_or_else(missing)?);
        Ok(kernels)
    }

    /// The kernels that must run before the one that gives the anchor's elements, and how that one goes on.
    fn preparation<'s>(
        &mut self,
        anchor: NodeId,
        sums: &'s [NodeId],
    ) -> Result<(Vec<Kernel>, Method<'s>), CompileError> {
        let (graph, target) = (self.registry.graph, self.target);
        if self.speedups.winograd.computes(graph, anchor, target) {
            let inputs = self.lowering().winograd_inputs(anchor)?;
            let products = self.lowering().winograd_products(anchor, inputs.output)?;
            let method = Method::Winograd(products.output);
            return Ok((vec![inputs, products], method));
        }
        let shape = graph.product_at(anchor).filter(|_| self.partition.attention_of(anchor).is_none());
        if let Some(shape) = shape.filter(|it| self.speedups.cuts_depth && tiling::depth_parts(it, target) > 1) {
            let parts = self.lowering().product_in_parts(anchor, &shape)?;
            let method = Method::Parts(parts.output);
            return Ok((vec![parts], method));
        }
        Ok((Vec::new(), Method::Direct(sums)))
    }

    /// The sums over the anchor's tiles that read the job's value, and otherwise only each other and what is there before.
    fn column_sums(&self, job: &Job, anchor: NodeId) -> Vec<NodeId> {
        let (graph, mut found) = (self.registry.graph, Vec::new());
        let is_plain = job.defines_value() && self.partition.attention_of(anchor).is_none();
        let tiles = graph.product_at(anchor).zip(column_sums::summed_rows(graph, anchor, self.target));
        let Some((shape, rows)) = tiles.filter(|_| is_plain) else { return found };
        for &sum in self.sums.get(&job.value).into_iter().flatten() {
            let is_there = |read: NodeId| read <= job.value || graph[read].is_known || found.contains(&read);
            if column_sums::sums_tiles(graph, sum, &shape, rows)
                && graph[sum].region == job.region
                && self.partition.read_to_compute(sum).into_iter().all(is_there)
                && !self.registry.stacked.contains_key(&sum)
            {
                found.push(sum);
            }
        }
        found
    }
}

fn sums_by_source(graph: &Graph, partition: &Partition) -> HashMap<NodeId, Vec<NodeId>> {
    let mut sums = HashMap::<_, Vec<_>>::new();
    for (id, node) in graph.nodes().filter(|(id, _)| partition.is_stored[id.0] && partition.attention_of(*id).is_none())
    {
        if matches!(node.op, Op::Reduce { .. }) && !node.is_known {
            partition.read_to_compute(id).into_iter().for_each(|source| sums.entry(source).or_default().push(id));
        }
    }
    sums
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
            // A softmax's statistics must be there for whatever follows its product.
            let is_in_place =
                partition.attention_of(*id).is_some_and(|it| it.is_statistic(*id) || it.keeps_statistics_in(*id));
            graph[*id].op.is_anchor()
                && !graph[*id].is_known
                && readers[id.0] == 1
                && graph[*id].region == job.region
                && !is_in_place
        };
        let has_anchor =
            job.defines_value() && (graph[job.value].op.is_anchor() || partition.stages.contains_key(&job.value));
        let mut candidates = job.reads(partition).into_iter().rev().filter(is_free);
        candidates.find(|&anchor| !has_anchor && lower::path(graph, partition, job, anchor).is_some())
    };
    jobs.iter().map(choose).collect()
}
