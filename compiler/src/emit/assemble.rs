//! Puts the schedule, the placement and the shaders together.

use std::collections::hash_map::Entry;

use rayon::prelude::*;
use rustc_hash::FxHashMap;
use tenure_core::plan::{Dispatch, Handover, Location, PlacedTensor, Plan, PresentWork, Step, Transfer};
use tenure_core::{Ranges, Size, Target};
use tenure_graph::ir::Region;

use super::bindings::Tensors;
use super::shader::{self, Grid, Identity};
use crate::CompileError;
use crate::kernel::{Anchor, Home, Kernels};
use crate::memory::{Item, Lifetimes, Placement, Schedule, items};

pub(crate) fn plans(schedules: &[Schedule], placement: &Placement, target: &Target) -> Result<Vec<Plan>, CompileError> {
    let plan = |(schedule, locations): (&Schedule, &Vec<Location>)| {
        let Schedule { kernels, lifetimes, .. } = schedule;
        let mut assembly = Assembly {
            kernels,
            lifetimes,
            target,
            ranges: schedule.graph.ranges(),
            shaders: Vec::new(),
            emitted: FxHashMap::default(),
        };
        let (steps, handovers) = assembly.steps(&items(kernels))?;
        assembly.shaders.par_iter().try_for_each(|wgsl| shader::validate(wgsl, target))?;
        let tensors = kernels.tensors().map(|(id, tensor)| PlacedTensor {
            name: tensor.name.clone(),
            role: tensor.role,
            ty: tensor.ty.clone(),
            bytes: tensor.bytes(),
            location: locations[id.0],
            span: lifetimes.spans[id.0],
            encoding: tensor.encoding,
        });
        Ok(Plan {
            target: target.clone(),
            ranges: schedule.graph.ranges().clone(),
            staging: placement.staging,
            tensors: tensors.collect(),
            buffers: placement.buffers.clone(),
            shaders: assembly.shaders,
            inputs: kernels.inputs.clone(),
            outputs: kernels.outputs.clone(),
            requirements: kernels.requirements.clone(),
            steps,
            handovers,
            lower_bound: lifetimes.peak(),
            measures: schedule.measures.clone(),
            recomputed_flops: schedule.recomputed_flops,
        })
    };
    schedules.iter().zip(&placement.locations).map(plan).collect()
}

struct Assembly<'a> {
    kernels: &'a Kernels,
    lifetimes: &'a Lifetimes,
    target: &'a Target,
    ranges: &'a Ranges,
    shaders: Vec<String>,
    emitted: FxHashMap<Identity<'a>, (usize, Grid)>,
}

impl Assembly<'_> {
    fn steps(&mut self, items: &[Item]) -> Result<(Vec<Step>, Vec<Handover>), CompileError> {
        let (mut steps, mut handovers) = (Vec::new(), Vec::new());
        for item in items {
            steps.push(match item {
                &Item::Kernel(index) => {
                    let kernel = &self.kernels.kernels[index];
                    let handover = |next| Some(Handover { next, present: self.kernels.replaced_by(next)? });
                    // Outside a repeat, the arena has only the passing copy of a slot.
                    let is_kept = |it: &Handover| {
                        kernel.region.is_some() || !matches!(self.kernels.tensors[it.present.0].home, Home::Arena)
                    };
                    handovers.extend(kernel.writes().filter_map(handover).filter(is_kept));
                    match &kernel.anchor {
                        Anchor::Transfer { source, window } => {
                            Step::Transfer(Transfer { from: *source, to: kernel.output, window: window.clone() })
                        }
                        _ => Step::Dispatch(self.dispatch(index)?),
                    }
                }
                Item::Repeat(region, items) => {
                    let (body, handovers) = self.steps(items)?;
                    let Region { count, present, .. } = self.kernels.regions[region.0].clone();
                    Step::Repeat { count, present, body, handovers }
                }
            });
        }
        Ok((steps, handovers))
    }

    fn dispatch(&mut self, index: usize) -> Result<Dispatch, CompileError> {
        let (kernel, overwrites) = (&self.kernels.kernels[index], self.lifetimes.overwritten[index]);
        if kernel.kept.is_some() && overwrites.is_none() {
            return Err(CompileError::Internal(format!("the kernel of `{}` loses rows of its slot", kernel.layer)));
        }
        let tensors = Tensors::of(self.kernels, kernel, overwrites);
        let (shader, Grid { workgroups, present, is_sliced }) =
            match self.emitted.entry(Identity::of(self.kernels, kernel, &tensors)) {
                Entry::Occupied(earlier) => earlier.get().clone(),
                Entry::Vacant(new) => {
                    let (wgsl, grid) = shader::write(self.kernels, kernel, &tensors, self.target)?;
                    let shader = self.shaders.iter().position(|earlier| *earlier == wgsl).unwrap_or(self.shaders.len());
                    if shader == self.shaders.len() {
                        self.shaders.push(wgsl);
                    }
                    new.insert((shader, grid)).clone()
                }
            };
        let (layer, output, slab, flops) = (kernel.layer.to_string(), kernel.output, kernel.slab, kernel.flops);
        let product = if let Anchor::Product { shape, .. } = kernel.anchor { Some(shape) } else { None };
        let may_overflow = self.kernels.may_overflow(kernel);
        let present = kernel.reads_dims().then(|| PresentWork {
            workgroups: self.ranges.least_of(&present, &(Size::from(workgroups[0] as usize) * workgroups[1] as usize)),
            flops: kernel.present_flops.clone(),
        });
        Ok(Dispatch {
            layer,
            shader,
            workgroups,
            is_sliced,
            present,
            output,
            slab,
            overwrites,
            others: tensors.writes[1..].to_vec(),
            reads: tensors.reads,
            flops,
            performed_flops: kernel.performed_flops,
            product,
            may_overflow,
        })
    }
}
