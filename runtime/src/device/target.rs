//! What wgpu says of a device, as the compiler wants it.

use tenure_core::{Bytes, DeviceClass, Limits, Target};
use wgpu::{AdapterInfo, Backend, DeviceType, Features};

pub(crate) fn name_of(info: &AdapterInfo) -> String {
    match info.backend {
        // A page is not told the name.
        Backend::BrowserWebGpu => "the browser's GPU".into(),
        backend => format!("{} on {backend:?}", info.name),
    }
}

pub(crate) fn target_of(info: &AdapterInfo, limits: &wgpu::Limits, features: Features) -> Target {
    let mut target = Target::new(limits_of(info, limits, features));
    // Lavapipe 26 updates an array in place but copies variables at each step. Lavapipe 22 is far slower with arrays.
    target.tuning.has_array_totals =
        target.class == DeviceClass::Software && mesa_release(&info.driver_info) >= Some(26);
    target
}

fn limits_of(info: &AdapterInfo, reported: &wgpu::Limits, features: Features) -> Limits {
    // The greatest size that DX12 reports is not always the greatest that it uses. A browser wants a directive
    // for subgroups that the shaders lack.
    let has_subgroups =
        features.contains(Features::SUBGROUP) && !matches!(info.backend, Backend::Dx12 | Backend::BrowserWebGpu);
    let has_one_size = has_subgroups && info.subgroup_min_size == info.subgroup_max_size;
    let bindings = [
        reported.max_storage_buffers_per_shader_stage,
        reported.max_buffers_and_acceleration_structures_per_shader_stage,
        reported.max_bindings_per_bind_group,
    ];
    let mut limits = Limits::WEBGPU;
    limits.class = if info.device_type == DeviceType::Cpu { DeviceClass::Software } else { DeviceClass::Gpu };
    limits.subgroup_size = has_one_size.then_some(info.subgroup_min_size);
    limits.has_wide_loads = limits.class == DeviceClass::Software && features.contains(Features::SHADER_INT64);
    // Drivers compute byte offsets within a binding in 32 bits.
    limits.max_binding = Bytes(reported.max_storage_buffer_binding_size.min(u32::MAX.into()));
    limits.max_buffer = Bytes(reported.max_buffer_size);
    limits.offset_alignment = Bytes(reported.min_storage_buffer_offset_alignment.into());
    limits.max_bindings = bindings.into_iter().fold(32, u32::min) as usize;
    limits.max_workgroups_per_dimension = reported.max_compute_workgroups_per_dimension;
    limits
}

fn mesa_release(driver_info: &str) -> Option<u32> {
    driver_info.strip_prefix("Mesa ")?.split('.').next()?.parse().ok()
}
