//! A plan step by step, for those who want to know what takes its memory.

use std::cmp::Reverse;
use std::ops::Range;

use super::{Dispatch, Plan, Space, Step, TensorId, Transfer};
use crate::Bytes;

pub struct Timeline<'a> {
    plan: &'a Plan,
    /// By the numbers that [`Span`](super::Span)s use.
    pub events: Vec<Event<'a>>,
    /// No two have the same bytes in the same step.
    pub tenures: Vec<Tenure>,
}

/// An upload, a dispatch or a download.
#[derive(Default)]
pub struct Event<'a> {
    pub name: String,
    pub reads: Vec<TensorId>,
    pub writes: Vec<TensorId>,
    /// With the number of times that one run executes it.
    pub dispatch: Option<(&'a Dispatch, u64)>,
    /// The same for a copy in the middle of a run.
    pub transfer: Option<(&'a Transfer, u64)>,
    /// The estimate for all those times. The first step has that of all inputs, and the last that of all outputs.
    pub seconds: f64,
    /// Of the arena.
    pub live_bytes: Bytes,
}

/// Steps in which a tensor holds its bytes of the arena. One that is written over gives way in that step.
#[derive(Clone, Debug)]
pub struct Tenure {
    pub tensor: TensorId,
    pub steps: Range<usize>,
}

impl Plan {
    pub fn timeline(&self) -> Timeline<'_> {
        let event = |name, reads, writes| Event { name, reads, writes, ..Event::default() };
        let uploads = self.inputs.iter().map(|port| event(format!("upload {}", port.name), vec![], vec![port.tensor]));
        let steps = self.flat_steps().into_iter().filter_map(|(step, times)| self.event_of(step, times));
        let checks = self.requirements.iter().map(|port| event("check".into(), vec![port.tensor], vec![]));
        let downloads =
            self.outputs.iter().map(|port| event(format!("download {}", port.name), vec![port.tensor], vec![]));
        let mut events = Vec::from_iter(uploads.chain(steps).chain(checks).chain(downloads));
        for (ports, step) in [(&self.inputs, 0), (&self.outputs, events.len().saturating_sub(1))] {
            if let Some(event) = events.get_mut(step) {
                event.seconds += self.target.speed.seconds(self.transfer_of(ports));
            }
        }

        let tenures = self.tenures();
        let mut changes = vec![0i128; events.len() + 2];
        for Tenure { tensor, steps } in &tenures {
            changes[steps.start] += i128::from(self[*tensor].bytes.0);
            changes[steps.end] -= i128::from(self[*tensor].bytes.0);
        }
        let mut live = 0;
        for (event, change) in events.iter_mut().zip(changes) {
            live += change;
            event.live_bytes = Bytes(live as u64);
        }
        Timeline { plan: self, events, tenures }
    }

    fn event_of<'a>(&self, step: &'a Step, times: u64) -> Option<Event<'a>> {
        let timed =
            Event { seconds: times as f64 * self.target.speed.seconds(self.work_of(step)?), ..Event::default() };
        match step {
            Step::Dispatch(it) => Some(Event {
                name: if it.layer.is_empty() { &self[it.output].name } else { &it.layer }.clone(),
                reads: it.operands().collect(),
                writes: it.writes().map(|written| written.tensor).collect(),
                dispatch: Some((it, times)),
                ..timed
            }),
            Step::Transfer(it) => {
                let (verb, host) =
                    if self.space_of(it.to).is_on_device() { ("upload", it.from) } else { ("download", it.to) };
                let name = format!("{verb} {}", self[host].name);
                Some(Event { name, reads: vec![it.from], writes: vec![it.to], transfer: Some((it, times)), ..timed })
            }
            Step::Repeat { .. } => None,
        }
    }

    /// Of the live tensors that share their bytes, the one that began last holds them.
    fn tenures(&self) -> Vec<Tenure> {
        let place = |id: &TensorId| (self[*id].location.buffer, self[*id].location.offset, self[*id].bytes);
        let mut ids = Vec::from_iter((0..self.tensors.len()).map(TensorId));
        ids.retain(|&id| self.space_of(id) == Space::Arena);
        ids.sort_by_key(|&id| (place(&id), self[id].span.first, Reverse(id)));

        let mut tenures = Vec::new();
        for sharing in ids.chunk_by(|a, b| place(a) == place(b)) {
            let mut begun = Vec::new();
            for (position, &newest) in sharing.iter().enumerate() {
                let until = sharing.get(position + 1).map_or(usize::MAX, |&next| self[next].span.first);
                let mut step = self[newest].span.first;
                begun.push(newest);
                while let Some(&tensor) = begun.last().filter(|_| step < until) {
                    let end = until.min(self[tensor].span.last + 1);
                    if step < end {
                        tenures.push(Tenure { tensor, steps: step..end });
                        step = end;
                    } else {
                        begun.pop();
                    }
                }
            }
        }
        tenures
    }
}

impl Timeline<'_> {
    /// The first step with the most live bytes.
    pub fn peak(&self) -> usize {
        (0..self.events.len()).min_by_key(|&step| Reverse(self.events[step].live_bytes)).unwrap_or(0)
    }

    /// The tensors that hold the arena's bytes at a step, the largest first.
    pub fn live_at(&self, step: usize) -> Vec<TensorId> {
        let mut live = Vec::from_iter(self.tenures.iter().filter(|it| it.steps.contains(&step)).map(|it| it.tensor));
        live.sort_by_key(|&id| Reverse(self.plan[id].bytes));
        live
    }

    /// The first step from `step` on that reads the tensor.
    pub fn next_reader(&self, tensor: TensorId, step: usize) -> Option<usize> {
        (step..self.events.len()).find(|&later| self.events[later].reads.contains(&tensor))
    }
}
