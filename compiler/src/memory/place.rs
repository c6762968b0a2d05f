//! Gives every tensor of every plan a buffer and an offset. The plans never run at once, so each has the whole arena.

use std::collections::HashMap;

use serde::{Deserialize, Serialize};
use tenure_core::plan::{Buffer, Location, Port, Role, Space, Span, Staging, TensorId};
use tenure_core::{Bytes, Target};
use tenure_graph::ir::ValueNumbers;

use super::pack::{pack_toward, peak, within_one_buffer};
use crate::Options;
use crate::kernel::{Derivation, Home};
use crate::memory::Schedule;

pub(crate) struct Placement {
    pub buffers: Vec<Buffer>,
    /// For each plan, for each tensor.
    pub locations: Vec<Vec<Location>>,
    pub residents: Vec<Resident>,
    pub staging: Staging,
}

impl Placement {
    /// All the device memory.
    pub fn total(&self) -> Bytes {
        let on_device = self.buffers.iter().filter(|buffer| buffer.space.is_on_device());
        Bytes(on_device.map(|buffer| buffer.bytes.0).sum()) + self.staging.bytes()
    }
}

/// A tensor that is loaded once, named by the first plan that reads it.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Resident {
    pub plan: usize,
    pub tensor: TensorId,
    pub derivation: Derivation,
}

/// A tensor's place in its space, as if that were one long buffer.
struct Spot {
    space: Space,
    plan: usize,
    tensor: TensorId,
    offset: u64,
}

/// How the spaces are divided.
struct Grid {
    alignment: u64,
    arena_buffer: u64,
    largest_buffer: u64,
}

impl Grid {
    fn aligned(&self, bytes: Bytes) -> u64 {
        bytes.0.next_multiple_of(self.alignment)
    }

    fn buffer_size(&self, space: Space) -> u64 {
        match space {
            Space::Arena => self.arena_buffer,
            Space::Weights | Space::State => self.largest_buffer,
            Space::Streamed | Space::HostState | Space::Host => u64::MAX / 2,
        }
    }
}

/// Packing stops once the arena is within `enough`.
pub(crate) fn place(
    schedules: &[Schedule],
    enough: Option<Bytes>,
    largest_slot: Bytes,
    options: &Options,
    target: &Target,
) -> Placement {
    let alignment = target.offset_alignment.0.max(16);
    let largest_buffer = target.max_buffer.0 / alignment * alignment;
    let blocks = Vec::from_iter(schedules.iter().map(|schedule| aligned_blocks(schedule, alignment)));
    let grid = Grid { alignment, arena_buffer: arena_buffer_size(&blocks, largest_buffer), largest_buffer };

    let (mut addresses, residents) = resident_addresses(schedules, &grid);
    for (plan, (schedule, blocks)) in schedules.iter().zip(&blocks).enumerate() {
        let offsets = pack_toward(blocks, grid.arena_buffer, enough.map(|bytes| bytes.0));
        let owners = schedule.lifetimes.blocks.iter().map(|&(owner, ..)| owner);
        addresses.extend(owners.zip(offsets).map(|(tensor, offset)| Spot {
            space: Space::Arena,
            plan,
            tensor,
            offset,
        }));
        addresses.extend(host_addresses(plan, schedule, &grid));
    }
    let (buffers, locations) = in_buffers(schedules, &addresses, &grid);
    let staging = staging(schedules, &buffers, largest_slot, options, target);
    Placement { buffers, locations, residents, staging }
}

fn aligned_blocks(schedule: &Schedule, alignment: u64) -> Vec<(Span, u64)> {
    schedule.lifetimes.blocks.iter().map(|&(_, span, bytes)| (span, bytes.0.next_multiple_of(alignment))).collect()
}

/// One after another. The same value, stored in the same way, has one address in all plans.
fn resident_addresses(schedules: &[Schedule], grid: &Grid) -> (Vec<Spot>, Vec<Resident>) {
    let (mut addresses, mut residents) = (Vec::new(), Vec::new());
    let (mut ends, mut placed, mut values) = (HashMap::new(), HashMap::new(), ValueNumbers::default());
    for (plan, Schedule { graph, kernels, .. }) in schedules.iter().enumerate() {
        let numbers = values.of(graph);
        for (tensor, stored) in kernels.tensors() {
            let (space, derivation) = match &stored.home {
                Home::Weights(derivation) => (Space::Weights, derivation),
                Home::State(derivation) => (Space::State, derivation),
                Home::Streamed(derivation) => (Space::Streamed, derivation),
                Home::HostState(derivation) => (Space::HostState, derivation),
                Home::Arena | Home::Replacing(_) | Home::Host | Home::Spilled => continue,
            };
            let offset = *placed
                .entry((numbers[derivation.node.0], &derivation.arrangement, stored.encoding))
                .or_insert_with(|| {
                    residents.push(Resident { plan, tensor, derivation: derivation.clone() });
                    let (end, bytes) = (ends.entry(space).or_insert(0), grid.aligned(stored.bytes()));
                    let offset = within_one_buffer(*end, bytes, grid.buffer_size(space));
                    *end = offset + bytes;
                    offset
                });
            addresses.push(Spot { space, plan, tensor, offset });
        }
    }
    (addresses, residents)
}

