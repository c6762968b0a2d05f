//! A plan on a device, with all the memory that it will ever use.

use std::borrow::Borrow;
use std::time::Duration;

use tenure_compiler::plan::{Location, Space, Staging};
use tenure_compiler::{Array, Bytes, InputError, InputSpec, Plan, Program, Weights};
use wgpu::BufferUsages;

use crate::kernels::Kernels;
use crate::staging::Ring;
use crate::{Device, Error, Outputs};

pub struct Executor {
    device: Device,
    plan: Plan,
    buffers: Vec<wgpu::Buffer>,
    ring: Ring,
    kernels: Kernels,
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
        let plan = program.plan().clone();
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
        let (mut done, total) = (0, residents.len() + plan.shaders.len());
        let mut advance = || {
            done += 1;
            progress(done, total);
        };
        let kernels = device.guarded(plan.total_bytes(), || {
            for resident in residents {
                let (id, array) = resident?;
                let words =
                    array.device_words().map_err(|cause| Error::Value(format!("`{}`: {cause}", plan[id].name)))?;
                ring.upload(device, &buffers, &[(plan[id].location, &words)])?;
                advance();
            }
            Ok(Kernels::new(device, &plan, &buffers, advance))
        })?;
        Ok(Self { device: device.clone(), plan, buffers, ring, kernels })
    }

    pub fn plan(&self) -> &Plan {
        &self.plan
    }

    /// Runs the model on named inputs. A float input of any width is converted to the model's.
    pub fn run(&mut self, inputs: &[(impl AsRef<str>, impl Borrow<Array>)]) -> Result<Outputs, Error> {
        self.device.guarded(self.plan.total_bytes(), || {
            self.upload(inputs)?;
            self.kernels.run(&self.device)?;
            self.download()
        })
    }

    /// Runs the model, and gives the device's time for each of [`Plan::dispatches`]. It takes 32 bytes more.
    pub fn profile(&mut self, inputs: &[(impl AsRef<str>, impl Borrow<Array>)]) -> Result<Vec<Duration>, Error> {
        self.device.guarded(self.plan.total_bytes(), || {
            self.upload(inputs)?;
            self.kernels.run_timed(&self.device)
        })
    }

    /// Fills the arena with NaN. No result may change, since a run reads only what it has written.
    pub fn poison_arena(&mut self) -> Result<(), Error> {
        let words = vec![f32::NAN.to_bits(); Staging::LARGEST_SLOT.0 as usize / 4];
        let mut transfers = Vec::new();
        for (buffer, planned) in self.plan.buffers.iter().enumerate().filter(|(_, it)| it.space == Space::Arena) {
            let count = planned.bytes.0 as usize / 4;
            transfers.extend((0..count).step_by(words.len()).map(|start| {
                (Location { buffer, offset: Bytes(4 * start as u64) }, &words[..words.len().min(count - start)])
            }));
        }
        self.device.guarded(self.plan.total_bytes(), || self.ring.upload(&self.device, &self.buffers, &transfers))
    }

    fn upload(&self, given: &[(impl AsRef<str>, impl Borrow<Array>)]) -> Result<(), Error> {
        let (ports, mut arrays) = (&self.plan.inputs, Vec::new());
        let names = || given.iter().map(|(name, _)| name.as_ref());
        if let Some(name) = names().find(|name| ports.iter().all(|port| port.name != *name)) {
            let known = ports.iter().map(|port| port.name.clone()).collect();
            return Err(InputError::Unknown { kind: "input", name: name.into(), known }.into());
        }
        for port in ports {
            let spec = InputSpec::fixed(&port.name, &self.plan[port.tensor].ty);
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
        let transfers = ports.iter().zip(&words).map(|(port, words)| (self.plan[port.tensor].location, &**words));
        self.ring.upload(&self.device, &self.buffers, &Vec::from_iter(transfers))
    }

    fn download(&self) -> Result<Outputs, Error> {
        let plan = &self.plan;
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
