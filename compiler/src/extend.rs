//! Adds plans to a program whose device memory is already fixed.

use std::collections::{HashMap, HashSet};
use std::slice;

use tenure_core::plan::{Buffer, Location, Space, TensorId};
use tenure_core::{Bytes, Plan};
use tenure_graph::Graph;
use tenure_graph::ir::ValueNumbers;

use crate::budget::{Goal, Shrinker};
use crate::kernel::{Home, Speedups, Stored};
use crate::memory::{Offloader, Placement, Resident, Schedule, stream};
use crate::rewrite::{self, Ceilings, Cuts};
use crate::{CompileError, Program, emit, pipeline};

/// How often a plan is made again with less room, after it took more than the arena has.
const RETRIES: usize = 6;
const LEAST_SPARE: Bytes = Bytes::kib(64);

/// By a tensor's id, where the program has it already.
type Shared = HashMap<usize, Location>;

struct Draft {
    schedule: Schedule,
    shared: Shared,
    /// Of the room that it was made for.
    used: Bytes,
}

impl Program {
    /// Enlarges the arena by a sixteenth, as far as the budget allows. A plan that [`extend`](Self::extend) adds may
    /// pack less well, and needs room for its own constants. A program that replaces one of `earlier` bytes takes
    /// just as many, if they are enough.
    pub fn leave_room(&mut self, earlier: Option<Bytes>) {
        let (plan, budget) = (self.plan(), self.options.budget.unwrap_or(Bytes(u64::MAX)));
        let Some(last) = plan.buffers.iter().rposition(|buffer| buffer.space == Space::Arena) else { return };
        let allowed = (budget - plan.total_bytes()).min(plan.target.max_buffer - plan.buffers[last].bytes);
        let usual = (plan.bytes_in(Space::Arena).0 / 16).max(LEAST_SPARE.0);
        let wanted = earlier.and_then(|earlier| earlier.0.checked_sub(plan.total_bytes().0)).unwrap_or(usual);
        let spare = Bytes(wanted.min(allowed.0) / 16 * 16);
        self.manifest.plans.iter_mut().for_each(|plan| plan.buffers[last].bytes += spare);
    }

    /// Adds a plan for `graph` that takes no further device memory: it is rewritten until it fits the arena, and the
    /// weights that no earlier plan has on the device are streamed. `Executor::catch_up` makes it runnable.
    pub fn extend(&mut self, graph: &Graph) -> Result<(), CompileError> {
        let earlier = Vec::from_iter(self.graphs.iter().map(|graph| &**graph));
        let mut rows = self.manifest.rows.clone();
        let graph = rewrite::for_any_batch(graph, earlier.len(), &self.options, &mut rows);
        let graph = rewrite::prepare_later(&graph, &earlier, &self.options)?;
        let (schedule, placement) = match self.fitted_into_arena(&graph, &self.speedups) {
            Err(CompileError::NoRoom { .. }) if self.speedups.is_any() => {
                self.fitted_into_arena(&graph, Speedups::NONE)
            }
            fitted => fitted,
        }?;
        let plans = emit::plans(slice::from_ref(&schedule), &placement, &self.plan().target)?;
        plans.iter().try_for_each(Plan::check)?;
        self.manifest.plans.iter_mut().for_each(|plan| plan.buffers.clone_from(&placement.buffers));
        self.manifest.plans.extend(plans);
        self.manifest.rows = rows;
        self.graphs.push(schedule.graph);
        self.residents.extend(placement.residents);
        Ok(())
    }

    /// Uncut if that fits, and else shrunk to less and less room until its packing does.
    fn fitted_into_arena(&self, graph: &Graph, speedups: &Speedups) -> Result<(Schedule, Placement), CompileError> {
        let goal = Goal { speedups, ..pipeline::goal(&self.options, &self.plan().target)? };
        let (arena, cuts) = (self.plan().bytes_in(Space::Arena), Cuts { ceilings: self.ceilings, ..Cuts::default() });
        if self.ceilings.tile.is_some() {
            let draft = goal.schedule(graph, cuts)?;
            let (offloader, (shared, on_host)) = (Offloader::new(&draft, &goal.target.speed), self.places_of(&draft)?);
            return self.packed_into_arena(goal, |room| {
                let schedule =
                    offloader.apply(&offloader.within(room.unwrap_or(arena), on_host.clone()), &self.options);
                Ok(Draft { used: schedule.peak(), schedule, shared: shared.clone() })
            });
        }
        let mut shrinker =
            Shrinker::new(graph, Ceilings { port: Some(Bytes(0)), ..self.ceilings }, Bytes(u64::MAX), goal)?;
        self.packed_into_arena(goal, |room| {
            let mut schedule = match room.map_or_else(|| goal.schedule(graph, cuts), |room| shrinker.within(room)) {
                Err(CompileError::TooLarge { .. }) if room.is_none() => shrinker.within(arena)?,
                other => other?,
            };
            let (used, (shared, on_host)) = (schedule.peak(), self.places_of(&schedule)?);
            stream(&mut schedule, on_host, &self.options);
            Ok(Draft { schedule, shared, used })
        })
    }

