//! Checks that every number in a plan is in range, so that whatever reads one from a file can compute with it.

use super::{Dispatch, Location, Plan, Staging, Step};
use crate::DType;
use crate::limits::{MAX_ELEMENTS, MAX_REPEATS};
use crate::shape::elements_within;

/// A terabyte, which keeps sums of bytes far from overflowing.
const LARGEST_BUFFER: u64 = 1 << 40;

impl Plan {
    /// Whether these are whole words of one of its buffers.
    pub(crate) fn holds(&self, location: Location, bytes: u64) -> bool {
        let room = self.buffers.get(location.buffer).and_then(|buffer| buffer.bytes.0.checked_sub(location.offset.0));
        room.is_some_and(|room| room >= bytes) && location.offset.0.is_multiple_of(4) && bytes.is_multiple_of(4)
    }

    pub(super) fn check_bounds(&self) -> Result<(), String> {
        for buffer in &self.buffers {
            if buffer.bytes.0 > LARGEST_BUFFER || buffer.space.is_on_device() && buffer.bytes > self.target.max_buffer {
                return Err("a buffer is above the target's limit".into());
            }
        }
        let slots = [self.staging.upload_slot, self.staging.download_slot];
        if slots.iter().any(|&slot| slot.0 < 16 || slot.0 % 4 != 0 || slot > Staging::LARGEST_SLOT) {
            return Err("a staging slot is too large, or holds no whole number of words".into());
        }
        if self.staging.overflow_flags > Staging::LARGEST_SLOT || !self.staging.overflow_flags.0.is_multiple_of(4) {
            return Err("the overflow flags are too many, or no whole words".into());
        }
        self.check_steps(&self.steps, 0)?;
        let ports = || self.inputs.iter().chain(&self.requirements).chain(&self.outputs);
        self.check_tensors(ports().count() + self.flat_steps().len())?;
        if let Some(port) =
            ports().find(|port| self.tensors.get(port.tensor.0).is_none_or(|tensor| !tensor.encoding.is_plain()))
        {
            return Err(format!("`{}` names no tensor of whole words", port.name));
        }
        let is_flag = |ty: &crate::Type| ty.dtype == DType::Bool && ty.shape.is_empty();
        let are_flags = self.requirements.iter().all(|port| is_flag(&self[port.tensor].ty));
        are_flags.then_some(()).ok_or("a requirement is no flag".into())
    }

    fn check_tensors(&self, steps: usize) -> Result<(), String> {
        for tensor in &self.tensors {
            let (location, bytes, span) = (tensor.location, tensor.bytes, tensor.span);
            let fault = if !location.offset.0.is_multiple_of(self.target.offset_alignment.0) {
                "is not aligned"
            } else if !self.holds(location, bytes.0) {
                "lies outside its buffer"
            } else if bytes > self.target.max_binding && self.buffers[location.buffer].space.is_on_device() {
                "is above the target's binding limit"
            } else if bytes.0 == 0
                || elements_within(&tensor.ty.shape, LARGEST_BUFFER.try_into().unwrap_or(usize::MAX)).is_none()
                || bytes < tensor.filled_bytes()
            {
                "has too few bytes for its elements"
            } else if !tensor.encoding.can_hold(tensor.ty.dtype) {
                "has an encoding that does not suit its type"
            } else if span.first > span.last || span.last > steps {
                "lives outside the run"
            } else {
                continue;
            };
            return Err(format!("`{}` {fault}", tensor.name));
        }
        Ok(())
    }

    fn check_steps(&self, steps: &[Step], depth: usize) -> Result<(), String> {
        steps.iter().try_for_each(|step| match step {
            Step::Dispatch(dispatch) => {
                self.check_dispatch(dispatch).map_err(|fault| format!("the kernel of `{}` {fault}", dispatch.layer))
            }
            Step::Transfer(_) => Ok(()),
            Step::Repeat { count, body, .. } if (1..=MAX_ELEMENTS).contains(count) && depth < MAX_REPEATS => {
                self.check_steps(body, depth + 1)
            }
            Step::Repeat { .. } => Err("a repeat is above the limits on its count or depth".into()),
        })
    }

    fn check_dispatch(&self, dispatch: &Dispatch) -> Result<(), &'static str> {
        let (target, reads) = (&self.target, &dispatch.reads);
        if dispatch.shader >= self.shaders.len() {
            Err("has no shader")
        } else if dispatch.may_overflow && self.staging.overflow_flags.0 == 0 {
            Err("has no overflow flag")
        } else if dispatch.bound().count() + usize::from(dispatch.may_overflow) > target.max_bindings
            || dispatch.workgroups.iter().any(|&count| count > target.max_workgroups_per_dimension)
        {
            Err("is above the target's limits on bindings or workgroups")
        } else if (1..reads.len()).any(|at| reads[..at].contains(&reads[at])) {
            // The arena is bound writable, and WebGPU refuses writable ranges that overlap.
            Err("binds a tensor twice")
        } else if dispatch.slab.is_some_and(|it| it.start.max(it.length).max(it.total) > MAX_ELEMENTS) {
            Err("writes beyond its output")
        } else {
            Ok(())
        }
    }
}
