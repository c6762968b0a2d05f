//! Gives every tensor of every plan a buffer and an offset. The plans never run at once, so each has the whole arena.

use std::collections::HashMap;

use super::pack::{pack_toward, peak, within_one_buffer};
use crate::fuse::{Home, Recipe, TensorId};
use crate::ir::ValueNumbers;
use crate::lower::Lowered;
use crate::plan::{Buffer, Location, Port, Space, Span, Staging};
use crate::{Bytes, Target};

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
#[derive(Clone)]
pub(crate) struct Resident {
    pub plan: usize,
    pub tensor: TensorId,
    pub recipe: Recipe,
}

/// Packing stops once the arena is within `enough`.
pub(crate) fn place(lowered: &[Lowered], enough: Option<Bytes>, largest_slot: Bytes, target: &Target) -> Placement {
    let alignment = target.offset_alignment.0.max(16);
    let aligned = |bytes: Bytes| bytes.0.next_multiple_of(alignment);
    let blocks = |it: &Lowered| it.lifetimes.blocks.iter().map(|&(_, span, bytes)| (span, aligned(bytes))).collect();
    let (blocks, largest_buffer) =
        (Vec::from_iter(lowered.iter().map(blocks)), target.max_buffer.0 / alignment * alignment);
    let arena_buffer = arena_buffer_size(&blocks, largest_buffer);
    let buffer_size = |space: Space| match space {
        Space::Arena => arena_buffer,
        Space::Weights | Space::State => largest_buffer,
        Space::Streamed | Space::Host => u64::MAX / 2,
    };

    let mut addresses: Vec<(Space, usize, TensorId, u64)> = Vec::new();
    let (mut residents, mut ends, mut placed, mut values) =
        (Vec::new(), [0; 3], HashMap::new(), ValueNumbers::default());
    for (plan, Lowered { graph, kernels, lifetimes, .. }) in lowered.iter().enumerate() {
        let packed = lifetimes.blocks.iter().zip(pack_toward(&blocks[plan], arena_buffer, enough.map(|it| it.0)));
        addresses.extend(packed.map(|(block, address)| (Space::Arena, plan, block.0, address)));

        let (numbers, mut ports_end) = (values.of(graph), 0);
        for (id, tensor) in kernels.tensors() {
            let (space, end, recipe) = match &tensor.home {
                Home::Weights(recipe) => (Space::Weights, &mut ends[0], recipe),
                Home::State(recipe) => (Space::State, &mut ends[1], recipe),
                Home::Streamed(recipe) => (Space::Streamed, &mut ends[2], recipe),
                Home::Host => {
                    addresses.push((Space::Host, plan, id, ports_end));
                    ports_end += aligned(tensor.bytes());
                    continue;
                }
                Home::Arena | Home::Replacing(_) => continue,
            };
            let address = placed.entry((numbers[recipe.node.0], &recipe.form, tensor.is_half)).or_insert_with(|| {
                residents.push(Resident { plan, tensor: id, recipe: recipe.clone() });
                let address = within_one_buffer(*end, aligned(tensor.bytes()), buffer_size(space));
                *end = address + aligned(tensor.bytes());
                address
            });
            addresses.push((space, plan, id, *address));
        }
    }

    let mut buffers: Vec<Buffer> = Vec::new();
    let mut owned = Vec::from_iter(lowered.iter().map(|it| vec![Location::default(); it.kernels.tensors.len()]));
    for space in [Space::Arena, Space::Weights, Space::State, Space::Streamed, Space::Host] {
        let (first_buffer, buffer_size) = (buffers.len(), buffer_size(space));
        for &(_, plan, id, address) in addresses.iter().filter(|entry| entry.0 == space) {
            let (buffer, offset) = (first_buffer + (address / buffer_size) as usize, Bytes(address % buffer_size));
            buffers.resize(buffers.len().max(buffer + 1), Buffer { space, bytes: Bytes(0) });
            buffers[buffer].bytes = buffers[buffer].bytes.max(offset + lowered[plan].kernels.tensors[id.0].bytes());
            owned[plan][id.0] = Location { buffer, offset };
        }
    }
    let of_owners = |(it, owned): (&Lowered, Vec<_>)| it.lifetimes.owners.iter().map(|owner| owned[owner.0]).collect();
    let staging = staging(lowered, &buffers, largest_slot, target);
    Placement { buffers, locations: lowered.iter().zip(owned).map(of_owners).collect(), residents, staging }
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

/// Slots as large as the largest transfer, up to a limit. The state is downloaded for checkpoints.
fn staging(lowered: &[Lowered], buffers: &[Buffer], largest_slot: Bytes, target: &Target) -> Staging {
    let resident = |space| buffers.iter().filter(|it| it.space == space).map(|it| it.bytes.0).sum::<u64>();
    let mut down = resident(Space::State);
    let mut up = down + resident(Space::Weights) + resident(Space::Streamed);
    for Lowered { kernels, .. } in lowered {
        let bytes_of = |ports: &[Port]| ports.iter().map(|port| kernels.tensors[port.tensor.0].bytes().0).sum::<u64>();
        up = up.max(bytes_of(&kernels.inputs));
        down = down.max(bytes_of(&kernels.outputs) + bytes_of(&kernels.requirements));
    }
    let slot = |bytes: u64| Bytes(bytes.max(16)).min(largest_slot);
    let flags = |it: &Lowered| it.kernels.kernels.iter().filter(|kernel| it.kernels.may_overflow(kernel)).count();
    // A plan that is added later may store halves where the first stores none.
    let count = lowered.iter().map(|it| flags(it).max(usize::from(it.has_halves))).max().unwrap_or(0) as u64;
    let overflow_flags = Bytes(count * target.offset_alignment.0.max(4)).min(Staging::LARGEST_SLOT);
    Staging { upload_slot: slot(up), download_slot: slot(down + overflow_flags.0), overflow_flags }
}
