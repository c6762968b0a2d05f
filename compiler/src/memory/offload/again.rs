//! Chooses the tensors that are computed again after a long wait, since that costs less than a trip to the host.
//!
//! Time is counted in the bytes that steps bring into the arena. A wait is *long* if it sees more than the room can hold.

use tenure_core::{Bytes, Speed, Work};

use super::MOST_RECOMPUTED;
use super::facts::Facts;

/// Most of the bytes that a wait sees are dead soon after, so a tensor outlasts this many rooms of them.
const PATIENCE: u64 = 2;
/// The longest chain of kernels that runs again for one tensor.
const DEEPEST: usize = 24;
/// No order has more than this many times the schedule's steps.
const MOST_STEPS: usize = 6;

/// The steps in order, some several times. A FLOP counts `price` times. None if too much would be computed again.
pub(super) fn order(facts: &Facts, is_on_host: &[bool], room: u64, price: f64, speed: &Speed) -> Option<Vec<usize>> {
    let horizon = PATIENCE.saturating_mul(room);
    let is_cheap = cheap_tensors(facts, is_on_host, &usages(facts, is_on_host, horizon), price, speed);
    let mut replay = Replay { clock: Clock::new(facts, is_on_host, horizon), is_cheap, order: Vec::new() };
    for step in 0..facts.steps.len() {
        replay.execute(step, step);
        if replay.order.len() > MOST_STEPS * facts.steps.len() {
            return None;
        }
    }
    let flops = |steps: &mut dyn Iterator<Item = usize>| steps.map(|step| facts.steps[step].flops as f64).sum::<f64>();
    let most = (1.0 + MOST_RECOMPUTED) * flops(&mut (0..facts.steps.len()));
    (flops(&mut replay.order.iter().copied()) <= most).then_some(replay.order)
}

struct Clock<'a> {
    facts: &'a Facts,
    is_on_host: &'a [bool],
    horizon: u64,
    now: u64,
    /// For each tensor, when it was last read or written.
    touched: Vec<Option<u64>>,
}

impl<'a> Clock<'a> {
    fn new(facts: &'a Facts, is_on_host: &'a [bool], horizon: u64) -> Self {
        Self { facts, is_on_host, horizon, now: 0, touched: vec![None; facts.tensors.len()] }
    }

    fn is_at_hand(&self, tensor: usize) -> bool {
        self.touched[tensor].is_some_and(|then| self.now - then <= self.horizon)
    }

    fn pass(&mut self, step: usize) {
        let (step, tensors) = (&self.facts.steps[step], &self.facts.tensors);
        let moves = |&&id: &&usize| (tensors[id].is_in_arena || self.is_on_host[id]) && !self.is_at_hand(id);
        self.now += step.reads.iter().chain(&step.writes).filter(moves).map(|&id| tensors[id].bytes).sum::<u64>();
        step.reads.iter().chain(&step.writes).for_each(|&id| self.touched[id] = Some(self.now));
    }
}

#[derive(Clone, Copy, Default)]
struct Usage {
    long_waits: u32,
    /// Those before its first long wait whose results are about as large. They would be computed again together.
    sharers: u32,
}

fn usages(facts: &Facts, is_on_host: &[bool], horizon: u64) -> Vec<Usage> {
    let (mut clock, mut usages) = (Clock::new(facts, is_on_host, horizon), vec![Usage::default(); facts.tensors.len()]);
    for (number, step) in facts.steps.iter().enumerate() {
        let written = step.writes.first().map_or(0, |&id| facts.tensors[id].bytes);
        for &read in &step.reads {
            let usage = &mut usages[read];
            usage.long_waits += u32::from(clock.touched[read].is_some() && !clock.is_at_hand(read));
            usage.sharers += u32::from(usage.long_waits == 0 && 8 * written >= facts.tensors[read].bytes);
        }
        clock.pass(number);
    }
    usages
}

/// From the first tensor to the last, each takes the cheaper way back, given the ways of those that it is computed from.
fn cheap_tensors(facts: &Facts, is_on_host: &[bool], usages: &[Usage], price: f64, speed: &Speed) -> Vec<bool> {
    let trip = |id: usize| speed.seconds(Work::Transfer(Bytes(facts.tensors[id].bytes)));
    // What one more use after a long wait costs, and how many kernels it runs in a row.
    let mut ways = Vec::from_iter((0..facts.tensors.len()).map(|id| (if is_on_host[id] { trip(id) } else { 0.0 }, 0)));
    let mut is_cheap = vec![false; facts.tensors.len()];
    for (number, step) in facts.steps.iter().enumerate() {
        for (position, &id) in step.writes.iter().enumerate() {
            let (tensor, waits) = (&facts.tensors[id], f64::from(usages[id].long_waits));
            if !tensor.is_in_arena || tensor.writers.last() != Some(&number) {
                continue;
            }
            let (mut seconds, mut depth) = (0.0, 0);
            for writer in tensor.writers.iter().map(|&writer| &facts.steps[writer]) {
                let surcharge = (price - 1.0) * writer.flops as f64 / speed.flops_per_second as f64;
                seconds += writer.seconds + if writer.flops > 0 { surcharge } else { 0.0 };
                for &read in &writer.reads {
                    seconds += ways[read].0 / f64::from(usages[read].sharers.max(1));
                    depth = depth.max(ways[read].1 + 1);
                }
            }
            let can_run_again = position == 0 && tensor.writers.iter().all(|&it| facts.steps[it].deadline.is_some());
            let by_host = trip(id) * (1.0 + 1.0 / waits.max(1.0));
            is_cheap[id] = can_run_again && !tensor.is_port && depth <= DEEPEST && seconds < by_host;
            ways[id] = match (is_cheap[id], waits > 0.0) {
                (true, _) => (seconds, depth),
                // It is on the host anyway.
                (false, true) => (trip(id), 0),
                (false, false) => (by_host, 0),
            };
        }
    }
    is_cheap
}

struct Replay<'a> {
    clock: Clock<'a>,
    is_cheap: Vec<bool>,
    order: Vec<usize>,
}

impl Replay<'_> {
    /// Runs the step, for the sake of the step `now`.
    fn execute(&mut self, step: usize, now: usize) {
        let facts = self.clock.facts;
        for &read in &facts.steps[step].reads {
            let writers = &facts.tensors[read].writers;
            let is_in_time = || writers.iter().all(|&writer| facts.steps[writer].deadline >= Some(now));
            if self.is_cheap[read] && !self.clock.is_at_hand(read) && is_in_time() {
                writers.iter().for_each(|&writer| self.execute(writer, now));
            }
        }
        self.clock.pass(step);
        self.order.push(step);
    }
}
