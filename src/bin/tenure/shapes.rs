//! The options that bind a model's shapes.

use anyhow::Result;
use clap::Args;
use tenure::{InputSpec, Shapes};

use crate::report::Usage;

#[derive(Args)]
#[command(next_help_heading = "Shapes")]
pub struct ShapeArgs {
    /// The size of the first axis; for photos, how many run at once [default: 1]
    #[arg(long, value_name = "N", value_parser = size)]
    pub batch: Option<usize>,
    /// The size of a named dimension
    #[arg(long = "dim", value_name = "NAME=N", value_parser = dim)]
    dims: Vec<(String, usize)>,
    /// An input's whole shape, such as 8x3x32x32
    #[arg(long = "shape", value_name = "[INPUT=]SHAPE", value_parser = shape)]
    shapes: Vec<(Option<String>, Vec<usize>)>,
}

impl ShapeArgs {
    pub fn shapes(&self, inputs: &[InputSpec]) -> Result<Shapes> {
        Ok(self.batch.into_iter().fold(self.without_batch(inputs)?, Shapes::batch))
    }

    /// Shapes without a name go to the inputs in order.
    pub fn without_batch(&self, inputs: &[InputSpec]) -> Result<Shapes> {
        let mut shapes = self.dims.iter().fold(Shapes::default(), |shapes, (name, size)| shapes.dim(name, *size));
        for (position, (name, shape)) in self.shapes.iter().enumerate() {
            let name = name.as_ref().or(inputs.get(position).map(|input| &input.name));
            let surplus = || Usage(format!("there are more --shape options than the model's {} inputs", inputs.len()));
            shapes = shapes.input(name.ok_or_else(surplus)?, &**shape);
        }
        Ok(shapes)
    }
}

pub fn size(text: &str) -> Result<usize, String> {
    let size = text.trim().parse().ok().filter(|size| (1..=tenure::shape::MAX_ELEMENTS).contains(size));
    size.ok_or_else(|| format!("`{text}` is no whole number from 1 to {}", tenure::shape::MAX_ELEMENTS))
}

pub fn sizes(text: &str) -> Result<Vec<usize>, String> {
    text.split(['x', ',']).map(size).collect()
}

fn dim(text: &str) -> Result<(String, usize), String> {
    let (name, value) = text.rsplit_once('=').ok_or("write it as NAME=N")?;
    Ok((name.into(), size(value)?))
}

fn shape(text: &str) -> Result<(Option<String>, Vec<usize>), String> {
    let (name, value) = text.rsplit_once('=').map_or((None, text), |(name, value)| (Some(name.into()), value));
    Ok((name, sizes(value)?))
}
