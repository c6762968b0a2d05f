//! A plan in the terminal.

use std::time::Duration;

use tenure_core::shape::join;

use super::answer::{kind, resident, roles_at_peak};
use super::layers::shown;
use super::{Answer, table};
use crate::curve::spelled;
use crate::plan::{Measure, Role, Space, TensorId, Timeline};
use crate::{Bytes, CurvePoint, Manifest, Plan, Rows};

const TENSORS_SHOWN: usize = 8;
const CHART_WIDTH: usize = 64;
const CHART_HEIGHT: usize = 6;
pub(super) const CURVE_HEADINGS: [&str; 7] = ["budget", "total", "time", "slower", "more FLOPs", "moved", "host"];

pub fn inputs(plan: &Plan) -> String {
    let inputs = join(plan.inputs.iter().map(|port| format!("{} {}", port.name, plan.spec_of(port).describe())), ", ");
    if plan.ranges.dims.is_empty() { inputs } else { format!("{inputs} with {}", plan.ranges) }
}

/// The shapes that a program has plans for.
pub fn served(manifest: &Manifest) -> Vec<String> {
    let plans = manifest.plans.iter().map(|plan| [inputs(plan), format!("{} live at most", plan.lower_bound)]);
    let batches = match &manifest.rows {
        Rows::Independent { .. } => "Rows are independent, so a larger batch runs in parts".into(),
        Rows::Fixed { reason } => format!("Only these shapes run: {reason}"),
    };
    [vec!["Plans, over one arena".into()], table(plans, [false, true]), vec![batches]].concat()
}

pub fn summary(answer: &Answer) -> Vec<String> {
    let (plan, timeline) = (&answer.plan, answer.plan.timeline());
    let (peak, live) = (timeline.peak(), timeline.live_at(timeline.peak()));
    let mut lines = totals(answer, &timeline);
    lines.push(work(plan));
    lines.push(format!("estimated time of a run: {}", rough(plan.estimated_time())));
    lines.extend(measures(plan));
    if let Some(event) = timeline.events.get(peak) {
        lines.push("\nLive bytes in the arena".into());
        lines.extend(chart(&timeline));
        lines.push(format!("\nLargest of the {} tensors at the peak, step {peak}, {}", live.len(), shown(&event.name)));
        let row = |&id: &TensorId| {
            [
                plan[id].bytes.to_string(),
                shown(&plan[id].name),
                plan[id].ty.to_string(),
                why_alive(plan, &timeline, id, peak),
            ]
        };
        lines.extend(table(live.iter().take(TENSORS_SHOWN).map(row), [true, false, false, false]));
    }
    lines.extend(curve(answer));
    lines
}

pub(super) fn work(plan: &Plan) -> String {
    let (dispatches, shaders) = (plan.dispatch_count(), plan.shaders.len());
    format!("{dispatches} dispatches of {shaders} shaders, {:.2} GFLOP", plan.flops() as f64 / 1e9)
}

/// Nothing where no curve was asked for.
pub fn curve(answer: &Answer) -> Vec<String> {
    let Some(points) = &answer.curve else { return Vec::new() };
    let rows = [CURVE_HEADINGS.map(String::from)].into_iter().chain(curve_rows(points));
    [vec!["\nWhat each budget would cost".into()], table(rows, [true; 7])].concat()
}

/// Under the [`CURVE_HEADINGS`].
pub(super) fn curve_rows(points: &[CurvePoint]) -> impl Iterator<Item = [String; 7]> {
    let fastest = points.last().map_or(Duration::MAX, |it| it.estimated_time);
    points.iter().map(move |it| {
        [
            spelled(it.budget),
            it.total_bytes.to_string(),
            rough(it.estimated_time),
            format!("{:.2}x", it.estimated_time.div_duration_f64(fastest)),
            more_flops(it.recomputed_flops, it.flops),
            it.transferred_bytes.to_string(),
            it.host_bytes.to_string(),
        ]
    })
}

/// In two or three digits, which is all that an estimate has.
pub(super) fn rough(time: Duration) -> String {
    match 1e3 * time.as_secs_f64() {
        ..10.0 => format!("{:.1} ms", 1e3 * time.as_secs_f64()),
        milliseconds @ ..1000.0 => format!("{milliseconds:.0} ms"),
        _ => format!("{:.1} s", time.as_secs_f64()),
    }
}

fn more_flops(recomputed: u64, all: u64) -> String {
    format!("{:.1}%", 100.0 * recomputed as f64 / all.saturating_sub(recomputed).max(1) as f64)
}

