//! The one estimate of time. The budget search compares plans by it, and `tenure plan` prints it.

use std::time::Duration;

use super::DeviceClass;
use crate::Bytes;

/// How fast a device runs Tenure's kernels. No rate is zero.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Speed {
    /// In convolutions and matrix products.
    pub flops_per_second: u64,
    /// Between kernels and the device's memory.
    pub memory_bytes_per_second: u64,
    /// Between the host and the device.
    pub transfer_bytes_per_second: u64,
    /// What each dispatch takes, however small it is.
    pub dispatch_time: Duration,
    /// The same for each transfer.
    pub transfer_time: Duration,
}

/// One step of a plan, as far as its time goes.
#[derive(Clone, Copy, Debug)]
pub enum Work {
    /// `bytes` counts each tensor that the kernel reads or writes once.
    Dispatch {
        flops: u64,
        bytes: Bytes,
    },
    Transfer(Bytes),
}

impl Speed {
    /// For a device that was not measured: a mid-range discrete GPU, or a software driver on a few cores.
    pub fn usual_for(class: DeviceClass) -> Self {
        const BILLION: u64 = 1_000_000_000;
        match class {
            DeviceClass::Gpu => Self {
                flops_per_second: 10_000 * BILLION,
                memory_bytes_per_second: 330 * BILLION,
                transfer_bytes_per_second: 5 * BILLION,
                dispatch_time: Duration::from_micros(10),
                transfer_time: Duration::from_micros(50),
            },
            DeviceClass::Software => Self {
                flops_per_second: 50 * BILLION,
                memory_bytes_per_second: 10 * BILLION,
                transfer_bytes_per_second: 2 * BILLION,
                dispatch_time: Duration::from_micros(40),
                transfer_time: Duration::from_micros(100),
            },
        }
    }

    pub fn seconds(&self, work: Work) -> f64 {
        let at_rate = |amount: u64, per_second: u64| amount as f64 / per_second as f64;
        match work {
            Work::Dispatch { flops, bytes } => {
                self.dispatch_time.as_secs_f64()
                    + at_rate(flops, self.flops_per_second)
                    + at_rate(bytes.0, self.memory_bytes_per_second)
            }
            Work::Transfer(bytes) => {
                self.transfer_time.as_secs_f64() + at_rate(bytes.0, self.transfer_bytes_per_second)
            }
        }
    }
}
