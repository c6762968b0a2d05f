//! The mapped buffers that every transfer goes through. `Queue::write_buffer` would allocate memory that no plan counts.

use std::collections::HashMap;

use tenure_core::Bytes;
use tenure_core::plan::{Location, Staging};
use wgpu::{Buffer, BufferUsages, MapMode};

use crate::device::Mapping;
use crate::host::Host;
use crate::queue::Queue;
use crate::{Device, Error};

/// The device's buffers, by their numbers in the plan.
pub(crate) type Buffers = HashMap<usize, Buffer>;

/// Slots are taken in turn. The host waits only for the last use of the one that it needs, so the device meanwhile has
/// the other one's copy to do, and whatever was submitted between the two.
pub(crate) struct Ring {
    uploads: Vec<Slot>,
    downloads: Vec<Slot>,
}

struct Slot {
    buffer: Buffer,
    /// Begun right after its last use.
    mapping: Option<Mapping>,
    /// The bytes that are on their way down through it.
    awaited: usize,
}

/// A part of one transfer that lies in one slot.
struct Stretch {
    transfer: usize,
    /// Bytes from the start of the transfer, and from the start of the slot.
    start: usize,
    in_slot: usize,
    length: usize,
}

impl Ring {
    pub fn new(device: &Device, staging: Staging) -> Self {
        let slots = |bytes, usage| {
            let slot = |_| Slot { buffer: device.buffer("staging", bytes, usage), mapping: None, awaited: 0 };
            (0..Staging::SLOTS).map(slot).collect()
        };
        Self {
            uploads: slots(staging.upload_slot, BufferUsages::MAP_WRITE | BufferUsages::COPY_SRC),
            // The queue's two buffers come out of these, so that the plan counts them.
            downloads: slots(staging.download_slot - Queue::BYTES, BufferUsages::MAP_READ | BufferUsages::COPY_DST),
        }
    }

    pub async fn upload(
        &mut self,
        queue: &Queue,
        buffers: &Buffers,
        transfers: &[(Location, &[u8])],
    ) -> Result<(), Error> {
        let device = &queue.device;
        for stretches in slot_loads(transfers.iter().map(|(_, bytes)| bytes.len()), self.uploads[0].buffer.size()) {
            self.uploads.rotate_left(1);
            let Slot { buffer: slot, mapping, .. } = &mut self.uploads[0];
            let first_use = || Mapping::begin(slot, MapMode::Write, Default::default());
            mapping.take().unwrap_or_else(first_use).end(device).await?;
            // In a browser, all that is viewed is copied.
            let length = stretches.iter().map(|stretch| stretch.length as u64).sum::<u64>();
            let mut view = slot.get_mapped_range_mut(..length).map_err(|_| device.lost())?;
            for stretch in &stretches {
                let bytes = &transfers[stretch.transfer].1[stretch.start..][..stretch.length];
                view.slice(stretch.in_slot..stretch.in_slot + stretch.length).copy_from_slice(bytes);
            }
            drop(view);
            slot.unmap();
            let submission = queue.submit(|encoder| {
                for stretch in &stretches {
                    let (target, offset) = stretch.place(buffers, transfers[stretch.transfer].0);
                    encoder.copy_buffer_to_buffer(slot, stretch.in_slot as u64, target, offset, stretch.length as u64);
                }
            });
            *mapping = Some(Mapping::begin(slot, MapMode::Write, submission));
        }
        Ok(())
    }

    /// Starts these downloads. The last of their words arrive during later ones, or at the [finish](Self::finish).
    pub async fn download(
        &mut self,
        queue: &Queue,
        buffers: &Buffers,
        transfers: &[(Location, Bytes)],
        host: &mut Host,
    ) -> Result<(), Error> {
        let lengths = transfers.iter().map(|(_, bytes)| bytes.0 as usize);
        for stretches in slot_loads(lengths, self.downloads[0].buffer.size()) {
            self.empty_next_slot(queue, host).await?;
            let Slot { buffer: slot, mapping, awaited } = &mut self.downloads[0];
            *awaited = stretches.iter().map(|stretch| stretch.length).sum();
            let submission = queue.submit(|encoder| {
                for stretch in &stretches {
                    let (source, offset) = stretch.place(buffers, transfers[stretch.transfer].0);
                    encoder.copy_buffer_to_buffer(source, offset, slot, stretch.in_slot as u64, stretch.length as u64);
                }
            });
            *mapping = Some(Mapping::begin(slot, MapMode::Read, submission));
        }
        Ok(())
    }

    /// Lets all words arrive. It returns when the device has done all earlier work, so that a fault is never missed.
    pub async fn finish(&mut self, queue: &Queue, host: &mut Host) -> Result<(), Error> {
        queue.submit_and_confirm(|_| {}).await?;
        for _ in 0..Staging::SLOTS {
            self.empty_next_slot(queue, host).await?;
        }
        Ok(())
    }

    /// Drops the words of a run that ended early.
    pub fn forget_downloads(&mut self) {
        self.downloads.iter_mut().for_each(|slot| slot.awaited = 0);
    }

    /// Gives the host the earliest words that are on their way.
    pub async fn empty_next_slot(&mut self, queue: &Queue, host: &mut Host) -> Result<(), Error> {
        self.downloads.rotate_left(1);
        let Slot { buffer, mapping, awaited } = &mut self.downloads[0];
        let Some(mapping) = mapping.take() else { return Ok(()) };
        mapping.end(&queue.device).await?;
        if *awaited > 0 {
            let view = buffer.get_mapped_range(..std::mem::take(awaited) as u64).map_err(|_| queue.device.lost())?;
            host.receive(bytemuck::cast_slice(&view));
        }
        buffer.unmap();
        Ok(())
    }
}

impl Stretch {
    fn place<'a>(&self, buffers: &'a Buffers, location: Location) -> (&'a Buffer, u64) {
        (&buffers[&location.buffer], location.offset.0 + self.start as u64)
    }
}

/// Cuts transfers of these lengths into loads that each fill one slot.
fn slot_loads(lengths: impl Iterator<Item = usize>, slot: u64) -> Vec<Vec<Stretch>> {
    let (slot, mut loads, mut moved) = (slot as usize, Vec::<Vec<Stretch>>::new(), 0);
    for (transfer, total) in lengths.enumerate() {
        let mut start = 0;
        while start < total {
            let in_slot = moved % slot;
            let length = (total - start).min(slot - in_slot);
            loads.resize_with(moved / slot + 1, Vec::new);
            loads[moved / slot].push(Stretch { transfer, start, in_slot, length });
            (start, moved) = (start + length, moved + length);
        }
    }
    loads
}
