//! What a plan takes in all: memory, work and time.

use std::collections::HashSet;
use std::time::Duration;

use super::{Dispatch, PlacedTensor, Plan, Port, Role, Space, Step, TensorId, Transfer};
use crate::{Bytes, Work};

impl Plan {
    pub fn bytes_in(&self, space: Space) -> Bytes {
        Bytes(self.buffers.iter().filter(|buffer| buffer.space == space).map(|buffer| buffer.bytes.0).sum())
    }

    /// The resident bytes that are neither an optimiser's nor a cache.
    pub fn weight_bytes(&self) -> Bytes {
        let resident = self.bytes_in(Space::Weights) + self.bytes_in(Space::State);
        Bytes(resident.0.saturating_sub((self.bytes_of(Role::Optimizer) + self.bytes_of(Role::Cache)).0))
    }

    pub fn staging_bytes(&self) -> Bytes {
        self.staging.bytes()
    }

    /// All the device memory that an executor takes.
    pub fn total_bytes(&self) -> Bytes {
        self.bytes_in(Space::Weights) + self.bytes_in(Space::State) + self.bytes_in(Space::Arena) + self.staging_bytes()
    }

    pub fn space_of(&self, tensor: TensorId) -> Space {
        self.buffers[self[tensor].location.buffer].space
    }

    pub fn arena_tensors(&self) -> impl Iterator<Item = &PlacedTensor> {
        self.tensors.iter().filter(|tensor| self.buffers[tensor.location.buffer].space == Space::Arena)
    }

    /// The host memory that an executor takes beside the device's.
    pub fn host_bytes(&self) -> Bytes {
        Bytes(self.buffers.iter().filter(|buffer| !buffer.space.is_on_device()).map(|buffer| buffer.bytes.0).sum())
    }

    /// The sum over the device's tensors. A slot and its next value count once, and one that only visits does not.
    pub fn bytes_of(&self, role: Role) -> Bytes {
        let next_values = self.next_values();
        let is_counted = |&(id, tensor): &(usize, &PlacedTensor)| {
            let space = self.space_of(TensorId(id));
            let visits = space == Space::Arena && matches!(role, Role::Weight | Role::Optimizer);
            tensor.role == role && space.is_on_device() && !visits && !next_values.contains(&TensorId(id))
        };
        Bytes(self.tensors.iter().enumerate().filter(is_counted).map(|(_, tensor)| tensor.bytes.0).sum())
    }

    /// Each lies in the bytes of the slot that it becomes.
    pub fn next_values(&self) -> HashSet<TensorId> {
        self.handovers.iter().map(|handover| handover.next).collect()
    }

    /// Each dispatch and transfer once, in order, with the number of times that one run executes it.
    pub fn flat_steps(&self) -> Vec<(&Step, u64)> {
        self.flat_steps_at(None)
    }

    /// Where the dimensions have these values, if any are given.
    pub(super) fn flat_steps_at(&self, dims: Option<&[usize]>) -> Vec<(&Step, u64)> {
        fn collect<'a>(steps: &'a [Step], dims: Option<&[usize]>, times: u64, found: &mut Vec<(&'a Step, u64)>) {
            for step in steps {
                match step {
                    Step::Repeat { count, present, body, .. } => {
                        let count = present.as_ref().zip(dims).map_or(*count, |(count, dims)| count.length_at(dims));
                        collect(body, dims, times.saturating_mul(count as u64), found)
                    }
                    _ => found.push((step, times)),
                }
            }
        }
        let mut found = Vec::new();
        collect(&self.steps, dims, 1, &mut found);
        found
    }

    /// The dispatches among the [`flat_steps`](Self::flat_steps).
    pub fn dispatches(&self) -> Vec<(&Dispatch, u64)> {
        let steps = self.flat_steps().into_iter();
        steps.filter_map(|(step, times)| if let Step::Dispatch(it) = step { Some((it, times)) } else { None }).collect()
    }

