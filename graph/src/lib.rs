//! A model as a [`Graph`] of primitives: how it is traced, interpreted and differentiated. Nothing here knows a device.

mod autodiff;
pub mod axes;
mod branches;
pub mod interp;
pub mod ir;
pub mod rebuild;
pub mod trace;
pub mod training;

pub use axes::RowsInteract;
pub use branches::branches;
pub use ir::Graph;
pub use trace::{Mode, Tensor, TraceError, Tracer};
pub use training::{Backward, Loss, Optimizer};
