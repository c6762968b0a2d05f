//! Runs Tenure's plans through wgpu.

mod adapter;
mod device;
mod error;
mod executor;
mod kernels;
mod memory;
mod outputs;
mod pipelines;
mod queue;
mod route;
mod staging;

pub use adapter::Adapter;
pub use device::Device;
pub use error::Error;
pub use executor::{Executor, Unloaded};
pub use outputs::Outputs;
pub use wgpu;
