//! Says why no plan takes a run's inputs, and what would run.

use std::collections::BTreeSet;

use tenure_core::plan::Port;
use tenure_core::shape::join;
use tenure_core::{InputError, Manifest, Plan, Rows, Size};

use super::{Call, most_rows};

impl Call<'_> {
    /// The nearest plan's complaint, with what else there is.
    pub(super) fn refusal(&self, plans: &[(usize, &Plan)]) -> InputError {
        let complaint = |&(position, plan): &(usize, &Plan)| {
            let rows = most_rows(self.manifest, position).zip(self.batch()).map(|(most, batch)| most.min(batch));
            let error = Self { rows, ..*self }.dims_for(plan).and(self.dims_for(plan)).expect_err("no plan fits");
            let known = self.given.iter().filter(|it| plan.inputs.iter().any(|port| port.name == it.0)).count();
            let beyond = match &error {
                InputError::OutOfRange { found, range, .. } => {
                    found.abs_diff(*found.clamp(&range.least, &range.greatest))
                }
                _ => 0,
            };
            ((self.given.len() - known, plan.inputs.len().abs_diff(known), beyond, position), error)
        };
        let mut error = plans.iter().map(complaint).min_by_key(|it| it.0).map_or(InputError::NoPlan, |it| it.1);
        match &mut error {
            InputError::Mismatch { name, found, advice, .. } => {
                advice.extend(
                    what_else_runs(self.manifest, name, &found.shape).into_iter().map(|line| format!("\n  {line}")),
                );
            }
            // A model that branches on a size has a plan for each part of the range.
            InputError::OutOfRange { found, range, .. } => {
                let parts = Vec::from_iter(
                    plans.iter().flat_map(|it| &it.1.ranges.dims).filter(|part| part.name == range.name),
                );
                for part in parts.into_iter().filter(|part| !part.contains(*found)) {
                    if (part.least > *found) == (range.least > *found) {
                        (range.least, range.greatest) =
                            (range.least.min(part.least), range.greatest.max(part.greatest));
                    }
                }
            }
            _ => {}
        }
        error
    }
}

/// Says where an input's expected shape comes from, if other inputs have decided it.
pub(super) fn unlike_its_dims(mut error: InputError, plan: &Plan, port: &Port, dims: &[usize]) -> InputError {
    if let (InputError::Mismatch { advice, .. }, Some(sizes)) = (&mut error, &port.present) {
        *advice += &format!(
            "\n  it takes {}, and {} here",
            plan.spec_of(port).describe(),
            values(plan, dims, &Vec::from_iter(sizes))
        );
    }
    error
}

/// The values of the dimensions that the sizes mention.
pub(super) fn values(plan: &Plan, dims: &[usize], sizes: &[&Size]) -> String {
    let mentioned = (0..dims.len()).filter(|&dim| sizes.iter().any(|size| size.depends_on(dim)));
    join(mentioned.map(|dim| format!("`{}` is {}", plan.ranges.dims[dim].name, dims[dim])), " and ")
}

/// The shapes that the input may have, and why this one cannot run in parts.
fn what_else_runs(manifest: &Manifest, input: &str, found: &[usize]) -> Vec<String> {
    let free_axes = usize::from(manifest.has_rows(input));
    let spell = |plan: &Plan| {
        let spec = plan.spec_of(plan.inputs.iter().find(|port| port.name == input)?);
        Some("Nx".repeat(free_axes) + &join(spec.dims.get(free_axes..)?, "x"))
    };
    let (spelled, mut lines) = (BTreeSet::from_iter(manifest.plans.iter().filter_map(spell)), Vec::new());
    if spelled.len() > 1 {
        lines.push(format!("there are plans for {}", join(spelled, ", ")));
    }
    let shapes = Vec::from_iter(manifest.plans.iter().filter_map(|plan| Some(&plan.input_type(input)?.shape[..])));
    let is_other_batch = !shapes.contains(&found) && shapes.iter().any(|shape| shape.get(1..) == found.get(1..));
    if let (Rows::Fixed { reason }, true) = (&manifest.rows, is_other_batch) {
        lines.push(format!("it cannot run in parts: {reason}"));
    }
    lines
}
