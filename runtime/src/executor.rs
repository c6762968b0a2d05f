//! A program on a device, with all the memory that it will ever use.

use std::borrow::Borrow;
use std::collections::BTreeSet;
use std::time::Duration;

use tenure_compiler::interp::InterpretError;
use tenure_compiler::plan::{Location, Space, Staging};
use tenure_compiler::{Array, Artifact, Bytes, InputError, Manifest, Plan, Program, Slot, Weights};

use crate::kernels::Kernels;
use crate::memory::{Memory, OVERFLOW_FLAGS};
use crate::pipelines::{self, Pipelines};
use crate::route::{Part, route};
use crate::{Device, Error, Outputs};

/// It can be moved to another thread, and several can share a device.
pub struct Executor {
    device: Device,
    manifest: Manifest,
    /// For each plan.
    kernels: Vec<Kernels>,
    pipelines: Pipelines,
    memory: Memory,
}

/// The pipelines of an executor that has given its memory back.
#[doc(hidden)]
pub struct Unloaded {
    device: Device,
    pipelines: Pipelines,
}

impl Executor {
    /// Takes all device memory, builds the pipelines and uploads the weights.
    pub fn new(artifact: &Artifact, device: &Device) -> Result<Self, Error> {
        Self::new_with_progress(artifact, device, |_, _| {})
    }

    /// As [`new`](Self::new), straight from a program and the source of its weights.
    pub fn load(program: &Program, weights: &dyn Weights, device: &Device) -> Result<Self, Error> {
        Self::load_with_progress(program, weights, device, |_, _| {})
    }

    /// `progress` gets the number of weights that are done, and of all.
    pub fn new_with_progress(
        artifact: &Artifact,
        device: &Device,
        progress: impl FnMut(usize, usize),
    ) -> Result<Self, Error> {
        let mut executor = Self::allocate(artifact.manifest(), device)?;
        executor.fill(artifact.manifest(), artifact.residents(), |memory, it| memory.write(&[it]), progress)?;
        Ok(executor)
    }

    pub fn load_with_progress(
        program: &Program,
        weights: &dyn Weights,
        device: &Device,
        progress: impl FnMut(usize, usize),
    ) -> Result<Self, Error> {
        let mut executor = Self::allocate(program.manifest(), device)?;
        executor.take_new_plans(program, weights, progress)?;
        Ok(executor)
    }

    /// Takes on the plans that [`Program::extend`] has added to the program that this executor was loaded from.
    pub fn catch_up(&mut self, program: &Program, weights: &dyn Weights) -> Result<(), Error> {
        if !program.plan().buffers.starts_with(&self.plan().buffers)
            || program.manifest().plans.len() < self.kernels.len()
        {
            return Err(Error::Value("the executor was loaded from another program".into()));
        }
        self.take_new_plans(program, weights, |_, _| {})
    }

    /// Reads the parameters of these names from `weights` again, as trained state or as frozen weights. Only what was
    /// folded from them is computed and uploaded. The executor must have [caught up](Self::catch_up) with the program.
    pub fn update(&mut self, program: &Program, weights: &dyn Weights, names: &[impl AsRef<str>]) -> Result<(), Error> {
        if program.manifest().plans.len() != self.kernels.len() || program.plan().buffers != self.plan().buffers {
            return Err(Error::Value("the executor has other plans than the program; call `catch_up` first".into()));
        }
        let names = BTreeSet::from_iter(names.iter().map(AsRef::as_ref));
        let mut residents = program.residents_from(weights, |name| names.contains(name));
        let planned = self.plan().total_bytes();
        self.device.guarded(planned, || residents.try_for_each(|resident| send(&mut self.memory, resident)))
    }

    /// Frees the device's memory. What is left spares [`load_again`](Self::load_again) building its pipelines.
    #[doc(hidden)]
    pub fn unload(self) -> Unloaded {
        let Self { device, pipelines, kernels, memory, .. } = self;
        drop((kernels, memory));
        // Buffers go back to the driver at the next poll. A lost device is reported at its next use.
        _ = device.wait();
        Unloaded { device, pipelines }
    }

    #[doc(hidden)]
    pub fn load_again(unloaded: &Unloaded, program: &Program, weights: &dyn Weights) -> Result<Self, Error> {
        let mut executor = Self::allocate(program.manifest(), &unloaded.device)?;
        executor.pipelines.clone_from(&unloaded.pipelines);
        executor.take_new_plans(program, weights, |_, _| {})?;
        Ok(executor)
    }

    fn take_new_plans(
        &mut self,
        program: &Program,
        weights: &dyn Weights,
        progress: impl FnMut(usize, usize),
    ) -> Result<(), Error> {
        self.fill(program.manifest(), program.residents(weights, self.kernels.len()), send, progress)
    }

