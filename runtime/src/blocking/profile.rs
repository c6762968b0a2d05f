//! Times each dispatch alone, between two of the device's timestamps.

use std::time::{Duration, Instant};

use tenure_core::{Bytes, Plan, Remedy, Setting};
use wgpu::BufferUsages;

use crate::device::Mapping;
use crate::device::Submission;
use crate::memory::Memory;
use crate::queue::Queue;
use crate::steps::{Due, Launch, Steps, record};
use crate::{Device, Error};

const TWO_TIMESTAMPS: Bytes = Bytes(16);

/// For each of the plan's dispatches, the sum over its executions.
pub(super) async fn run_timed(
    steps: &Steps,
    plan: &Plan,
    dims: &[usize],
    memory: &mut Memory,
) -> Result<Vec<Duration>, Error> {
    let stopwatch = Stopwatch::new(&memory.queue.device)?;
    let mut times = vec![Duration::ZERO; plan.dispatches().len()];
    for step in steps.due(0..plan.steps.len(), dims) {
        match step {
            Due::Launch(launch, grid) => times[launch.position] += stopwatch.time(&memory.queue, launch, grid).await?,
            Due::Transfer(transfer, iteration) => memory.transfer(plan, transfer, iteration).await?,
        }
    }
    Ok(times)
}

struct Stopwatch {
    queries: wgpu::QuerySet,
    resolved: wgpu::Buffer,
    readable: wgpu::Buffer,
}

impl Stopwatch {
    fn new(device: &Device) -> Result<Self, Error> {
        if !device.device.features().contains(wgpu::Features::TIMESTAMP_QUERY) {
            let remedies = vec![Remedy::Omit(Setting::Tune), Remedy::Omit(Setting::Profile)];
            return Err(device.lacks("timestamp queries".into(), remedies));
        }
        let descriptor = wgpu::QuerySetDescriptor { label: None, ty: wgpu::QueryType::Timestamp, count: 2 };
        Ok(Self {
            queries: device.device.create_query_set(&descriptor),
            resolved: device.buffer("timestamps", TWO_TIMESTAMPS, BufferUsages::QUERY_RESOLVE | BufferUsages::COPY_SRC),
            readable: device.buffer("timestamps", TWO_TIMESTAMPS, BufferUsages::MAP_READ | BufferUsages::COPY_DST),
        })
    }

    async fn time(&self, queue: &Queue, launch: &Launch, grid: [u32; 2]) -> Result<Duration, Error> {
        let began = Instant::now();
        let around_the_pass = wgpu::ComputePassTimestampWrites {
            query_set: &self.queries,
            beginning_of_pass_write_index: Some(0),
            end_of_pass_write_index: Some(1),
        };
        let timed = |encoder: &mut wgpu::CommandEncoder| {
            record(encoder, &[(launch, grid)], Some(around_the_pass));
            encoder.resolve_query_set(&self.queries, 0..2, &self.resolved, 0);
            encoder.copy_buffer_to_buffer(&self.resolved, 0, &self.readable, 0, TWO_TIMESTAMPS.0);
        };
        let submission = queue.submit_and_confirm(timed).await?;
        let on_host = began.elapsed();
        let [start, end] = self.timestamps(&queue.device, submission).await?;
        // Metal may write zeros. The host's clock is coarser, but ranks kernels in the same order.
        if start == 0 || end <= start {
            return Ok(on_host);
        }
        let nanoseconds = (end - start) as f64 * f64::from(queue.device.queue.get_timestamp_period());
        Ok(Duration::from_nanos(nanoseconds as u64))
    }

    async fn timestamps(&self, device: &Device, submission: Submission) -> Result<[u64; 2], Error> {
        Mapping::begin(&self.readable, wgpu::MapMode::Read, submission).end(device).await?;
        let timestamps = bytemuck::pod_read_unaligned(&self.readable.get_mapped_range(..).map_err(|_| device.lost())?);
        self.readable.unmap();
        Ok(timestamps)
    }
}
