//! The options that bind a model's shapes.

use std::collections::BTreeSet;

use crate::{Array, Dim, Graph, InputSpec, Shapes};
use anyhow::{Result, bail, ensure};
use clap::Args;

use crate::cli::budget::{Batch, Goal, batch};
use crate::cli::report::Usage;

const MOST_VARIANTS: usize = 64;

#[derive(Args, Clone)]
#[command(next_help_heading = "Shapes")]
pub struct ShapeArgs {
    /// The size of the first axis; for photos, how many run at once; `max` for the largest that --budget holds whole [default: 1]
    #[arg(long, value_name = "N|max", value_parser = batch)]
    pub batch: Option<Batch>,
    /// The size of a named dimension; several sizes, as in seq=32,128, give several plans over one arena
    #[arg(long = "dim", value_name = "NAME=N", value_parser = dim)]
    dims: Vec<(String, Vec<usize>)>,
    /// An input's whole shape, such as 8x3x32x32
    #[arg(long = "shape", value_name = "[INPUT=]SHAPE", value_parser = shape)]
    shapes: Vec<(Option<String>, Vec<usize>)>,
}

impl ShapeArgs {
    /// These options with a number for `--batch max`. `graphs_for` gives the graphs of some options.
    pub fn settled(
        &self,
        goal: &mut Goal,
        bounds: (usize, usize),
        graphs_for: impl Fn(&Self) -> Result<Vec<Graph>>,
    ) -> Result<Self> {
        let rows = goal.rows(self.batch, bounds, |rows| graphs_for(&self.with_rows(Some(rows))))?;
        Ok(self.with_rows(rows))
    }

    pub fn with_rows(&self, rows: Option<usize>) -> Self {
        Self { batch: rows.map(Batch::Rows), ..self.clone() }
    }

    pub fn rows(&self) -> Result<Option<usize>> {
        match self.batch {
            Some(Batch::Max) => bail!(Usage("the inputs decide the batch here, so leave out --batch max".into())),
            Some(Batch::Rows(rows)) => Ok(Some(rows)),
            None => Ok(None),
        }
    }

    /// One for each combination of the dimensions' sizes, the largest first.
    pub fn variants(&self, inputs: &[InputSpec]) -> Result<Vec<Shapes>> {
        let mut variants = vec![self.rows()?.into_iter().fold(self.whole_shapes(inputs)?, Shapes::batch)];
        for (name, sizes) in &self.dims {
            variants =
                variants.iter().flat_map(|shapes| sizes.iter().map(|&size| shapes.clone().dim(name, size))).collect();
            ensure!(
                variants.len() <= MOST_VARIANTS,
                Usage(format!("--dim asks for more than {MOST_VARIANTS} combinations"))
            );
        }
        Ok(variants)
    }

    /// As [`variants`](Self::variants), but where no option sizes the image, it has the size that photos are given.
    pub fn variants_or_photo(&self, inputs: &[InputSpec], photo: Option<[usize; 2]>) -> Result<Vec<Shapes>> {
        let mut args = self.clone();
        let image = inputs.first().filter(|spec| spec.dims.len() == 4 && self.shapes.is_empty());
        for (dim, size) in image.into_iter().flat_map(|spec| &spec.dims[2..]).zip(photo.into_iter().flatten()) {
            match dim {
                Dim::Named { name, .. } if args.dims.iter().all(|it| it.0 != *name) => {
                    args.dims.push((name.clone(), vec![size]))
                }
                _ => {}
            }
        }
        args.variants(inputs)
    }

    /// For running on these arrays: their own shapes, or where `--dim` lists several, those at their batch.
    pub fn variants_for(&self, inputs: &[InputSpec], arrays: &[(String, Array)]) -> Result<Vec<Shapes>> {
        let mut own = arrays.iter().filter(|(name, _)| inputs.iter().any(|spec| spec.name == *name));
        match &self.variants(inputs)?[..] {
            [shapes] => Ok(vec![own.fold(shapes.clone(), |shapes, (name, array)| shapes.example(name, array))]),
            several => {
                let rows = own.find(|it| it.0 == inputs[0].name).and_then(|it| it.1.shape().first().copied());
                let rows = self.rows()?.or(rows);
                Ok(several.iter().map(|shapes| rows.into_iter().fold(shapes.clone(), Shapes::batch)).collect())
            }
        }
    }

    /// Shapes without a name go to the inputs in order.
    fn whole_shapes(&self, inputs: &[InputSpec]) -> Result<Shapes> {
        let mut shapes = Shapes::default();
        for (position, (name, shape)) in self.shapes.iter().enumerate() {
            let name = name.as_ref().or(inputs.get(position).map(|input| &input.name));
            let surplus = || Usage(format!("there are more --shape options than the model's {} inputs", inputs.len()));
            shapes = shapes.input(name.ok_or_else(surplus)?, &**shape);
        }
        Ok(shapes)
    }
}

pub fn size(text: &str) -> Result<usize, String> {
    let size = text.trim().parse().ok().filter(|size| (1..=crate::limits::MAX_ELEMENTS).contains(size));
    size.ok_or_else(|| format!("`{text}` is no whole number from 1 to {}", crate::limits::MAX_ELEMENTS))
}

pub fn sizes(text: &str) -> Result<Vec<usize>, String> {
    text.split(['x', ',']).map(size).collect()
}

fn dim(text: &str) -> Result<(String, Vec<usize>), String> {
    let (name, value) = text.rsplit_once('=').ok_or("write it as NAME=N")?;
    let largest_first =
        BTreeSet::from_iter(value.split(',').map(size).collect::<Result<Vec<_>, _>>()?).into_iter().rev();
    Ok((name.into(), largest_first.collect()))
}

fn shape(text: &str) -> Result<(Option<String>, Vec<usize>), String> {
    let (name, value) = text.rsplit_once('=').map_or((None, text), |(name, value)| (Some(name.into()), value));
    Ok((name, sizes(value)?))
}
