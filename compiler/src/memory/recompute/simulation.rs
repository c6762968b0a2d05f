//! Plays a schedule under a set of policies. It runs many thousands of times, so it works on plain numbers.

use std::collections::{HashMap, HashSet};

use tenure_core::Speed;
use tenure_core::plan::TensorId;

use crate::kernel::{Home, Kernel, Kernels};
use crate::memory::Schedule;
use crate::memory::liveness::may_take_over;

/// A tensor below this share of the peak is always kept.
const NEGLIGIBLE: u64 = 2000;

/// When backward finds a tensor still at hand. Otherwise it is computed again, after whatever that reads.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Policy {
    Keep,
    /// If it was recomputed before.
    Once,
    /// If this product or the one before needed it.
    Nearby,
    /// If this step needed it already.
    EachUse,
}

/// A tensor that could be recomputed.
pub(super) struct Candidate {
    pub tensor: usize,
    pub is_product: bool,
    /// Whether backward itself reads it.
    pub is_saved: bool,
    /// The same for the pieces of one tensor.
    pub family: usize,
}

pub(super) struct Score {
    pub peak: u64,
    /// The estimated time of the recomputations, as a share of the rest.
    pub extra: f64,
}

struct KernelFacts {
    /// The arena's tensors, each with whether the kernel may write over it.
    reads: Vec<(usize, bool)>,
    output: usize,
    /// Its further outputs, which only its first execution writes.
    others: Vec<usize>,
    is_backward: bool,
    /// How many layers with products have begun.
    clock: usize,
    /// The last step before which the slots and carries that it reads still have their values.
    deadline: usize,
    seconds: f64,
}

impl KernelFacts {
    fn touched(&self) -> impl Iterator<Item = usize> {
        self.reads.iter().map(|&(tensor, _)| tensor).chain([self.output]).chain(self.others.iter().copied())
    }
}

/// A tensor, or a copy of it.
#[derive(Clone, Copy, Default)]
struct Instance {
    bytes: u64,
    /// Positions in the sequence.
    first: usize,
    last: usize,
    /// The step that last needed it.
    step: usize,
}

pub(super) struct Simulation {
    pub candidates: Vec<Candidate>,
    /// For each step, the most live bytes during it and the recomputations before it.
    pub live: Vec<u64>,
    steps: Vec<KernelFacts>,
    writers: Vec<Vec<usize>>,
    originals: Vec<Instance>,
    /// For each tensor, whether it is never worth keeping, since it only passes between the kernels of a product.
    is_scratch: Vec<bool>,
    /// The tensors that a repeat, a port or their next value keeps, with their first and last steps.
    held: Vec<(usize, usize, usize)>,
    base_seconds: f64,
    sequence: Vec<usize>,
    /// The originals by their ids, and then the copies.
    instances: Vec<Instance>,
    current: Vec<usize>,
    /// Positions in the sequence, each with an instance that the kernel there may write over.
    takeovers: Vec<(usize, usize)>,
}

impl Simulation {
    pub fn new(schedule: &Schedule, speed: &Speed) -> Self {
        let (kernels, steps) = (&schedule.kernels, steps(&schedule.kernels, speed));
        let mut writers = vec![Vec::new(); kernels.tensors.len()];
        steps.iter().enumerate().for_each(|(index, step)| writers[step.output].push(index));
        let originals = Vec::from_iter(kernels.tensors.iter().map(|tensor| Instance {
            bytes: if matches!(tensor.home, Home::Arena) { tensor.bytes().0 } else { 0 },
            ..Instance::default()
        }));
        let held = held(schedule, &steps);
        let candidates = candidates(schedule, &steps, &writers, &held);
        let base_seconds = steps.iter().map(|step| step.seconds).sum();
        let (live, sequence, instances, current, takeovers) = Default::default();
        Self {
            candidates,
            live,
            steps,
            writers,
            originals,
            is_scratch: kernels.tensors.iter().map(|tensor| tensor.is_scratch).collect(),
            held,
            base_seconds,
            sequence,
            instances,
            current,
            takeovers,
        }
    }

    pub fn tensor_count(&self) -> usize {
        self.originals.len()
    }

    pub fn step_count(&self) -> usize {
        self.steps.len()
    }

    /// The kernels of the last run, in order.
    pub fn sequence(&self) -> &[usize] {
        &self.sequence
    }

