//! The sizes of a matrix product, and the tiles in which kernels compute one.

use serde::{Deserialize, Serialize};

/// `batches` products of `rows` by `taps * depth` and `taps * depth` by `columns`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Product {
    pub batches: usize,
    pub rows: usize,
    pub columns: usize,
    pub taps: usize,
    pub depth: usize,
}

/// The part of a product that one workgroup computes. Each invocation holds `rows` by `quads` vectors of totals.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(untagged)]
pub enum Tile {
    /// For software drivers. With `broadcasts`, the device's subgroups must have exactly `lanes` invocations.
    Registers { lanes: usize, rows: usize, quads: usize, broadcasts: bool },
    /// For GPUs.
    Workgroup { threads_down: usize, threads_across: usize, rows: usize, quads: usize },
}

impl Tile {
    pub fn columns(&self) -> usize {
        match *self {
            Self::Registers { lanes: across, quads, .. } | Self::Workgroup { threads_across: across, quads, .. } => {
                4 * across * quads
            }
        }
    }

    pub fn rows(&self) -> usize {
        match *self {
            Self::Registers { rows, .. } => rows,
            Self::Workgroup { threads_down, rows, .. } => threads_down * rows,
        }
    }

    /// Whether a GPU's matrix units can take the place of its invocations' arithmetic.
    pub fn suits_matrices(&self) -> bool {
        matches!(self, Self::Workgroup { rows: 8, quads: 2, .. }) && self.rows().min(self.columns()) >= 64
    }

    pub fn workgroups(&self, shape: &Product) -> usize {
        shape.batches * shape.rows.div_ceil(self.rows()) * shape.columns.div_ceil(self.columns())
    }
}
