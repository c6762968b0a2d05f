//! Chooses the tensors that wait on the host. Where a step lacks room, the one that is needed last goes (Belady's rule).

use std::collections::BTreeSet;

use tenure_core::{Bytes, Speed, Work};

use super::facts::{Facts, Step};

#[derive(Clone, Copy)]
pub(super) enum Move {
    Run(usize),
    Download(usize),
    Upload(usize),
}

pub(super) struct Moves {
    pub list: Vec<Move>,
    pub peak: u64,
    pub seconds: f64,
}

const NEVER: usize = usize::MAX;

#[derive(Clone, Copy)]
struct Whereabouts {
    /// Whether the host has its present value, so that it can leave the device for nothing.
    is_on_host: bool,
    /// Whether it waits for more of its writers, and so cannot move.
    is_unfinished: bool,
    /// A position in the order.
    next_use: usize,
}

struct Allocator<'a> {
    facts: &'a Facts,
    speed: &'a Speed,
    tensors: Vec<Whereabouts>,
    on_device: BTreeSet<usize>,
    live: u64,
    moves: Moves,
}

/// `is_on_host` marks the weights and slots whose home is there, and the next values of those.
pub(super) fn moves(facts: &Facts, order: &[usize], is_on_host: &[bool], room: u64, speed: &Speed) -> Moves {
    let tensors = Vec::from_iter(is_on_host.iter().map(|&is_on_host| Whereabouts {
        is_on_host,
        is_unfinished: false,
        next_use: NEVER,
    }));
    let moves = Moves { list: Vec::new(), peak: 0, seconds: 0.0 };
    let mut allocator = Allocator { facts, speed, tensors, on_device: BTreeSet::new(), live: 0, moves };
    let ports = facts.tensors.iter().filter(|tensor| tensor.is_port && tensor.is_in_arena);
    allocator.live = ports.map(|tensor| tensor.bytes).sum();
    let is_movable = |id: usize| is_on_host[id] || facts.tensors[id].is_in_arena && !facts.tensors[id].is_port;
    for (position, (&step, uses)) in order.iter().zip(uses(facts, order, is_movable)).enumerate() {
        let own = &facts.steps[step];
        let fetched = own.inner_reads.iter().filter(|it| is_on_host[it.0]);
        let inner_bytes = own.inner_bytes + fetched.clone().map(|it| facts.tensors[it.0].bytes).max().unwrap_or(0);
        allocator.moves.seconds +=
            own.seconds + fetched.map(|&(id, times)| times as f64 * allocator.trip(id)).sum::<f64>();
        allocator.make_room(&uses, position, room.saturating_sub(inner_bytes));
        allocator.run(step, &uses, inner_bytes);
        // A slot's next value goes home at once.
        uses.iter().filter(|it| it.is_written && is_on_host[it.tensor]).for_each(|it| allocator.download(it.tensor));
        uses.iter().filter(|it| it.next == NEVER).for_each(|it| allocator.release(it.tensor));
    }
    allocator.moves
}

struct Use {
    tensor: usize,
    is_written: bool,
    /// Whether it lies in the bytes of another tensor of the step.
    is_in_place: bool,
    /// The position of the next step that needs this value of it.
    next: usize,
}

/// For each position in the order, the tensors that it touches.
fn uses(facts: &Facts, order: &[usize], is_movable: impl Fn(usize) -> bool) -> Vec<Vec<Use>> {
    let mut first_runs = vec![NEVER; facts.steps.len()];
    order.iter().enumerate().rev().for_each(|(position, &step)| first_runs[step] = position);
    let (mut next, mut all) = (vec![NEVER; facts.tensors.len()], Vec::new());
    for (position, &step) in order.iter().enumerate().rev() {
        let Step { reads, writes, .. } = &facts.steps[step];
        let writes = if first_runs[step] == position { writes } else { &writes[..1] };
        let touched = reads.iter().map(|&id| (id, false)).chain(writes.iter().map(|&id| (id, true)));
        all.push(Vec::from_iter(touched.filter(|it| is_movable(it.0)).map(|(tensor, is_written)| {
            let before = if is_written && facts.is_first_writer(step, tensor) { NEVER } else { position };
            let is_in_place = is_written && facts.tensors[tensor].replaces.is_some_and(|it| reads.contains(&it));
            Use { tensor, is_written, is_in_place, next: std::mem::replace(&mut next[tensor], before) }
        })));
    }
    all.reverse();
    all
}

impl Allocator<'_> {
    fn bytes(&self, id: usize) -> u64 {
        self.facts.tensors[id].bytes
    }

    fn trip(&self, id: usize) -> f64 {
        self.speed.seconds(Work::Transfer(Bytes(self.bytes(id))))
    }

    fn make_room(&mut self, uses: &[Use], position: usize, room: u64) {
        let arriving = uses.iter().filter(|it| !self.on_device.contains(&it.tensor) && !it.is_in_place);
        let needed: u64 = arriving.map(|it| self.bytes(it.tensor)).sum();
        while self.live + needed > room {
            // The bytes and steps that are won for each second of transfers.
            let gain = |id: usize| {
                let Whereabouts { is_on_host, next_use, .. } = self.tensors[id];
                (next_use - position) as f64 * self.bytes(id) as f64
                    / self.trip(id)
                    / if is_on_host { 1.0 } else { 2.0 }
            };
            let is_idle = |&&id: &&usize| self.tensors[id].next_use > position && !self.tensors[id].is_unfinished;
            let gains = self.on_device.iter().filter(is_idle).map(|&id| (gain(id), id));
            let Some((_, leaving)) = gains.max_by(|a, b| a.0.total_cmp(&b.0)) else { return };
            if !self.tensors[leaving].is_on_host {
                self.download(leaving);
            }
            self.release(leaving);
        }
    }

    fn run(&mut self, step: usize, uses: &[Use], inner_bytes: u64) {
        for &Use { tensor, is_written, next, .. } in uses {
            if self.on_device.insert(tensor) {
                self.live += self.bytes(tensor);
                if !is_written {
                    self.moves.list.push(Move::Upload(tensor));
                    self.moves.seconds += self.trip(tensor);
                }
            }
            let is_unfinished = is_written && self.facts.tensors[tensor].writers.last() != Some(&step);
            let is_on_host = self.tensors[tensor].is_on_host && !is_written;
            self.tensors[tensor] = Whereabouts { is_on_host, is_unfinished, next_use: next };
        }
        let shared: u64 = uses.iter().filter(|it| it.is_in_place).map(|it| self.bytes(it.tensor)).sum();
        self.moves.peak = self.moves.peak.max(self.live - shared + inner_bytes);
        self.moves.list.push(Move::Run(step));
    }

    fn download(&mut self, id: usize) {
        self.moves.list.push(Move::Download(id));
        self.moves.seconds += self.trip(id);
        self.tensors[id].is_on_host = true;
    }

    fn release(&mut self, id: usize) {
        self.on_device.remove(&id);
        self.live -= self.bytes(id);
    }
}
