//! Computes tensors in parts along an axis.
//!
//! [`part`] builds a range of one node from ranges of its operands, by the table in [`tenure_graph::axes`]. On that rest
//! [`pieces`], which stores every part, and [`split`], which runs many layers on one part at a time: chunks along the
//! batch, and tiles along any other axis. [`sweep`] makes tiles that keep their values for backward.

mod attention;
mod chunk;
mod groups;
mod part;
mod pieces;
mod repeats;
mod split;
mod sweep;
mod tile;

pub(crate) use attention::attend_in_blocks;
pub(crate) use chunk::Chunking;

pub(crate) use pieces::{MOST_NODES, cut_into_pieces};
pub(crate) use sweep::sweep;
pub(crate) use tile::tile;
