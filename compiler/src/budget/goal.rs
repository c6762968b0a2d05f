//! What a search works towards, and what it finds.

use tenure_core::{Bytes, Speed, Target};
use tenure_graph::Graph;

use crate::kernel::Speedups;
use crate::memory::{MOST_RECOMPUTED, Placement, Schedule, place};
use crate::rewrite::{Ceilings, Cuts};
use crate::{CompileError, Options};

#[derive(Clone, Copy)]
pub(crate) struct Goal<'a> {
    pub options: &'a Options,
    pub target: &'a Target,
    pub speedups: &'a Speedups,
    /// The pipeline's stages for one graph.
    pub stages: fn(&Graph, Cuts, Goal<'_>) -> Result<Schedule, CompileError>,
}

impl Goal<'_> {
    pub fn schedule(self, graph: &Graph, cuts: Cuts) -> Result<Schedule, CompileError> {
        (self.stages)(graph, cuts, self)
    }

    pub fn place(self, schedules: &[Schedule], enough: Option<Bytes>, largest_slot: Bytes) -> Placement {
        place(schedules, enough, largest_slot, self.options, self.target)
    }
}

/// A schedule for each graph, and the places of all their tensors.
pub(crate) struct Fitted {
    pub schedules: Vec<Schedule>,
    pub placement: Placement,
    /// Later plans take these two as well, so that they find their weights in the same pieces.
    pub ceilings: Ceilings,
    pub speedups: Speedups,
}

impl Fitted {
    /// Whether more is computed again than offloading would allow itself.
    pub fn recomputes_much(&self) -> bool {
        let again = |it: &Schedule| it.recomputed_flops as f64;
        self.schedules.iter().any(|it| again(it) > MOST_RECOMPUTED * (it.flops() as f64 - again(it)))
    }

    /// The estimate for one run of each plan.
    pub fn seconds(&self, speed: &Speed) -> f64 {
        self.schedules.iter().map(|schedule| schedule.seconds(speed)).sum()
    }
}
