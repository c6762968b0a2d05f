//! Chooses the plans for a run's inputs, or says what is wrong with them.

use std::collections::BTreeSet;
use std::ops::Range;

use tenure_core::shape::join;
use tenure_core::{Array, InputError, InputSpec, Manifest, Plan, Rows};

type Given<'a> = [(&'a str, &'a Array)];

/// One run of one plan, on all rows or on these.
pub(crate) struct Portion {
    pub plan: usize,
    rows: Option<Range<usize>>,
}

impl Portion {
    /// The plan's inputs in its order and its types, out of those that [`route`] accepted.
    pub fn inputs(&self, manifest: &Manifest, given: &Given<'_>) -> Vec<Array> {
        let plan = &manifest.plans[self.plan];
        let input = |name: &str| {
            let array = given.iter().find(|it| it.0 == name)?.1;
            self.rows.clone().filter(|_| has_rows(manifest, name)).map_or(Some(array.clone()), |rows| array.rows(rows))
        };
        plan.inputs.iter().filter_map(|port| Some(input(&port.name)?.cast(plan[port.tensor].ty.dtype))).collect()
    }
}

/// At least one part, of the plans whose positions are allowed. The largest plan that fits goes first, so a batch of 100
/// may run as 64, 32 and 4.
pub(crate) fn route(
    manifest: &Manifest,
    is_allowed: impl Fn(usize) -> bool,
    given: &Given<'_>,
) -> Result<Vec<Portion>, InputError> {
    let plans = || manifest.plans.iter().enumerate().filter(|(position, _)| is_allowed(*position));
    if let Some((plan, _)) = plans().find(|(_, plan)| check(plan, given, |_| None).is_ok()) {
        return Ok(vec![Portion { plan, rows: None }]);
    }
    let batch = given.iter().find(|it| has_rows(manifest, it.0)).and_then(|it| it.1.shape().first().copied());
    let batch = batch.filter(|&rows| rows > 0);
    let rows_of = |name: &str| batch.filter(|_| has_rows(manifest, name));
    let size = |plan: &Plan| {
        let port = plan.inputs.iter().find(|port| rows_of(&port.name).is_some())?;
        check(plan, given, rows_of).ok().map(|()| plan[port.tensor].ty.shape[0]).filter(|&rows| rows > 0)
    };
    let sizes = Vec::from_iter(plans().filter_map(|(position, plan)| Some((size(plan)?, position))));
    let (mut parts, mut done) = (Vec::new(), 0);
    while let Some(&(size, plan)) = sizes.iter().filter(|it| Some(done + it.0) <= batch).max() {
        parts.push(Portion { plan, rows: Some(done..done + size) });
        done += size;
    }
    if Some(done) == batch { Ok(parts) } else { Err(refusal(manifest, plans().map(|it| it.1), given, rows_of)) }
}

fn has_rows(manifest: &Manifest, name: &str) -> bool {
    matches!(&manifest.rows, Rows::Independent { inputs } if inputs.iter().any(|input| input == name))
}

/// Whether the plan takes these inputs, if those for which `rows_of` gives a number had that many rows.
fn check(plan: &Plan, given: &Given<'_>, rows_of: impl Fn(&str) -> Option<usize>) -> Result<(), InputError> {
    if let Some((name, _)) = given.iter().find(|it| plan.inputs.iter().all(|port| port.name != it.0)) {
        let known = plan.inputs.iter().map(|port| port.name.clone()).collect();
        return Err(InputError::Unknown { kind: "input", name: name.to_string(), known });
    }
    plan.inputs.iter().try_for_each(|port| {
        let mut ty = plan[port.tensor].ty.clone();
        ty.shape.iter_mut().zip(rows_of(&port.name)).for_each(|(size, rows)| *size = rows);
        let (spec, mut matching) = (InputSpec::fixed(&port.name, &ty), given.iter().filter(|it| it.0 == port.name));
        match (matching.next(), matching.next()) {
            (Some((_, array)), None) => spec.check(array.ty()),
            (Some(_), Some(_)) => Err(InputError::Repeated(spec.name)),
            (None, _) => Err(InputError::Missing { expected: spec.describe(), name: spec.name }),
        }
    })
}

/// The nearest plan's complaint, with what else there is.
fn refusal<'m>(
    manifest: &'m Manifest,
    plans: impl Iterator<Item = &'m Plan>,
    given: &Given<'_>,
    rows_of: impl Fn(&str) -> Option<usize>,
) -> InputError {
    let distance = |plan: &&Plan| {
        let known = given.iter().filter(|it| plan.inputs.iter().any(|port| port.name == it.0)).count();
        (given.len() - known, plan.inputs.len().abs_diff(known))
    };
    let Some(nearest) = plans.min_by_key(distance) else { return InputError::NoPlan };
    let mut error = check(nearest, given, rows_of).and(check(nearest, given, |_| None)).expect_err("no plan fits");
    if let InputError::Mismatch { name, found, advice, .. } = &mut error {
        advice.extend(what_else_runs(manifest, name, &found.shape).into_iter().map(|line| format!("\n  {line}")));
    }
    error
}

/// The shapes that the input may have, and why this one cannot run in parts.
fn what_else_runs(manifest: &Manifest, input: &str, found: &[usize]) -> Vec<String> {
    let shapes = Vec::from_iter(manifest.plans.iter().filter_map(|plan| Some(&plan.input_type(input)?.shape[..])));
    let free_axes = usize::from(has_rows(manifest, input));
    let spelled =
        BTreeSet::from_iter(shapes.iter().map(|shape| "Nx".repeat(free_axes) + &join(&shape[free_axes..], "x")));
    let mut lines = Vec::new();
    if spelled.len() > 1 {
        lines.push(format!("there are plans for {}", join(spelled, ", ")));
    }
    let is_other_batch = !shapes.contains(&found) && shapes.iter().any(|shape| shape.get(1..) == found.get(1..));
    if let (Rows::Fixed { reason }, true) = (&manifest.rows, is_other_batch) {
        lines.push(format!("it cannot run in parts: {reason}"));
    }
    lines
}
