//! The top of the page: the answer in the terminal's words, and the curve.

use serde_json::{Value, json};

use crate::plan::{Space, Timeline};
use crate::view::answer::{kind, resident, roles_at_peak};
use crate::view::{Answer, json, text};
use crate::{Bytes, Explain, Plan, Setting, Words};

pub fn summary(answer: &Answer, timeline: &Timeline<'_>, words: &dyn Words) -> Value {
    let plan = &answer.plan;
    let diagnosis = answer.refusal.as_ref().map(Explain::diagnosis).unwrap_or_default();
    let on_host = [
        ("frozen weights", plan.bytes_in(Space::Streamed)),
        ("trained weights and state", plan.bytes_in(Space::HostState)),
        ("inputs, outputs and tensors that wait", plan.bytes_in(Space::Host)),
    ];
    json!({
        "fits": answer.refusal.is_none(),
        "verdict": verdict(answer),
        "obstacles": Vec::from_iter(diagnosis.problem.lines().map(str::trim)),
        "remedies": Vec::from_iter(diagnosis.remedies.iter().map(|remedy| remedy.worded(words))),
        "total": plan.total_bytes().0,
        "budget": answer.budget.map(|budget| budget.0),
        "shares": named(shares(plan, timeline)),
        "comparison": text::comparison(plan),
        "others": Vec::from_iter(answer.others.iter().map(|(inputs, peak)| format!("{peak} live at most, for {inputs}"))),
        "time": text::rough(plan.estimated_time()),
        "milliseconds": 1e3 * plan.estimated_time().as_secs_f64(),
        "work": text::work(plan),
        "host": plan.host_bytes().0,
        "onHost": named(on_host),
        "moved": plan.transferred_bytes().0,
        "streamed": plan.streamed_bytes().0,
        "measures": Vec::from_iter(plan.measures.iter().map(ToString::to_string)),
        "cost": text::cost(plan),
    })
}

pub fn curve(answer: &Answer, words: &dyn Words) -> Value {
    let points = answer.curve.as_deref().unwrap_or_default();
    let rows = Vec::from_iter(text::curve_rows(points));
    json!({
        "setting": words.name(&Setting::Curve),
        "points": json::curve(points),
        "headings": text::CURVE_HEADINGS,
        "rows": rows,
        "budgets": Vec::from_iter(rows.iter().map(|[budget, ..]| words.with_value(&Setting::Budget, budget))),
    })
}

fn verdict(answer: &Answer) -> String {
    let total = answer.plan.total_bytes();
    match (answer.budget, &answer.refusal) {
        (Some(budget), Some(_)) => format!("Does not fit: it needs {total}, and the budget is {budget}"),
        (Some(budget), None) => format!("Fits: {total} of the budget of {budget}"),
        (None, _) => format!("Takes {total} of the device's memory"),
    }
}

/// They add up to the total.
fn shares(plan: &Plan, timeline: &Timeline<'_>) -> Vec<(&'static str, Bytes)> {
    let live = Vec::from_iter(
        roles_at_peak(plan, timeline).into_iter().map(|(role, bytes)| (kind(role, Space::Arena), bytes)),
    );
    let unused = Bytes(plan.bytes_in(Space::Arena).0.saturating_sub(live.iter().map(|(_, bytes)| bytes.0).sum()));
    [&resident(plan)[..], &live, &[("unused", unused), ("staging", plan.staging_bytes())]].concat()
}

fn named(parts: impl IntoIterator<Item = (&'static str, Bytes)>) -> Value {
    let parts = parts.into_iter().filter(|(_, bytes)| bytes.0 > 0);
    Value::from_iter(parts.map(|(name, bytes)| json!({ "name": name, "bytes": bytes.0 })))
}
