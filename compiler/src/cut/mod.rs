//! Computes tensors in parts along an axis.
//!
//! [`link`] is the one table of how each primitive relates its axes, and [`part`] builds a range of one node from
//! ranges of its operands. On those rest [`pieces`], which stores every part, and [`split`], which runs many layers on
//! one part at a time: chunks along the batch, and tiles along any other axis.

mod attention;
mod chunk;
mod link;
mod part;
mod pieces;
mod split;
mod tile;

pub(crate) use attention::attend_in_blocks;
pub(crate) use chunk::Chunking;
pub(crate) use link::{Cut, Link};
pub(crate) use part::resized;
pub(crate) use pieces::{MOST_NODES, cut_into_pieces};
pub(crate) use tile::tile;
