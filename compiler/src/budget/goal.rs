//! What a search works towards, and what it finds.

use tenure_core::{Bytes, Target};
use tenure_graph::Graph;

use crate::memory::{Placement, Schedule, place};
use crate::rewrite::{Ceilings, Cuts};
use crate::{CompileError, Options};

#[derive(Clone, Copy)]
pub(crate) struct Goal<'a> {
    pub options: &'a Options,
    pub target: &'a Target,
    /// The pipeline's stages for one graph.
    pub stages: fn(&Graph, Cuts, &Options, &Target) -> Result<Schedule, CompileError>,
}

impl Goal<'_> {
    pub fn schedule(self, graph: &Graph, cuts: Cuts) -> Result<Schedule, CompileError> {
        (self.stages)(graph, cuts, self.options, self.target)
    }

    pub fn place(self, schedules: &[Schedule], enough: Option<Bytes>, largest_slot: Bytes) -> Placement {
        place(schedules, enough, largest_slot, self.options, self.target)
    }
}

/// A schedule for each graph, and the places of all their tensors.
pub(crate) struct Fitted {
    pub schedules: Vec<Schedule>,
    pub placement: Placement,
    /// Later plans take the same, so that they find their weights in the same pieces.
    pub ceilings: Ceilings,
}