/// What was done to make the plan fit, and what that costs.
pub fn measures(plan: &Plan) -> Vec<String> {
    let done = plan.measures.iter().map(|measure| format!("  {measure}"));
    let lines = ["\nTo fit".into()].into_iter().chain(done).chain([format!("  {}", cost(plan))]);
    lines.filter(|_| !plan.measures.is_empty()).collect()
}

pub(super) fn cost(plan: &Plan) -> String {
    let (again, streamed) = (plan.recomputed_flops, plan.streamed_bytes());
    let work = match again {
        0 => "no product is computed twice".into(),
        _ => format!("{} more FLOPs ({:.2} GFLOP)", more_flops(again, plan.flops()), again as f64 / 1e9),
    };
    let offloads = plan.measures.iter().any(|it| matches!(it, Measure::HostState { .. } | Measure::Spilling { .. }));
    let uploads = match streamed.0 {
        _ if offloads => format!(", and each run moves {} between the host and the device", plan.transferred_bytes()),
        0 => String::new(),
        _ => format!(", and each run uploads {streamed} of weights"),
    };
    format!("cost: {work}{uploads}")
}

pub(super) fn comparison(plan: &Plan) -> String {
    let unshared = Bytes(plan.arena_tensors().map(|tensor| tensor.bytes.0).sum());
    format!("lower bound {}; keeping every tensor would take {unshared}", plan.lower_bound)
}

fn totals(answer: &Answer, timeline: &Timeline<'_>) -> Vec<String> {
    let (plan, comparison) = (&answer.plan, comparison(&answer.plan));
    let verb = if answer.refusal.is_some() { "does not fit" } else { "fits" };
    let verdict = answer.budget.map_or(String::new(), |budget| format!("{verb} the budget of {budget}"));
    let share = |(role, bytes)| (format!("  {}", kind(role, Space::Arena)), bytes, "at the peak");
    let mut rows = Vec::from(resident(plan).map(|(name, bytes)| (name.into(), bytes, "")));
    rows.push(("arena".into(), plan.bytes_in(Space::Arena), comparison.as_str()));
    rows.extend(roles_at_peak(plan, timeline).into_iter().map(share));
    rows.extend([("staging".into(), plan.staging_bytes(), ""), ("total".into(), plan.total_bytes(), &verdict)]);
    rows.push(("host".into(), plan.host_bytes(), "beside the device's"));
    let rows = rows.into_iter().filter(|row| row.1.0 > 0);
    table(rows.map(|(name, bytes, note)| [name, bytes.to_string(), note.into()]), [false, true, false])
}

/// Each column shows the most that is live in its steps.
fn chart(timeline: &Timeline<'_>) -> Vec<String> {
    let (steps, peak) = (timeline.events.len(), timeline.events[timeline.peak()].live_bytes);
    let eighths = |column: usize| {
        let first = column * steps / CHART_WIDTH;
        let events = &timeline.events[first..((column + 1) * steps / CHART_WIDTH).max(first + 1)];
        let most = events.iter().map(|event| event.live_bytes.0).max().unwrap_or(0);
        (most * 8 * CHART_HEIGHT as u64).div_ceil(peak.0.max(1)) as usize
    };
    let row = |level: usize| {
        let block =
            |column| [' ', '▁', '▂', '▃', '▄', '▅', '▆', '▇', '█'][eighths(column).saturating_sub(8 * level).min(8)];
        let label = if level + 1 == CHART_HEIGHT { peak.to_string() } else { String::new() };
        [label, String::from_iter((0..CHART_WIDTH).map(block))]
    };
    let axis = [String::new(), format!("step 0{:>width$}", steps - 1, width = CHART_WIDTH - 6)];
    table((0..CHART_HEIGHT).rev().map(row).chain([axis]), [true, false])
}

fn why_alive(plan: &Plan, timeline: &Timeline<'_>, id: TensorId, step: usize) -> String {
    let name = |step: usize| shown(&timeline.events[step].name);
    match timeline.next_reader(id, step) {
        Some(reader) if reader == step => "read by this step".into(),
        Some(reader) if plan[id].role == Role::Saved => format!("saved for backward; read next by {}", name(reader)),
        Some(reader) if timeline.events[step].writes.contains(&id) => {
            format!("written by this step, for {}", name(reader))
        }
        Some(reader) => format!("read next by {}", name(reader)),
        None => "kept for the next iteration".into(),
    }
}
