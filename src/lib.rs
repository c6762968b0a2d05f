//! Tenure compiles a neural network to a static plan, and runs it through wgpu on any GPU. The plan fixes every byte
//! of device memory before the run.
//!
#![doc = include_str!("../docs/library.md")]

/// The `tenure` command, which the Python package holds too. It is no stable interface.
#[cfg(feature = "cli")]
#[doc(hidden)]
pub mod cli;
mod tuning;

pub use tenure_compiler::{
    Array, ArrayError, Artifact, ArtifactError, Backward, Bytes, CompileError, DType, DeviceClass, Dim, Graph, Init,
    InputError, InputSpec, Loss, Manifest, Mode, Optimizer, Options, OverBudget, OwnWeights, Plan, Precision, Program,
    Rows, RowsInteract, Scalar, Shapes, Slot, Target, Tensor, TraceError, Tracer, Type, WeightError, Weights, compile,
    compile_all, interp, ir, largest_batch, onnx, plan, trace, training,
};
#[doc(hidden)]
pub use tenure_compiler::{foreign, limits, shape};
pub use tenure_data as data;
pub use tenure_models::{BUILTINS, Builtin, Checkpoint, RandomWeights, imagenet_labels, layers};
#[doc(hidden)]
pub use tenure_runtime::Unloaded;
pub use tenure_runtime::{Adapter, Device, Error, Executor, Outputs, wgpu};
pub use tuning::{TuneError, tune};
