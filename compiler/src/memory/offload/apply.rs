//! Writes the moves as kernels. Each upload and each run again makes a new tensor.

use tenure_core::plan::{Measure, TensorId, Window};

use super::Offload;
use super::facts::Facts;
use super::moves::Move;
use crate::Options;
use crate::kernel::{Home, Kernel, Kernels, Stored};
use crate::memory::stream::{move_homes, upload_for_each_use};
use crate::memory::{Lifetimes, Schedule};

pub(super) fn apply(schedule: &Schedule, facts: &Facts, offload: &Offload, options: &Options) -> Schedule {
    let old = &schedule.kernels;
    let ids = Vec::from_iter(old.tensors().map(|(id, _)| id));
    let kernels = Kernels { kernels: Vec::new(), ..old.clone() };
    let is_at_home = facts.flags(&offload.on_host);
    let mut writer =
        Writer { old, facts, kernels, on_device: ids.clone(), on_host: ids, is_at_home, counts: Counts::default() };
    let mut measures = schedule.measures.clone();
    measures.extend(move_homes(&mut writer.kernels, offload.on_host.iter().copied()));
    let mut has_run = vec![false; facts.steps.len()];
    for &next in &offload.moves.list {
        match next {
            Move::Run(step) if std::mem::replace(&mut has_run[step], true) => writer.run_again(step),
            Move::Run(step) => writer.run(step),
            Move::Download(id) => writer.download(id),
            Move::Upload(id) => writer.upload(id),
        }
    }
    let Writer { mut kernels, counts: Counts { tensors, products, flops, spilled }, .. } = writer;
    upload_for_each_use(&mut kernels);
    measures.extend((tensors > 0).then_some(Measure::Recomputation { tensors, products }));
    measures.extend((spilled > 0).then_some(Measure::Spilling { tensors: spilled }));
    let (lifetimes, recomputed_flops) = (Lifetimes::new(&kernels, options), schedule.recomputed_flops + flops);
    Schedule { graph: schedule.graph.clone(), kernels, lifetimes, measures, recomputed_flops }
}

#[derive(Default)]
struct Counts {
    /// Computed again.
    tensors: usize,
    products: usize,
    flops: u64,
    spilled: usize,
}

struct Writer<'a> {
    old: &'a Kernels,
    facts: &'a Facts,
    kernels: Kernels,
    /// For each old tensor, its latest copy on either side.
    on_device: Vec<TensorId>,
    on_host: Vec<TensorId>,
    /// For each old tensor, whether its home is on the host.
    is_at_home: Vec<bool>,
    counts: Counts,
}

impl Writer<'_> {
    fn run(&mut self, step: usize) {
        let step = &self.facts.steps[step];
        for &id in &step.writes {
            let Some(present) = self.facts.tensors[id].replaces else { continue };
            // The next value takes the place of the present one's copy, if there is one.
            let home =
                if step.reads.contains(&present) { Home::Replacing(self.on_device[present]) } else { Home::Arena };
            if self.is_at_home[id] {
                self.on_device[id] = self.copy(id, home);
            } else if self.facts.tensors[id].is_in_arena {
                self.kernels.tensors[id].home = home;
            }
        }
        self.old.kernels[step.kernels.clone()].iter().for_each(|kernel| self.push(kernel.clone(), &step.reads));
    }

    fn run_again(&mut self, number: usize) {
        let step = &self.facts.steps[number];
        let (kernel, id) = (self.old.kernels[step.kernels.start].alone(), step.writes[0]);
        if self.facts.is_first_writer(number, id) {
            let is_new = self.on_device[id].0 == id && !kernel.is_transfer();
            self.counts.tensors += usize::from(is_new && !self.old.tensors[id].is_scratch);
            self.counts.products += usize::from(is_new && kernel.flops > 0);
            self.on_device[id] = self.copy(id, Home::Arena);
            if !kernel.is_transfer() {
                self.kernels.tensors[self.on_device[id].0].name += " (recomputed)";
            }
        }
        self.counts.flops += kernel.flops;
        self.push(Kernel { layer: format!("{} (recomputed)", kernel.layer).into(), ..kernel }, &step.reads);
    }

    /// A repeat's kernels read the weights at their homes, and get uploads of their own later.
    fn push(&mut self, mut kernel: Kernel, reads: &[usize]) {
        for &read in reads.iter().filter(|&&read| self.on_device[read].0 != read) {
            kernel.redirect(TensorId(read), self.on_device[read]);
        }
        let others = kernel.joined.iter_mut().map(|it| &mut it.0).chain(&mut kernel.statistics);
        others.chain([&mut kernel.output]).for_each(|written| *written = self.on_device[written.0]);
        self.kernels.kernels.push(kernel);
    }

    fn download(&mut self, id: usize) {
        if !self.is_at_home[id] {
            self.on_host[id] = self.copy(id, Home::Spilled);
            self.counts.spilled += 1;
        }
        self.transfer(self.on_device[id], self.on_host[id]);
    }

    fn upload(&mut self, id: usize) {
        self.on_device[id] = self.copy(id, Home::Arena);
        self.transfer(self.on_host[id], self.on_device[id]);
    }

    fn transfer(&mut self, from: TensorId, to: TensorId) {
        let window = Window::at_origin(self.kernels.tensors[from.0].ty.shape.len());
        self.kernels.kernels.push(Kernel::transfer(from, to, window, None));
    }

    fn copy(&mut self, id: usize, home: Home) -> TensorId {
        self.kernels.add(Stored { home, ..self.old.tensors[id].clone() })
    }
}
