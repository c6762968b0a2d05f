//! What every view tells: whether a plan fits, what takes its memory, and what less would cost.

use super::text;
use crate::plan::{Role, Space, Timeline};
use crate::{Bytes, Cause, CompileError, CurvePoint, Failure, Manifest, Plan};

#[derive(Debug)]
#[non_exhaustive]
pub struct Answer {
    /// Where nothing fits, the smallest that was found.
    pub plan: Plan,
    /// The inputs and the peak of each other plan that shares its arena.
    pub others: Vec<(String, Bytes)>,
    pub budget: Option<Bytes>,
    /// Why nothing fits, and the way out.
    pub refusal: Option<Failure>,
    /// Where [`curve`](crate::curve) was asked.
    pub curve: Option<Vec<CurvePoint>>,
}

impl Answer {
    /// For the plan at this position.
    pub fn fitting(manifest: &Manifest, asked: usize, budget: Option<Bytes>) -> Self {
        let others = manifest.plans.iter().enumerate().filter(|&(position, _)| position != asked);
        let others = others.map(|(_, plan)| (text::inputs(plan), plan.lower_bound)).collect();
        Self { plan: manifest.plans[asked].clone(), others, budget, refusal: None, curve: None }
    }

    /// A budget that cannot be met is an answer too. Any other failure comes back.
    pub fn refused(failure: Failure) -> Result<Self, Failure> {
        let Cause::Compile(CompileError::OverBudget(over)) = failure.cause() else { return Err(failure) };
        let (plan, budget) = (over.smallest.clone(), Some(over.budget));
        Ok(Self { plan, others: Vec::new(), budget, refusal: Some(failure), curve: None })
    }
}

/// The parts of the total that stay on the device from run to run.
pub(super) fn resident(plan: &Plan) -> [(&'static str, Bytes); 3] {
    [
        ("weights", plan.weight_bytes()),
        ("optimiser", plan.bytes_of(Role::Optimizer)),
        ("cache", plan.bytes_of(Role::Cache)),
    ]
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
        (Role::Weight, Space::Arena | Space::Streamed | Space::HostState) => "streamed weight",
        (Role::Optimizer | Role::Cache, Space::Arena | Space::HostState) => "streamed state",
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