    pub fn is_first_writer(&self, step: usize) -> bool {
        self.writers[self.steps[step].output][0] == step
    }

    /// `policies` has one for each tensor.
    pub fn run(&mut self, policies: &[Policy]) -> Score {
        self.instances.clone_from(&self.originals);
        self.current.clear();
        self.current.extend(0..self.originals.len());
        self.sequence.clear();
        self.takeovers.clear();
        let mut starts = Vec::with_capacity(self.steps.len() + 1);
        for step in 0..self.steps.len() {
            starts.push(self.sequence.len());
            if self.steps[step].is_backward {
                self.provide_for(step, step, policies);
            }
            self.execute(step, step);
        }
        starts.push(self.sequence.len());
        for &(tensor, first, last) in &self.held {
            let instance = &mut self.instances[tensor];
            (instance.first, instance.last) = (starts[first], instance.last.max(starts[last + 1] - 1));
        }

        self.count_live_bytes(&starts);
        let seconds: f64 = self.sequence.iter().map(|&step| self.steps[step].seconds).sum();
        Score { peak: self.live.iter().copied().max().unwrap_or(0), extra: seconds / self.base_seconds - 1.0 }
    }

    /// `starts` has the position in the sequence at which each step begins, and then its end.
    fn count_live_bytes(&mut self, starts: &[usize]) {
        // A kernel writes over at most one operand, which then ends before it.
        let mut previous = usize::MAX;
        for &(position, instance) in &self.takeovers {
            if self.instances[instance].last == position && position != previous {
                (self.instances[instance].last, previous) = (position.saturating_sub(1), position);
            }
        }
        let mut changes = vec![0i64; self.sequence.len() + 1];
        for instance in &self.instances {
            changes[instance.first] += instance.bytes as i64;
            changes[instance.last + 1] -= instance.bytes as i64;
        }
        let mut live = 0;
        self.live.clear();
        for step in starts.windows(2) {
            let mut most = 0;
            for change in &changes[step[0]..step[1]] {
                live += change;
                most = most.max(live as u64);
            }
            self.live.push(most);
        }
    }

    /// Recomputes what the kernel of `step` reads and is not at hand at the step `now`.
    fn provide_for(&mut self, step: usize, now: usize, policies: &[Policy]) {
        for read in 0..self.steps[step].reads.len() {
            let tensor = self.steps[step].reads[read].0;
            let needed_at = self.instances[self.current[tensor]].step;
            let is_at_hand = match policies[tensor] {
                _ if self.is_scratch[tensor] => step == now,
                Policy::Keep => true,
                Policy::Once => self.current[tensor] != tensor || needed_at == now,
                Policy::Nearby => self.steps[now].clock <= self.steps[needed_at].clock + 1,
                Policy::EachUse => needed_at == now,
            };
            if is_at_hand || self.writers[tensor].iter().any(|&writer| self.steps[writer].deadline < now) {
                continue;
            }
            for number in 0..self.writers[tensor].len() {
                let writer = self.writers[tensor][number];
                self.provide_for(writer, now, policies);
                if number == 0 {
                    self.current[tensor] = self.instances.len();
                    self.instances.push(self.originals[tensor]);
                }
                self.execute(writer, now);
            }
        }
    }

    fn execute(&mut self, step: usize, now: usize) {
        let (position, KernelFacts { reads, output, others, .. }) = (self.sequence.len(), &self.steps[step]);
        for &(tensor, may_take_over) in reads {
            let instance = self.current[tensor];
            (self.instances[instance].last, self.instances[instance].step) = (position, now);
            if may_take_over {
                self.takeovers.push((position, instance));
            }
        }
        let instance = &mut self.instances[self.current[*output]];
        let first = if self.writers[*output][0] == step { position } else { instance.first };
        *instance = Instance { first, last: position, step: now, ..*instance };
        for &other in others.iter().filter(|_| step == now) {
            self.instances[other] = Instance { first: position, last: position, step, ..self.instances[other] };
        }
        self.sequence.push(step);
    }
}

