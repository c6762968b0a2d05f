//! A program on a device, with all the memory that it will ever use.

use std::collections::{BTreeSet, HashSet};

use tenure_core::plan::Location;
use tenure_core::{
    Array, Artifact, Bytes, InterpretError, Kind, Loadable, Manifest, Plan, SharedBytes, Slot, Wanted, Weights,
};

use crate::memory::Memory;
use crate::pipelines::{self, Pipelines};
use crate::ports::{download, upload};
use crate::route::route;
use crate::steps::Steps;
use crate::{Device, Error, Outputs};

/// Its methods are those of the blocking `Executor`, which describes them.
pub struct Engine {
    pub(crate) device: Device,
    pub(crate) manifest: Manifest,
    /// For each plan.
    pub(crate) steps: Vec<Steps>,
    pub(crate) memory: Memory,
    /// Whatever else uses the memory ends it.
    pub(crate) paused: Option<Paused>,
    pipelines: Pipelines,
}

/// A run that waits for its gradients.
pub(crate) struct Paused {
    pub plan: usize,
    pub dims: Vec<usize>,
    /// The steps that are done.
    pub steps: usize,
}

/// The pipelines of an executor that has given its memory back.
pub struct Unloaded {
    device: Device,
    pipelines: Pipelines,
}

impl From<&Device> for Unloaded {
    fn from(device: &Device) -> Self {
        Self { device: device.clone(), pipelines: Pipelines::new() }
    }
}

impl Engine {
    pub async fn new(artifact: &Artifact, device: &Device, progress: impl FnMut(usize, usize)) -> Result<Self, Error> {
        let mut engine = Self::allocate(artifact.manifest(), &device.into()).await?;
        engine.take_new_plans(artifact.manifest(), artifact.residents().map(Ok), Bytes(0), progress).await?;
        Ok(engine)
    }

    /// `earlier` is a device, or what an engine left on one.
    pub async fn load(
        program: &impl Loadable,
        weights: &dyn Weights,
        earlier: &Unloaded,
        progress: impl FnMut(usize, usize),
    ) -> Result<Self, Error> {
        let mut engine = Self::allocate(program.manifest(), earlier).await?;
        engine.take_new_plans_of(program, weights, progress).await?;
        Ok(engine)
    }

    pub async fn catch_up(&mut self, program: &impl Loadable, weights: &dyn Weights) -> Result<(), Error> {
        let plans = &program.manifest().plans;
        if !plans[0].buffers.starts_with(&self.plan().buffers) || plans.len() < self.steps.len() {
            return Err(Error::Value("the executor was loaded from another program".into()));
        }
        self.take_new_plans_of(program, weights, |_, _| {}).await
    }

    pub async fn update(
        &mut self,
        program: &impl Loadable,
        weights: &dyn Weights,
        names: BTreeSet<&str>,
    ) -> Result<(), Error> {
        let plans = &program.manifest().plans;
        if plans.len() != self.steps.len() || plans[0].buffers != self.plan().buffers {
            return Err(Error::Value("the executor has other plans than the program; call `catch_up` first".into()));
        }
        self.paused = None;
        let planned = self.plan().total_bytes();
        let send_all = async {
            for resident in program.residents(weights, Wanted::ComputedFrom(&|name| names.contains(name))) {
                let (tensor, words) = resident?;
                self.memory.load(&plans[0], tensor.location, words).await?;
            }
            Ok(())
        };
        self.device.guarded(planned, send_all).await
    }

    pub async fn unload(self) -> Unloaded {
        let Self { device, pipelines, steps, memory, .. } = self;
        drop((steps, memory));
        // Buffers go back to the driver at the next poll. A lost device is reported at its next use.
        _ = device.finish().await;
        Unloaded { device, pipelines }
    }

    pub fn manifest(&self) -> &Manifest {
        &self.manifest
    }

    pub fn plan(&self) -> &Plan {
        &self.manifest.plans[0]
    }

    pub async fn run(
        &mut self,
        is_allowed: impl Fn(usize) -> bool,
        inputs: &[(&str, &Array)],
        is_wanted: impl Fn(&str) -> bool,
        mut goes_on: impl FnMut() -> bool,
    ) -> Result<Outputs, Error> {
        let (portions, planned) = (route(&self.manifest, is_allowed, inputs)?, self.plan().total_bytes());
        self.paused = None;
        let run_all = async {
            let mut results = Vec::new();
            for portion in portions {
                if !results.is_empty() && !goes_on() {
                    return Err(Error::Stopped);
                }
                let plan = &self.manifest.plans[portion.plan];
                upload(&mut self.memory, plan, &portion.dims, &portion.inputs(&self.manifest, inputs)).await?;
                let (steps, all) = (&self.steps[portion.plan], 0..plan.steps.len());
                steps.run(all, plan, &portion.dims, &is_wanted, &mut self.memory, &mut goes_on).await?;
                results.push(download(&mut self.memory, plan, &portion.dims, &is_wanted).await?);
            }
            Ok(results)
        };
        self.device.guarded(planned, run_all).await.and_then(Outputs::joined)
    }

