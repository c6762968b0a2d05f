//! One graph's kernels in the order in which they run, before it is placed beside the other graphs.

use std::collections::HashMap;
use std::sync::Arc;

use tenure_core::plan::{Measure, Span, TensorId};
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

    /// A peak that no recomputation gets below: that of the tensors as they live within their own pass.
    pub fn least_peak(&self) -> Bytes {
        let (kernels, mut spans) = (&self.kernels, HashMap::<TensorId, (Span, bool)>::new());
        for (step, kernel) in kernels.kernels.iter().enumerate() {
            for id in kernel.reads().into_iter().chain(kernel.writes()).map(|id| self.lifetimes.owners[id.0]) {
                let (span, is_backward) = spans.entry(id).or_insert((Span::at(step), kernel.is_backward));
                span.last = if *is_backward == kernel.is_backward { step } else { span.last };
            }
        }
        let blocks = self.lifetimes.blocks.iter().filter_map(|(id, _, bytes)| Some((spans.get(id)?.0, bytes.0)));
        Bytes(super::peak(blocks))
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
