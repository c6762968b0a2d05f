//! When each kernel runs, how long each tensor lives, and where.

mod best_fit;
mod liveness;
mod offload;
mod order;
mod pack;
mod parameters;
mod place;
mod recompute;
mod schedule;
mod stream;

pub(crate) use liveness::Lifetimes;
pub(crate) use offload::{MOST_RECOMPUTED, Offload, Offloader};
pub(crate) use order::{Item, items, order};
pub use pack::{pack, peak};
pub(crate) use parameters::Parameters;
pub(crate) use place::{Placement, Resident, place};
pub(crate) use recompute::recompute;
pub(crate) use schedule::Schedule;
pub(crate) use stream::{stream, stream_beyond};
