//! The mapped buffers that every transfer goes through. `Queue::write_buffer` would allocate memory that no plan counts.

use std::collections::BTreeMap;

use tenure_core::Bytes;
use tenure_core::plan::{Location, Staging};
use wgpu::{Buffer, BufferUsages, MapMode};

use crate::queue::Queue;
use crate::{Device, Error};

/// The device's buffers, by their numbers in the plan.
pub(crate) type Buffers = BTreeMap<usize, Buffer>;

pub(crate) struct Ring {
    uploads: Vec<Buffer>,
    downloads: Vec<Buffer>,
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
        let slots = |bytes, usage| (0..Staging::SLOTS).map(|_| device.buffer("staging", bytes, usage)).collect();
        Self {
            uploads: slots(staging.upload_slot, BufferUsages::MAP_WRITE | BufferUsages::COPY_SRC),
            // The queue's two buffers come out of these, so that the plan counts them.
            downloads: slots(staging.download_slot - Queue::BYTES, BufferUsages::MAP_READ | BufferUsages::COPY_DST),
        }
    }

    /// Slots are taken in turn, so one is filled while the device empties the other and works on.
    pub async fn upload(
        &mut self,
        queue: &Queue,
        buffers: &Buffers,
        transfers: &[(Location, &[u8])],
    ) -> Result<(), Error> {
        let device = &queue.device;
        let loads = slot_loads(transfers.iter().map(|(_, bytes)| bytes.len()), self.uploads[0].size());
        for stretches in loads {
            self.uploads.rotate_left(1);
            let slot = &self.uploads[0];
            device.map(&self.uploads[..1], MapMode::Write).await?;
            let mut view = slot.get_mapped_range_mut(..).map_err(|_| device.lost())?;
            for stretch in &stretches {
                let bytes = &transfers[stretch.transfer].1[stretch.start..][..stretch.length];
                view.slice(stretch.in_slot..stretch.in_slot + stretch.length).copy_from_slice(bytes);
            }
            drop(view);
            slot.unmap();
            queue.submit(|encoder| {
                for stretch in &stretches {
                    let (target, offset) = stretch.place(buffers, transfers[stretch.transfer].0);
                    encoder.copy_buffer_to_buffer(slot, stretch.in_slot as u64, target, offset, stretch.length as u64);
                }
            });
        }
        Ok(())
    }

    /// It returns when the device has done all earlier work, so that a fault in that is never missed.
    pub async fn download(
        &self,
        queue: &Queue,
        buffers: &Buffers,
        transfers: &[(Location, Bytes)],
    ) -> Result<Vec<Vec<u32>>, Error> {
        let lengths = || transfers.iter().map(|(_, bytes)| bytes.0 as usize);
        let mut results: Vec<Vec<u32>> = lengths().map(|bytes| Vec::with_capacity(bytes / 4)).collect();
        let (device, loads) = (&queue.device, slot_loads(lengths(), self.downloads[0].size()));
        if loads.is_empty() {
            queue.submit_and_confirm(|_| {}).await?;
        }
        for round in loads.chunks(Staging::SLOTS) {
            queue
                .submit_and_confirm(|encoder| {
                    for (slot, stretches) in self.downloads.iter().zip(round) {
                        for stretch in stretches {
                            let (source, offset) = stretch.place(buffers, transfers[stretch.transfer].0);
                            encoder.copy_buffer_to_buffer(
                                source,
                                offset,
                                slot,
                                stretch.in_slot as u64,
                                stretch.length as u64,
                            );
                        }
                    }
                })
                .await?;
            device.map(&self.downloads[..round.len()], MapMode::Read).await?;
            for (slot, stretches) in self.downloads.iter().zip(round) {
                let view = slot.get_mapped_range(..).map_err(|_| device.lost())?;
                for stretch in stretches {
                    results[stretch.transfer].extend(bytemuck::cast_slice(&view[stretch.in_slot..][..stretch.length]));
                }
                drop(view);
                slot.unmap();
            }
        }
        Ok(results)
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
