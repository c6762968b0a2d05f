//! Chooses the plans for a run's inputs.

mod refusal;

use std::ops::Range;

use tenure_core::plan::Port;
use tenure_core::{Array, InputError, InputSpec, Manifest, Plan, Rows, Type};

use self::refusal::{unlike_its_dims, values};

type Given<'a> = [(&'a str, &'a Array)];

/// One run of one plan, on all rows or on these.
pub(crate) struct Portion {
    pub plan: usize,
    /// The values of its dimensions.
    pub dims: Vec<usize>,
    rows: Option<Range<usize>>,
}

impl Portion {
    /// The plan's inputs in its order and its types, out of those that [`route`] accepted.
    pub fn inputs<'m>(&self, manifest: &'m Manifest, given: &Given<'_>) -> Vec<(&'m Port, Array)> {
        let plan = &manifest.plans[self.plan];
        let input = |name: &str| {
            let array = given.iter().find(|it| it.0 == name)?.1;
            self.rows.clone().filter(|_| manifest.has_rows(name)).map_or(Some(array.clone()), |rows| array.rows(rows))
        };
        plan.inputs
            .iter()
            .filter_map(|port| Some((port, input(&port.name)?.cast(plan[port.tensor].ty.dtype))))
            .collect()
    }
}

/// At least one part, of the plans whose positions are allowed. Each takes as many rows as a plan can, so a batch of
/// 100 may run as 64 and 36.
pub(crate) fn route(
    manifest: &Manifest,
    is_allowed: impl Fn(usize) -> bool,
    given: &Given<'_>,
) -> Result<Vec<Portion>, InputError> {
    let mut plans = Vec::from_iter(manifest.plans.iter().enumerate().filter(|(position, _)| is_allowed(*position)));
    // A plan for fewer rows is faster, and is the right one where a model treats a single row apart.
    plans.sort_by_key(|(_, plan)| plan.inputs.first().and_then(|port| plan[port.tensor].ty.shape.first()));
    let call = Call { manifest, given, rows: None };
    if let Some((plan, dims)) = plans.iter().find_map(|&(position, plan)| Some((position, call.dims_for(plan).ok()?))) {
        return Ok(vec![Portion { plan, dims, rows: None }]);
    }
    let (mut parts, mut done, batch) = (Vec::new(), 0, call.batch());
    let part_of = |&(position, plan): &(usize, &Plan), done: usize| {
        let rows = most_rows(manifest, position)?.min(batch? - done);
        let dims = Call { rows: Some(rows), ..call }.dims_for(plan).ok().filter(|_| rows > 0)?;
        Some((rows, Portion { plan: position, dims, rows: Some(done..done + rows) }))
    };
    while let Some((rows, part)) = plans.iter().rev().filter_map(|plan| part_of(plan, done)).max_by_key(|it| it.0) {
        parts.push(part);
        done += rows;
    }
    if Some(done) == batch { Ok(parts) } else { Err(call.refusal(&plans)) }
}

/// Of one part of a batch, if the plan at this position may run one.
fn most_rows(manifest: &Manifest, position: usize) -> Option<usize> {
    let (plan, Rows::Independent { whole_only, .. }) = (&manifest.plans[position], &manifest.rows) else { return None };
    let port =
        plan.inputs.iter().find(|port| manifest.has_rows(&port.name)).filter(|_| !whole_only.contains(&position))?;
    plan[port.tensor].ty.shape.first().copied()
}

/// The given inputs, as if their batch had these rows.
#[derive(Clone, Copy)]
struct Call<'a> {
    manifest: &'a Manifest,
    given: &'a Given<'a>,
    rows: Option<usize>,
}

impl Call<'_> {
    fn batch(&self) -> Option<usize> {
        let first = self.given.iter().find(|it| self.manifest.has_rows(it.0))?;
        first.1.shape().first().copied().filter(|&rows| rows > 0)
    }

    /// The values of the plan's dimensions, if it takes the inputs.
    fn dims_for(&self, plan: &Plan) -> Result<Vec<usize>, InputError> {
        if let Some((name, _)) = self.given.iter().find(|it| plan.inputs.iter().all(|port| port.name != it.0)) {
            let known = plan.inputs.iter().map(|port| port.name.clone()).collect();
            return Err(InputError::Unknown { kind: "input", name: name.to_string(), known });
        }
        let types = plan.inputs.iter().map(|port| self.type_of(plan, port)).collect::<Result<Vec<_>, _>>()?;
        let is_cut = |port: &Port, axis: usize| axis == 0 && self.manifest.has_rows(&port.name);
        let value = |(input, axis): (usize, usize)| {
            self.rows.filter(|_| is_cut(&plan.inputs[input], axis)).unwrap_or(types[input].shape[axis])
        };
        let sources = Vec::from_iter((0..plan.ranges.dims.len()).filter_map(|dim| plan.source_of(dim)));
        let dims = Vec::from_iter(sources.iter().copied().map(value));
        for ((range, &found), &(input, axis)) in plan.ranges.dims.iter().zip(&dims).zip(&sources) {
            if !range.contains(found) {
                return Err(InputError::OutOfRange {
                    name: plan.inputs[input].name.clone(),
                    axis,
                    found,
                    range: range.clone(),
                });
            }
        }
        for (port, found) in plan.inputs.iter().zip(types) {
            let mut expected = plan.type_at(port, &dims);
            if is_cut(port, 0) && expected.shape.first() == self.rows.as_ref() {
                expected.shape.iter_mut().zip(self.batch()).for_each(|(size, batch)| *size = batch);
            }
            InputSpec::fixed(&port.name, &expected)
                .check(found)
                .map_err(|error| unlike_its_dims(error, plan, port, &dims))?;
        }
        match plan.ranges.conditions.iter().find(|condition| !condition.holds_at(&dims)) {
            Some(unmet) => Err(InputError::Unmet {
                sizes: values(plan, &dims, &[&unmet.size]),
                condition: unmet.spell(&plan.ranges),
            }),
            None => Ok(dims),
        }
    }

    /// The type that was given for the port, with as many axes as it needs.
    fn type_of(&self, plan: &Plan, port: &Port) -> Result<&Type, InputError> {
        let (name, greatest) = (port.name.clone(), &plan[port.tensor].ty);
        let mut matching = self.given.iter().filter(|it| it.0 == port.name);
        match (matching.next(), matching.next()) {
            (Some((_, array)), None) if array.shape().len() == greatest.shape.len() => Ok(array.ty()),
            (Some((_, array)), None) => plan.spec_of(port).check(array.ty()).map(|()| array.ty()),
            (Some(_), Some(_)) => Err(InputError::Repeated(name)),
            (None, _) => Err(InputError::Missing { expected: plan.spec_of(port).describe(), name }),
        }
    }
}
