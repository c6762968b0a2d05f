//! Keeps weights on the host, and uploads each into the arena just before it is read.

use std::collections::{HashMap, HashSet};

use tenure_core::plan::{Measure, TensorId, Window};
use tenure_core::{Bytes, Target};

use super::{Lifetimes, Parameters, Schedule};
use crate::Options;
use crate::kernel::{Home, Kernel, Kernels, Stored};

/// Streams the weights that `allowance` has no room for. Gives the bytes of those that stay resident.
pub(crate) fn stream_beyond(schedules: &mut [Schedule], allowance: Bytes, options: &Options, target: &Target) -> Bytes {
    let (streamed, resident) = Parameters::new(schedules, target).weights_beyond(allowance);
    schedules.iter_mut().zip(streamed).for_each(|(schedule, streamed)| stream(schedule, streamed, options));
    resident
}

pub(crate) fn stream(schedule: &mut Schedule, weights: HashSet<TensorId>, options: &Options) {
    if !weights.is_empty() {
        schedule.measures.extend(move_homes(&mut schedule.kernels, weights));
        upload_for_each_use(&mut schedule.kernels);
        schedule.lifetimes = Lifetimes::new(&schedule.kernels, options);
    }
}

/// Gives these weights and slots a home on the host.
pub(super) fn move_homes(kernels: &mut Kernels, moved: impl IntoIterator<Item = TensorId>) -> Vec<Measure> {
    let (mut weights, mut slots) = (0, 0);
    for id in moved {
        let home = &mut kernels.tensors[id.0].home;
        match home {
            Home::Weights(derivation) => (*home, weights) = (Home::Streamed(derivation.clone()), weights + 1),
            Home::State(derivation) => (*home, slots) = (Home::HostState(derivation.clone()), slots + 1),
            _ => {}
        }
    }
    let streaming = (weights > 0).then_some(Measure::Streaming { tensors: weights });
    streaming.into_iter().chain((slots > 0).then_some(Measure::HostState { tensors: slots })).collect()
}

/// For the kernels that read a weight or a slot at its home on the host.
pub(super) fn upload_for_each_use(kernels: &mut Kernels) {
    // The kernel before, as the pieces of one layer are, may have had the same weights uploaded.
    let mut at_hand = HashMap::new();
    for mut kernel in std::mem::take(&mut kernels.kernels) {
        let earlier = std::mem::take(&mut at_hand);
        for weight in kernel.reads() {
            let tensor = &kernels.tensors[weight.0];
            let is_upload = kernel.is_transfer() && matches!(kernels.tensors[kernel.output.0].home, Home::Arena);
            if is_upload || !matches!(tensor.home, Home::Streamed(_) | Home::HostState(_)) {
                continue;
            }
            let tensor = tensor.clone();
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
