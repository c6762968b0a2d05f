//! A plan as JSON. `docs/commands.md` has the keys.

use serde_json::{Value, json};

use super::Answer;
use super::answer::roles_at_peak;
use super::layers::Layers;
use crate::plan::{Dispatch, PlacedTensor, Role, Space, TensorId};
use crate::{CurvePoint, Plan};

/// The [`summary`] of its plan, with the refusal and the curve.
pub fn answer(answer: &Answer) -> Value {
    let mut json = summary(&answer.plan);
    if answer.refusal.is_some() {
        (json["fits"], json["min_budget_bytes"]) = (false.into(), answer.plan.total_bytes().0.into());
    }
    if let Some(points) = &answer.curve {
        json["curve"] = curve(points);
    }
    json
}

pub fn curve(points: &[CurvePoint]) -> Value {
    Value::from_iter(points.iter().map(|point| {
        json!({
            "budget_bytes": point.budget.0,
            "total_bytes": point.total_bytes.0,
            "estimated_ms": 1e3 * point.estimated_time.as_secs_f64(),
            "flops": point.flops,
            "recomputed_flops": point.recomputed_flops,
            "streamed_bytes": point.streamed_bytes.0,
            "transferred_bytes": point.transferred_bytes.0,
            "host_bytes": point.host_bytes.0,
            "measures": point.measures,
        })
    }))
}

pub fn summary(plan: &Plan) -> Value {
    let timeline = plan.timeline();
    let layers = Layers::new(plan, &timeline);
    let tensor = |(id, tensor): (usize, &PlacedTensor)| {
        (plan.space_of(TensorId(id)) == Space::Arena).then(|| {
            json!({
                "name": tensor.name,
                "layer": layers.rows[layers.of_tensor[id]].name,
                "role": tensor.role.to_string(),
                "bytes": tensor.bytes.0,
                "buffer": tensor.location.buffer,
                "offset": tensor.location.offset.0,
                "first": tensor.span.first,
                "last": tensor.span.last,
            })
        })
    };
    let at_peak = roles_at_peak(plan, &timeline).into_iter().map(|(role, bytes)| (role.to_string(), bytes.0));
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
        "peak_step": timeline.peak(),
        "peak_bytes": Value::from_iter(at_peak),
        "gradient_bytes": plan.bytes_of(Role::Gradient).0,
        "estimated_ms": 1e3 * plan.estimated_time().as_secs_f64(),
        "flops": plan.flops(),
        "recomputed_flops": plan.recomputed_flops,
        "streamed_bytes": plan.streamed_bytes().0,
        "transferred_bytes": plan.transferred_bytes().0,
        "measures": Value::from_iter(plan.measures.iter().map(ToString::to_string)),
        "dispatches": plan.dispatch_count(),
        "layers": layers.rows,
        "kernels": Value::from_iter(plan.dispatches().into_iter().flat_map(|(it, times)| kernels(plan, it, times))),
        "tensors": Value::from_iter(plan.tensors.iter().enumerate().filter_map(tensor)),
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
