//! The stages from graph to graph.

mod cut;
mod cuts;
mod fold_affine;
mod ladder;
mod long_sums;
mod masks;
mod share;
mod simplify;
mod wide;

pub(crate) use cut::{Chunking, attend_in_blocks};
pub(crate) use cuts::{Ceilings, Cuts, in_chunks, in_pieces, in_tiles};
pub(crate) use ladder::with_smaller_batches;
pub(crate) use long_sums::split_long_sums;
pub(crate) use masks::save_masks_as_bits;
pub(crate) use simplify::{prepare, prepare_later};
