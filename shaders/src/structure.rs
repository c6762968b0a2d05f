//! The loop structures, and the grids and loop counts that follow from their parameters.

use serde::Serialize;
use tenure_core::{Matrices, Product, Size, Tile};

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
        /// Each first combines its own term into one component of `early`, which all later terms get.
        stages: Vec<Stage>,
        /// Only for teams of one, and with no stages.
        ahead: Option<ReadAhead>,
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
        sharing: Sharing,
        lhs: Operand,
        rhs: Operand,
        sums: Option<ColumnSums>,
    },
    /// Sums `weight(batch, row, key, total)` times `value(batch, key, quad)` over the keys, and calls
    /// `finish(batch, row, quad, total)`. The weight's `total` holds the inner products of that row and key.
    Attention {
        attending: Attending,
        inner_products: Vec<InnerProduct>,
        weight: Vec<String>,
        /// Without it, the weights themselves are summed.
        value: Option<Vec<String>>,
        softmax: Option<Softmax>,
        gate: Option<Gate>,
    },
}

/// How workgroup tiles share out a product's work. Register tiles have one part and one team.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize)]
pub struct Sharing {
    /// The workgroups among which the depth is cut. `finish` gets their results as further batches.
    pub parts: usize,
    /// The groups of invocations in one workgroup, which take turns along the depth and then add their totals.
    pub teams: usize,
    pub matrices: Option<MatrixUse>,
}

/// For one team, with 8 by 8 totals in each invocation and at least 64 rows and columns.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize)]
pub struct MatrixUse {
    #[serde(flatten)]
    pub units: Matrices,
    /// For each operand, whether it is no half yet, and so is scaled into a half's range.
    pub is_scaled: [bool; 2],
}

#[derive(Debug, Serialize)]
pub struct Operand {
    pub load: Vec<String>,
    /// Where this gives false, zeros take the place of what was loaded. Only workgroup tiles take one.
    pub guard: Option<Vec<String>>,
}

/// Sums over the rows of each workgroup tile, which go to `output1` as `[sum, tile, column]`.
#[derive(Debug, Serialize)]
pub struct ColumnSums {
    /// The term of the first, if the others need it. They get it as `early`.
    pub early: Option<Vec<String>>,
    /// How many others there are. `finish` returns their terms.
    pub late: usize,
}

/// The loops of attention, and one workgroup's share of them.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize)]
pub struct Attending {
    pub batches: Extent,
    /// Without gaps, like the keys.
    pub rows: Extent,
    pub keys: Extent,
    pub columns: Extent,
    /// Of each invocation.
    pub own_rows: usize,
    pub own_quads: usize,
}

impl Attending {
    pub const THREADS_DOWN: usize = 4;
    pub const THREADS_ACROSS: usize = 16;
}

/// The sum of `by_row(batch, row, quad)` times `by_key(batch, key, quad)`. Both are zero beyond the depth.
#[derive(Debug, Serialize)]
pub struct InnerProduct {
    /// A multiple of four.
    pub quads: usize,
    pub by_row: Vec<String>,
    pub by_key: Vec<String>,
}

/// A block of keys is skipped where `comparison(batch, row, key)` is `closes_if` at its four corners.
#[derive(Debug, Serialize)]
pub struct Gate {
    pub comparison: Vec<String>,
    pub closes_if: bool,
}