    /// `within` makes a draft for some room, or for none its first.
    fn packed_into_arena(
        &self,
        goal: Goal<'_>,
        mut within: impl FnMut(Option<Bytes>) -> Result<Draft, CompileError>,
    ) -> Result<(Schedule, Placement), CompileError> {
        let arena = self.plan().bytes_in(Space::Arena);
        let (mut room, mut least) = (arena, Bytes(u64::MAX));
        for attempt in 0..RETRIES {
            let Draft { schedule, shared, used } = within((attempt > 0).then_some(room))?;
            let alone = goal.place(slice::from_ref(&schedule), Some(arena), self.plan().staging.upload_slot);
            if let Some(placement) = self.adopted(&alone, &shared) {
                return Ok((schedule, placement));
            }
            let in_arena = alone.buffers.iter().filter(|buffer| buffer.space == Space::Arena);
            let needed = Bytes(in_arena.map(|buffer| buffer.bytes.0).sum());
            least = least.min(needed);
            if attempt > 0 {
                let excess = needed.0.saturating_sub(arena.0);
                room = Bytes(used.min(room).0.saturating_sub(excess + room.0 / 16));
            }
        }
        Err(CompileError::NoRoom { arena, needed: least })
    }

    /// Where the draft's weights and slots lie already, and those of them that are not on the device.
    fn places_of(&self, draft: &Schedule) -> Result<(Shared, HashSet<TensorId>), CompileError> {
        let (graph, mut values) = (draft.graph.clone(), ValueNumbers::default());
        let earlier = Vec::from_iter(self.graphs.iter().map(|graph| values.of(graph)));
        let (numbers, mut resident) = (values.of(&graph), HashMap::new());
        for Resident { plan, tensor, derivation } in &self.residents {
            let placed = &self.manifest.plans[*plan][*tensor];
            resident
                .insert((earlier[*plan][derivation.node.0], &derivation.arrangement, placed.encoding), placed.location);
        }
        let (mut shared, mut on_host) = (HashMap::new(), HashSet::new());
        for (id, Stored { name, home, encoding, .. }) in draft.kernels.tensors() {
            let (Home::Weights(derivation) | Home::State(derivation)) = home else { continue };
            let location = resident.get(&(numbers[derivation.node.0], &derivation.arrangement, *encoding));
            shared.extend(location.map(|&location| (id.0, location)));
            match home {
                _ if location.is_some_and(|it| self.plan().buffers[it.buffer].space.is_on_device()) => {}
                Home::State(_) if location.is_none() => {
                    return Err(CompileError::NotShared(format!("the device has no place for `{name}`")));
                }
                _ => _ = on_host.insert(id),
            }
        }
        Ok((shared, on_host))
    }

    /// A placement of one plan alone, moved into this program's buffers. None if its arena does not fit them.
    fn adopted(&self, alone: &Placement, shared: &Shared) -> Option<Placement> {
        let mut buffers = self.plan().buffers.clone();
        let mut numbers = Vec::new();
        // The arena's buffers come first in both.
        for (number, buffer) in alone.buffers.iter().enumerate() {
            numbers.push(match buffer.space {
                Space::Arena => {
                    let own = buffers.get(number).filter(|own| own.space == Space::Arena && own.bytes >= buffer.bytes);
                    own.map(|_| number)?
                }
                Space::Weights | Space::State | Space::HostState => usize::MAX,
                // Plans never run at once, so they take turns in the host's memory too.
                Space::Streamed | Space::Host => {
                    let is_enough =
                        |own: &Buffer| [own.space, buffer.space] == [Space::Host; 2] && own.bytes >= buffer.bytes;
                    buffers.iter().position(is_enough).unwrap_or_else(|| {
                        buffers.push(*buffer);
                        buffers.len() - 1
                    })
                }
            });
        }
        // The next value of a slot lies where the slot does.
        let of_shared = |at: Location| shared.iter().find(|(id, _)| alone.locations[0][**id] == at).map(|it| *it.1);
        let moved = |&at: &Location| of_shared(at).unwrap_or(Location { buffer: numbers[at.buffer], ..at });
        let streamed = alone.residents.iter().filter(|resident| !shared.contains_key(&resident.tensor.0));
        Some(Placement {
            buffers,
            locations: vec![alone.locations[0].iter().map(moved).collect()],
            residents: streamed.map(|it| Resident { plan: self.graphs.len(), ..it.clone() }).collect(),
            staging: self.plan().staging,
        })
    }
}
