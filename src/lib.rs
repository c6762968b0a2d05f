//! Tenure compiles a neural network to a static plan, and runs it through wgpu on any GPU. The plan fixes every byte
//! of device memory before the run.
//!
#![doc = include_str!("../docs/library.md")]

/// The `tenure` command, which the Python package holds too. It is no stable interface.
#[cfg(feature = "cli")]
#[doc(hidden)]
pub mod cli;
mod curve;
mod failure;
#[cfg(feature = "jobs")]
pub mod jobs;
#[cfg(feature = "jobs")]
mod model;
pub mod monitor;
mod session;
pub mod view;

pub use curve::{CurvePoint, curve};
pub use failure::{Cause, Failure};
#[cfg(feature = "jobs")]
pub use jobs::{Embedding, Generator, Trainer};
#[cfg(feature = "jobs")]
pub use model::{Gradients, Model, ModelSource, Network, PhotoSettings, Sizes, WeightUse};
pub use session::{
    Batch, Choices, Loan, PlanCache, Planner, Runner, Session, TargetChoice, TuneError, Value, measure_speed, tune,
};
pub use tenure_compiler::{
    CompileError, Options, OverBudget, Precision, Program, compile, compile_all, largest_batch, tile_variants,
};
pub use tenure_core::{
    Array, ArrayError, Artifact, ArtifactError, Bytes, Condition, Cover, DType, Data, DeviceClass, Diagnosis, Dim,
    Encoding, Explain, Init, InputError, InputSpec, Limits, Loadable, Manifest, Matrices, OwnWeights, PlainWords, Plan,
    Product, Range, Ranges, Remedy, Rows, Scalar, Setting, Shapes, SharedBytes, Size, Slot, Speed, Target,
    TargetFileError, Tile, Tuning, Type, WeightError, Weights, Words, Work, limits,
};
pub use tenure_data as data;
pub use tenure_graph::{
    Backward, Graph, Loss, Mode, Optimizer, RowsInteract, Tensor, TraceError, Tracer, branches, interp, ir, trace,
    training,
};
pub use tenure_models::{BUILTINS, Builtin, Checkpoint, RandomWeights, imagenet_labels, layers};
pub use tenure_onnx as onnx;
pub use tenure_runtime::{Adapter, Device, Error, Executor, Outputs, Unloaded, wgpu};

/// The parts of a [`Plan`], and the packer that places its tensors.
pub mod plan {
    pub use tenure_compiler::{pack, peak};
    pub use tenure_core::plan::*;
}
