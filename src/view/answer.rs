//! What every view tells: whether a plan fits, what takes its memory, and what less would cost.

use crate::plan::{Role, Space, Timeline};
use crate::{Bytes, Cause, CompileError, CurvePoint, Failure, Plan};

#[derive(Debug)]
#[non_exhaustive]
pub struct Answer {
    /// Where nothing fits, the smallest that was found.
    pub plan: Plan,
    pub budget: Option<Bytes>,
    /// Why nothing fits, and the way out.
    pub refusal: Option<Failure>,
    /// Where [`curve`](crate::curve) was asked.
    pub curve: Option<Vec<CurvePoint>>,
}

impl Answer {
    pub fn fitting(plan: Plan, budget: Option<Bytes>) -> Self {
        Self { plan, budget, refusal: None, curve: None }
    }

    /// A budget that cannot be met is an answer too. Any other failure comes back.
    pub fn refused(failure: Failure) -> Result<Self, Failure> {
        let Cause::Compile(CompileError::OverBudget(over)) = failure.cause() else { return Err(failure) };
        Ok(Self { plan: over.smallest.clone(), budget: Some(over.budget), refusal: Some(failure), curve: None })
    }
}

/// The bytes that each role has in the arena at its peak, without the roles that have none.
pub(super) fn roles_at_peak(plan: &Plan, timeline: &Timeline<'_>) -> Vec<(Role, Bytes)> {
    use Role::{Activation, Cache, Gradient, Input, Optimizer, Output, Saved, Weight};
    let live = timeline.live_at(timeline.peak());
    let share =
        |role| (role, Bytes(live.iter().filter(|&&id| plan[id].role == role).map(|&id| plan[id].bytes.0).sum()));
    let shares = [Input, Activation, Saved, Gradient, Output, Weight, Optimizer, Cache].map(share);
    shares.into_iter().filter(|(_, bytes)| bytes.0 > 0).collect()
}

/// What people are told that a tensor is. A weight is in the arena only on a visit from the host.
pub(super) fn kind(role: Role, space: Space) -> &'static str {
    match (role, space) {
        (Role::Weight, Space::Arena) => "streamed weight",
        (Role::Optimizer | Role::Cache, Space::Arena) => "streamed state",
        (Role::Weight, _) => "weight",
        (Role::Optimizer, _) => "optimiser",
        (Role::Cache, _) => "cache",
        (Role::Input, _) => "input",
        (Role::Activation, _) => "activation",
        (Role::Saved, _) => "saved",
        (Role::Gradient, _) => "gradient",
        (Role::Output, _) => "output",
    }
}
