//! From a graph to kernels.
//!
//! [`partition`] decides which nodes are stored, which gives one job per stored value. A job that reads a product
//! or reduction that nobody else reads absorbs it, and becomes its epilogue. [`lower`] turns each job into a kernel.

mod anchor;
mod attention;
mod column_sums;
mod commit;
mod derivation;
mod division;
mod element;
mod encodings;
mod expr;
mod extents;
mod fuse;
mod fused;
mod index;
mod job;
mod join;
mod layout;
mod lower;
mod matrices;
mod partition;
mod parts;
mod ports;
mod print;
mod product;
mod prologue;
mod reduction;
mod registry;
mod row_wise;
mod speedups;
mod tiling;
mod update;
mod verify;
mod winograd;

pub(crate) use expr::{Expr, ExprId, Exprs};
pub(crate) use index::{Atom, Index};

pub(crate) use anchor::Anchor;
pub(crate) use attention::attentions;
pub(crate) use column_sums::summed_rows;
pub(crate) use derivation::{Arrangement, Derivation};
pub(crate) use fuse::{fuse, too_large};
pub(crate) use fused::{Home, Kernel, Kernels, Store, Stored};
pub(crate) use layout::{Layout, choose_layouts};
pub(crate) use ports::Ports;
pub(crate) use product::packed_bytes;
pub(crate) use speedups::Speedups;
pub(crate) use tiling::depth_parts;
pub use tiling::tile_variants;
