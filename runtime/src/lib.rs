//! Runs Tenure's plans through wgpu. It knows no compiler: an [`Artifact`](tenure_core::Artifact) is all it needs.
//!
//! The [`Engine`] does the work, and is async, since a browser cannot wait. [`Executor`] is its blocking face.

#[cfg(not(target_family = "wasm"))]
mod blocking;
mod corner;
mod device;
mod engine;
mod error;
mod host;
mod memory;
mod outputs;
mod pause;
mod pipelines;
mod ports;
mod queue;
mod receive;
mod route;
mod staging;
mod steps;

#[cfg(not(target_family = "wasm"))]
pub use blocking::{Adapter, Executor};
pub use device::Device;
pub use engine::{Engine, Unloaded};
pub use error::Error;
pub use outputs::Outputs;
pub use wgpu;
