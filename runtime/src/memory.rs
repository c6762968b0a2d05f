//! A plan's buffers, on the device and on the host.

use tenure_core::plan::{Location, Space, Transfer};
use tenure_core::{Bytes, Plan, SharedBytes};
use wgpu::BufferUsages;

use crate::host::Host;
use crate::queue::Queue;
use crate::staging::{Buffers, Ring};
use crate::{Device, Error};

/// The number under which the [`Buffers`] hold the overflow flags, if there are any.
pub(crate) const OVERFLOW_FLAGS: usize = usize::MAX;
/// And the values of the dimensions.
pub(crate) const DIMS: usize = usize::MAX - 1;

pub(crate) struct Memory {
    pub queue: Queue,
    pub on_device: Buffers,
    pub host: Host,
    ring: Ring,
}

impl Memory {
    pub fn new(device: &Device, plan: &Plan) -> Self {
        let usage = BufferUsages::STORAGE | BufferUsages::COPY_SRC | BufferUsages::COPY_DST;
        let on_device = plan.buffers.iter().enumerate().filter(|(_, buffer)| buffer.space.is_on_device());
        let on_device =
            on_device.map(|(number, it)| (number, device.buffer(&format!("{:?}", it.space), it.bytes, usage)));
        let flags = Some(plan.staging.overflow_flags).filter(|bytes| bytes.0 > 0);
        let flags = flags.map(|bytes| (OVERFLOW_FLAGS, device.buffer("overflow flags", bytes, usage)));
        let dims = Some(plan.staging.dims).filter(|bytes| bytes.0 > 0);
        let dims = dims
            .map(|bytes| (DIMS, device.buffer("dimensions", bytes, BufferUsages::UNIFORM | BufferUsages::COPY_DST)));
        let (on_device, ring) = (on_device.chain(flags).chain(dims).collect(), Ring::new(device, plan.staging));
        Self { queue: Queue::new(device), on_device, host: Host::default(), ring }
    }

    /// Puts a weight or a slot into its place, which lies in one of the plan's buffers.
    pub async fn load(&mut self, plan: &Plan, location: Location, words: SharedBytes) -> Result<(), Error> {
        if plan.buffers[location.buffer].space != Space::Streamed {
            return self.write(&[(location, &words.in_words())]).await;
        }
        self.host.keep_weight(location, words);
        Ok(())
    }

    pub async fn write(&mut self, stretches: &[(Location, &[u8])]) -> Result<(), Error> {
        let mut uploads = Vec::new();
        for &(location, bytes) in stretches {
            match self.host.words(location, Bytes(bytes.len() as u64)) {
                Some(words) => bytemuck::cast_slice_mut(words).copy_from_slice(bytes),
                None => uploads.push((location, bytes)),
            }
        }
        self.ring.upload(&self.queue, &self.on_device, &uploads).await
    }

    /// Gives zeros to those of the stretches that are on the device.
    pub fn clear(&self, stretches: impl Iterator<Item = (Location, Bytes)>) {
        self.queue.submit(|encoder| {
            for (Location { buffer, offset }, bytes) in stretches {
                self.on_device.get(&buffer).inspect(|buffer| encoder.clear_buffer(buffer, offset.0, Some(bytes.0)));
            }
        });
    }

    /// It ends all earlier transfers too.
    pub async fn read(&mut self, stretches: &[(Location, Bytes)]) -> Result<Vec<Vec<u32>>, Error> {
        let is_on_device = |location: Location| self.on_device.contains_key(&location.buffer);
        let downloads = Vec::from_iter(stretches.iter().copied().filter(|it| is_on_device(it.0)));
        downloads.iter().for_each(|it| self.host.await_result(it.1));
        self.ring.download(&self.queue, &self.on_device, &downloads, &mut self.host).await?;
        self.ring.finish(&self.queue, &mut self.host).await?;
        let mut results = self.host.take_results().into_iter();
        let words = |&(location, bytes): &(Location, Bytes)| match is_on_device(location) {
            true => results.next(),
            false if bytes.0 == 0 => Some(Vec::new()),
            false => self.host.read(location, bytes),
        };
        let words = stretches.iter().map(words).collect::<Option<_>>();
        words.ok_or_else(|| Error::Value("the program has no values for one of its results".into()))
    }

    /// A download is only begun.
    pub async fn transfer(&mut self, plan: &Plan, transfer: &Transfer, iteration: usize) -> Result<(), Error> {
        let (from, to, window) = (&plan[transfer.from], &plan[transfer.to], &transfer.window);
        let (source, bytes) = (from.location, from.filled_bytes());
        if plan.space_of(transfer.from).is_on_device() {
            let all = 0..bytes.0 as usize / 4;
            let runs = if from.ty == to.ty { vec![all] } else { window.runs(&to.ty.shape, &from.ty.shape, iteration) };
            self.host.await_words(to.location, runs);
            return self.ring.download(&self.queue, &self.on_device, &[(source, bytes)], &mut self.host).await;
        }
        while self.host.awaits(source, bytes) {
            self.ring.empty_next_slot(&self.queue, &mut self.host).await?;
        }
        if let Some(whole) = self.host.words(source, bytes) {
            let part = if from.ty == to.ty {
                (&*whole).into()
            } else {
                window.read(whole, &from.ty.shape, &to.ty.shape, iteration)
            };
            return self.ring.upload(&self.queue, &self.on_device, &[(to.location, bytemuck::cast_slice(&part))]).await;
        }
        let weight = self.host.weight(source).map(SharedBytes::in_words).filter(|words| words.len() as u64 == bytes.0);
        let weight = weight.ok_or_else(|| Error::Value(format!("the program has no values for `{}`", from.name)))?;
        self.ring.upload(&self.queue, &self.on_device, &[(to.location, &weight)]).await
    }

    /// Drops the downloads of a run or a read that ended early.
    pub fn forget_downloads(&mut self) {
        self.host.forget_downloads();
        self.ring.forget_downloads();
    }
}
