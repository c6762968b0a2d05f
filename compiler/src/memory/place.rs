//! Gives every tensor of every plan a buffer and an offset. The plans never run at once, so each has the whole arena.

use std::collections::HashMap;

use super::pack::{pack, within_one_buffer};
use crate::fuse::{Home, Recipe, TensorId};
use crate::ir::ValueNumbers;
use crate::plan::{Buffer, Location, Space};
use crate::program::Lowered;
use crate::{Bytes, Target};

pub(crate) struct Placement {
    pub buffers: Vec<Buffer>,
    /// For each plan, for each tensor.
    pub locations: Vec<Vec<Location>>,
    pub residents: Vec<Resident>,
}

/// A tensor that is loaded once, named by the first plan that reads it.
pub(crate) struct Resident {
    pub plan: usize,
    pub tensor: TensorId,
    pub recipe: Recipe,
}

pub(crate) fn place(lowered: &[Lowered], target: &Target) -> Placement {
    let alignment = target.offset_alignment.0.max(16);
    let buffer_size = target.max_buffer.0 / alignment * alignment;
    let aligned = |bytes: Bytes| bytes.0.next_multiple_of(alignment);

    let mut addresses: Vec<(Space, usize, TensorId, u64)> = Vec::new();
    let (mut residents, mut ends, mut placed, mut values) =
        (Vec::new(), [0, 0], HashMap::new(), ValueNumbers::default());
    for (plan, Lowered { graph, kernels, lifetimes, .. }) in lowered.iter().enumerate() {
        let blocks: Vec<_> = lifetimes.blocks.iter().map(|&(_, span, bytes)| (span, aligned(bytes))).collect();
        let packed = lifetimes.blocks.iter().zip(pack(&blocks, buffer_size));
        addresses.extend(packed.map(|(block, address)| (Space::Arena, plan, block.0, address)));

        let numbers = values.of(graph);
        for (id, tensor) in kernels.tensors() {
            let (space, end, recipe) = match &tensor.home {
                Home::Weights(recipe) => (Space::Weights, &mut ends[0], recipe),
                Home::State(recipe) => (Space::State, &mut ends[1], recipe),
                Home::Arena | Home::Replacing(_) => continue,
            };
            let address = placed.entry((numbers[recipe.node.0], &recipe.form)).or_insert_with(|| {
                residents.push(Resident { plan, tensor: id, recipe: recipe.clone() });
                let address = within_one_buffer(*end, aligned(tensor.bytes()), buffer_size);
                *end = address + aligned(tensor.bytes());
                address
            });
            addresses.push((space, plan, id, *address));
        }
    }

    let mut buffers: Vec<Buffer> = Vec::new();
    let mut owned = Vec::from_iter(lowered.iter().map(|it| vec![Location::default(); it.kernels.tensors.len()]));
    for space in [Space::Arena, Space::Weights, Space::State] {
        let first_buffer = buffers.len();
        for &(_, plan, id, address) in addresses.iter().filter(|entry| entry.0 == space) {
            let (buffer, offset) = (first_buffer + (address / buffer_size) as usize, Bytes(address % buffer_size));
            buffers.resize(buffers.len().max(buffer + 1), Buffer { space, bytes: Bytes(0) });
            buffers[buffer].bytes = buffers[buffer].bytes.max(offset + lowered[plan].kernels.tensors[id.0].bytes());
            owned[plan][id.0] = Location { buffer, offset };
        }
    }
    let of_owners = |(it, owned): (&Lowered, Vec<_>)| it.lifetimes.owners.iter().map(|owner| owned[owner.0]).collect();
    Placement { buffers, locations: lowered.iter().zip(owned).map(of_owners).collect(), residents }
}
