//! A program on a device, with all the memory that it will ever use.

use std::borrow::Borrow;
use std::collections::BTreeSet;
use std::time::Duration;

use tenure_compiler::plan::{Location, Space, Staging};
use tenure_compiler::{Array, Bytes, InputError, InputSpec, Plan, Program, Slot, Weights};
use wgpu::BufferUsages;

use crate::kernels::{Kernels, pipeline};
use crate::staging::Ring;
use crate::{Device, Error, Outputs};

pub struct Executor {
    device: Device,
    plans: Vec<(Plan, Kernels)>,
    slots: Vec<Slot>,
    buffers: Vec<wgpu::Buffer>,
    ring: Ring,
}

impl Executor {
    /// Takes all device memory, builds the pipelines and uploads the weights.
    pub fn load(program: &Program, weights: &dyn Weights, device: &Device) -> Result<Self, Error> {
        Self::load_with_progress(program, weights, device, |_, _| {})
    }

    /// As [`load`](Self::load); `progress` gets the number of shaders and weights that are done, and of all.
    pub fn load_with_progress(
        program: &Program,
        weights: &dyn Weights,
        device: &Device,
        mut progress: impl FnMut(usize, usize),
    ) -> Result<Self, Error> {
        let plan = program.plan();
        if let Some(lacking) = plan.target.lacking_in(device.target()) {
            return Err(Error::MissingFeature { device: device.to_string(), lacking });
        }
        let (buffers, ring) = device.guarded(plan.total_bytes(), || {
            let usage = BufferUsages::STORAGE | BufferUsages::COPY_SRC | BufferUsages::COPY_DST;
            let buffers =
                plan.buffers.iter().map(|buffer| device.buffer(&format!("{:?}", buffer.space), buffer.bytes, usage));
            Ok((Vec::from_iter(buffers), Ring::new(device, plan.staging)))
        })?;

        let residents = program.residents(weights);
        let shaders = BTreeSet::from_iter(program.plans().iter().flat_map(|plan| &plan.shaders));
        let (mut done, total) = (0, residents.len() + shaders.len());
        let mut advance = || {
            done += 1;
            progress(done, total);
        };
        let plans = device.guarded(plan.total_bytes(), || {
            for resident in residents {
                let (tensor, array) = resident?;
                let words =
                    array.device_words().map_err(|cause| Error::Value(format!("`{}`: {cause}", tensor.name)))?;
                ring.upload(device, &buffers, &[(tensor.location, &words)])?;
                advance();
            }
            let pipelines =
                shaders.iter().map(|wgsl| (wgsl.as_str(), pipeline(device, wgsl))).inspect(|_| advance()).collect();
            Ok(program
                .plans()
                .iter()
                .map(|plan| (plan.clone(), Kernels::new(device, plan, &buffers, &pipelines)))
                .collect())
        })?;
        Ok(Self { device: device.clone(), plans, slots: program.slots(), buffers, ring })
    }

    /// The program's first plan. All have the same buffers.
    pub fn plan(&self) -> &Plan {
        &self.plans[0].0
    }

    /// Runs the plan that takes inputs of these names and shapes. A float input of any width is converted.
    pub fn run(&mut self, inputs: &[(impl AsRef<str>, impl Borrow<Array>)]) -> Result<Outputs, Error> {
        let (plan, kernels) = self.plan_for(inputs);
        self.device.guarded(plan.total_bytes(), || {
            self.upload(plan, inputs)?;
            kernels.run(&self.device)?;
            self.download(plan)
        })
    }

    /// Runs the model, and gives the device's time for each of [`Plan::dispatches`]. It takes 32 bytes more.
    pub fn profile(&mut self, inputs: &[(impl AsRef<str>, impl Borrow<Array>)]) -> Result<Vec<Duration>, Error> {
        let (plan, kernels) = self.plan_for(inputs);
        self.device.guarded(plan.total_bytes(), || {
            self.upload(plan, inputs)?;
            kernels.run_timed(&self.device)
        })
    }

    /// What runs change on the device: trained weights, running statistics and an optimiser's moments.
    pub fn slots(&self) -> &[Slot] {
        &self.slots
    }

