//! Binds a model's shapes, from the sizes that the user asks for.

use std::collections::BTreeSet;
use std::ops::RangeInclusive;

use crate::failure::{Failure, Result};
use crate::session::{Batch, Planner};
use crate::{Array, Dim, Gradients, Graph, InputSpec, Remedy, Setting, Shapes};

const MOST_VARIANTS: usize = 64;

/// One [`Shapes`] for each combination of the dimensions' sizes: a *variant*, which gets a plan of its own.
#[derive(Clone, Debug, Default)]
pub struct Sizes {
    pub batch: Option<Batch>,
    /// Named dimensions, each with its sizes.
    pub dims: Vec<(String, BTreeSet<usize>)>,
    /// Named dimensions that vary within one plan.
    pub ranges: Vec<(String, RangeInclusive<usize>)>,
    /// Whole shapes. Those without a name go to the inputs in order.
    pub shapes: Vec<(Option<String>, Vec<usize>)>,
}

impl Sizes {
    /// The largest comes first.
    pub fn variants(&self, inputs: &[InputSpec]) -> Result<Vec<Shapes>> {
        let shapes = self.rows()?.into_iter().fold(self.whole_shapes(inputs)?, Shapes::batch);
        let mut variants =
            vec![self.ranges.iter().fold(shapes, |shapes, (name, values)| shapes.range(name, values.clone()))];
        for (name, sizes) in self.dims.iter().filter(|(_, sizes)| !sizes.is_empty()) {
            let with_each =
                |shapes: &Shapes| Vec::from_iter(sizes.iter().rev().map(|&size| shapes.clone().dim(name, size)));
            variants = variants.iter().flat_map(with_each).collect();
            if variants.len() > MOST_VARIANTS {
                return Err(Failure::settings(format!(
                    "the dimensions ask for more than {MOST_VARIANTS} combinations"
                )));
            }
        }
        Ok(variants)
    }

    /// These sizes with a number for [`Batch::Max`]. `graphs_for` gives the graphs of some sizes.
    pub(crate) fn settled(
        &self,
        planner: &mut Planner,
        bounds: (usize, usize),
        graphs_for: impl Fn(&Self) -> Result<Vec<Graph>>,
    ) -> Result<Self> {
        let rows = planner.rows(self.batch, bounds, |rows| graphs_for(&self.with_rows(Some(rows))))?;
        Ok(self.with_rows(rows))
    }

    /// For a language model, which has one text at a time and is never differentiated.
    pub(crate) fn refuse_any(&self, gradients: &Gradients) -> Result<()> {
        let has_dims = !self.dims.is_empty() || !self.ranges.is_empty();
        if self.batch.is_some() || has_dims || !self.shapes.is_empty() || gradients.request.is_some() {
            let problem = "a language model takes no batch, shape, dimension or loss; its context alone sizes it";
            return Err(Failure::settings(problem).trying([Remedy::Give(Setting::Context)]));
        }
        Ok(())
    }

    pub(crate) fn with_rows(&self, rows: Option<usize>) -> Self {
        Self { batch: rows.map(Batch::Fixed), ..self.clone() }
    }

    pub(crate) fn rows(&self) -> Result<Option<usize>> {
        match self.batch {
            Some(Batch::Max) => {
                Err(Failure::settings("the inputs decide the batch here").trying([Remedy::Omit(Setting::Batch)]))
            }
            Some(Batch::Fixed(rows)) => Ok(Some(rows)),
            None => Ok(None),
        }
    }

    /// As [`variants`](Self::variants), but where nothing sizes the image, it has the size that photos are given.
    pub(crate) fn variants_or_photo(&self, inputs: &[InputSpec], photo: Option<[usize; 2]>) -> Result<Vec<Shapes>> {
        let mut sizes = self.clone();
        let image = inputs.first().filter(|spec| spec.dims.len() == 4 && self.shapes.is_empty());
        for (dim, size) in image.into_iter().flat_map(|spec| &spec.dims[2..]).zip(photo.into_iter().flatten()) {
            if let Dim::Named { name, .. } = dim
                && sizes
                    .dims
                    .iter()
                    .map(|it| &it.0)
                    .chain(self.ranges.iter().map(|it| &it.0))
                    .all(|given| given != name)
            {
                sizes.dims.push((name.clone(), [size].into()));
            }
        }
        sizes.variants(inputs)
    }

    /// For running on these arrays: their own shapes, or where there are several variants, those at their batch.
    pub(crate) fn variants_for(&self, inputs: &[InputSpec], arrays: &[(String, Array)]) -> Result<Vec<Shapes>> {
        let mut own = arrays.iter().filter(|(name, _)| inputs.iter().any(|spec| spec.name == *name));
        match &self.variants(inputs)?[..] {
            [shapes] => Ok(vec![own.fold(shapes.clone(), |shapes, (name, array)| shapes.example(name, array))]),
            several => {
                let first = own.find(|(name, _)| *name == inputs[0].name);
                let rows = self.rows()?.or(first.and_then(|(_, array)| array.shape().first().copied()));
                Ok(several.iter().map(|shapes| rows.into_iter().fold(shapes.clone(), Shapes::batch)).collect())
            }
        }
    }

    fn whole_shapes(&self, inputs: &[InputSpec]) -> Result<Shapes> {
        let mut shapes = Shapes::default();
        for (position, (name, shape)) in self.shapes.iter().enumerate() {
            let name = name.as_ref().or(inputs.get(position).map(|input| &input.name));
            let surplus =
                || Failure::settings(format!("there are more shapes than the model's {} inputs", inputs.len()));
            shapes = shapes.input(name.ok_or_else(surplus)?, &**shape);
        }
        Ok(shapes)
    }
}
