//! What the compiler did to make a plan fit.

use std::fmt;

#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Measure {
    /// Tensors are stored in pieces, to be bound or streamed.
    Pieces,
    /// The batch runs `rows` at a time.
    Chunks { batch: usize, rows: usize },
    /// The layer `coupling` needs all rows, so the chunks run once before it and again after it.
    TwoPasses { coupling: String },
    /// The layers from `first` to `last` run on one of `count` overlapping bands at a time.
    Tiles { first: String, last: String, count: usize },
    /// Backward reads this many comparisons as bits, in place of the tensors that were compared.
    Masks { count: usize },
    /// Tensors are dropped and computed again, of which `products` are convolutions or matrix products.
    Recomputation { tensors: usize, products: usize },
    /// Weights stay on the host.
    Streaming { tensors: usize },
    /// Large tensors are computed in up to `tiles` tiles, backward too. A sweep takes some layers through all tiles.
    Sweeps { sweeps: usize, tiles: usize },
    /// Slots, such as trained weights and an optimiser's moments, stay on the host.
    HostState { tensors: usize },
    /// Activations and gradients wait on the host.
    Spilling { tensors: usize },
}

impl fmt::Display for Measure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Pieces => write!(f, "large tensors are stored in pieces"),
            Self::Chunks { batch, rows } => write!(f, "the batch of {batch} runs in chunks of {rows}"),
            Self::TwoPasses { coupling } => {
                write!(f, "`{coupling}` needs all rows, so each chunk is computed before it and again after it")
            }
            Self::Tiles { first, last, count } if first == last => write!(f, "`{first}` runs in {count} tiles"),
            Self::Tiles { first, last, count } => write!(f, "`{first}` to `{last}` run in {count} tiles"),
            Self::Masks { count } => write!(f, "{count} masks are saved as bits"),
            Self::Recomputation { tensors, products } => {
                write!(f, "{tensors} tensors are recomputed for backward, {products} of them by products")
            }
            Self::Streaming { tensors } => {
                write!(f, "{tensors} weights stay on the host, and are uploaded for each use")
            }
            Self::Sweeps { sweeps, tiles } => {
                write!(f, "large tensors are computed in up to {tiles} tiles, in {sweeps} sweeps")
            }
            Self::HostState { tensors } => {
                write!(f, "{tensors} tensors of the state stay on the host, and visit the device for each use")
            }
            Self::Spilling { tensors } => write!(f, "{tensors} tensors wait on the host until they are read"),
        }
    }
}
