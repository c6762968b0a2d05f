use std::borrow::Borrow;
use std::time::Duration;

use pollster::block_on;
use tenure_core::plan::{Location, Space, Staging};
use tenure_core::{Array, Artifact, Bytes, Loadable, Manifest, Plan, Slot, Weights};

use super::profile::run_timed;
use crate::ports::upload;
use crate::route::route;
use crate::{Device, Engine, Error, Outputs, Unloaded};

/// A program on a device, with all the memory that it will ever use. It can be moved to another thread, and several can
/// share a device.
pub struct Executor(Engine);

impl Executor {
    /// Takes all device memory, builds the pipelines and uploads the weights.
    pub fn new(artifact: &Artifact, device: &Device) -> Result<Self, Error> {
        Self::new_with_progress(artifact, device, |_, _| {})
    }

    /// As [`new`](Self::new), straight from a program and the source of its weights.
    pub fn load(program: &impl Loadable, weights: &dyn Weights, device: &Device) -> Result<Self, Error> {
        Self::load_with_progress(program, weights, device, |_, _| {})
    }

    /// `progress` gets the number of weights that are done, and of all.
    pub fn new_with_progress(
        artifact: &Artifact,
        device: &Device,
        progress: impl FnMut(usize, usize),
    ) -> Result<Self, Error> {
        block_on(Engine::new(artifact, device, progress)).map(Self)
    }

    pub fn load_with_progress(
        program: &impl Loadable,
        weights: &dyn Weights,
        device: &Device,
        progress: impl FnMut(usize, usize),
    ) -> Result<Self, Error> {
        block_on(Engine::load(program, weights, &device.into(), progress)).map(Self)
    }

    /// Takes on the plans that `Program::extend` has added to the program that this executor was loaded from.
    pub fn catch_up(&mut self, program: &impl Loadable, weights: &dyn Weights) -> Result<(), Error> {
        block_on(self.0.catch_up(program, weights))
    }

    /// Reads the parameters of these names from `weights` again, as trained state or as frozen weights. Only what was
    /// folded from them is computed and uploaded. The executor must have [caught up](Self::catch_up) with the program.
    pub fn update(
        &mut self,
        program: &impl Loadable,
        weights: &dyn Weights,
        names: &[impl AsRef<str>],
    ) -> Result<(), Error> {
        block_on(self.0.update(program, weights, names.iter().map(AsRef::as_ref).collect()))
    }

    /// Frees the device's memory. What is left spares [`load_again`](Self::load_again) building its pipelines.
    pub fn unload(self) -> Unloaded {
        block_on(self.0.unload())
    }

    pub fn load_again(unloaded: &Unloaded, program: &impl Loadable, weights: &dyn Weights) -> Result<Self, Error> {
        block_on(Engine::load(program, weights, unloaded, |_, _| {})).map(Self)
    }

    pub fn manifest(&self) -> &Manifest {
        self.0.manifest()
    }

    /// The first plan, whose memory is that of all.
    pub fn plan(&self) -> &Plan {
        self.0.plan()
    }

    /// The plans that a run on these inputs takes in turn.
    pub fn plans_for(&self, inputs: &[(impl AsRef<str>, impl Borrow<Array>)]) -> Result<Vec<&Plan>, Error> {
        Ok(self.parts_for(inputs)?.into_iter().map(|(plan, _)| plan).collect())
    }

    /// As [`plans_for`](Self::plans_for), each with the values of its dimensions.
    pub fn parts_for(
        &self,
        inputs: &[(impl AsRef<str>, impl Borrow<Array>)],
    ) -> Result<Vec<(&Plan, Vec<usize>)>, Error> {
        let portions = route(self.manifest(), |_| true, &borrowed(inputs))?;
        Ok(portions.into_iter().map(|portion| (&self.manifest().plans[portion.plan], portion.dims)).collect())
    }

    /// Runs the plan that takes inputs of these names and shapes. Where there is none and rows are independent, the
    /// batch runs in parts. A float input of any width is converted.
    pub fn run(&mut self, inputs: &[(impl AsRef<str>, impl Borrow<Array>)]) -> Result<Outputs, Error> {
        self.run_while(inputs, |_| true, || true)
    }

