//! Gives every tensor a buffer and an offset.

use super::liveness::Lifetimes;
use super::pack::{pack, within_one_buffer};
use crate::fuse::{Home, Kernels, TensorId};
use crate::plan::{Buffer, Location, Space};
use crate::{Bytes, Target};

pub(crate) struct Placement {
    pub buffers: Vec<Buffer>,
    /// For each tensor.
    pub locations: Vec<Location>,
}

pub(crate) fn place(kernels: &Kernels, lifetimes: &Lifetimes, target: &Target) -> Placement {
    let alignment = target.offset_alignment.0.max(16);
    let buffer_size = target.max_buffer.0 / alignment * alignment;
    let aligned = |bytes: Bytes| bytes.0.next_multiple_of(alignment);

    let in_a_row = |belongs: fn(&Home) -> bool| {
        let mut end = 0;
        let members = kernels.tensors().filter(|(_, tensor)| belongs(&tensor.home));
        Vec::from_iter(members.map(|(id, tensor)| {
            let address = within_one_buffer(end, aligned(tensor.bytes()), buffer_size);
            end = address + aligned(tensor.bytes());
            (id, address)
        }))
    };
    let blocks: Vec<_> = lifetimes.blocks.iter().map(|&(_, span, bytes)| (span, aligned(bytes))).collect();
    let spaces: [(Space, Vec<(TensorId, u64)>); 3] = [
        (Space::Arena, lifetimes.blocks.iter().map(|block| block.0).zip(pack(&blocks, buffer_size)).collect()),
        (Space::Weights, in_a_row(|home| matches!(home, Home::Weights(_)))),
        (Space::State, in_a_row(|home| matches!(home, Home::State(_)))),
    ];

    let mut buffers: Vec<Buffer> = Vec::new();
    let mut owned = vec![Location::default(); kernels.tensors.len()];
    for (space, addresses) in spaces {
        let first_buffer = buffers.len();
        for (id, address) in addresses {
            let (buffer, offset) = (first_buffer + (address / buffer_size) as usize, Bytes(address % buffer_size));
            buffers.resize(buffers.len().max(buffer + 1), Buffer { space, bytes: Bytes(0) });
            buffers[buffer].bytes = buffers[buffer].bytes.max(offset + kernels.tensors[id.0].bytes());
            owned[id.0] = Location { buffer, offset };
        }
    }
    Placement { buffers, locations: lifetimes.owners.iter().map(|owner| owned[owner.0]).collect() }
}
