//! Gives state slots and carries their next values in their own bytes.

use std::collections::HashMap;

use tenure_core::plan::TensorId;
use tenure_graph::ir::{Commit, Graph, NodeId};
use tenure_shaders::Extent;

use super::anchor::Anchor;
use super::expr::{Expr, Exprs};
use super::fused::{Home, Kernel, Store};
use super::index::Index;
use super::layout::{Layout, may_be_computed_in};
use super::partition::Partition;
use super::ports::Ports;
use super::registry::{Key, Registry};

/// The committed values that others read too, as an update reads its new moments, with their slots. Storing such a
/// value in its slot saves a tensor and a copy.
pub(super) fn computed_in_place(
    graph: &Graph,
    layouts: &[Layout],
    partition: &Partition,
    ports: &Ports,
) -> HashMap<NodeId, NodeId> {
    let qualifies = |&&Commit { slot, value }: &&Commit| {
        may_be_computed_in(graph, value, slot)
            && partition.is_stored[value.0]
            && !graph[value].is_known
            && layouts[value.0] == layouts[slot.0]
            && !ports.is_handed_over[value.0]
    };
    graph.commits.iter().filter(qualifies).map(|commit| (commit.value, commit.slot)).collect()
}

/// A kernel may replace a variable if no later kernel reads the present value, and it reads that only in place. The
/// list is then a valid order, so the scheduler finds one. Any other writes into the arena, and a copy follows.
pub(super) fn make_safe(kernels: &mut Vec<Kernel>, registry: &mut Registry<'_>) {
    let mut readers: HashMap<TensorId, Vec<usize>> = HashMap::new();
    for (position, kernel) in kernels.iter().enumerate() {
        kernel.reads().into_iter().for_each(|read| readers.entry(read).or_default().push(position));
    }
    // For each kernel, the copies that follow it, the last first.
    let mut copies = vec![Vec::new(); kernels.len()];
    for position in (0..kernels.len()).rev() {
        let (next, region) = (kernels[position].output, kernels[position].region);
        let Home::Replacing(present) = registry.tensors[next.0].home else { continue };
        // Nothing else reads the present value of such a slot.
        if kernels[position].kept.is_some() {
            continue;
        }
        // The readers of a carry's last value, outside its region, are content with any order.
        let is_inside =
            |kernel: &Kernel| region.is_none() || registry.graph.enclosing(kernel.region).any(|it| Some(it) == region);
        let later_readers = |tensor| readers.get(&tensor).into_iter().flatten().copied().filter(|&at| at >= position);
        let followers = Vec::from_iter(later_readers(next).filter(|&at| is_inside(&kernels[at])));
        let last_reader = later_readers(present).next_back().unwrap_or(position);
        let is_simple = followers.iter().all(|&at| kernels[at].region == region);
        if is_simple && last_reader == position && kernels[position].can_overwrite(present) {
            continue;
        }
        let pending = registry.tensor(Key::Pending(next));
        registry.tensors[pending.0].region = region;
        kernels[position].output = pending;
        followers.into_iter().for_each(|at| kernels[at].redirect(next, pending));
        copies[last_reader].push(copy(&kernels[position], next, registry));
    }
    let with_copies = |(kernel, copies): (Kernel, Vec<Kernel>)| [kernel].into_iter().chain(copies.into_iter().rev());
    *kernels = kernels.drain(..).zip(copies).flat_map(with_copies).collect();
}

fn copy(source: &Kernel, output: TensorId, registry: &Registry<'_>) -> Kernel {
    let ty = &registry.tensors[output.0].ty;
    let (mut exprs, index) = (Exprs::default(), Index::variable("item", ty.elements()));
    let value = exprs.push(Expr::Load(source.output, index.clone()), ty.dtype);
    let anchor = Anchor::Map { items: Extent::all(ty.elements()) };
    let stores = vec![Store { value, index, condition: None, presence: None }];
    Kernel { layer: source.layer.clone(), exprs, stores, ..Kernel::empty(anchor, output, source.region) }
}
