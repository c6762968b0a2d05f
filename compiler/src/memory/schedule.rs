//! One graph's kernels in the order in which they run, before it is placed beside the other graphs.

use std::sync::Arc;

use tenure_core::plan::Measure;
use tenure_core::{Bytes, Speed};
use tenure_graph::Graph;

use super::Lifetimes;
use crate::kernel::{Kernel, Kernels};

#[derive(Clone)]
pub(crate) struct Schedule {
    pub graph: Arc<Graph>,
    pub kernels: Kernels,
    pub lifetimes: Lifetimes,
    pub measures: Vec<Measure>,
    pub recomputed_flops: u64,
}

impl Schedule {
    /// The most bytes that are live in the arena at one step.
    pub fn peak(&self) -> Bytes {
        self.lifetimes.peak()
    }

    pub fn flops(&self) -> u64 {
        self.kernels.kernels.iter().map(|kernel| self.kernels.times(kernel) * kernel.flops).sum()
    }

    /// The estimate for one run.
    pub fn seconds(&self, speed: &Speed) -> f64 {
        let kernels = &self.kernels;
        kernels
            .kernels
            .iter()
            .map(|kernel: &Kernel| kernels.times(kernel) as f64 * speed.seconds(kernels.work_of(kernel)))
            .sum()
    }
}