/// The inputs and outputs that stay on the host, one after another, and then the tensors that wait there in turn.
fn host_addresses(plan: usize, schedule: &Schedule, grid: &Grid) -> Vec<Spot> {
    let (mut addresses, mut offset) = (Vec::new(), 0);
    for (tensor, stored) in schedule.kernels.tensors().filter(|(_, stored)| matches!(stored.home, Home::Host)) {
        addresses.push(Spot { space: Space::Host, plan, tensor, offset });
        offset += grid.aligned(stored.bytes());
    }
    let spilled = Vec::from_iter(schedule.kernels.tensors().filter(|(_, stored)| matches!(stored.home, Home::Spilled)));
    let blocks = spilled.iter().map(|(id, stored)| (schedule.lifetimes.spans[id.0], grid.aligned(stored.bytes())));
    let offsets = pack_toward(&Vec::from_iter(blocks), grid.buffer_size(Space::Host), Some(u64::MAX));
    let spot =
        |(&(tensor, _), more): (&(TensorId, _), u64)| Spot { space: Space::Host, plan, tensor, offset: offset + more };
    addresses.extend(spilled.iter().zip(offsets).map(spot));
    addresses
}

/// The buffers, each as long as its tensors need, and each plan's locations. A tensor lies where its owner does.
fn in_buffers(schedules: &[Schedule], addresses: &[Spot], grid: &Grid) -> (Vec<Buffer>, Vec<Vec<Location>>) {
    let mut buffers: Vec<Buffer> = Vec::new();
    let mut owned = Vec::from_iter(schedules.iter().map(|it| vec![Location::default(); it.kernels.tensors.len()]));
    for space in [Space::Arena, Space::Weights, Space::State, Space::Streamed, Space::HostState, Space::Host] {
        let (first_buffer, size) = (buffers.len(), grid.buffer_size(space));
        for &Spot { plan, tensor, offset, .. } in addresses.iter().filter(|address| address.space == space) {
            let (buffer, offset) = (first_buffer + (offset / size) as usize, Bytes(offset % size));
            buffers.resize(buffers.len().max(buffer + 1), Buffer { space, bytes: Bytes(0) });
            buffers[buffer].bytes =
                buffers[buffer].bytes.max(offset + schedules[plan].kernels.tensors[tensor.0].bytes());
            owned[plan][tensor.0] = Location { buffer, offset };
        }
    }
    let of_owners = |(it, owned): (&Schedule, Vec<_>)| it.lifetimes.owners.iter().map(|owner| owned[owner.0]).collect();
    (buffers, schedules.iter().zip(owned).map(of_owners).collect())
}

/// The target's limit or, where a quick packing says that it wastes less, a multiple of the largest block. No block
/// straddles two buffers, so the end of each would often stay empty.
fn arena_buffer_size(blocks: &[Vec<(Span, u64)>], limit: u64) -> u64 {
    let height = |size: u64| {
        let ends = |blocks: &Vec<(Span, u64)>| {
            pack_toward(blocks, size, Some(u64::MAX))
                .into_iter()
                .zip(blocks)
                .map(|(offset, block)| offset + block.1)
                .max()
        };
        blocks.iter().filter_map(ends).max()
    };
    let largest = blocks.iter().flatten().map(|block| block.1).max().unwrap_or(limit);
    let is_one_enough = blocks.iter().all(|blocks| peak(blocks.iter().copied()) <= limit / 2);
    [limit, limit / largest * largest]
        .into_iter()
        .min_by_key(|&size| if is_one_enough { None } else { height(size) })
        .unwrap_or(limit)
}

/// Slots as large as the largest transfer, up to a limit. All state but caches is downloaded for checkpoints.
fn staging(
    schedules: &[Schedule],
    buffers: &[Buffer],
    largest_slot: Bytes,
    options: &Options,
    target: &Target,
) -> Staging {
    let resident = |space| buffers.iter().filter(|it| it.space == space).map(|it| it.bytes.0).sum::<u64>();
    let caches =
        schedules[0].kernels.tensors.iter().filter(|it| it.role == Role::Cache && matches!(it.home, Home::State(_)));
    let caches: u64 = caches.map(|it| it.bytes().0).sum();
    let mut down = (resident(Space::State) + resident(Space::HostState)).saturating_sub(caches);
    let mut up = down + resident(Space::Weights) + resident(Space::Streamed);
    for Schedule { kernels, .. } in schedules {
        let bytes_of = |ports: &[Port]| ports.iter().map(|port| kernels.tensors[port.tensor.0].bytes().0).sum::<u64>();
        let spilled = kernels.tensors.iter().filter(|it| matches!(it.home, Home::Spilled)).map(|it| it.bytes().0).max();
        up = up.max(bytes_of(&kernels.inputs)).max(spilled.unwrap_or(0));
        down = down.max(bytes_of(&kernels.outputs) + bytes_of(&kernels.requirements)).max(spilled.unwrap_or(0));
    }
    let slot = |bytes: u64| Bytes(bytes.max(16)).min(largest_slot);
    let flags = |it: &Schedule| it.kernels.kernels.iter().filter(|kernel| it.kernels.may_overflow(kernel)).count();
    // A plan that is added later may store halves where the first stores none.
    let least = usize::from(options.precision.narrow_encoding().is_some());
    let count = schedules.iter().map(flags).fold(least, usize::max) as u64;
    let overflow_flags = Bytes(count * target.offset_alignment.0.max(4)).min(Staging::LARGEST_SLOT);
    Staging { upload_slot: slot(up), download_slot: slot(down + overflow_flags.0), overflow_flags, dims: Staging::DIMS }
}
