//! The loop structures, and the grids and loop counts that follow from their parameters.

use serde::{Deserialize, Serialize};

#[derive(Debug, Serialize)]
#[serde(untagged)]
pub enum Structure {
    /// `finish(item)` for each item.
    Map { items: usize },
    /// For each item, combines `term(item, step)` over all steps, and calls `finish(item, total)`.
    Reduce {
        items: usize,
        steps: usize,
        team: Team,
        /// 1, or 4 for independent totals side by side.
        lanes: usize,
        element: &'static str,
        identity: String,
        /// An expression in `a` and `b`.
        combine: String,
        term: Vec<String>,
    },
    /// For each item, each stage combines its `term(item, step, total)` over all steps into one component of `total`.
    /// Then `finish(item, step, total)` for each step.
    Rows { items: usize, steps: usize, team: Team, stages: Vec<Stage> },
    /// Sums `lhs(batch, row, tap, quad)` times `rhs(batch, panel, tap, k, quad)` over taps and depth, and calls
    /// `finish(batch, row, quad, total)`. A quad is four neighbours: of the depth in `lhs`, of the panel's columns in
    /// `rhs`, and of all columns in `finish`. Both operands are zero beyond the depth. [`Transposed`] gives the
    /// operands' other forms.
    Product {
        shape: Product,
        tile: Tile,
        transposed: Transposed,
        has_array_totals: bool,
        lhs: Vec<String>,
        rhs: Vec<String>,
    },
}

#[derive(Debug, Serialize)]
pub struct Stage {
    pub identity: String,
    /// An expression in `a` and `b`.
    pub combine: String,
    pub term: Vec<String>,
}

/// The invocations that share one item of a reduction.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize)]
pub struct Team {
    /// A power of two, at most 256.
    pub size: usize,
    /// Whether neighbouring invocations take neighbouring steps, rather than neighbouring items.
    pub is_adjacent: bool,
}

/// `batches` products of `rows` by `taps * depth` and `taps * depth` by `columns`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Product {
    pub batches: usize,
    pub rows: usize,
    pub columns: usize,
    pub taps: usize,
    pub depth: usize,
}

/// The operands whose quads lie along their other axis: `lhs(batch, quad, tap, k)` then gives four rows, and
/// `rhs(batch, panel, tap, quad, column)` four steps of the depth. Only register tiles take them, and for `lhs` only
/// those whose rows are a multiple of four.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize)]
pub struct Transposed {
    pub lhs: bool,
    pub rhs: bool,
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

    pub fn workgroups(&self, shape: &Product) -> usize {
        let rows = match *self {
            Self::Registers { rows, .. } => rows,
            Self::Workgroup { threads_down, rows, .. } => threads_down * rows,
        };
        shape.batches * shape.rows.div_ceil(rows) * shape.columns.div_ceil(self.columns())
    }
}

impl Structure {
    pub fn workgroups(&self) -> usize {
        match self {
            Self::Map { items } => items.div_ceil(self.workgroup_size()),
            Self::Reduce { items, team, .. } | Self::Rows { items, team, .. } => {
                items.div_ceil(self.workgroup_size() / team.size)
            }
            Self::Product { shape, tile, .. } => tile.workgroups(shape),
        }
    }

    /// An upper bound on the iterations and exit tests of all of one invocation's loops.
    pub fn loop_iterations(&self) -> usize {
        match self {
            Self::Map { .. } => 0,
            Self::Reduce { steps, team, .. } => steps.div_ceil(team.size) + 1,
            Self::Rows { steps, team, stages, .. } => (stages.len() + 1) * (steps.div_ceil(team.size) + 1),
            Self::Product { shape, .. } => shape.taps * (shape.depth.div_ceil(4) + 2) + 256,
        }
    }

    pub(crate) fn workgroup_size(&self) -> usize {
        match *self {
            Self::Map { .. } => 128,
            Self::Reduce { team, .. } | Self::Rows { team, .. } if team.size == 1 => 64,
            Self::Reduce { .. } | Self::Rows { .. } => 256,
            Self::Product { tile: Tile::Registers { lanes, .. }, .. } => lanes,
            Self::Product { tile: Tile::Workgroup { threads_down, threads_across, .. }, .. } => {
                threads_down * threads_across
            }
        }
    }

    pub(crate) fn template(&self) -> &'static str {
        match self {
            Self::Map { .. } => "map.wgsl",
            Self::Reduce { .. } => "reduce.wgsl",
            Self::Rows { .. } => "rows.wgsl",
            Self::Product { tile: Tile::Registers { .. }, .. } => "product_registers.wgsl",
            Self::Product { tile: Tile::Workgroup { .. }, .. } => "product_workgroup.wgsl",
        }
    }
}
