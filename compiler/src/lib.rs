//! Tenure's compiler: from a [`Graph`] to a [`Plan`] that fixes every byte of device memory. It needs no GPU, only a
//! [`Target`] that describes one. `pipeline.rs` lists the stages.
//!
//! It also offers all that comes before and after compiling, so that a build script needs no other crate.

mod budget;
mod emit;
mod error;
mod extend;
mod kernel;
mod largest_batch;
mod memory;
mod options;
mod pipeline;
mod program;
mod rewrite;

pub use error::{CompileError, OverBudget};
pub use kernel::tile_variants;
pub use largest_batch::largest_batch;
pub use memory::{pack, peak};
pub use options::{Options, Precision};
pub use pipeline::{compile, compile_all};
pub use program::Program;
pub use tenure_core::{
    Array, ArrayError, Artifact, ArtifactError, Bytes, Condition, DType, DeviceClass, Dim, Init, InputError, InputSpec,
    Manifest, OwnWeights, Plan, Range, Ranges, Rows, Scalar, Shapes, Size, Slot, Target, Type, WeightError, Weights,
    plan,
};
pub use tenure_graph::{
    Backward, Graph, Loss, Mode, Optimizer, RowsInteract, Tensor, TraceError, Tracer, branches, interp, ir, trace,
    training,
};
pub use tenure_onnx as onnx;
