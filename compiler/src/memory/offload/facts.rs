//! A schedule as plain numbers. Tensors go by their ids.

use std::collections::{BTreeSet, HashSet};
use std::ops::Range;

use tenure_core::Speed;
use tenure_core::plan::TensorId;

use crate::kernel::{Home, Kernel, Kernels};
use crate::memory::{Schedule, peak};

pub(super) struct Facts {
    pub steps: Vec<Step>,
    pub tensors: Vec<Tensor>,
}

/// One kernel, or a whole repeat, within which nothing leaves the device.
pub(super) struct Step {
    pub kernels: Range<usize>,
    pub reads: Vec<usize>,
    /// The first is the only one that is written when a kernel runs again.
    pub writes: Vec<usize>,
    /// What a repeat needs for its own tensors.
    pub inner_bytes: u64,
    /// The weights and slots that a repeat reads, each with how often. One that is on the host is uploaded each time.
    pub inner_reads: Vec<(usize, u64)>,
    pub seconds: f64,
    pub flops: u64,
    /// The last step before which the slots that it reads still have their values. None if it cannot run again.
    pub deadline: Option<usize>,
}

pub(super) struct Tensor {
    pub bytes: u64,
    pub is_in_arena: bool,
    /// Whether the host reads or writes it in place, before or after the steps.
    pub is_port: bool,
    /// The slot or carry whose next value it is.
    pub replaces: Option<usize>,
    pub writers: Vec<usize>,
}

impl Facts {
    pub fn new(schedule: &Schedule, speed: &Speed) -> Self {
        let kernels = &schedule.kernels;
        let mut tensors = Vec::from_iter(kernels.tensors().map(|(id, tensor)| Tensor {
            bytes: tensor.bytes().0,
            is_in_arena: matches!(kernels.tensors[schedule.lifetimes.owners[id.0].0].home, Home::Arena),
            is_port: false,
            replaces: kernels.replaced_by(id).map(|present| present.0),
            writers: Vec::new(),
        }));
        let ports = kernels.inputs.iter().chain(&kernels.outputs).chain(&kernels.requirements);
        ports.for_each(|port| tensors[port.tensor.0].is_port = true);

        let outermost = |kernel: &Kernel| kernels.nesting(kernel.region).first().copied();
        let runs = kernels.kernels.chunk_by(|a, b| a.region.is_some() && outermost(a) == outermost(b));
        let (mut steps, mut replaced_at) = (Vec::<Step>::new(), vec![usize::MAX; tensors.len()]);
        for run in runs {
            let start = steps.last().map_or(0, |step| step.kernels.end);
            let step = match run[0].region {
                None => kernel_step(kernels, start, speed),
                Some(_) => repeat_step(schedule, start..start + run.len(), &tensors, speed),
            };
            for &written in &step.writes {
                tensors[written].writers.push(steps.len());
                tensors[written].replaces.into_iter().for_each(|present| replaced_at[present] = steps.len());
            }
            steps.push(step);
        }
        for step in &mut steps {
            step.deadline =
                step.deadline.map(|last| step.reads.iter().map(|&it| replaced_at[it]).fold(last, usize::min));
        }
        Self { steps, tensors }
    }

    /// For each tensor, whether it is one of these or the next value of one.
    pub fn flags(&self, set: &HashSet<TensorId>) -> Vec<bool> {
        let tensors = self.tensors.iter().enumerate();
        tensors.map(|(id, tensor)| set.contains(&TensorId(tensor.replaces.unwrap_or(id)))).collect()
    }

    pub fn is_first_writer(&self, step: usize, tensor: usize) -> bool {
        self.tensors[tensor].writers.first() == Some(&step)
    }
}

fn kernel_step(kernels: &Kernels, index: usize, speed: &Speed) -> Step {
    let kernel = &kernels.kernels[index];
    Step {
        kernels: index..index + 1,
        reads: kernel.reads().into_iter().map(|read| read.0).collect(),
        writes: kernel.writes().map(|written| written.0).collect(),
        inner_bytes: 0,
        inner_reads: Vec::new(),
        seconds: speed.seconds(kernels.work_of(kernel)),
        flops: kernel.flops,
        deadline: matches!(kernels.tensors[kernel.output.0].home, Home::Arena).then_some(usize::MAX),
    }
}

fn repeat_step(
    Schedule { kernels, lifetimes, .. }: &Schedule,
    run: Range<usize>,
    tensors: &[Tensor],
    speed: &Speed,
) -> Step {
    let (body, is_outer) = (&kernels.kernels[run.clone()], |id: &usize| kernels.tensors[*id].region.is_none());
    let written = BTreeSet::from_iter(body.iter().flat_map(Kernel::writes).map(|id| id.0));
    let (mut reads, mut inner_reads) = (BTreeSet::new(), Vec::new());
    for kernel in body {
        for read in kernel.reads().into_iter().map(|id| id.0).filter(|id| is_outer(id) && !written.contains(id)) {
            match kernels.tensors[read].home {
                Home::Weights(_) | Home::State(_) => inner_reads.push((read, kernels.times(kernel))),
                _ => _ = reads.insert(read),
            }
        }
    }
    // A carry that the body only replaces must be there all the same.
    reads.extend(written.iter().filter(|id| is_outer(id)).filter_map(|&id| tensors[id].replaces));
    let inner = lifetimes.blocks.iter().filter(|block| written.contains(&block.0.0) && !is_outer(&block.0.0));
    Step {
        kernels: run,
        reads: reads.into_iter().collect(),
        inner_bytes: peak(inner.map(|&(_, span, bytes)| (span, bytes.0))),
        writes: written.into_iter().filter(is_outer).collect(),
        inner_reads,
        seconds: body.iter().map(|it| kernels.times(it) as f64 * speed.seconds(kernels.work_of(it))).sum(),
        flops: body.iter().map(|kernel| kernels.times(kernel) * kernel.flops).sum(),
        deadline: None,
    }
}
