//! Fits what the device cannot hold at all: every large tensor is cut into tiles, and whatever has no room waits on the
//! host or is computed again. The budget is shared between the arena and the weights and slots that stay resident.

use std::collections::HashSet;

use tenure_core::plan::{Staging, TensorId};
use tenure_core::{Bytes, Target};
use tenure_graph::Graph;

use super::goal::{Fitted, Goal};
use super::search::Search;
use crate::CompileError;
use crate::memory::{Offload, Offloader, Parameters, Schedule};
use crate::rewrite::{Ceilings, Cuts};

/// A tile takes at most one part in this many of the budget. An update with Adam reads four at once.
const TILES_IN_BUDGET: u64 = 8;
/// Tiles are no smaller than one part in this many of the largest tensor, since a plan grows with their number.
const TILES_IN_TENSOR: u64 = 32;
const LEAST_TILE: Bytes = Bytes::kib(2);
/// The arena's shares of the budget that are tried, in sixteenths.
const SHARES: [u64; 3] = [15, 12, 6];
/// How often a plan is made again with less room, after packing it took more than its peak.
const RETRIES: usize = 6;

pub(super) fn within(graphs: &[Graph], budget: Bytes, goal: Goal<'_>) -> Result<Option<Fitted>, CompileError> {
    let (least, first) = (least_tile(graphs, goal.target), Bytes(budget.0 / TILES_IN_BUDGET));
    // A kernel reads one tile and writes another.
    if budget < least * 2u64 {
        return Ok(None);
    }
    let halved = |tile: &Bytes| (*tile > least).then(|| Bytes(tile.0 / 2).max(least));
    for tile in std::iter::successors(Some(first.clamp(least, goal.target.largest_tensor())), halved) {
        let Some(drafts) = drafts(graphs, tile, goal)? else { break };
        if let Some(fitted) = Offloading::new(graphs, &drafts, tile, budget, goal).fastest() {
            return Ok(Some(fitted));
        }
    }
    Ok(None)
}

/// It does not depend on a budget. None where some tensor cannot be cut at all.
pub(super) fn smallest(graphs: &[Graph], goal: Goal<'_>) -> Result<Option<Fitted>, CompileError> {
    // In a deep model, the least tiles would be more than a graph may have.
    let least = least_tile(graphs, goal.target);
    let tiles = (0..TILES_IN_TENSOR.ilog2()).map(|doublings| Bytes(least.0 << doublings));
    for tile in tiles.take_while(|&tile| tile <= goal.target.largest_tensor()) {
        let Some(drafts) = drafts(graphs, tile, goal)? else { continue };
        let offloading = Offloading::new(graphs, &drafts, tile, Bytes(0), goal);
        // What the largest step needs is there for all others too.
        let room = peak(&offloading.offloads(Bytes(0), Bytes(0)));
        return Ok(Some(offloading.placed(&offloading.offloads(room, Bytes(0)))));
    }
    Ok(None)
}

fn least_tile(graphs: &[Graph], target: &Target) -> Bytes {
    let stored = graphs.iter().flat_map(|graph| &graph.nodes).filter(|node| !node.op.is_view());
    let largest = stored.map(|node| node.ty.device_bytes().0).max().unwrap_or(0);
    Bytes(largest / TILES_IN_TENSOR).max(LEAST_TILE).min(target.largest_tensor())
}

fn ceilings(tile: Bytes) -> Ceilings {
    Ceilings { weight: Some(tile), port: Some(Bytes(0)), tile: Some(tile), holds_as_given: true }
}

fn drafts(graphs: &[Graph], tile: Bytes, goal: Goal<'_>) -> Result<Option<Vec<Schedule>>, CompileError> {
    let cuts = Cuts { ceilings: ceilings(tile), ..Cuts::default() };
    match graphs.iter().map(|graph| goal.schedule(graph, cuts)).collect() {
        Err(CompileError::TooLarge { .. }) => Ok(None),
        drafts => drafts.map(Some),
    }
}

fn peak(offloads: &[Offload]) -> Bytes {
    offloads.iter().map(Offload::peak).max().unwrap_or_default()
}

struct Offloading<'a> {
    offloaders: Vec<Offloader<'a>>,
    parameters: Parameters,
    tile: Bytes,
    budget: Bytes,
    largest_slot: Bytes,
    goal: Goal<'a>,
}

impl<'a> Offloading<'a> {
    fn new(graphs: &[Graph], drafts: &'a [Schedule], tile: Bytes, budget: Bytes, goal: Goal<'a>) -> Self {
        let offloaders = drafts.iter().map(|draft| Offloader::new(draft, &goal.target.speed)).collect();
        let largest_slot =
            Search::new(graphs, budget, goal).largest_slot().max(Bytes(tile.0 / 256 * 16)).min(Staging::LARGEST_SLOT);
        Self { offloaders, parameters: Parameters::new(drafts, goal.target), tile, budget, largest_slot, goal }
    }

    fn fastest(&self) -> Option<Fitted> {
        let free = self.budget.0.saturating_sub(Staging::bytes_with(self.largest_slot).0);
        let allowances = SHARES.map(|share| Bytes(free - free / 16 * share).min(self.parameters.bytes()));
        let mut tries = Vec::new();
        for allowance in allowances {
            // Packing takes a little more than the peak.
            let room = Bytes((free - allowance.0) / 16 * 15);
            if tries.iter().all(|(_, earlier, _)| *earlier != allowance) {
                tries.push((room, allowance, self.offloads(room, allowance)));
            }
        }
        let seconds = |offloads: &[Offload]| offloads.iter().map(Offload::seconds).sum::<f64>();
        tries.sort_by(|a, b| seconds(&a.2).total_cmp(&seconds(&b.2)));
        tries.into_iter().find_map(|(room, allowance, offloads)| self.packed(room, allowance, offloads))
    }

    fn packed(&self, mut room: Bytes, allowance: Bytes, mut offloads: Vec<Offload>) -> Option<Fitted> {
        for _ in 0..RETRIES {
            if peak(&offloads) > room {
                break;
            }
            let fitted = self.placed(&offloads);
            let excess = fitted.placement.total().0.saturating_sub(self.budget.0);
            if excess == 0 {
                return Some(fitted);
            }
            room = Bytes(peak(&offloads).0.saturating_sub(excess.max(room.0 / 32)));
            offloads = self.offloads(room, allowance);
        }
        None
    }

    fn offloads(&self, room: Bytes, allowance: Bytes) -> Vec<Offload> {
        let on_host: Vec<HashSet<TensorId>> = self.parameters.beyond(allowance, &self.goal.target.speed);
        self.offloaders.iter().zip(on_host).map(|(offloader, on_host)| offloader.within(room, on_host)).collect()
    }

    fn placed(&self, offloads: &[Offload]) -> Fitted {
        let applied = self.offloaders.iter().zip(offloads).map(|(it, offload)| it.apply(offload, self.goal.options));
        let schedules = Vec::from_iter(applied);
        let placement = self.goal.place(&schedules, Some(Bytes(u64::MAX)), self.largest_slot);
        Fitted { schedules, placement, ceilings: ceilings(self.tile), speedups: self.goal.speedups.clone() }
    }
}