    pub async fn read_state(&mut self, name: &str) -> Result<Array, Error> {
        let slot = self.manifest.slots.iter().find(|slot| slot.name == name);
        let slot =
            slot.ok_or_else(|| Error::Value(format!("no run changes `{name}`, so the device has no slot for it")))?;
        self.memory.forget_downloads();
        let words =
            self.device.guarded(self.manifest.plans[0].total_bytes(), self.memory.read(&slot.stretches())).await?;
        slot.decode(words).map_err(|error| Error::Driver(error.to_string()))
    }

    pub async fn reset_caches(&mut self) -> Result<(), Error> {
        self.paused = None;
        let caches = self.manifest.slots.iter().filter(|slot| slot.kind == Kind::Cache);
        let clear = async {
            self.memory.clear(caches.flat_map(Slot::stretches));
            Ok(())
        };
        self.device.guarded(self.manifest.plans[0].total_bytes(), clear).await
    }

    pub(crate) async fn allocate(
        manifest: &Manifest,
        Unloaded { device, pipelines }: &Unloaded,
    ) -> Result<Self, Error> {
        let plan = &manifest.plans[0];
        manifest.plans.iter().try_for_each(|plan| device.check_runs(plan))?;
        let memory = device.guarded(plan.total_bytes(), async { Ok(Memory::new(device, plan)) }).await?;
        Ok(Self {
            device: device.clone(),
            manifest: manifest.clone(),
            steps: Vec::new(),
            memory,
            paused: None,
            pipelines: pipelines.clone(),
        })
    }

    async fn take_new_plans_of(
        &mut self,
        program: &impl Loadable,
        weights: &dyn Weights,
        progress: impl FnMut(usize, usize),
    ) -> Result<(), Error> {
        let wanted = Wanted::FromPlan(self.steps.len());
        let residents = program.residents(weights, wanted).map(|it| it.map(|(tensor, words)| (tensor.location, words)));
        self.take_new_plans(program.manifest(), residents, program.bytes_to_copy(weights, wanted), progress).await
    }

    /// Readies those of the manifest's plans that are not bound yet, and sends the resident tensors that they bring.
    /// `copies` is what the streamed ones add to the host's memory.
    pub(crate) async fn take_new_plans(
        &mut self,
        manifest: &Manifest,
        residents: impl ExactSizeIterator<Item = Result<(Location, SharedBytes), InterpretError>>,
        copies: Bytes,
        mut progress: impl FnMut(usize, usize),
    ) -> Result<(), Error> {
        self.paused = None;
        let (device, plans, planned) = (&self.device, &manifest.plans[self.steps.len()..], self.plan().total_bytes());
        self.memory.host.add_buffers(&manifest.plans[0], copies)?;

        let total = residents.len();
        let send_all = async {
            for (done, resident) in (1..).zip(residents) {
                let (location, words) = resident?;
                self.memory.load(&manifest.plans[0], location, words).await?;
                progress(done, total);
            }
            Ok(())
        };
        let shaders = plans.iter().flat_map(|plan| &plan.shaders).filter(|wgsl| !self.pipelines.contains_key(*wgsl));
        let shaders = Vec::from_iter(HashSet::<_>::from_iter(shaders));
        self.pipelines.extend(pipelines::build(device, shaders, planned, device.guarded(planned, send_all)).await?);

        let bind = |plan| Steps::new(device, plan, &self.memory.on_device, &self.pipelines);
        let bind_all = async {
            let steps = Vec::from_iter(plans.iter().map(bind));
            // Where only the batch varies, the first run uses every kernel, as that of a fixed plan does.
            let varies = |plan: &Plan| (0..plan.ranges.dims.len()).any(|dim| plan.source_of(dim) != Some((0, 0)));
            let varying = steps.iter().zip(plans).filter(|(_, plan)| varies(plan));
            // A browser compiles at once, and warns of an empty launch.
            if !cfg!(target_family = "wasm") {
                varying.for_each(|(steps, _)| steps.warm_up(&self.memory.queue));
            }
            device.finish().await.map(|()| steps)
        };
        let steps = device.guarded(planned, bind_all).await?;
        self.steps.extend(steps);
        self.manifest = manifest.clone();
        Ok(())
    }
}
