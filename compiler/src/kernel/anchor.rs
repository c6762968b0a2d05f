//! A kernel's loop structure.

use tenure_core::plan::{TensorId, Window};
use tenure_core::{Product, Tile};
use tenure_graph::ir::Reduction;
use tenure_shaders::{Attending, Extent, ProductLoops, Sharing, Team, Transposed};

use super::expr::ExprId;

/// The loop structure, with the names of the variables that its expressions use.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Anchor {
    /// One invocation per `item`.
    Map { items: Extent },
    /// Per `item`, total `i` combines `terms[i]` over every `step`. Before that each of the `stages` combines its own
    /// term, for the terms and the later stages to use.
    Reduce {
        items: Extent,
        steps: Extent,
        kind: Reduction,
        terms: Vec<ExprId>,
        stages: Vec<(Reduction, ExprId)>,
        team: Team,
        /// Whether the items are a matrix's rows, which must be fetched before their turn.
        reads_ahead: bool,
    },
    /// Per `item`, total `i` combines the term of `stages[i]` over every `step`, and may use the totals before it. Then
    /// each `step` stores its elements.
    RowWise { items: Extent, steps: Extent, stages: Vec<(Reduction, ExprId)>, team: Team },
    /// A matrix product or convolution; `tenure_shaders::Structure` names its variables.
    Product {
        shape: Product,
        loops: ProductLoops,
        tile: Tile,
        transposed: Transposed,
        sharing: Sharing,
        lhs: [ExprId; 4],
        rhs: [ExprId; 4],
        sums: ColumnSums,
    },
    /// A product whose left operand is computed from inner products. `tenure_shaders::Structure` has the details.
    Attention {
        attending: Attending,
        /// Each with its quads, and its operands by row and by key.
        inner_products: Vec<(usize, [[ExprId; 4]; 2])>,
        weight: ExprId,
        value: Option<[ExprId; 4]>,
        /// The score, the shift, the power and the divisor, and whether rows may be dropped.
        softmax: Option<([ExprId; 4], bool)>,
        /// A comparison that the weight needs too, with the outcome that makes it zero.
        gate: Option<(ExprId, bool)>,
    },
    /// No shader, but a copy between the host and the device.
    Transfer { source: TensorId, window: Window },
}

/// The terms of sums over the rows of each of a product's tiles, for four columns.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct ColumnSums {
    /// The first, if the others read it.
    pub early: Option<[ExprId; 4]>,
    pub late: Vec<[ExprId; 4]>,
}

impl Anchor {
    /// Those over its results, and the one within each sum.
    pub fn loops(&self) -> (Vec<&Extent>, Option<&Extent>) {
        match self {
            Self::Map { items } => (vec![items], None),
            Self::Reduce { items, steps, .. } => (vec![items], Some(steps)),
            Self::RowWise { items, steps, .. } => (vec![items, steps], None),
            Self::Product { loops, .. } => (vec![&loops.batches, &loops.rows, &loops.columns], Some(&loops.depth)),
            Self::Attention { attending: it, .. } => (vec![&it.batches, &it.rows, &it.columns], Some(&it.keys)),
            Self::Transfer { .. } => (Vec::new(), None),
        }
    }

    /// What the loops read.
    pub fn operands(&self) -> Vec<ExprId> {
        match self {
            Self::Map { .. } | Self::Transfer { .. } => Vec::new(),
            Self::Reduce { terms, stages, .. } => stages.iter().map(|stage| stage.1).chain(terms.clone()).collect(),
            Self::RowWise { stages, .. } => stages.iter().map(|stage| stage.1).collect(),
            Self::Product { lhs, rhs, .. } => [*lhs, *rhs].concat(),
            Self::Attention { inner_products, weight, value, softmax, .. } => {
                let quads = inner_products.iter().flat_map(|it| it.1).chain(*value).chain(softmax.map(|it| it.0));
                quads.flatten().chain([*weight]).collect()
            }
        }
    }

    /// The terms that are computed with the stores.
    pub fn late_terms(&self) -> &[[ExprId; 4]] {
        if let Self::Product { sums, .. } = self { &sums.late } else { &[] }
    }

    pub fn column_terms(&self) -> impl Iterator<Item = ExprId> {
        let early = if let Self::Product { sums, .. } = self { sums.early } else { None };
        early.into_iter().chain(self.late_terms().iter().copied()).flatten()
    }
}