    fn allocate(manifest: &Manifest, device: &Device) -> Result<Self, Error> {
        let plan = &manifest.plans[0];
        device.check_runs(&plan.target)?;
        let memory = device.guarded(plan.total_bytes(), || Ok(Memory::new(device, plan)))?;
        Ok(Self {
            device: device.clone(),
            manifest: manifest.clone(),
            kernels: Vec::new(),
            pipelines: Pipelines::new(),
            memory,
        })
    }

    /// Readies those of the manifest's plans that have no kernels yet.
    fn fill<T>(
        &mut self,
        manifest: &Manifest,
        residents: impl ExactSizeIterator<Item = T>,
        send: impl Fn(&mut Memory, T) -> Result<(), Error>,
        mut progress: impl FnMut(usize, usize),
    ) -> Result<(), Error> {
        let (device, plans, planned) = (&self.device, &manifest.plans[self.kernels.len()..], self.plan().total_bytes());
        let shaders = plans.iter().flat_map(|plan| &plan.shaders).filter(|wgsl| !self.pipelines.contains_key(*wgsl));
        let (shaders, total) = (Vec::from_iter(BTreeSet::from_iter(shaders)), residents.len());
        self.memory.add_host_buffers(&manifest.plans[0])?;
        let upload = || {
            (1..)
                .zip(residents)
                .try_for_each(|(done, resident)| send(&mut self.memory, resident).map(|()| progress(done, total)))
        };
        self.pipelines.extend(pipelines::build(device, shaders, planned, || device.guarded(planned, upload))?);
        let bind = |plan| Kernels::new(device, plan, &self.memory.on_device, &self.pipelines);
        let kernels = device.guarded(planned, || Ok(Vec::from_iter(plans.iter().map(bind))))?;
        self.kernels.extend(kernels);
        self.manifest = manifest.clone();
        Ok(())
    }

    pub fn manifest(&self) -> &Manifest {
        &self.manifest
    }

    /// The first plan, whose memory is that of all.
    pub fn plan(&self) -> &Plan {
        &self.manifest.plans[0]
    }

