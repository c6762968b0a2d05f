//! A plan's memory on the host, and the words that are on their way there.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::ops::Range;

use tenure_core::plan::{Location, Space};
use tenure_core::{Bytes, Plan, SharedBytes};

use crate::Error;

#[derive(Default)]
pub(crate) struct Host {
    /// By their numbers in the plan, all but those of streamed weights.
    buffers: HashMap<usize, Vec<u32>>,
    /// Each streamed weight stays where it was given, by its buffer and offset.
    weights: BTreeMap<(usize, Bytes), SharedBytes>,
    /// Where the next words that come down belong, in order.
    awaited: VecDeque<Awaited>,
    /// What was asked for by [`await_result`](Self::await_result).
    results: Vec<Vec<u32>>,
}

enum Awaited {
    Words { buffer: usize, range: Range<usize> },
    Result { number: usize, length: usize },
}

impl Host {
    /// Takes those of the plan's buffers that it lacks, if there is room for them and for `copies` of weights.
    pub fn add_buffers(&mut self, plan: &Plan, copies: Bytes) -> Result<(), Error> {
        let own = plan.buffers.iter().enumerate().filter(|(_, it)| matches!(it.space, Space::HostState | Space::Host));
        let new = Vec::from_iter(own.filter(|(number, _)| !self.buffers.contains_key(number)));
        let needed = copies + new.iter().map(|(_, buffer)| buffer.bytes.0).sum::<u64>();
        // Pages are taken only when they are first written, and the system would then end the process.
        if needed.0 > 0 && needed > available() {
            return Err(Error::OutOfHostMemory(needed));
        }
        for (number, buffer) in new {
            let words = bytemuck::try_zeroed_vec(buffer.bytes.0.div_ceil(4) as usize);
            self.buffers.insert(number, words.map_err(|()| Error::OutOfHostMemory(needed))?);
        }
        Ok(())
    }

    pub fn keep_weight(&mut self, location: Location, words: SharedBytes) {
        self.weights.insert((location.buffer, location.offset), words);
    }

    pub fn weight(&self, location: Location) -> Option<&SharedBytes> {
        self.weights.get(&(location.buffer, location.offset))
    }

    /// None unless they lie in one of its buffers.
    pub fn words(&mut self, location: Location, bytes: Bytes) -> Option<&mut [u32]> {
        self.buffers.get_mut(&location.buffer).map(|words| &mut words[word_range(location, bytes)])
    }

    /// None unless they lie in one of its buffers or weights.
    pub fn read(&mut self, location: Location, bytes: Bytes) -> Option<Vec<u32>> {
        if let Some(words) = self.words(location, bytes) {
            return Some(words.to_vec());
        }
        let ((_, start), weight) =
            self.weights.range((location.buffer, Bytes(0))..=(location.buffer, location.offset)).next_back()?;
        let first = (location.offset - *start).0 as usize;
        weight.in_words().get(first..first + bytes.0 as usize).map(bytemuck::pod_collect_to_vec)
    }

    /// The next words that come down fill these runs of the tensor at `location`.
    pub fn await_words(&mut self, location: Location, runs: Vec<Range<usize>>) {
        let (buffer, first) = (location.buffer, location.offset.0 as usize / 4);
        let runs = runs.into_iter().filter(|run| !run.is_empty());
        self.awaited.extend(runs.map(|run| Awaited::Words { buffer, range: first + run.start..first + run.end }));
    }

    pub fn await_result(&mut self, bytes: Bytes) {
        let (number, length) = (self.results.len(), bytes.0 as usize / 4);
        self.results.push(Vec::with_capacity(length));
        self.awaited.extend((length > 0).then_some(Awaited::Result { number, length }));
    }

    pub fn take_results(&mut self) -> Vec<Vec<u32>> {
        std::mem::take(&mut self.results)
    }

    /// Whether some of these bytes are still on their way.
    pub fn awaits(&self, location: Location, bytes: Bytes) -> bool {
        let own = word_range(location, bytes);
        self.awaited.iter().any(|awaited| match awaited {
            Awaited::Words { buffer, range } => {
                *buffer == location.buffer && range.start < own.end && own.start < range.end
            }
            Awaited::Result { .. } => false,
        })
    }

    pub fn receive(&mut self, mut words: &[u32]) {
        while let Some(awaited) = self.awaited.front_mut().filter(|_| !words.is_empty()) {
            let mut take = |most: usize| words.split_off(..most.min(words.len())).unwrap_or_default();
            let is_complete = match awaited {
                Awaited::Words { buffer, range } => {
                    let (arrived, all) = (take(range.len()), self.buffers.get_mut(buffer));
                    let all = all.expect("the checker found this end on the host");
                    all[range.start..][..arrived.len()].copy_from_slice(arrived);
                    range.start += arrived.len();
                    range.start == range.end
                }
                Awaited::Result { number, length } => {
                    let result = &mut self.results[*number];
                    result.extend(take(*length - result.len()));
                    result.len() == *length
                }
            };
            if is_complete {
                self.awaited.pop_front();
            }
        }
    }

    pub fn forget_downloads(&mut self) {
        self.awaited.clear();
        self.results.clear();
    }
}

fn word_range(location: Location, bytes: Bytes) -> Range<usize> {
    location.offset.0 as usize / 4..(location.offset.0 + bytes.0) as usize / 4
}

#[cfg(not(target_family = "wasm"))]
fn available() -> Bytes {
    let mut system = sysinfo::System::new();
    system.refresh_memory();
    let in_container = system.cgroup_limits().map(|limits| limits.total_memory.saturating_sub(limits.rss));
    let memory = in_container.into_iter().fold(system.available_memory(), u64::min);
    Bytes(if system.total_memory() == 0 { u64::MAX } else { memory + system.free_swap() })
}

/// All that wasm can address. A browser does not say what it has, and refuses the allocation itself.
#[cfg(target_family = "wasm")]
fn available() -> Bytes {
    Bytes(u32::MAX.into())
}
