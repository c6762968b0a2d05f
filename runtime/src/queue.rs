//! Submits work, and proves that all of it ran.
//!
//! wgpu does not report a command buffer that fails on Metal, so old bytes could pass for results. Each submission
//! therefore ends by adding one to a count on the device, which the host compares with its own.

use std::sync::atomic::{AtomicU32, Ordering};

use tenure_core::Bytes;
use wgpu::{Buffer, BufferUsages, MapMode};

use crate::device::{Mapping, Submission};
use crate::{Device, Error, pipelines};

pub(crate) struct Queue {
    pub device: Device,
    submitted: AtomicU32,
    count: Buffer,
    /// The count as the last receipt found it.
    receipt: Buffer,
    pipeline: wgpu::ComputePipeline,
    bindings: wgpu::BindGroup,
}

impl Queue {
    /// Of each of its two buffers.
    pub const BYTES: Bytes = Bytes(4);

    pub fn new(device: &Device) -> Self {
        let count = device.buffer("count", Self::BYTES, BufferUsages::STORAGE | BufferUsages::COPY_SRC);
        let receipt = device.buffer("receipt", Self::BYTES, BufferUsages::MAP_READ | BufferUsages::COPY_DST);
        let pipeline = pipelines::pipeline(device, include_str!("receipt.wgsl"));
        let entries = &[wgpu::BindGroupEntry { binding: 0, resource: count.as_entire_binding() }];
        let layout = &pipeline.get_bind_group_layout(0);
        let bindings = device.device.create_bind_group(&wgpu::BindGroupDescriptor { label: None, layout, entries });
        Self { device: device.clone(), submitted: AtomicU32::new(0), count, receipt, pipeline, bindings }
    }

    pub fn submit(&self, record: impl FnOnce(&mut wgpu::CommandEncoder)) -> Submission {
        self.device.submit(self.counted(record).finish())
    }

    /// Submits, waits, and fails unless this submission and all before it have run.
    pub async fn submit_and_confirm(
        &self,
        record: impl FnOnce(&mut wgpu::CommandEncoder),
    ) -> Result<Submission, Error> {
        let mut encoder = self.counted(record);
        encoder.copy_buffer_to_buffer(&self.count, 0, &self.receipt, 0, Self::BYTES.0);
        let submission = self.device.submit(encoder.finish());
        Mapping::begin(&self.receipt, MapMode::Read, submission).end(&self.device).await?;
        let view = self.receipt.get_mapped_range(..).map_err(|_| self.device.lost())?;
        let count: u32 = bytemuck::pod_read_unaligned(&view);
        drop(view);
        self.receipt.unmap();
        if count == self.submitted.load(Ordering::Relaxed) { Ok(submission) } else { Err(self.device.lost()) }
    }

    fn counted(&self, record: impl FnOnce(&mut wgpu::CommandEncoder)) -> wgpu::CommandEncoder {
        let mut encoder = self.device.device.create_command_encoder(&Default::default());
        record(&mut encoder);
        let mut pass = encoder.begin_compute_pass(&Default::default());
        pass.set_pipeline(&self.pipeline);
        pass.set_bind_group(0, &self.bindings, &[]);
        pass.dispatch_workgroups(1, 1, 1);
        drop(pass);
        self.submitted.fetch_add(1, Ordering::Relaxed);
        encoder
    }
}