    /// The plans that a run on these inputs takes in turn.
    pub fn plans_for(&self, inputs: &[(impl AsRef<str>, impl Borrow<Array>)]) -> Result<Vec<&Plan>, Error> {
        Ok(route(&self.manifest, |_| true, &borrowed(inputs))?
            .into_iter()
            .map(|part| &self.manifest.plans[part.plan])
            .collect())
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
    /// the manifest run. At least one must be allowed.
    #[doc(hidden)]
    pub fn run_among(
        &mut self,
        is_allowed: impl Fn(usize) -> bool,
        inputs: &[(impl AsRef<str>, impl Borrow<Array>)],
        is_wanted: impl Fn(&str) -> bool,
        mut goes_on: impl FnMut() -> bool,
    ) -> Result<Outputs, Error> {
        let inputs = borrowed(inputs);
        let planned = self.plan().total_bytes();
        let run_part = |(number, part): (usize, Part)| {
            if number > 0 && !goes_on() {
                return Err(Error::Stopped);
            }
            let plan = &self.manifest.plans[part.plan];
            upload(&mut self.memory, plan, &part.inputs(&self.manifest, &inputs))?;
            self.kernels[part.plan].run(&self.device, plan, &mut self.memory, &mut goes_on)?;
            download(&self.memory, plan, &is_wanted)
        };
        let parts = route(&self.manifest, is_allowed, &inputs)?;
        self.device.guarded(planned, || parts.into_iter().enumerate().map(run_part).collect()).and_then(Outputs::joined)
    }

    /// Runs the first of [`plans_for`](Self::plans_for), and gives the device's time for each of its
    /// [`Plan::dispatches`]. It takes 32 bytes more.
    #[doc(hidden)]
    pub fn profile(&mut self, inputs: &[(impl AsRef<str>, impl Borrow<Array>)]) -> Result<Vec<Duration>, Error> {
        let inputs = borrowed(inputs);
        let part = route(&self.manifest, |_| true, &inputs)?.remove(0);
        let plan = &self.manifest.plans[part.plan];
        self.device.guarded(plan.total_bytes(), || {
            upload(&mut self.memory, plan, &part.inputs(&self.manifest, &inputs))?;
            self.kernels[part.plan].run_timed(&self.device, plan, &mut self.memory)
        })
    }

    /// What runs change on the device: trained weights, running statistics and an optimiser's moments.
    pub fn slots(&self) -> &[Slot] {
        &self.manifest.slots
    }

    /// The present value of one of the [`slots`](Self::slots), in the model's own layout.
    pub fn read_state(&mut self, name: &str) -> Result<Array, Error> {
        let slot = self.slots().iter().find(|slot| slot.name == name);
        let slot =
            slot.ok_or_else(|| Error::Value(format!("no run changes `{name}`, so the device has no slot for it")))?;
        let words = self.device.guarded(self.plan().total_bytes(), || self.memory.read(&slot.stretches()))?;
        slot.decode(words).map_err(|error| Error::Driver(error.to_string()))
    }

    /// Fills the arena with NaN. No result may change, since a run reads only what it has written.
    #[doc(hidden)]
    pub fn poison_arena(&mut self) -> Result<(), Error> {
        let words = vec![f32::NAN.to_bits(); Staging::LARGEST_SLOT.0 as usize / 4];
        let mut transfers = Vec::new();
        for (buffer, planned) in self.plan().buffers.iter().enumerate().filter(|(_, it)| it.space == Space::Arena) {
            let count = planned.bytes.0 as usize / 4;
            transfers.extend((0..count).step_by(words.len()).map(|start| {
                (
                    Location { buffer, offset: Bytes(4 * start as u64) },
                    bytemuck::cast_slice(&words[..words.len().min(count - start)]),
                )
            }));
        }
        self.device.guarded(self.plan().total_bytes(), || self.memory.write(&transfers))
    }
}

fn send(memory: &mut Memory, resident: Result<(Location, Vec<u32>), InterpretError>) -> Result<(), Error> {
    let (location, words) = resident.map_err(Error::Weights)?;
    memory.write(&[(location, bytemuck::cast_slice(&words))])
}

/// `arrays` are in the order of the plan's inputs, and of their types.
fn upload(memory: &mut Memory, plan: &Plan, arrays: &[Array]) -> Result<(), Error> {
    let ports = &plan.inputs;
    let words = ports.iter().zip(arrays).map(|(port, array)| {
        array.device_words().map_err(|cause| InputError::Value { name: port.name.clone(), cause })
    });
    let words = words.collect::<Result<Vec<_>, _>>()?;
    let transfers =
        ports.iter().zip(&words).map(|(port, words)| (plan[port.tensor].location, bytemuck::cast_slice(words)));
    memory.write(&Vec::from_iter(transfers))
}

fn download(memory: &Memory, plan: &Plan, is_wanted: impl Fn(&str) -> bool) -> Result<Outputs, Error> {
    let wanted = || plan.outputs.iter().filter(|port| is_wanted(&port.name));
    let tensors = plan.requirements.iter().chain(wanted()).map(|port| &plan[port.tensor]);
    let flags = (Location { buffer: OVERFLOW_FLAGS, offset: Bytes(0) }, plan.staging.overflow_flags);
    let transfers = tensors.map(|tensor| (tensor.location, tensor.ty.device_bytes()));
    let mut results = memory.read(&Vec::from_iter(transfers.chain([flags])))?;
    // An overflow comes first, since its NaN fails other checks too.
    refuse_overflow(plan, &results.pop().unwrap_or_default())?;
    let mut results = results.into_iter();
    if let Some((unmet, _)) = plan.requirements.iter().zip(&mut results).find(|(_, holds)| holds[0] == 0) {
        return Err(Error::Value(unmet.name.clone()));
    }
    let outputs = wanted().zip(results).map(|(port, words)| {
        let array = Array::from_device_words(plan[port.tensor].ty.clone(), words);
        Ok((port.name.clone(), array.map_err(|error| Error::Driver(error.to_string()))?))
    });
    outputs.collect::<Result<_, _>>().map(Outputs)
}

fn refuse_overflow(plan: &Plan, flags: &[u32]) -> Result<(), Error> {
    let Some(first) = flags.iter().position(|&flag| flag != 0) else { return Ok(()) };
    // A plan that was added later may have more such kernels than there are flags.
    let flagged = plan.dispatches().into_iter().zip(plan.overflow_flags());
    let layers = flagged.filter(|it| it.1 == Some(Bytes(4 * first as u64))).map(|((dispatch, _), _)| &*dispatch.layer);
    let layers = Vec::from_iter(BTreeSet::from_iter(layers)).join("` or `");
    Err(Error::Value(format!(
        "`{layers}` gives a value above 65,504 in size, which does not fit f16; use --precision f32"
    )))
}

fn borrowed(inputs: &[(impl AsRef<str>, impl Borrow<Array>)]) -> Vec<(&str, &Array)> {
    inputs.iter().map(|(name, array)| (name.as_ref(), array.borrow())).collect()
}