    /// The weights that one run uploads, counted each time.
    pub fn streamed_bytes(&self) -> Bytes {
        let moved = |(step, times): (&Step, u64)| match step {
            Step::Transfer(it) if self.space_of(it.from) == Space::Streamed => {
                self[it.to].bytes.0.saturating_mul(times)
            }
            _ => 0,
        };
        Bytes(self.flat_steps().into_iter().map(moved).fold(0, u64::saturating_add))
    }

    /// All that the steps of one run move between the host and the device.
    pub fn transferred_bytes(&self) -> Bytes {
        let moved = |(step, times): (&Step, u64)| match step {
            Step::Transfer(it) => self.bytes_copied_by(it).0.saturating_mul(times),
            _ => 0,
        };
        Bytes(self.flat_steps().into_iter().map(moved).fold(0, u64::saturating_add))
    }

    pub fn bytes_copied_by(&self, transfer: &Transfer) -> Bytes {
        self[transfer.from].bytes.min(self[transfer.to].bytes)
    }

    /// What a dispatch reads and writes, with each tensor counted once.
    pub fn bytes_moved_by(&self, dispatch: &Dispatch) -> Bytes {
        // It writes only the rows that it reads elsewhere.
        if self[dispatch.output].role == Role::Cache {
            return Bytes(dispatch.reads.iter().map(|&id| self[id].bytes.0).sum()) * 2u64;
        }
        let whole = dispatch.operands().chain(dispatch.others.iter().map(|other| other.tensor));
        let output = self[dispatch.output].bytes;
        dispatch.slab.map_or(output, |slab| slab.share_of(output)) + whole.map(|id| self[id].bytes.0).sum::<u64>()
    }

    /// For each of the [`dispatches`](Self::dispatches), the offset of its overflow flag if it has one.
    pub fn overflow_flags(&self) -> Vec<Option<Bytes>> {
        let spacing = self.target.offset_alignment.0.max(4) as usize;
        let mut offsets = (0..self.staging.overflow_flags.0).step_by(spacing).map(Bytes).cycle();
        self.dispatches().iter().map(|(dispatch, _)| dispatch.may_overflow.then(|| offsets.next()).flatten()).collect()
    }

    pub fn dispatch_count(&self) -> u64 {
        self.dispatches().iter().map(|(it, times)| times.saturating_mul(it.launch_count())).fold(0, u64::saturating_add)
    }

    /// Of convolutions and matrix products, in one run.
    pub fn flops(&self) -> u64 {
        self.dispatches()
            .iter()
            .map(|(dispatch, times)| dispatch.flops.saturating_mul(*times))
            .fold(0, u64::saturating_add)
    }

    /// The time of one run by the target's [`Speed`](crate::Speed), from host arrays in to host arrays out.
    pub fn estimated_time(&self) -> Duration {
        let steps = self.flat_steps().into_iter().filter_map(|(step, times)| Some((self.work_of(step)?, times)));
        let ports = [&self.inputs, &self.outputs].map(|ports| (self.transfer_of(ports), 1));
        let seconds = steps.chain(ports).map(|(work, times)| times as f64 * self.target.speed.seconds(work)).sum();
        Duration::try_from_secs_f64(seconds).unwrap_or(Duration::MAX)
    }

    pub(super) fn transfer_of(&self, ports: &[Port]) -> Work {
        let on_device = ports.iter().filter(|port| self.space_of(port.tensor).is_on_device());
        Work::Transfer(Bytes(on_device.map(|port| self[port.tensor].bytes.0).sum()))
    }

    pub(super) fn work_of(&self, step: &Step) -> Option<Work> {
        match step {
            Step::Dispatch(it) => Some(Work::Dispatch { flops: it.performed_flops, bytes: self.bytes_moved_by(it) }),
            Step::Transfer(it) => Some(Work::Transfer(self.bytes_copied_by(it))),
            Step::Repeat { .. } => None,
        }
    }
}
