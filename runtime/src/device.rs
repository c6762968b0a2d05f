//! An open device, and the one place where wgpu's failures become values.

use std::fmt;

use tenure_compiler::{Bytes, Target};
use wgpu::ErrorFilter;
use wgpu::wgt::PollType;

use crate::{Adapter, Error, adapter};

/// Clones share the device.
#[derive(Clone)]
pub struct Device {
    pub(crate) device: wgpu::Device,
    pub(crate) queue: wgpu::Queue,
    target: Target,
}

impl Device {
    pub fn best() -> Result<Self, Error> {
        Adapter::best()?.open()
    }

    /// Shares an application's device. Its error handlers stay as they are.
    pub fn from_wgpu(device: wgpu::Device, queue: wgpu::Queue) -> Self {
        let target = adapter::target(&device.adapter_info(), &device.limits(), device.features());
        Self { device, queue, target }
    }

    /// What to compile for to get the fastest plan on this device.
    pub fn target(&self) -> &Target {
        &self.target
    }

    pub fn wgpu(&self) -> &wgpu::Device {
        &self.device
    }

    /// Waits for all submitted work, and for the mappings that follow it.
    #[doc(hidden)]
    pub fn wait(&self) -> Result<(), Error> {
        self.poll(PollType::wait_indefinitely())
    }

    pub(crate) fn poll(&self, how: PollType<u64>) -> Result<(), Error> {
        // `wgpu::Device::poll` panics where the device is lost.
        let polled = self.device.as_core().map(|core| core.poll(how));
        polled.and_then(Result::ok).map(drop).ok_or_else(|| self.lost())
    }

    /// Refuses what was compiled for more than the device has. Every kernel may take WebGPU's default workgroup.
    pub(crate) fn check_runs(&self, target: &Target) -> Result<(), Error> {
        let (own, default) = (self.device.limits(), wgpu::Limits::default());
        let invocations = own.max_compute_invocations_per_workgroup.min(own.max_compute_workgroup_size_x);
        if invocations < default.max_compute_invocations_per_workgroup
            || own.max_compute_workgroup_storage_size < default.max_compute_workgroup_storage_size
        {
            let advice = "open it with WebGPU's default limits, or choose another";
            return Err(self.lacks("workgroups of 256 invocations and 16 KiB".into(), advice));
        }
        let advice = "compile for this device, or with --target portable";
        target.lacking_in(&self.target).map_or(Ok(()), |lacking| Err(self.lacks(lacking, advice)))
    }

    pub(crate) fn lacks(&self, lacking: String, advice: &'static str) -> Error {
        Error::MissingFeature { device: self.to_string(), lacking, advice }
    }

    pub(crate) fn lost(&self) -> Error {
        Error::DeviceLost(self.to_string())
    }

    /// Does `work`, and gives as an error what wgpu would otherwise panic with.
    pub(crate) fn guarded<T>(&self, planned: Bytes, work: impl FnOnce() -> Result<T, Error>) -> Result<T, Error> {
        let filters = [ErrorFilter::Validation, ErrorFilter::Internal, ErrorFilter::OutOfMemory];
        let scopes = filters.map(|filter| self.device.push_error_scope(filter));
        let result = work();
        // A failed allocation comes first, since it makes all that follows invalid.
        let errors: Vec<_> = scopes.into_iter().rev().filter_map(|scope| pollster::block_on(scope.pop())).collect();
        match errors.first() {
            Some(wgpu::Error::OutOfMemory { .. }) => Err(Error::OutOfMemory { device: self.to_string(), planned }),
            // All that is made on a lost device is invalid, which is no fault of the plan.
            Some(_) if self.device.as_core().is_some_and(|core| !core.is_valid()) => Err(self.lost()),
            Some(other) => Err(Error::Driver(other.to_string())),
            None => result,
        }
    }

    pub(crate) fn buffer(&self, label: &str, bytes: Bytes, usage: wgpu::BufferUsages) -> wgpu::Buffer {
        let descriptor = wgpu::BufferDescriptor { label: Some(label), size: bytes.0, usage, mapped_at_creation: false };
        self.device.create_buffer(&descriptor)
    }
}

impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&adapter::name(&self.device.adapter_info()))
    }
}