/// The tensors that a repeat, a port or their next value keeps, with their first and last steps.
fn held(Schedule { kernels, lifetimes, .. }: &Schedule, steps: &[KernelFacts]) -> Vec<(usize, usize, usize)> {
    let mut is_held = vec![false; kernels.tensors.len()];
    let mut ends = Vec::from_iter(lifetimes.spans.iter().map(|span| span.last));
    for (kernel, step) in kernels.kernels.iter().zip(steps) {
        for tensor in step.touched() {
            is_held[tensor] |= kernels.tensors[tensor].region != kernel.region;
        }
        if let Home::Replacing(present) = kernels.tensors[step.output].home {
            (is_held[present.0], ends[present.0]) = (true, ends[present.0].max(ends[step.output]));
        }
    }
    let ports = kernels.inputs.iter().chain(&kernels.outputs).chain(&kernels.requirements);
    ports.for_each(|port| is_held[port.tensor.0] = true);

    // A plan's steps begin with the uploads, and these with the first kernel.
    let step_of = |numbered: usize| numbered.saturating_sub(kernels.inputs.len()).min(steps.len().saturating_sub(1));
    let held = (0..is_held.len()).filter(|&id| is_held[id]);
    held.map(|id| (id, step_of(lifetimes.spans[id].first), step_of(ends[id]))).collect()
}

/// The arena's tensors that forward kernels write, unless they are held or too small to matter.
fn candidates(
    schedule: &Schedule,
    steps: &[KernelFacts],
    writers: &[Vec<usize>],
    held: &[(usize, usize, usize)],
) -> Vec<Candidate> {
    let (kernels, negligible) = (&schedule.kernels, schedule.peak().0 / NEGLIGIBLE);
    let held = HashSet::<usize>::from_iter(held.iter().map(|&(tensor, ..)| tensor));
    let saved =
        HashSet::<usize>::from_iter(steps.iter().filter(|step| step.is_backward).flat_map(KernelFacts::touched));
    let (mut families, mut candidates) = (HashMap::new(), Vec::new());
    for (tensor, (stored, writers)) in kernels.tensors.iter().zip(writers).enumerate() {
        let is_large = matches!(stored.home, Home::Arena) && stored.bytes().0 > negligible;
        let is_forward = !writers.is_empty() && writers.iter().all(|&writer| !steps[writer].is_backward);
        if is_large && is_forward && !held.contains(&tensor) && !stored.is_scratch {
            let ends_product = |writer: usize| steps[writer].touched().any(|it| kernels.tensors[it].is_scratch);
            let is_product = writers.iter().any(|&writer| kernels.kernels[writer].flops > 0 || ends_product(writer));
            let next = families.len();
            let family = *families.entry((&stored.name, stored.ty.shape.get(1..), is_product)).or_insert(next);
            candidates.push(Candidate { tensor, is_product, is_saved: saved.contains(&tensor), family });
        }
    }
    candidates
}

fn steps(kernels: &Kernels, speed: &Speed) -> Vec<KernelFacts> {
    let mut replaced_at = vec![usize::MAX; kernels.tensors.len()];
    for (step, kernel) in kernels.kernels.iter().enumerate() {
        kernel.writes().filter_map(|it| kernels.replaced_by(it)).for_each(|present| replaced_at[present.0] = step);
    }
    // Scratch is computed again with its reader, which therefore has its deadline too.
    let (mut clock, mut layer) = (0, None);
    let step = |kernel: &'_ Kernel| {
        let reads = kernel.reads();
        let deadline = reads.iter().map(|read| replaced_at[read.0]).min().unwrap_or(usize::MAX);
        if kernels.tensors[kernel.output.0].is_scratch {
            replaced_at[kernel.output.0] = deadline;
        }
        if kernel.flops > 0 && layer.replace(kernel.layer.clone()).as_ref() != Some(&kernel.layer) {
            clock += 1;
        }
        let is_in_arena = |id: &&TensorId| matches!(kernels.tensors[id.0].home, Home::Arena);

        let is_fresh = is_in_arena(&&kernel.output);
        let read = |&id: &TensorId| (id.0, is_fresh && may_take_over(kernels, kernel, id));
        KernelFacts {
            reads: reads.iter().filter(is_in_arena).map(read).collect(),
            output: kernel.output.0,
            others: kernel.writes().skip(1).map(|other| other.0).collect(),
            is_backward: kernel.is_backward,
            clock,
            deadline,
            seconds: kernels.times(kernel) as f64 * speed.seconds(kernels.work_of(kernel)),
        }
    };
    kernels.kernels.iter().map(step).collect()
}
