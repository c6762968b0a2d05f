//! How primitives relate their axes. Chunks, tiles, pieces and the proof that rows are independent all rest on this.

mod batch;
mod cut;
mod link;
mod rebatch;

pub use batch::RowsInteract;
pub use cut::Cut;
pub use link::{Link, resized};
