//! A plan's steps, bound to pipelines and buffers.

use std::time::{Duration, Instant};

use tenure_compiler::plan::{Dispatch, Step, Transfer};
use tenure_compiler::{Bytes, Plan};
use wgpu::BufferUsages;

use crate::memory::{Buffers, Memory, OVERFLOW_FLAGS};
use crate::pipelines::Pipelines;
use crate::{Device, Error};

/// A submission stays short, since desktop systems reset a GPU that works on one for seconds.
const FLOPS_PER_SUBMISSION: u64 = 50_000_000_000;
const DISPATCHES_PER_SUBMISSION: usize = 512;

pub(crate) struct Kernels {
    steps: Vec<Bound>,
    count: usize,
}

enum Bound {
    Kernel(Kernel),
    Transfer(Transfer),
    Repeat(usize, Vec<Bound>),
}

enum Due<'a> {
    Kernel(&'a Kernel),
    /// With the iteration of the repeat around it.
    Transfer(&'a Transfer, usize),
}

struct Kernel {
    /// Among [`Plan::dispatches`].
    position: usize,
    pipeline: wgpu::ComputePipeline,
    bindings: wgpu::BindGroup,
    workgroups: [u32; 2],
    flops: u64,
}

impl Kernels {
    pub fn new(device: &Device, plan: &Plan, buffers: &Buffers, pipelines: &Pipelines) -> Self {
        let (mut count, flags) = (0, plan.overflow_flags());
        let steps = bind_steps(&plan.steps, &mut |dispatch| {
            let pipeline = pipelines[plan.shaders[dispatch.shader].as_str()].clone();
            let bindings = bind_group(device, plan, buffers, dispatch, flags[count], &pipeline);
            count += 1;
            Kernel { position: count - 1, pipeline, bindings, workgroups: dispatch.workgroups, flops: dispatch.flops }
        });
        Self { steps, count }
    }

    /// Submits one run's steps. The last submission is still at work on return. `goes_on` is asked between them.
    pub fn run(
        &self,
        device: &Device,
        plan: &Plan,
        memory: &mut Memory,
        goes_on: &mut dyn FnMut() -> bool,
    ) -> Result<(), Error> {
        if let Some(flags) = memory.on_device.get(&OVERFLOW_FLAGS) {
            memory.queue.submit(|encoder| encoder.clear_buffer(flags, 0, None));
        }
        let (mut pending, mut flops) = (Vec::new(), 0);
        for_each_step(&self.steps, 0, &mut |step| {
            let is_full = flops >= FLOPS_PER_SUBMISSION || pending.len() == DISPATCHES_PER_SUBMISSION;
            if is_full || matches!(step, Due::Transfer(..)) && !pending.is_empty() {
                memory.queue.submit(|encoder| record(encoder, &std::mem::take(&mut pending), None));
                flops = 0;
                // A step that changes state must not stop halfway.
                if plan.handovers.is_empty() && !goes_on() {
                    return Err(Error::Stopped);
                }
            }
            if is_full {
                device.wait()?;
            }
            match step {
                Due::Transfer(transfer, iteration) => memory.transfer(plan, transfer, iteration)?,
                Due::Kernel(kernel) => {
                    pending.push(kernel);
                    flops = kernel.flops.saturating_add(flops);
                }
            }
            Ok(())
        })?;
        memory.queue.submit(|encoder| record(encoder, &pending, None));
        Ok(())
    }

    /// Runs each dispatch alone, between two of the device's timestamps.
    pub fn run_timed(&self, device: &Device, plan: &Plan, memory: &mut Memory) -> Result<Vec<Duration>, Error> {
        if !device.device.features().contains(wgpu::Features::TIMESTAMP_QUERY) {
            return Err(device.lacks("timestamp queries".into(), "leave out --profile and --tune"));
        }
        let descriptor = wgpu::QuerySetDescriptor { label: None, ty: wgpu::QueryType::Timestamp, count: 2 };
        let query_set = &device.device.create_query_set(&descriptor);
        let resolved = device.buffer("timestamps", Bytes(16), BufferUsages::QUERY_RESOLVE | BufferUsages::COPY_SRC);
        let readable = device.buffer("timestamps", Bytes(16), BufferUsages::MAP_READ | BufferUsages::COPY_DST);
        let mut times = vec![Duration::ZERO; self.count];
        for_each_step(&self.steps, 0, &mut |step| {
            let kernel = match step {
                Due::Kernel(kernel) => kernel,
                Due::Transfer(transfer, iteration) => return memory.transfer(plan, transfer, iteration),
            };
            let began = Instant::now();
            memory.queue.submit_and_confirm(|encoder| {
                let (beginning_of_pass_write_index, end_of_pass_write_index) = (Some(0), Some(1));
                let writes = wgpu::ComputePassTimestampWrites {
                    query_set,
                    beginning_of_pass_write_index,
                    end_of_pass_write_index,
                };
                record(encoder, &[kernel], Some(writes));
                encoder.resolve_query_set(query_set, 0..2, &resolved, 0);
                encoder.copy_buffer_to_buffer(&resolved, 0, &readable, 0, 16);
            })?;
            let on_host = began.elapsed();
            crate::staging::map(device, std::slice::from_ref(&readable), wgpu::MapMode::Read)?;
            let view = readable.get_mapped_range(..).map_err(|_| device.lost())?;
            let [start, end]: [u64; 2] = bytemuck::pod_read_unaligned(&view);
            drop(view);
            readable.unmap();
            let nanoseconds = end.saturating_sub(start) as f64 * f64::from(device.queue.get_timestamp_period());
            // Metal may write zeros. The host's clock is coarser, but ranks kernels in the same order.
            times[kernel.position] +=
                if start == 0 || end <= start { on_host } else { Duration::from_nanos(nanoseconds as u64) };
            Ok(())
        })?;
        Ok(times)
    }
}

fn bind_group(
    device: &Device,
    plan: &Plan,
    buffers: &Buffers,
    dispatch: &Dispatch,
    overflow_flag: Option<Bytes>,
    pipeline: &wgpu::ComputePipeline,
) -> wgpu::BindGroup {
    let tensors = [&dispatch.output].into_iter().chain(&dispatch.reads).map(|&id| &plan[id]);
    let ranges = tensors.map(|tensor| (tensor.location.buffer, tensor.location.offset, tensor.bytes));
    let ranges = ranges.chain(overflow_flag.map(|offset| (OVERFLOW_FLAGS, offset, Bytes(4))));
    let entries = (0..).zip(ranges).map(|(binding, (buffer, offset, bytes))| {
        let range =
            wgpu::BufferBinding { buffer: &buffers[&buffer], offset: offset.0, size: wgpu::BufferSize::new(bytes.0) };
        wgpu::BindGroupEntry { binding, resource: wgpu::BindingResource::Buffer(range) }
    });
    let (layout, entries) = (&pipeline.get_bind_group_layout(0), &Vec::from_iter(entries));
    device.device.create_bind_group(&wgpu::BindGroupDescriptor { label: None, layout, entries })
}

fn bind_steps(steps: &[Step], bind: &mut impl FnMut(&Dispatch) -> Kernel) -> Vec<Bound> {
    let bound = |step: &Step| match step {
        Step::Dispatch(dispatch) => Bound::Kernel(bind(dispatch)),
        Step::Transfer(transfer) => Bound::Transfer(transfer.clone()),
        Step::Repeat { count, body, .. } => Bound::Repeat(*count, bind_steps(body, bind)),
    };
    steps.iter().map(bound).collect()
}

fn for_each_step<'a>(
    steps: &'a [Bound],
    iteration: usize,
    visit: &mut impl FnMut(Due<'a>) -> Result<(), Error>,
) -> Result<(), Error> {
    steps.iter().try_for_each(|step| match step {
        Bound::Kernel(kernel) => visit(Due::Kernel(kernel)),
        Bound::Transfer(transfer) => visit(Due::Transfer(transfer, iteration)),
        Bound::Repeat(count, body) => (0..*count).try_for_each(|iteration| for_each_step(body, iteration, visit)),
    })
}

fn record(
    encoder: &mut wgpu::CommandEncoder,
    kernels: &[&Kernel],
    timestamp_writes: Option<wgpu::ComputePassTimestampWrites<'_>>,
) {
    let mut pass = encoder.begin_compute_pass(&wgpu::ComputePassDescriptor { label: None, timestamp_writes });
    for kernel in kernels {
        pass.set_pipeline(&kernel.pipeline);
        pass.set_bind_group(0, &kernel.bindings, &[]);
        pass.dispatch_workgroups(kernel.workgroups[0], kernel.workgroups[1], 1);
    }
}
