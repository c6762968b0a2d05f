//! Shaders, compiled on all cores. Drivers keep their machine code on disk from run to run.

use std::collections::HashMap;

use rayon::prelude::*;
use tenure_compiler::Bytes;

use crate::{Device, Error};

/// By their WGSL.
pub(crate) type Pipelines = HashMap<String, wgpu::ComputePipeline>;

/// Builds the pipelines on other threads while this one does `meanwhile`.
pub(crate) fn build(
    device: &Device,
    shaders: Vec<&String>,
    planned: Bytes,
    meanwhile: impl FnOnce() -> Result<(), Error>,
) -> Result<Pipelines, Error> {
    let mut built = Ok(Pipelines::new());
    rayon::in_place_scope(|scope| {
        // Each thread has its own error scopes.
        let one = |wgsl: &String| device.guarded(planned, || Ok((wgsl.clone(), pipeline(device, wgsl))));
        let built = &mut built;
        scope.spawn(move |_| *built = shaders.into_par_iter().map(one).collect());
        meanwhile()
    })?;
    built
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
