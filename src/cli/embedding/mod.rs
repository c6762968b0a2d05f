//! The parts of `tenure embed`.

pub mod encoder;
pub mod job;
pub mod moves;
pub mod shard;
