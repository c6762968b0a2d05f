//! Keeps weights on the host, and uploads each into the arena just before it is read.

use std::cmp::Reverse;
use std::collections::HashMap;

use tenure_core::plan::{Measure, TensorId, Window};
use tenure_core::{Bytes, Target};
use tenure_graph::ir::ValueNumbers;

use super::Lifetimes;
use crate::Options;
use crate::kernel::{Home, Kernel, Kernels, Stored};
use crate::memory::Schedule;

/// A weight below this share of all is never worth a transfer.
const NEGLIGIBLE: u64 = 4096;

/// A frozen weight, which the plans share.
#[derive(Default)]
struct Weight {
    bytes: u64,
    /// In the run that reads it most often.
    reads: u64,
    /// Whether it is an output too, and so must be on the device when the run ends.
    is_returned: bool,
    /// The plans that read it, and as which tensor.
    tensors: Vec<(usize, TensorId)>,
}

/// Streams the weights that `allowance` has no room for: those that a run reads least often, and the largest of them.
/// Gives the bytes of those that stay resident.
pub(crate) fn stream_beyond(schedules: &mut [Schedule], allowance: Bytes, options: &Options, target: &Target) -> Bytes {
    let mut weights = weights(schedules, target);
    let negligible = weights.iter().map(|weight| weight.bytes).sum::<u64>() / NEGLIGIBLE;
    weights.sort_by_key(|weight| (weight.bytes > negligible, Reverse(weight.reads), weight.bytes));
    let (mut resident, mut streamed) = (0, vec![Vec::new(); schedules.len()]);
    for weight in weights {
        if weight.bytes <= negligible || weight.is_returned || resident + weight.bytes <= allowance.0 {
            resident += weight.bytes;
        } else {
            weight.tensors.into_iter().for_each(|(plan, tensor)| streamed[plan].push(tensor));
        }
    }
    schedules.iter_mut().zip(streamed).for_each(|(schedule, streamed)| stream(schedule, &streamed, options));
    Bytes(resident)
}

pub(crate) fn stream(schedule: &mut Schedule, weights: &[TensorId], options: &Options) {
    if !weights.is_empty() {
        upload_for_each_use(&mut schedule.kernels, weights);
        schedule.lifetimes = Lifetimes::new(&schedule.kernels, options);
        schedule.measures.push(Measure::Streaming { tensors: weights.len() });
    }
}

fn weights(schedules: &[Schedule], target: &Target) -> Vec<Weight> {
    let (mut weights, mut positions, mut values) = (Vec::<Weight>::new(), HashMap::new(), ValueNumbers::default());
    for (plan, Schedule { graph, kernels, .. }) in schedules.iter().enumerate() {
        let (numbers, mut reads) = (values.of(graph), vec![0; kernels.tensors.len()]);
        for kernel in &kernels.kernels {
            kernel.reads().into_iter().for_each(|read| reads[read.0] += kernels.times(kernel));
        }
        for (id, tensor) in kernels.tensors() {
            let Home::Weights(derivation) = &tensor.home else { continue };
            let position = *positions
                .entry((numbers[derivation.node.0], &derivation.arrangement, tensor.encoding))
                .or_insert(weights.len());
            weights.resize_with(weights.len().max(position + 1), Weight::default);
            let weight = &mut weights[position];
            weight.bytes = tensor.bytes().0.next_multiple_of(target.offset_alignment.0);
            weight.is_returned |= kernels.outputs.iter().chain(&kernels.requirements).any(|port| port.tensor == id);
            weight.reads = weight.reads.max(reads[id.0]);
            weight.tensors.push((plan, id));
        }
    }
    weights
}

fn upload_for_each_use(kernels: &mut Kernels, streamed: &[TensorId]) {
    for id in streamed {
        let home = &mut kernels.tensors[id.0].home;
        if let Home::Weights(derivation) = home {
            *home = Home::Streamed(derivation.clone());
        }
    }
    // The kernel before, as the pieces of one layer are, may have had the same weights uploaded.
    let mut at_hand = HashMap::new();
    for mut kernel in std::mem::take(&mut kernels.kernels) {
        let earlier = std::mem::take(&mut at_hand);
        for weight in kernel.reads() {
            let tensor = kernels.tensors[weight.0].clone();
            let Home::Streamed(_) = tensor.home else { continue };
            let copy = earlier.get(&(weight, kernel.region)).copied().unwrap_or_else(|| {
                let window = Window::at_origin(tensor.ty.shape.len());
                let copy = kernels.add(Stored { home: Home::Arena, region: kernel.region, ..tensor });
                kernels.kernels.push(Kernel::transfer(weight, copy, window, kernel.region));
                copy
            });
            at_hand.insert((weight, kernel.region), copy);
            kernel.redirect(weight, copy);
        }
        kernels.kernels.push(kernel);
    }
}
