//! The options that bind a model's shapes.

use std::collections::BTreeSet;
use std::ops::RangeInclusive;

use clap::Args;

use crate::{Batch, Sizes};

#[derive(Args)]
#[command(next_help_heading = "Shapes")]
pub struct ShapeArgs {
    /// The size of the first axis; for photos, how many run at once; `max` for the largest that --budget holds whole [default: 1]
    #[arg(long, value_name = "N|max", value_parser = batch)]
    batch: Option<Batch>,
    /// The size of a named dimension; seq=1..512 gives one plan for the whole range, and seq=32,128 a plan for each
    #[arg(long = "dim", value_name = "NAME=N", value_parser = dim)]
    dims: Vec<(String, Values)>,
    /// An input's whole shape, such as 8x3x32x32
    #[arg(long = "shape", value_name = "[INPUT=]SHAPE", value_parser = shape)]
    shapes: Vec<(Option<String>, Vec<usize>)>,
}

impl From<ShapeArgs> for Sizes {
    fn from(ShapeArgs { batch, dims, shapes }: ShapeArgs) -> Self {
        let mut sizes = Self { batch, shapes, ..Self::default() };
        for (name, values) in dims {
            match values {
                Values::List(list) => sizes.dims.push((name, list)),
                Values::Range(range) => sizes.ranges.push((name, range)),
            }
        }
        sizes
    }
}

#[derive(Clone)]
enum Values {
    List(BTreeSet<usize>),
    Range(RangeInclusive<usize>),
}

pub fn batch(text: &str) -> Result<Batch, String> {
    if text == "max" { Ok(Batch::Max) } else { size(text).map(Batch::Fixed) }
}

pub fn size(text: &str) -> Result<usize, String> {
    let size = text.trim().parse().ok().filter(|size| (1..=crate::limits::MAX_ELEMENTS).contains(size));
    size.ok_or_else(|| format!("`{text}` is no whole number from 1 to {}", crate::limits::MAX_ELEMENTS))
}

pub fn sizes(text: &str) -> Result<Vec<usize>, String> {
    text.split(['x', ',']).map(size).collect()
}

fn dim(text: &str) -> Result<(String, Values), String> {
    let (name, value) = text.rsplit_once('=').ok_or("write it as NAME=N")?;
    let values = match value.split_once("..").map(|(least, greatest)| (size(least), size(greatest))) {
        None => Values::List(value.split(',').map(size).collect::<Result<_, _>>()?),
        Some((Ok(least), Ok(greatest))) if least > greatest => {
            return Err(format!("the least comes first: {greatest}..{least}"));
        }
        Some((least, greatest)) => Values::Range(least?..=greatest?),
    };
    Ok((name.into(), values))
}

fn shape(text: &str) -> Result<(Option<String>, Vec<usize>), String> {
    let (name, value) = text.rsplit_once('=').map_or((None, text), |(name, value)| (Some(name.into()), value));
    Ok((name, sizes(value)?))
}