    /// As [`run`](Self::run), with only the outputs that are wanted. It asks `goes_on` between submissions, and ends in
    /// [`Error::Stopped`] if not. A run that changes state always goes to its end.
    pub fn run_while(
        &mut self,
        inputs: &[(impl AsRef<str>, impl Borrow<Array>)],
        is_wanted: impl Fn(&str) -> bool,
        goes_on: impl FnMut() -> bool,
    ) -> Result<Outputs, Error> {
        self.run_among(|_| true, inputs, is_wanted, goes_on)
    }

    /// As [`run_while`](Self::run_while), where several plans take the same inputs: only those at allowed positions of
    /// the manifest run.
    pub fn run_among(
        &mut self,
        is_allowed: impl Fn(usize) -> bool,
        inputs: &[(impl AsRef<str>, impl Borrow<Array>)],
        is_wanted: impl Fn(&str) -> bool,
        goes_on: impl FnMut() -> bool,
    ) -> Result<Outputs, Error> {
        block_on(self.0.run(is_allowed, &borrowed(inputs), is_wanted, goes_on))
    }

    /// Runs the plan at this position up to its [pause](Plan::pause), and gives its outputs but for the gradients.
    /// `goes_on` is as for [`run_while`](Self::run_while).
    pub fn forward(
        &mut self,
        plan: usize,
        inputs: &[(impl AsRef<str>, impl Borrow<Array>)],
        goes_on: impl FnMut() -> bool,
    ) -> Result<Outputs, Error> {
        block_on(self.0.forward(plan, &borrowed(inputs), goes_on))
    }

    /// Runs the rest of that plan, once, and gives the gradients. It fails if anything else has run or was sent since.
    pub fn backward(
        &mut self,
        gradients: &[(impl AsRef<str>, impl Borrow<Array>)],
        goes_on: impl FnMut() -> bool,
    ) -> Result<Outputs, Error> {
        block_on(self.0.backward(&borrowed(gradients), goes_on))
    }

    /// Runs the first of [`plans_for`](Self::plans_for), and gives the device's time for each of its
    /// [`Plan::dispatches`]. It takes 32 bytes more.
    pub fn profile(&mut self, inputs: &[(impl AsRef<str>, impl Borrow<Array>)]) -> Result<Vec<Duration>, Error> {
        self.0.paused = None;
        let (Engine { device, manifest, steps, memory, .. }, inputs) = (&mut self.0, borrowed(inputs));
        let portion = route(manifest, |_| true, &inputs)?.remove(0);
        let plan = &manifest.plans[portion.plan];
        block_on(device.guarded(plan.total_bytes(), async {
            upload(memory, plan, &portion.dims, &portion.inputs(manifest, &inputs)).await?;
            run_timed(&steps[portion.plan], plan, &portion.dims, memory).await
        }))
    }

    /// What runs change on the device: trained weights, running statistics and an optimiser's moments.
    pub fn slots(&self) -> &[Slot] {
        &self.manifest().slots
    }

    /// The present value of one of the [`slots`](Self::slots), in the model's own layout.
    pub fn read_state(&mut self, name: &str) -> Result<Array, Error> {
        block_on(self.0.read_state(name))
    }

    /// Gives the caches among the [`slots`](Self::slots) the zeros that they began with.
    pub fn reset_caches(&mut self) -> Result<(), Error> {
        block_on(self.0.reset_caches())
    }

    /// Fills the arena with NaN. No result may change, since a run reads only what it has written.
    pub fn poison_arena(&mut self) -> Result<(), Error> {
        self.0.paused = None;
        let Engine { device, manifest, memory, .. } = &mut self.0;
        let (plan, poison) = (&manifest.plans[0], f32::NAN.to_ne_bytes().repeat(Staging::LARGEST_SLOT.0 as usize / 4));
        let mut stretches = Vec::new();
        for (buffer, planned) in plan.buffers.iter().enumerate().filter(|(_, it)| it.space == Space::Arena) {
            for offset in (0..planned.bytes.0).step_by(poison.len()) {
                let length = poison.len().min((planned.bytes.0 - offset) as usize);
                stretches.push((Location { buffer, offset: Bytes(offset) }, &poison[..length]));
            }
        }
        block_on(device.guarded(plan.total_bytes(), memory.write(&stretches)))
    }
}

fn borrowed(inputs: &[(impl AsRef<str>, impl Borrow<Array>)]) -> Vec<(&str, &Array)> {
    inputs.iter().map(|(name, array)| (name.as_ref(), array.borrow())).collect()
}
