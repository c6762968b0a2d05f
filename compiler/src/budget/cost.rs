//! A rough estimate of a program's time, good only for choosing between programs.

use crate::fuse::{Kernel, TensorId};
use crate::lower::Lowered;
use crate::{DeviceClass, Target};

#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub(super) struct Cost {
    pub recomputed_flops: u64,
    /// In the time of one FLOP.
    time: f64,
}

/// What each takes, in the time of one FLOP.
struct Prices {
    byte_on_device: f64,
    byte_transferred: f64,
    dispatch: f64,
}

impl Cost {
    pub fn of(lowered: &[Lowered], target: &Target) -> Self {
        let prices = match target.class {
            DeviceClass::Gpu => Prices { byte_on_device: 30.0, byte_transferred: 2000.0, dispatch: 1e8 },
            DeviceClass::Software => Prices { byte_on_device: 5.0, byte_transferred: 30.0, dispatch: 2e6 },
        };
        let time = |Lowered { kernels, .. }: &Lowered| {
            let bytes = |id: TensorId| kernels.tensors[id.0].bytes().0 as f64;
            let once = |kernel: &Kernel| match &kernel.reads()[..] {
                &[source] if kernel.is_transfer() => prices.byte_transferred * bytes(source).min(bytes(kernel.output)),
                reads => {
                    let moved = reads.iter().copied().chain([kernel.output]).map(bytes).sum::<f64>();
                    kernel.flops as f64 + prices.byte_on_device * moved
                }
            };
            kernels.kernels.iter().map(|it| kernels.times(it) as f64 * (once(it) + prices.dispatch)).sum::<f64>()
        };
        Self {
            recomputed_flops: lowered.iter().map(|it| it.recomputed_flops).sum(),
            time: lowered.iter().map(time).sum(),
        }
    }
}
