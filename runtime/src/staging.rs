//! The mapped buffers that every transfer goes through. `Queue::write_buffer` would allocate memory that no plan counts.

use std::sync::mpsc;

use tenure_compiler::Bytes;
use tenure_compiler::plan::{Location, Staging};
use wgpu::wgt::PollType;
use wgpu::{Buffer, BufferUsages, MapMode};

use crate::memory::Buffers;
use crate::queue::Queue;
use crate::{Device, Error};

pub(crate) struct Ring {
    uploads: Vec<Buffer>,
    downloads: Vec<Buffer>,
}

/// A part of one transfer that lies in one slot.
struct Piece {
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
    pub fn upload(&mut self, queue: &Queue, buffers: &Buffers, transfers: &[(Location, &[u8])]) -> Result<(), Error> {
        let device = &queue.device;
        let loads = slot_loads(transfers.iter().map(|(_, bytes)| bytes.len()), self.uploads[0].size());
        for pieces in loads {
            self.uploads.rotate_left(1);
            let slot = &self.uploads[0];
            map(device, &self.uploads[..1], MapMode::Write)?;
            let mut view = slot.get_mapped_range_mut(..).map_err(|_| device.lost())?;
            for piece in &pieces {
                let bytes = &transfers[piece.transfer].1[piece.start..][..piece.length];
                view.slice(piece.in_slot..piece.in_slot + piece.length).copy_from_slice(bytes);
            }
            drop(view);
            slot.unmap();
            queue.submit(|encoder| {
                for piece in &pieces {
                    let (target, offset) = piece.place(buffers, transfers[piece.transfer].0);
                    encoder.copy_buffer_to_buffer(slot, piece.in_slot as u64, target, offset, piece.length as u64);
                }
            });
        }
        Ok(())
    }

    /// It returns when the device has done all earlier work, so that a fault in that is never missed.
    pub fn download(
        &self,
        queue: &Queue,
        buffers: &Buffers,
        transfers: &[(Location, Bytes)],
    ) -> Result<Vec<Vec<u32>>, Error> {
        let lengths = || transfers.iter().map(|(_, bytes)| bytes.0 as usize);
        let mut results: Vec<Vec<u32>> = lengths().map(|bytes| Vec::with_capacity(bytes / 4)).collect();
        let (device, loads) = (&queue.device, slot_loads(lengths(), self.downloads[0].size()));
        if loads.is_empty() {
            queue.submit_and_confirm(|_| {})?;
        }
        for round in loads.chunks(Staging::SLOTS) {
            queue.submit_and_confirm(|encoder| {
                for (slot, pieces) in self.downloads.iter().zip(round) {
                    for piece in pieces {
                        let (source, offset) = piece.place(buffers, transfers[piece.transfer].0);
                        encoder.copy_buffer_to_buffer(source, offset, slot, piece.in_slot as u64, piece.length as u64);
                    }
                }
            })?;
            map(device, &self.downloads[..round.len()], MapMode::Read)?;
            for (slot, pieces) in self.downloads.iter().zip(round) {
                let view = slot.get_mapped_range(..).map_err(|_| device.lost())?;
                for piece in pieces {
                    results[piece.transfer].extend(bytemuck::cast_slice(&view[piece.in_slot..][..piece.length]));
                }
                drop(view);
                slot.unmap();
            }
        }
        Ok(results)
    }
}

impl Piece {
    fn place<'a>(&self, buffers: &'a Buffers, location: Location) -> (&'a Buffer, u64) {
        (&buffers[&location.buffer], location.offset.0 + self.start as u64)
    }
}

/// Cuts transfers of these lengths into loads that each fill one slot.
fn slot_loads(lengths: impl Iterator<Item = usize>, slot: u64) -> Vec<Vec<Piece>> {
    let (slot, mut loads, mut moved) = (slot as usize, Vec::<Vec<Piece>>::new(), 0);
    for (transfer, total) in lengths.enumerate() {
        let mut start = 0;
        while start < total {
            let in_slot = moved % slot;
            let length = (total - start).min(slot - in_slot);
            loads.resize_with(moved / slot + 1, Vec::new);
            loads[moved / slot].push(Piece { transfer, start, in_slot, length });
            (start, moved) = (start + length, moved + length);
        }
    }
    loads
}

pub(crate) fn map(device: &Device, buffers: &[Buffer], mode: MapMode) -> Result<(), Error> {
    let (sender, receiver) = mpsc::channel();
    for buffer in buffers {
        let sender = sender.clone();
        buffer.map_async(mode, .., move |result| _ = sender.send(result));
    }
    drop(sender);
    // A buffer that is idle maps at once, however busy the device is.
    device.poll(PollType::Poll)?;
    let early = Vec::from_iter(receiver.try_iter());
    if early.len() < buffers.len() {
        device.wait()?;
    }
    // Another thread's poll may be the one that runs the callbacks, so this waits for them too.
    let mapped = early.into_iter().chain(receiver).filter(Result::is_ok).count();
    if mapped == buffers.len() { Ok(()) } else { Err(device.lost()) }
}
