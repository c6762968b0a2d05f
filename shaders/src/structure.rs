//! The loop structures, and the grids and loop counts that follow from their parameters.

use serde::Serialize;
use tenure_core::{Product, Size, Tile};

use crate::Extent;

#[derive(Debug, Serialize)]
#[serde(untagged)]
pub enum Structure {
    /// `finish(item)` for each item.
    Map { items: Extent },
    /// For each item, combines `term(item, step)` over all steps, and calls `finish(item, total)`.
    Reduce {
        items: Extent,
        steps: Extent,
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
    RowWise { items: Extent, steps: Extent, team: Team, stages: Vec<Stage> },
    /// Sums `lhs(batch, row, tap, quad)` times `rhs(batch, panel, tap, k, quad)` over taps and depth, and calls
    /// `finish(batch, row, quad, total)`. A quad is four neighbours: of the depth in `lhs`, of the panel's columns in
    /// `rhs`, and of all columns in `finish`. Both operands are zero beyond the depth. [`Transposed`] gives the
    /// operands' other forms.
    Product {
        shape: Product,
        loops: ProductLoops,
        tile: Tile,
        transposed: Transposed,
        has_array_totals: bool,
        lhs: Vec<String>,
        rhs: Vec<String>,
    },
}

/// The present part of each of a product's sizes.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize)]
pub struct ProductLoops {
    pub batches: Extent,
    /// In whole quads, where the left operand is [`Transposed`].
    pub rows: Extent,
    /// Without gaps.
    pub columns: Extent,
    /// In quads.
    pub depth: Extent,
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

/// The operands whose quads lie along their other axis: `lhs(batch, quad, tap, k)` then gives four rows, and
/// `rhs(batch, panel, tap, quad, column)` four steps of the depth. Only register tiles take them, and for `lhs` only
/// those whose rows are a multiple of four.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize)]
pub struct Transposed {
    pub lhs: bool,
    pub rhs: bool,
}

impl Structure {
    /// For the greatest sizes.
    pub fn workgroups(&self) -> usize {
        self.shares().iter().map(|(extent, share)| extent.length().div_ceil(*share)).product()
    }

    /// The first so many have work to do.
    pub fn present_workgroups(&self) -> Size {
        self.shares().iter().map(|(extent, share)| extent.count().div_ceil(*share as i64)).product()
    }

    /// The loops that the workgroups divide among them, each with one workgroup's share.
    fn shares(&self) -> Vec<(&Extent, usize)> {
        match self {
            Self::Map { items } => vec![(items, self.workgroup_size())],
            Self::Reduce { items, team, .. } | Self::RowWise { items, team, .. } => {
                vec![(items, self.workgroup_size() / team.size)]
            }
            Self::Product { loops, tile, .. } => {
                vec![(&loops.batches, 1), (&loops.rows, tile.rows()), (&loops.columns, tile.columns())]
            }
        }
    }

    /// An upper bound on the iterations and exit tests of all of one invocation's loops.
    pub fn loop_iterations(&self) -> usize {
        match self {
            Self::Map { .. } => 0,
            Self::Reduce { steps, team, .. } => steps.length().div_ceil(team.size) + 1,
            Self::RowWise { steps, team, stages, .. } => (stages.len() + 1) * (steps.length().div_ceil(team.size) + 1),
            Self::Product { shape, .. } => shape.taps * (shape.depth.div_ceil(4) + 2) + 256,
        }
    }

    pub(crate) fn workgroup_size(&self) -> usize {
        match *self {
            Self::Map { .. } => 128,
            Self::Reduce { team, .. } | Self::RowWise { team, .. } if team.size == 1 => 64,
            Self::Reduce { .. } | Self::RowWise { .. } => 256,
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
            Self::RowWise { .. } => "row_wise.wgsl",
            Self::Product { tile: Tile::Registers { .. }, .. } => "product_registers.wgsl",
            Self::Product { tile: Tile::Workgroup { .. }, .. } => "product_workgroup.wgsl",
        }
    }
}
