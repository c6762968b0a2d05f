//! A plan step by step, for those who want to know what takes its memory.

use std::cmp::Reverse;
use std::collections::HashMap;

use super::{Dispatch, Plan, Space, Step, TensorId};
use crate::Bytes;

pub struct Timeline<'a> {
    plan: &'a Plan,
    /// By the numbers that [`Span`](super::Span)s use.
    pub events: Vec<Event<'a>>,
}

/// An upload, a dispatch or a download.
pub struct Event<'a> {
    pub name: String,
    pub reads: Vec<TensorId>,
    pub writes: Vec<TensorId>,
    /// With the number of times that one run executes it.
    pub dispatch: Option<(&'a Dispatch, u64)>,
    /// Of the arena.
    pub live_bytes: Bytes,
}

impl Plan {
    pub fn timeline(&self) -> Timeline<'_> {
        let event = |name, reads, writes, dispatch| Event { name, reads, writes, dispatch, live_bytes: Bytes(0) };
        let uploads =
            self.inputs.iter().map(|port| event(format!("upload {}", port.name), vec![], vec![port.tensor], None));
        let steps = self.flat_steps().into_iter().filter_map(|(step, times)| match step {
            Step::Dispatch(it) => {
                let name = if it.layer.is_empty() { &self[it.output].name } else { &it.layer };
                let writes = it.writes().map(|written| written.tensor).collect();
                Some(event(name.clone(), it.operands().collect(), writes, Some((it, times))))
            }
            Step::Transfer(it) => {
                let (verb, host) =
                    if self.space_of(it.to).is_on_device() { ("upload", it.from) } else { ("download", it.to) };
                Some(event(format!("{verb} {}", self[host].name), vec![it.from], vec![it.to], None))
            }
            Step::Repeat { .. } => None,
        });
        let checks = self.requirements.iter().map(|port| event("check".into(), vec![port.tensor], vec![], None));
        let downloads =
            self.outputs.iter().map(|port| event(format!("download {}", port.name), vec![port.tensor], vec![], None));
        let mut events = Vec::from_iter(uploads.chain(steps).chain(checks).chain(downloads));

        self.count_live_bytes(&mut events);
        Timeline { plan: self, events }
    }

    /// A tensor that is written over its operand shares its bytes, which count once.
    fn count_live_bytes(&self, events: &mut [Event<'_>]) {
        let changes = self.arena_tensors().flat_map(|it| [(it.span.first, true, it), (it.span.last + 1, false, it)]);
        let mut changes = Vec::from_iter(changes);
        changes.sort_by_key(|&(step, begins, _)| (step, begins));
        let (mut changes, mut holders, mut live) = (changes.into_iter().peekable(), HashMap::new(), 0u64);
        for (step, event) in events.iter_mut().enumerate() {
            while let Some((_, begins, tensor)) = changes.next_if(|change| change.0 <= step) {
                let count: &mut usize = holders.entry((tensor.location.buffer, tensor.location.offset)).or_default();
                *count = if begins { *count + 1 } else { *count - 1 };
                match (begins, *count) {
                    (true, 1) => live += tensor.bytes.0,
                    (false, 0) => live = live.saturating_sub(tensor.bytes.0),
                    _ => {}
                }
            }
            event.live_bytes = Bytes(live);
        }
    }
}

impl Timeline<'_> {
    /// The first step with the most live bytes.
    pub fn peak(&self) -> usize {
        (0..self.events.len()).min_by_key(|&step| Reverse(self.events[step].live_bytes)).unwrap_or(0)
    }

    /// The arena's tensors at a step, the largest first. Of two that share their bytes, the later one stands for both.
    pub fn live_at(&self, step: usize) -> Vec<TensorId> {
        let plan = self.plan;
        let is_live = |&id: &TensorId| {
            plan.space_of(id) == Space::Arena && (plan[id].span.first..=plan[id].span.last).contains(&step)
        };
        let mut live = Vec::from_iter((0..plan.tensors.len()).map(TensorId).filter(is_live));
        live.sort_by_key(|&id| {
            (Reverse(plan[id].bytes), plan[id].location.buffer, plan[id].location.offset, Reverse(plan[id].span.first))
        });
        live.dedup_by_key(|id| plan[*id].location);
        live
    }

    /// The first step from `step` on that reads the tensor.
    pub fn next_reader(&self, tensor: TensorId, step: usize) -> Option<usize> {
        (step..self.events.len()).find(|&later| self.events[later].reads.contains(&tensor))
    }
}
