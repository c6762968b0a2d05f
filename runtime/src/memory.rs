//! A plan's buffers, on the device and on the host.

use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;

use tenure_core::plan::{Location, PlacedTensor, Transfer, Window};
use tenure_core::{Bytes, Plan};
use wgpu::BufferUsages;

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
    on_host: BTreeMap<usize, Vec<u32>>,
    ring: Ring,
    /// The downloads of a run that have not reached their tensors on the host yet.
    deliveries: VecDeque<Delivery>,
}

/// Where on the host the words of a download go.
struct Delivery {
    whole: PlacedTensor,
    part: Vec<usize>,
    window: Window,
    iteration: usize,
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
        Self { queue: Queue::new(device), on_device, on_host: BTreeMap::new(), ring, deliveries: VecDeque::new() }
    }

    /// Takes those of the plan's host buffers that it lacks.
    pub fn add_host_buffers(&mut self, plan: &Plan) -> Result<(), Error> {
        for (number, buffer) in plan.buffers.iter().enumerate().filter(|(_, buffer)| !buffer.space.is_on_device()) {
            if let Entry::Vacant(place) = self.on_host.entry(number) {
                let words = bytemuck::try_zeroed_vec(buffer.bytes.0.div_ceil(4) as usize);
                place.insert(words.map_err(|()| Error::OutOfHostMemory(buffer.bytes))?);
            }
        }
        Ok(())
    }

    pub async fn write(&mut self, stretches: &[(Location, &[u8])]) -> Result<(), Error> {
        let mut uploads = Vec::new();
        for &(location, bytes) in stretches {
            match self.on_host.get_mut(&location.buffer) {
                Some(words) => {
                    bytemuck::cast_slice_mut(words)[location.offset.0 as usize..][..bytes.len()].copy_from_slice(bytes);
                }
                None => uploads.push((location, bytes)),
            }
        }
        self.ring.upload(&self.queue, &self.on_device, &uploads).await
    }

    /// It ends all earlier transfers too.
    pub async fn read(&mut self, stretches: &[(Location, Bytes)]) -> Result<Vec<Vec<u32>>, Error> {
        let downloads =
            Vec::from_iter(stretches.iter().copied().filter(|it| self.on_device.contains_key(&it.0.buffer)));
        self.ring.download(&self.queue, &self.on_device, &downloads).await?;
        self.ring.finish(&self.queue).await?;
        self.deliver();
        let words = |&(location, bytes): &(Location, Bytes)| match self.on_host.get(&location.buffer) {
            Some(words) => words[word_range(location, bytes)].to_vec(),
            None => self.ring.take_arrived().unwrap_or_default(),
        };
        Ok(stretches.iter().map(words).collect())
    }

    pub async fn transfer(&mut self, plan: &Plan, transfer: &Transfer, iteration: usize) -> Result<(), Error> {
        let (from, to, window) = (&plan[transfer.from], &plan[transfer.to], &transfer.window);
        if let Some(words) = self.on_host.get(&from.location.buffer) {
            let whole = &words[word_range(from.location, from.filled_bytes())];
            let part = if from.ty == to.ty {
                whole.into()
            } else {
                window.read(whole, &from.ty.shape, &to.ty.shape, iteration)
            };
            return self.ring.upload(&self.queue, &self.on_device, &[(to.location, bytemuck::cast_slice(&part))]).await;
        }
        let (whole, part, window) = (to.clone(), from.ty.shape.clone(), window.clone());
        self.deliveries.push_back(Delivery { whole, part, window, iteration });
        self.ring.download(&self.queue, &self.on_device, &[(from.location, from.filled_bytes())]).await?;
        self.deliver();
        Ok(())
    }

    /// Drops the downloads of a run or a read that ended early.
    pub fn forget_downloads(&mut self) {
        self.deliveries.clear();
        self.ring.forget_downloads();
    }

    fn deliver(&mut self) {
        while let Some(Delivery { whole, part, window, iteration }) = self.deliveries.front()
            && let Some(values) = self.ring.take_arrived()
        {
            let words = self.on_host.get_mut(&whole.location.buffer).expect("the checker found one end on the host");
            let words = &mut words[word_range(whole.location, whole.filled_bytes())];
            window.write(words, &whole.ty.shape, &values, part, *iteration);
            self.deliveries.pop_front();
        }
    }
}

fn word_range(location: Location, bytes: Bytes) -> Range<usize> {
    location.offset.0 as usize / 4..(location.offset.0 + bytes.0) as usize / 4
}
