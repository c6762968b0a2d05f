//! The stages from graph to graph.

mod any_batch;
mod block_sums;
mod centred_sums;
mod cut;
mod cuts;
mod fold_affine;

mod long_sums;
mod masks;
mod pad;
mod share;
mod simplify;
mod unpack;
mod updates;
mod wide;

pub(crate) use any_batch::for_any_batch;
pub(crate) use block_sums::sum_in_blocks;
pub(crate) use cut::{Chunking, attend_in_blocks};
pub(crate) use cuts::{Ceilings, Cuts, in_chunks, in_pieces, in_sweeps, in_tiles};
pub(crate) use long_sums::split_long_sums;
pub(crate) use masks::save_masks_as_bits;
pub(crate) use simplify::{prepare, prepare_later};
pub(crate) use unpack::hold_as_given;
pub(crate) use updates::settle_updates;
