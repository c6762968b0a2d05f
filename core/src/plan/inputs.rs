//! The inputs that a program takes, over all its plans.

use super::Port;
use crate::{Dim, InputSpec, Manifest, Rows};

impl Manifest {
    /// The first plan's inputs. An axis that may have another size is named as in `sources`, the source model's inputs.
    pub fn inputs(&self, sources: &[InputSpec]) -> Vec<InputSpec> {
        let first = &self.plans[0];
        let spec = |input: &Port| {
            let (ty, source) = (&first[input.tensor].ty, sources.iter().find(|source| source.name == input.name));
            let dim = |(axis, &size): (usize, &usize)| match self.name_if_free(&input.name, axis, source) {
                Some(name) => Dim::Named { name, default: Some(size) },
                None => match first.spec_of(input).dims.swap_remove(axis) {
                    Dim::Named { name, .. } => Dim::Named { name, default: Some(size) },
                    fixed => fixed,
                },
            };
            let dims = ty.shape.iter().enumerate().map(dim).collect();
            InputSpec { name: input.name.clone(), dtype: ty.dtype, dims }
        };
        first.inputs.iter().map(spec).collect()
    }

    /// Whether the input's first axis is a batch that may run in parts.
    pub fn has_rows(&self, input: &str) -> bool {
        matches!(&self.rows, Rows::Independent { inputs, .. } if inputs.iter().any(|it| it == input))
    }

    /// None for an axis that has one size only.
    fn name_if_free(&self, input: &str, axis: usize, source: Option<&InputSpec>) -> Option<String> {
        let is_batch = axis == 0 && self.has_rows(input);
        let sizes =
            Vec::from_iter(self.plans.iter().filter_map(|plan| plan.input_type(input)).map(|ty| ty.shape.get(axis)));
        if !is_batch && sizes.iter().all(|size| *size == sizes[0]) {
            return None;
        }
        Some(match source.and_then(|source| source.dims.get(axis)) {
            Some(Dim::Named { name, .. }) => name.clone(),
            _ if is_batch => "batch".into(),
            _ => format!("{input}_{axis}"),
        })
    }
}
