//! Sizes that vary, and the ranges that still lack a graph.

use pyo3::prelude::*;
use tenure::{Range, Size};

use crate::graph::Graph;

/// A dimension's name, and its least and greatest value.
pub type Ends = (String, usize, usize);

pub fn range((name, least, greatest): Ends) -> Range {
    Range { name, least, greatest }
}

/// A size that depends on dimensions.
#[pyclass(frozen, eq, hash, from_py_object)]
#[derive(Clone, PartialEq, Hash)]
pub struct Formula(Size);

#[derive(FromPyObject, IntoPyObject)]
pub enum AnySize {
    Fixed(i64),
    Varying(Formula),
}

impl From<Size> for AnySize {
    fn from(size: Size) -> Self {
        size.fixed().map_or(Self::Varying(Formula(size)), Self::Fixed)
    }
}

impl From<AnySize> for Size {
    fn from(size: AnySize) -> Self {
        match size {
            AnySize::Fixed(number) => number.into(),
            AnySize::Varying(Formula(size)) => size,
        }
    }
}

pub fn all(sizes: Vec<AnySize>) -> Vec<Size> {
    sizes.into_iter().map(Size::from).collect()
}

#[pymethods]
impl Formula {
    fn plus(&self, other: AnySize) -> AnySize {
        (&self.0 + other).into()
    }

    fn times(&self, other: AnySize) -> AnySize {
        (&self.0 * other).into()
    }
}

#[pyclass]
pub struct Cover(tenure::Cover);

#[pymethods]
impl Cover {
    #[new]
    fn new(dims: Vec<Ends>) -> Self {
        Self(tenure::Cover::new(dims.into_iter().map(range).collect()))
    }

    /// `raised` are dimensions with the least value that the graph is to count for.
    fn add(&mut self, graph: &Graph, raised: Vec<(String, usize)>) {
        let mut ranges = graph.0.ranges().clone();
        for (name, least) in raised {
            ranges
                .dims
                .iter_mut()
                .filter(|range| range.name == name)
                .for_each(|range| range.least = range.least.max(least));
        }
        self.0.add(&ranges);
    }

    fn refuse(&mut self, gap: Vec<usize>) {
        self.0.refuse(&gap);
    }

    fn gap(&self) -> Option<Vec<usize>> {
        self.0.gap()
    }

    fn is_too_finely_split(&self) -> bool {
        self.0.too_finely_split().is_some()
    }
}