    /// The present value of one of the [`slots`](Self::slots), in the model's own layout.
    pub fn read_state(&mut self, name: &str) -> Result<Array, Error> {
        let slot = self.slots.iter().find(|slot| slot.name == name);
        let slot =
            slot.ok_or_else(|| Error::Value(format!("no run changes `{name}`, so the device has no slot for it")))?;
        let transfers = [(slot.location, slot.ty.device_bytes())];
        let words = self
            .device
            .guarded(self.plan().total_bytes(), || self.ring.download(&self.device, &self.buffers, &transfers));
        slot.decode(words?.remove(0)).map_err(|error| Error::Driver(error.to_string()))
    }

    /// Fills the arena with NaN. No result may change, since a run reads only what it has written.
    pub fn poison_arena(&mut self) -> Result<(), Error> {
        let words = vec![f32::NAN.to_bits(); Staging::LARGEST_SLOT.0 as usize / 4];
        let mut transfers = Vec::new();
        for (buffer, planned) in self.plan().buffers.iter().enumerate().filter(|(_, it)| it.space == Space::Arena) {
            let count = planned.bytes.0 as usize / 4;
            transfers.extend((0..count).step_by(words.len()).map(|start| {
                (Location { buffer, offset: Bytes(4 * start as u64) }, &words[..words.len().min(count - start)])
            }));
        }
        self.device.guarded(self.plan().total_bytes(), || self.ring.upload(&self.device, &self.buffers, &transfers))
    }

    /// Where none fits, the nearest, whose refusal will say what is wrong.
    fn plan_for(&self, given: &[(impl AsRef<str>, impl Borrow<Array>)]) -> &(Plan, Kernels) {
        let distance = |(plan, _): &&(Plan, Kernels)| {
            let port = |name: &str| plan.inputs.iter().find(|port| port.name == name);
            let pairs =
                Vec::from_iter(given.iter().filter_map(|(name, array)| Some((port(name.as_ref())?, array.borrow()))));
            let misshapen = pairs.iter().filter(|(port, array)| plan[port.tensor].ty.shape != array.shape()).count();
            (given.len() - pairs.len(), plan.inputs.len().abs_diff(pairs.len()), misshapen)
        };
        self.plans.iter().min_by_key(distance).expect("a program has a plan")
    }

    fn upload(&self, plan: &Plan, given: &[(impl AsRef<str>, impl Borrow<Array>)]) -> Result<(), Error> {
        let (ports, mut arrays) = (&plan.inputs, Vec::new());
        let names = || given.iter().map(|(name, _)| name.as_ref());
        if let Some(name) = names().find(|name| ports.iter().all(|port| port.name != *name)) {
            let known = ports.iter().map(|port| port.name.clone()).collect();
            return Err(InputError::Unknown { kind: "input", name: name.into(), known }.into());
        }
        for port in ports {
            let spec = InputSpec::fixed(&port.name, &plan[port.tensor].ty);
            let mut matching = given.iter().filter(|(name, _)| name.as_ref() == port.name);
            arrays.push(match (matching.next(), matching.next()) {
                (Some((_, array)), None) => spec.convert(array.borrow()),
                (Some(_), Some(_)) => Err(InputError::Repeated(spec.name)),
                (None, _) => Err(InputError::Missing { expected: spec.describe(), name: spec.name }),
            }?);
        }
        let words = ports.iter().zip(&arrays).map(|(port, array)| {
            array.device_words().map_err(|cause| InputError::Value { name: port.name.clone(), cause })
        });
        let words = words.collect::<Result<Vec<_>, _>>()?;
        let transfers = ports.iter().zip(&words).map(|(port, words)| (plan[port.tensor].location, &**words));
        self.ring.upload(&self.device, &self.buffers, &Vec::from_iter(transfers))
    }

    fn download(&self, plan: &Plan) -> Result<Outputs, Error> {
        let tensors = plan.requirements.iter().chain(&plan.outputs).map(|port| &plan[port.tensor]);
        let transfers: Vec<_> = tensors.map(|tensor| (tensor.location, tensor.ty.device_bytes())).collect();
        let mut results = self.ring.download(&self.device, &self.buffers, &transfers)?.into_iter();
        if let Some((unmet, _)) = plan.requirements.iter().zip(&mut results).find(|(_, holds)| holds[0] == 0) {
            return Err(Error::Value(unmet.name.clone()));
        }
        let outputs = plan.outputs.iter().zip(results).map(|(port, words)| {
            let array = Array::from_device_words(plan[port.tensor].ty.clone(), words);
            Ok((port.name.clone(), array.map_err(|error| Error::Driver(error.to_string()))?))
        });
        outputs.collect::<Result<_, _>>().map(Outputs)
    }
}