/// `total.z` is the greatest `score` of the row so far, and `total.w` the sum of its `power`s. The weights are not
/// divided by the `divisor`; the results are.
#[derive(Debug, Serialize)]
pub struct Softmax {
    pub score: Vec<String>,
    /// What the powers subtract from the scores.
    pub shift: Vec<String>,
    pub power: Vec<String>,
    pub divisor: Vec<String>,
    /// Whether all of a row's weights may be zero where its divisor is NaN. Its results are then zero.
    pub may_drop_rows: bool,
    /// Whether both go to `output1`, as `[which, batch, row]`.
    pub stores_statistics: bool,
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

/// What a workgroup loads only to bring the next one's share of a binding into a CPU's cache. Positions and lengths
/// are in the binding's entries.
#[derive(Debug, Serialize)]
pub struct ReadAhead {
    pub binding: String,
    pub has_vectors: bool,
    pub first: usize,
    pub last: usize,
    pub per_workgroup: usize,
    pub per_line: usize,
    pub lines_per_step: usize,
}

impl ReadAhead {
    /// One SIMD vector, since each further one would repeat the loads.
    pub const WORKGROUP_SIZE: usize = 8;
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
/// `rhs(batch, panel, tap, quad, column)` four steps of the depth. For `lhs` the rows must be a multiple of four.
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
    fn shares(&self) -> Vec<(Extent, usize)> {
        let all_parts = Extent::all(if let Self::Product { sharing, .. } = self { sharing.parts } else { 1 });
        let shares = match self {
            Self::Map { items } => vec![(items, self.workgroup_size())],
            Self::Reduce { items, team, .. } | Self::RowWise { items, team, .. } => {
                vec![(items, self.workgroup_size() / team.size)]
            }
            Self::Product { loops, tile, .. } => {
                vec![(&loops.batches, 1), (&loops.rows, tile.rows()), (&loops.columns, tile.columns()), (&all_parts, 1)]
            }
            Self::Attention { attending: it, .. } => vec![
                (&it.batches, 1),
                (&it.rows, Attending::THREADS_DOWN * it.own_rows),
                (&it.columns, 4 * Attending::THREADS_ACROSS * it.own_quads),
            ],
        };
        shares.into_iter().map(|(extent, share)| (extent.clone(), share)).collect()
    }

    /// An upper bound on the iterations and exit tests of all of one invocation's loops.
    pub fn loop_iterations(&self) -> usize {
        match self {
            Self::Map { .. } => 0,
            Self::Reduce { steps, team, stages, .. } | Self::RowWise { steps, team, stages, .. } => {
                (stages.len() + 1) * (steps.length().div_ceil(team.size) + 1)
            }
            Self::Product { shape, .. } => shape.taps * (shape.depth.div_ceil(4) + 2) + 256,
            Self::Attention { attending, inner_products, .. } => {
                let inner: usize = inner_products.iter().map(|it| it.quads / 4 + 1).sum();
                attending.keys.length().div_ceil(4 * Attending::THREADS_ACROSS) * (inner + 10) + 1
            }
        }
    }

    pub(crate) fn workgroup_size(&self) -> usize {
        match *self {
            Self::Map { .. } => 128,
            Self::Reduce { ahead: Some(_), .. } => ReadAhead::WORKGROUP_SIZE,
            // A few workgroups would not share out evenly among a CPU's cores.
            Self::Reduce { team, ref items, .. } if team.size == 1 && items.length() < 2048 => 8,
            Self::Reduce { team, .. } | Self::RowWise { team, .. } if team.size == 1 => 64,
            Self::Reduce { .. } | Self::RowWise { .. } => 256,
            Self::Product { tile: Tile::Registers { lanes, .. }, .. } => lanes,
            Self::Product { tile: Tile::Workgroup { threads_down, threads_across, .. }, sharing, .. } => {
                threads_down * threads_across * sharing.teams
            }
            Self::Attention { .. } => Attending::THREADS_DOWN * Attending::THREADS_ACROSS,
        }
    }

    pub(crate) fn template(&self) -> &'static str {
        match self {
            Self::Map { .. } => "map.wgsl",
            Self::Reduce { .. } => "reduce.wgsl",
            Self::RowWise { .. } => "row_wise.wgsl",
            Self::Product { tile: Tile::Registers { .. }, .. } => "product_registers.wgsl",
            Self::Product { sharing: Sharing { matrices: Some(_), .. }, .. } => "product_matrices.wgsl",
            Self::Product { tile: Tile::Workgroup { .. }, .. } => "product_workgroup.wgsl",
            Self::Attention { .. } => "attention.wgsl",
        }
    }
}
