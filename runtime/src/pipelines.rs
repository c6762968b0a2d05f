//! Shaders, compiled on all cores. Drivers keep their machine code on disk from run to run.

use std::collections::HashMap;

use tenure_core::Bytes;

use crate::device::each_beside;
use crate::{Device, Error};

/// By their WGSL.
pub(crate) type Pipelines = HashMap<String, wgpu::ComputePipeline>;

/// Builds the pipelines while `meanwhile` goes on.
pub(crate) async fn build(
    device: &Device,
    shaders: Vec<&String>,
    planned: Bytes,
    meanwhile: impl Future<Output = Result<(), Error>>,
) -> Result<Vec<(String, wgpu::ComputePipeline)>, Error> {
    // Each thread has its own error scopes.
    let one = async |wgsl: &String| device.guarded(planned, async { Ok((wgsl.clone(), pipeline(device, wgsl))) }).await;
    each_beside(shaders, one, meanwhile).await
}

pub(crate) fn pipeline(device: &Device, wgsl: &str) -> wgpu::ComputePipeline {
    let source = wgpu::ShaderSource::Wgsl(wgsl.into());
    device.device.create_compute_pipeline(&wgpu::ComputePipelineDescriptor {
        label: None,
        layout: None,
        module: &device.device.create_shader_module(wgpu::ShaderModuleDescriptor { label: None, source }),
        entry_point: Some("main"),
        // Every kernel writes workgroup memory before it reads it.
        compilation_options: wgpu::PipelineCompilationOptions {
            zero_initialize_workgroup_memory: false,
            ..Default::default()
        },
        cache: None,
    })
}
