//! A plan as JSON. `docs/commands.md` has the keys.

use serde_json::{Value, json};

use crate::plan::{Dispatch, PlacedTensor, Role, Space};
use crate::{OverBudget, Plan};

/// The smallest plan that was found, which does not fit.
pub fn refusal(over: &OverBudget) -> Value {
    let mut json = summary(&over.smallest);
    (json["fits"], json["min_budget_bytes"]) = (false.into(), over.smallest.total_bytes().0.into());
    json
}

pub fn summary(plan: &Plan) -> Value {
    let tensor = |tensor: &PlacedTensor| {
        json!({
            "name": tensor.name,
            "role": tensor.role.to_string(),
            "bytes": tensor.bytes.0,
            "buffer": tensor.location.buffer,
            "offset": tensor.location.offset.0,
            "first": tensor.span.first,
            "last": tensor.span.last,
        })
    };
    json!({
        "fits": true,
        "batch": plan.inputs.first().and_then(|input| plan[input.tensor].ty.shape.first()).unwrap_or(&1),
        "total_bytes": plan.total_bytes().0,
        "weight_bytes": plan.weight_bytes().0,
        "optimizer_bytes": plan.bytes_of(Role::Optimizer).0,
        "cache_bytes": plan.bytes_of(Role::Cache).0,
        "arena_bytes": plan.bytes_in(Space::Arena).0,
        "staging_bytes": plan.staging_bytes().0,
        "host_bytes": plan.host_bytes().0,
        "lower_bound_bytes": plan.lower_bound.0,
        "gradient_bytes": plan.bytes_of(Role::Gradient).0,
        "estimated_ms": 1e3 * plan.estimated_time().as_secs_f64(),
        "flops": plan.flops(),
        "recomputed_flops": plan.recomputed_flops,
        "streamed_bytes": plan.streamed_bytes().0,
        "transferred_bytes": plan.transferred_bytes().0,
        "measures": Value::from_iter(plan.measures.iter().map(ToString::to_string)),
        "dispatches": plan.dispatch_count(),
        "kernels": Value::from_iter(plan.dispatches().into_iter().flat_map(|(it, times)| kernels(plan, it, times))),
        "tensors": Value::from_iter(plan.arena_tensors().map(tensor)),
    })
}

/// One entry for each launch of the dispatch.
fn kernels(plan: &Plan, dispatch: &Dispatch, times: u64) -> Vec<Value> {
    let (launches, [width, height]) = (dispatch.launch_count(), dispatch.workgroups.map(u64::from));
    let share = |whole: u64, launch: u64| whole / launches + u64::from(launch < whole % launches);
    let entry = |launch| {
        json!({
            "layer": dispatch.layer,
            "shader": dispatch.shader,
            "workgroups": width * height / launches,
            "flops": share(dispatch.flops, launch),
            "bytes": share(plan.bytes_moved_by(dispatch).0, launch),
            "product": dispatch.flops > 0,
            "times": times,
        })
    };
    (0..launches).map(entry).collect()
}
