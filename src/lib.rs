//! Tenure compiles a neural network to a static plan, and runs it through wgpu on any GPU. The plan fixes every byte
//! of device memory before the run.
//!
#![doc = include_str!("../docs/library.md")]

/// The `tenure` command, which the Python package holds too. It is no stable interface.
#[cfg(feature = "cli")]
#[doc(hidden)]
pub mod cli;
mod tuning;

pub use tenure_compiler::*;
pub use tenure_data as data;
pub use tenure_models::{BUILTINS, Builtin, Checkpoint, RandomWeights, imagenet_labels, layers};
pub use tenure_runtime::{Adapter, Device, Error, Executor, Outputs, wgpu};
pub use tuning::{TuneError, tune};
