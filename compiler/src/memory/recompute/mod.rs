//! Drops tensors that backward needs, and computes them again when it does.
//!
//! This works on scheduled kernels, where nothing merges duplicates again. Each tensor has a policy. A [`simulation`]
//! of the schedule gives the peak and the cost of a set of policies, and [`search`] anneals them. Small tensors, such
//! as a batch norm's statistics, are always kept.

mod search;
mod simulation;

use std::time::Duration;

use tenure_core::plan::{Measure, TensorId};
use tenure_core::{Bytes, Speed};

use self::simulation::Simulation;
use super::Lifetimes;
use crate::Options;
use crate::kernel::Stored;
use crate::memory::Schedule;

/// The search trades time for memory, so at a real device's speed it may stop above a peak that can be reached. A slow
/// plan is better than none, and at this speed, where a byte costs one FLOP, it drops elementwise results freely.
const FAST_MEMORY: Speed = Speed {
    flops_per_second: 1,
    memory_bytes_per_second: 1,
    transfer_bytes_per_second: 1,
    dispatch_time: Duration::ZERO,
    transfer_time: Duration::ZERO,
};

/// The cheapest recomputation that was found whose peak is within `room`, or else the one with the lowest peak.
pub(crate) fn recompute(schedule: &Schedule, room: Bytes, options: &Options, speed: &Speed) -> Schedule {
    let mut simulation = Simulation::new(schedule, speed);
    let mut policies = search::search(&mut simulation, room.0, !options.whole_batch);
    let peak = simulation.run(&policies).peak;
    if peak > room.0 {
        let bolder = search::search(&mut Simulation::new(schedule, &FAST_MEMORY), room.0, !options.whole_batch);
        if simulation.run(&bolder).peak < peak {
            policies = bolder;
        }
    }
    simulation.run(&policies);

    let (mut result, old) = (schedule.clone(), &schedule.kernels);
    result.kernels.kernels.clear();
    let (mut current, mut is_written) =
        (Vec::from_iter(old.tensors().map(|(id, _)| id)), vec![false; old.kernels.len()]);
    let (mut tensors, mut products) = (0, 0);
    for &index in simulation.sequence() {
        let mut kernel = if is_written[index] { old.kernels[index].alone() } else { old.kernels[index].clone() };
        for read in kernel.reads().into_iter().filter(|read| current[read.0] != *read) {
            kernel.redirect(read, current[read.0]);
        }
        if std::mem::replace(&mut is_written[index], true) {
            let (TensorId(output), tensor) = (kernel.output, &old.tensors[kernel.output.0]);
            if simulation.is_first_writer(index) {
                tensors += usize::from(current[output] == kernel.output && !tensor.is_scratch);
                products += usize::from(current[output] == kernel.output && kernel.flops > 0);
                let name = format!("{} (recomputed)", tensor.name);
                current[output] = result.kernels.add(Stored { name, ..tensor.clone() });
            }
            result.recomputed_flops += kernel.flops * old.times(&kernel);
            (kernel.output, kernel.layer) = (current[output], format!("{} (recomputed)", kernel.layer).into());
        }
        result.kernels.kernels.push(kernel);
    }
    result.lifetimes = Lifetimes::new(&result.kernels, options);
    result.measures.extend((tensors > 0).then_some(Measure::Recomputation { tensors, products }));
    result
}
