//! A plan as one page that needs no network.

use serde_json::{Value, json};

use crate::Plan;
use crate::plan::{Event, PlacedTensor, Role, Space, TensorId};

/// Part of every page.
#[cfg(feature = "jobs")]
pub(crate) const MARK: &str = "<link rel=\"icon\" href=\"data:,\">\n<title>Memory plan</title>";

pub fn render(plan: &Plan, title: &str, subtitle: &str) -> String {
    // With no `<` in it, no name can end the script element. The page shows names only as text.
    let data = data(plan, title, subtitle).to_string().replace('<', r"\u003c");
    let page = include_str!("page.html").replace("/* style */", include_str!("page.css"));
    page.replace("/* script */", include_str!("page.js")).replacen("/* data */", &data, 1)
}

fn data(plan: &Plan, title: &str, subtitle: &str) -> Value {
    // The arena's buffers come first, and are drawn one above the other.
    let base = |buffer: usize| plan.buffers[..buffer].iter().map(|buffer| buffer.bytes.0).sum::<u64>();
    let tensor = |it: &PlacedTensor| {
        let is_in_arena = plan.buffers[it.location.buffer].space == Space::Arena;
        json!({
            "name": it.name,
            "role": it.role.to_string(),
            "type": it.ty.to_string(),
            "bytes": it.bytes.0,
            "buffer": it.location.buffer,
            "offset": it.location.offset.0,
            "address": is_in_arena.then(|| base(it.location.buffer) + it.location.offset.0),
            "first": it.span.first,
            "last": it.span.last,
        })
    };
    let numbers = |tensors: &[TensorId]| Vec::from_iter(tensors.iter().map(|id| id.0));
    let step = |event: &Event<'_>| {
        json!({
            "name": event.name,
            "reads": numbers(&event.reads),
            "writes": Vec::from_iter(event.writes.iter().map(|id| id.0)),
            "live": event.live_bytes.0,
            "shader": event.dispatch.map(|(dispatch, _)| dispatch.shader),
            "flops": event.dispatch.map_or(0, |(dispatch, times)| dispatch.flops * times),
        })
    };
    let timeline = plan.timeline();
    json!({
        "title": title,
        "subtitle": subtitle,
        "total": plan.total_bytes().0,
        "weights": plan.weight_bytes().0,
        "optimizer": plan.bytes_of(Role::Optimizer).0,
        "cache": plan.bytes_of(Role::Cache).0,
        "arena": plan.bytes_in(Space::Arena).0,
        "staging": plan.staging_bytes().0,
        "bound": plan.lower_bound.0,
        "peak": timeline.peak(),
        "atPeak": numbers(&timeline.live_at(timeline.peak())),
        "tensors": Value::from_iter(plan.tensors.iter().map(tensor)),
        "steps": Value::from_iter(timeline.events.iter().map(step)),
        "shaders": plan.shaders,
    })
}
