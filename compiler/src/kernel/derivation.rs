//! How a tensor that is computed ahead of time is arranged for the kernels that read it.

use serde::{Deserialize, Serialize};
use tenure_core::movement::{Strided, pad, permute};
use tenure_core::shape::permuted;
use tenure_core::{Array, Scalar, Type};
use tenure_graph::ir::NodeId;

use super::index::{Index, ravel};
use super::layout::Layout;

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) struct Derivation {
    pub node: NodeId,
    pub arrangement: Arrangement,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) enum Arrangement {
    Plain(Layout),
    Panels(Panels),
    /// Filters as [`winograd`](super::winograd) transforms them.
    Winograd(Panels),
}

/// The right-hand side of a product, cut into panels of `width` columns that a tile reads front to back. Columns
/// and depth are filled up with zeros.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) struct Panels {
    pub batches: usize,
    pub columns: usize,
    pub depth: usize,
    pub taps: usize,
    pub width: usize,
    /// Whether the source is `[batch, column, depth, tap]`, as filters are, and not `[batch, depth, column]`.
    pub is_filter: bool,
}

impl Panels {
    /// `[batch, panel, tap, depth, column of the panel]`
    pub fn shape(&self) -> [usize; 5] {
        [self.batches, self.columns.div_ceil(self.width), self.taps, self.depth.next_multiple_of(4), self.width]
    }

    pub fn position(&self, coordinates: [Index; 5]) -> Index {
        ravel(&coordinates, &self.shape())
    }

    fn arrange(&self, source: Strided) -> Array {
        let [batches, panels, taps, depth, width] = self.shape();
        let (more_columns, more_depth) = (panels * width - self.columns, depth - self.depth);
        // The largest weights are plain matrices, which one copy arranges.
        if source.rank() == 2 && more_columns + more_depth == 0 {
            return source.split(1, width).permute(&[1, 0, 2]).into_array();
        }
        let source = &source.into_array();
        let (shape, after, split, order) = if self.is_filter {
            let shape = [batches, self.columns, self.depth, taps];
            (shape, [0, more_columns, more_depth, 0], [batches, panels, width, depth, taps], [0, 1, 4, 3, 2])
        } else {
            let shape = [batches, taps, self.depth, self.columns];
            (shape, [0, 0, more_depth, more_columns], [batches, taps, depth, panels, width], [0, 3, 1, 2, 4])
        };
        let viewed = |x: &Array, shape: &[usize]| Array::from_data(Type::new(x.dtype(), shape), x.data().clone());
        let zero = Array::scalar(source.dtype(), Scalar::Float(0.0));
        let padded = pad(&viewed(source, &shape), &zero, &[0; 4], &after);
        permute(&viewed(&padded, &split), &order)
    }
}

impl Arrangement {
    pub fn stored_shape(&self, shape: &[usize]) -> Vec<usize> {
        match self {
            Self::Plain(layout) => permuted(shape, &layout.order(shape.len())),
            Self::Panels(panels) | Self::Winograd(panels) => panels.shape().into(),
        }
    }

    /// The elements, in the order in which they are stored.
    pub fn arrange(&self, source: Strided) -> Array {
        match self {
            Self::Plain(layout) => {
                let order = layout.order(source.rank());
                source.permute(&order).into_array()
            }
            Self::Panels(panels) => panels.arrange(source),
            Self::Winograd(panels) => super::winograd::transformed_filters(&source.into_array(), panels),
        }
    }
}
