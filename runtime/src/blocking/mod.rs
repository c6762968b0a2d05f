//! The face of the runtime for threads that may wait.

mod adapter;
mod executor;
mod profile;

pub use adapter::Adapter;
pub use executor::Executor;
