//! The GPUs and software drivers of this machine.

use std::cmp::Reverse;
use std::fmt;

use tenure_core::{Matrices, Target};
use wgpu::{AdapterInfo, Backend, CooperativeScalarType, DeviceType, ExperimentalFeatures, Features};

use crate::device::{name_of, target_of};
use crate::{Device, Error};

const FOR_MATRICES: Features =
    Features::EXPERIMENTAL_COOPERATIVE_MATRIX.union(Features::SHADER_F16).union(Features::SUBGROUP);

pub struct Adapter(wgpu::Adapter);

impl Adapter {
    /// All adapters that can compute, the best first. `WGPU_BACKEND` narrows them to one API.
    pub fn all() -> Vec<Self> {
        let mut descriptor = wgpu::InstanceDescriptor::new_without_display_handle_from_env();
        // Nothing is dispatched indirectly, and validating that would take pipelines and buffers of its own.
        descriptor.flags.remove(wgpu::InstanceFlags::VALIDATION_INDIRECT_CALL);
        // Beyond the memory that the system grants this process, a driver may page or crash instead of refusing.
        descriptor.memory_budget_thresholds.for_resource_creation = Some(100);
        let backends = descriptor.backends;
        let mut adapters = pollster::block_on(wgpu::Instance::new(descriptor).enumerate_adapters(backends));
        adapters.retain(|adapter| {
            adapter.get_downlevel_capabilities().flags.contains(wgpu::DownlevelFlags::COMPUTE_SHADERS)
        });
        adapters.sort_by_cached_key(|adapter| Reverse(merit(&adapter.get_info())));
        adapters.into_iter().map(Self).collect()
    }

    pub fn best() -> Result<Self, Error> {
        Self::all().into_iter().next().ok_or(Error::NoAdapter)
    }

    /// By its position in [`all`](Self::all), or by a part of its name in any case.
    pub fn select(wanted: &str) -> Result<Self, Error> {
        let mut adapters = Self::all();
        let is_named = |adapter: &Self| adapter.to_string().to_lowercase().contains(&wanted.to_lowercase());
        let by_position = wanted.parse().ok().filter(|&position| position < adapters.len());
        // A single digit is a position, although most names hold one too.
        match by_position.or_else(|| adapters.iter().position(is_named).filter(|_| wanted.len() > 1)) {
            Some(position) => Ok(adapters.swap_remove(position)),
            None if adapters.is_empty() => Err(Error::NoAdapter),
            None => {
                let available = adapters.iter().enumerate().map(|(index, adapter)| format!("{index}: {adapter}"));
                Err(Error::UnknownAdapter { wanted: wanted.into(), available: available.collect() })
            }
        }
    }

    pub fn info(&self) -> AdapterInfo {
        self.0.get_info()
    }

    pub fn target(&self) -> Target {
        target_of(&self.info(), &self.0.limits(), self.0.features()).with(|it| it.matrices = self.matrices())
    }

    /// The largest that multiply halves and sum in `f32`. Their kernels take more workgroup memory than the others.
    fn matrices(&self) -> Option<Matrices> {
        let has_all =
            self.0.features().contains(FOR_MATRICES) && self.0.limits().max_compute_workgroup_storage_size >= 32 << 10;
        let suited = self.0.cooperative_matrix_properties().into_iter().filter(|it| {
            let types = [it.ab_type, it.cr_type] == [CooperativeScalarType::F16, CooperativeScalarType::F32];
            has_all && types && [it.n_size, it.k_size] == [it.m_size; 2] && !it.saturating_accumulation
        });
        let size = suited.map(|it| it.m_size).max()?;
        Some(Matrices { size, largest_subgroup: self.info().subgroup_max_size }).filter(Matrices::are_usable)
    }

    pub fn open(&self) -> Result<Device, Error> {
        let (target, mut wanted) = (self.target(), Features::TIMESTAMP_QUERY);
        wanted.set(FOR_MATRICES, target.matrices.is_some());
        wanted.set(Features::SHADER_INT64, target.has_wide_loads);
        // SAFETY: the token accepts that wgpu checks little of what a shader does with matrices. Tenure's own load and
        // store them only inside arrays in workgroup memory.
        #[expect(unsafe_code)]
        let experimental_features = unsafe { ExperimentalFeatures::enabled() };
        let descriptor = wgpu::DeviceDescriptor {
            label: Some("tenure"),
            required_features: self.0.features() & (wanted | Features::SUBGROUP),
            experimental_features,
            required_limits: self.0.limits(),
            // By default the allocator reserves 80 MiB at once; a plan's few buffers need no pool.
            memory_hints: wgpu::MemoryHints::Manual { suballocated_device_memory_block_size: 0..1 },
            ..Default::default()
        };
        let opened = pollster::block_on(self.0.request_device(&descriptor));
        let unavailable = |error: wgpu::RequestDeviceError| Error::Unavailable {
            adapter: self.to_string(),
            cause: error.to_string(),
        };
        opened.map(|(device, queue)| Device { device, queue, target }).map_err(unavailable)
    }
}

impl Device {
    pub fn best() -> Result<Self, Error> {
        Adapter::best()?.open()
    }

    /// Waits for all submitted work. It fails where the device is lost.
    pub fn wait(&self) -> Result<(), Error> {
        pollster::block_on(self.finish())
    }
}

impl fmt::Display for Adapter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&name_of(&self.info()))
    }
}

fn merit(info: &AdapterInfo) -> (u8, u8) {
    let kind = match info.device_type {
        DeviceType::DiscreteGpu => 3,
        DeviceType::IntegratedGpu => 2,
        DeviceType::VirtualGpu | DeviceType::Other => 1,
        DeviceType::Cpu => 0,
    };
    // Without dxcompiler.dll, DX12 translates shaders with FXC, which is very slow.
    let api = match info.backend {
        Backend::Gl => 0,
        Backend::Dx12 => 1,
        _ => 2,
    };
    (kind, api)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn card(backend: Backend) -> AdapterInfo {
        AdapterInfo {
            subgroup_min_size: 32,
            subgroup_max_size: 32,
            ..AdapterInfo::new(DeviceType::DiscreteGpu, backend)
        }
    }

    #[test]
    fn dx12_comes_after_vulkan_and_gets_no_subgroup_kernels() {
        let [vulkan, dx12, gl] = [Backend::Vulkan, Backend::Dx12, Backend::Gl].map(card);
        assert!(merit(&vulkan) > merit(&dx12) && merit(&dx12) > merit(&gl));
        let size = |info| target_of(info, &wgpu::Limits::default(), Features::SUBGROUP).subgroup_size;
        assert_eq!([size(&vulkan), size(&dx12)], [Some(32), None]);
    }
}
