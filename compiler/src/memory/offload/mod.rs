//! Fits kernels that are in order into any room, as a register allocator fits a program into its registers.
//!
//! A tensor that waits long leaves the device. [`again`] chooses those that are dropped and computed again, [`moves`]
//! those that wait on the host, and [`apply`] writes both as kernels. Weights and slots whose home is the host come and
//! go in the same way. The choices are made on plain [`facts`], so that several can be tried.

mod again;
mod apply;
mod facts;
mod moves;

use std::collections::HashSet;

use tenure_core::plan::TensorId;
use tenure_core::{Bytes, Speed};

use self::facts::Facts;
use self::moves::Moves;
use super::Schedule;
use crate::Options;

/// What a FLOP that is computed again counts for, in each of the tries. None is, in the last.
const PRICES: [f64; 5] = [1.0, 4.0, 16.0, 64.0, f64::INFINITY];
/// The most FLOPs that are computed again, as a share of the rest. By the estimate a GPU would sooner compute a whole
/// network again than fetch one tensor, but it is slower than estimated on small tiles, and a transfer is not.
pub(crate) const MOST_RECOMPUTED: f64 = 0.6;

pub(crate) struct Offloader<'a> {
    schedule: &'a Schedule,
    speed: &'a Speed,
    facts: Facts,
}

pub(crate) struct Offload {
    moves: Moves,
    on_host: HashSet<TensorId>,
}

impl Offload {
    /// The estimate for one run.
    pub fn seconds(&self) -> f64 {
        self.moves.seconds
    }

    /// At least the peak of the arena's live bytes.
    pub fn peak(&self) -> Bytes {
        Bytes(self.moves.peak)
    }
}

impl<'a> Offloader<'a> {
    pub fn new(schedule: &'a Schedule, speed: &'a Speed) -> Self {
        Self { schedule, speed, facts: Facts::new(schedule, speed) }
    }

    /// The fastest within `room`, or else the smallest, where these weights and slots have their home on the host.
    pub fn within(&self, room: Bytes, on_host: HashSet<TensorId>) -> Offload {
        let (facts, is_on_host) = (&self.facts, self.facts.flags(&on_host));
        let mut orders = vec![Vec::from_iter(0..facts.steps.len())];
        // With no room nothing is ever at hand.
        for price in PRICES.into_iter().filter(|_| room.0 > 0) {
            let order = again::order(facts, &is_on_host, room.0, price, self.speed);
            orders.extend(order.filter(|order| !orders.contains(order)));
        }
        let tries = orders.iter().map(|order| moves::moves(facts, order, &is_on_host, room.0, self.speed));
        let rank = |moves: &Moves| (moves.peak.max(room.0), moves.seconds);
        let best = tries.reduce(|best, next| if rank(&next) < rank(&best) { next } else { best });
        Offload { moves: best.expect("the kernels' own order is tried"), on_host }
    }

    pub fn apply(&self, offload: &Offload, options: &Options) -> Schedule {
        apply::apply(self.schedule, &self.facts, offload, options)
    }
}
