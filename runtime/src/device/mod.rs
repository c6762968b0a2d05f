//! An open device.

mod guard;
mod mapping;
#[cfg_attr(not(target_family = "wasm"), path = "native.rs")]
#[cfg_attr(target_family = "wasm", path = "web.rs")]
mod platform;
mod target;

use std::fmt;

use tenure_core::{Bytes, Plan, Remedy, Setting, Target};

pub(crate) use self::mapping::Mapping;
pub(crate) use self::platform::{Pace, Submission, each_beside};
pub(crate) use self::target::{name_of, target_of};
use crate::Error;

/// Clones share the device.
#[derive(Clone)]
pub struct Device {
    pub(crate) device: wgpu::Device,
    pub(crate) queue: wgpu::Queue,
    pub(crate) target: Target,
}

impl Device {
    /// Shares an application's device. Its error handlers stay as they are.
    pub fn from_wgpu(device: wgpu::Device, queue: wgpu::Queue) -> Self {
        let target = target_of(&device.adapter_info(), &device.limits(), device.features());
        Self { device, queue, target }
    }

    /// What to compile for to get the fastest plan on this device.
    pub fn target(&self) -> &Target {
        &self.target
    }

    pub fn wgpu(&self) -> &wgpu::Device {
        &self.device
    }

    /// Refuses what was compiled for more than the device has. Every kernel may take WebGPU's default workgroup.
    pub(crate) fn check_runs(&self, plan: &Plan) -> Result<(), Error> {
        let (own, default) = (self.device.limits(), wgpu::Limits::default());
        let invocations = own.max_compute_invocations_per_workgroup.min(own.max_compute_workgroup_size_x);
        if invocations < default.max_compute_invocations_per_workgroup
            || own.max_compute_workgroup_storage_size < default.max_compute_workgroup_storage_size
        {
            let remedies =
                vec![Remedy::other("opening it with WebGPU's default limits"), Remedy::Change(Setting::Device)];
            return Err(self.lacks("workgroups of 256 invocations and 16 KiB".into(), remedies));
        }
        let Some(lacking) = plan.needs().lacking_in(&self.target) else { return Ok(()) };
        Err(self
            .lacks(lacking, vec![Remedy::other("compiling for this device"), Remedy::set(Setting::Target, "portable")]))
    }

    pub(crate) fn lacks(&self, lacking: String, remedies: Vec<Remedy>) -> Error {
        Error::MissingFeature { device: self.to_string(), lacking, remedies }
    }

    pub(crate) fn lost(&self) -> Error {
        Error::DeviceLost(self.to_string())
    }

    pub(crate) fn buffer(&self, label: &str, bytes: Bytes, usage: wgpu::BufferUsages) -> wgpu::Buffer {
        let descriptor = wgpu::BufferDescriptor { label: Some(label), size: bytes.0, usage, mapped_at_creation: false };
        self.device.create_buffer(&descriptor)
    }
}

impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&name_of(&self.device.adapter_info()))
    }
}
