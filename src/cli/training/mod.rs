//! The parts of `tenure train`.

pub mod batches;
pub mod chart;
pub mod checkpoint;
pub mod evaluate;
pub mod folder;
pub mod history;
pub mod setup;
pub mod state;
