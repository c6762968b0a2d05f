//! A plan's steps, bound to pipelines and buffers.

use std::collections::HashSet;
use std::iter::once;
use std::ops::Range;

use tenure_core::plan::{Dispatch, Step, Transfer};
use tenure_core::{Bytes, Plan, Size};

use crate::device::Pace;
use crate::memory::{DIMS, Memory, OVERFLOW_FLAGS};
use crate::pipelines::Pipelines;
use crate::queue::Queue;
use crate::staging::Buffers;
use crate::{Device, Error};

/// A submission stays short, since desktop systems reset a GPU that works on one for seconds.
const FLOPS_PER_SUBMISSION: u64 = 50_000_000_000;
/// A GPU does about this many operations in the time that it takes to move a byte.
const FLOPS_PER_BYTE: u64 = 30;
const DISPATCHES_PER_SUBMISSION: usize = 512;

pub(crate) struct Steps {
    steps: Vec<Ready>,
}

enum Ready {
    Launch(Launch),
    Transfer(Transfer),
    Repeat(Size, Vec<Ready>),
}

pub(crate) enum Due<'a> {
    /// With the grid of the workgroups that have work.
    Launch(&'a Launch, [u32; 2]),
    /// With the iteration of the repeat around it.
    Transfer(&'a Transfer, usize),
}

/// A dispatch, ready to be recorded.
pub(crate) struct Launch {
    /// Among [`Plan::dispatches`].
    #[cfg_attr(target_family = "wasm", expect(dead_code, reason = "only the profiler reads it"))]
    pub position: usize,
    pipeline: wgpu::ComputePipeline,
    bindings: wgpu::BindGroup,
    dispatch: Box<Dispatch>,
    /// The FLOPs that take as long as one launch.
    effort: u64,
}

impl Steps {
    pub fn new(device: &Device, plan: &Plan, buffers: &Buffers, pipelines: &Pipelines) -> Self {
        let (mut count, flags) = (0, plan.overflow_flags());
        let steps = bind_steps(&plan.steps, &mut |dispatch| {
            let pipeline = pipelines[plan.shaders[dispatch.shader].as_str()].clone();
            let bindings = bind_group(device, plan, buffers, dispatch, flags[count], &pipeline);
            count += 1;
            let effort = dispatch.performed_flops.saturating_add(FLOPS_PER_BYTE * plan.bytes_moved_by(dispatch).0);
            let (effort, dispatch) = (effort / dispatch.launch_count(), dispatch.clone().into());
            Launch { position: count - 1, pipeline, bindings, dispatch, effort }
        });
        Self { steps }
    }

    /// Submits these of the plan's steps. The last submission is still at work on return. `goes_on` is asked between them.
    pub async fn run(
        &self,
        steps: Range<usize>,
        plan: &Plan,
        dims: &[usize],
        is_wanted: impl Fn(&str) -> bool,
        memory: &mut Memory,
        goes_on: &mut dyn FnMut() -> bool,
    ) -> Result<(), Error> {
        let device = memory.queue.device.clone();
        if let Some(flags) = memory.on_device.get(&OVERFLOW_FLAGS) {
            memory.queue.submit(|encoder| encoder.clear_buffer(flags, 0, None));
        }
        let (mut pending, mut effort, mut pace) = (Vec::new(), 0u64, Pace::default());
        let unwanted =
            HashSet::<_>::from_iter(plan.outputs.iter().filter(|it| !is_wanted(&it.name)).map(|it| it.tensor));
        let is_needed = |step: &Due<'_>| !matches!(step, Due::Transfer(it, _) if unwanted.contains(&it.to) && !plan.space_of(it.to).is_on_device());
        for step in self.due(steps, dims).filter(is_needed) {
            let must_submit = match step {
                Due::Transfer(..) => true,
                Due::Launch(launch, _) => {
                    effort.saturating_add(launch.effort) > FLOPS_PER_SUBMISSION
                        || pending.len() == DISPATCHES_PER_SUBMISSION
                }
            };
            if must_submit && !pending.is_empty() {
                let newest = memory.queue.submit(|encoder| record(encoder, &std::mem::take(&mut pending), None));
                effort = 0;
                // The host stays one submission ahead, so the device never idles and a run can still be stopped.
                pace.wait_behind(&device, newest).await?;
                // A step that changes state must not stop halfway.
                if plan.handovers.is_empty() && !goes_on() {
                    return Err(Error::Stopped);
                }
            }
            match step {
                Due::Transfer(transfer, iteration) => memory.transfer(plan, transfer, iteration).await?,
                Due::Launch(launch, grid) => {
                    pending.push((launch, grid));
                    effort = effort.saturating_add(launch.effort);
                }
            }
        }
        memory.queue.submit(|encoder| record(encoder, &pending, None));
        Ok(())
    }

    /// Launches each kernel with no workgroup. Some drivers compile a pipeline only when it is first used, which a run
    /// that skips padding would leave to the first longer one.
    pub fn warm_up(&self, queue: &Queue) {
        queue.submit(|encoder| {
            record(encoder, &Vec::from_iter(launches(&self.steps).into_iter().map(|it| (it, [0, 1]))), None)
        });
    }

    /// In order, with the repeats written out.
    pub fn due<'a>(&'a self, steps: Range<usize>, dims: &'a [usize]) -> impl Iterator<Item = Due<'a>> {
        due(&self.steps[steps], dims, 0).filter(|step| !matches!(step, Due::Launch(_, [0, _])))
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
    let tensors = dispatch.bound().map(|id| &plan[id]);
    let ranges = tensors.map(|tensor| (tensor.location.buffer, tensor.location.offset, tensor.bytes));
    let ranges = ranges.chain(overflow_flag.map(|offset| (OVERFLOW_FLAGS, offset, Bytes(4))));
    let ranges = ranges.chain(dispatch.present.as_ref().map(|_| (DIMS, Bytes(0), plan.staging.dims)));
    let entries = (0..).zip(ranges).map(|(binding, (buffer, offset, bytes))| {
        let range =
            wgpu::BufferBinding { buffer: &buffers[&buffer], offset: offset.0, size: wgpu::BufferSize::new(bytes.0) };
        wgpu::BindGroupEntry { binding, resource: wgpu::BindingResource::Buffer(range) }
    });
    let (layout, entries) = (&pipeline.get_bind_group_layout(0), &Vec::from_iter(entries));
    device.device.create_bind_group(&wgpu::BindGroupDescriptor { label: None, layout, entries })
}

fn bind_steps(steps: &[Step], bind: &mut impl FnMut(&Dispatch) -> Launch) -> Vec<Ready> {
    let bound = |step: &Step| match step {
        Step::Dispatch(dispatch) => Ready::Launch(bind(dispatch)),
        Step::Transfer(transfer) => Ready::Transfer(transfer.clone()),
        Step::Repeat { count, present, body, .. } => {
            Ready::Repeat(present.clone().unwrap_or(count.into()), bind_steps(body, bind))
        }
    };
    steps.iter().map(bound).collect()
}

fn launches(steps: &[Ready]) -> Vec<&Launch> {
    steps
        .iter()
        .flat_map(|step| match step {
            Ready::Launch(launch) => vec![launch],
            Ready::Transfer(_) => Vec::new(),
            Ready::Repeat(_, body) => launches(body),
        })
        .collect()
}

fn due<'a>(steps: &'a [Ready], dims: &'a [usize], iteration: usize) -> Box<dyn Iterator<Item = Due<'a>> + 'a> {
    Box::new(steps.iter().flat_map(move |step| -> Box<dyn Iterator<Item = _>> {
        match step {
            Ready::Launch(launch) => Box::new(launch.dispatch.launches_at(dims).map(|grid| Due::Launch(launch, grid))),
            Ready::Transfer(transfer) => Box::new(once(Due::Transfer(transfer, iteration))),
            Ready::Repeat(count, body) => {
                Box::new((0..count.length_at(dims)).flat_map(|iteration| due(body, dims, iteration)))
            }
        }
    }))
}

pub(crate) fn record(
    encoder: &mut wgpu::CommandEncoder,
    launches: &[(&Launch, [u32; 2])],
    timestamp_writes: Option<wgpu::ComputePassTimestampWrites<'_>>,
) {
    let mut pass = encoder.begin_compute_pass(&wgpu::ComputePassDescriptor { label: None, timestamp_writes });
    for (launch, [width, height]) in launches {
        pass.set_pipeline(&launch.pipeline);
        pass.set_bind_group(0, &launch.bindings, &[]);
        pass.dispatch_workgroups(*width, *height, 1);
    }
}
