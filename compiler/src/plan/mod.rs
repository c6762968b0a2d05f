//! The plan: plain data that says which buffers to take, where each tensor lies, and which steps to run.

mod assemble;
mod bounds;
mod check;
mod measure;
mod print;
mod timeline;
mod transfer;

use std::collections::HashSet;

use serde::{Deserialize, Serialize};

pub(crate) use assemble::assemble;
pub use check::InvalidPlan;
pub use measure::Measure;
#[doc(hidden)]
pub use tenure_shaders::{Product, Tile};
#[doc(hidden)]
pub use timeline::{Event, Timeline};
#[doc(hidden)]
pub use transfer::{Transfer, Window};

pub use crate::fuse::TensorId;
#[doc(hidden)]
pub use crate::memory::{pack, peak};
use crate::{Bytes, Target, Type};

#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Plan {
    pub target: Target,
    pub buffers: Vec<Buffer>,
    #[doc(hidden)]
    pub staging: Staging,
    pub tensors: Vec<PlacedTensor>,
    /// WGSL modules, each with the entry point `main`. Identical layers share one.
    pub shaders: Vec<String>,
    pub inputs: Vec<Port>,
    pub outputs: Vec<Port>,
    /// Flags that must come back true; the name of one that does not is the run's error.
    #[doc(hidden)]
    pub requirements: Vec<Port>,
    /// A run uploads the inputs, takes these steps, and downloads the requirements and outputs.
    #[doc(hidden)]
    pub steps: Vec<Step>,
    /// The state that each run leaves for the next.
    #[doc(hidden)]
    pub handovers: Vec<Handover>,
    /// The peak of live arena bytes.
    #[serde(with = "crate::artifact::byte_count")]
    pub lower_bound: Bytes,
    /// What was done to fit the budget and the target's limits.
    #[serde(default)]
    pub measures: Vec<Measure>,
    /// The part of [`flops`](Self::flops) that those add.
    #[serde(default)]
    pub recomputed_flops: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Space {
    /// Bound read-only. The others are always bound writable, since wgpu refuses one buffer bound both ways.
    Weights,
    State,
    Arena,
    /// Weights in host memory, which steps upload as they are needed.
    Streamed,
    /// Inputs and outputs in host memory, which steps move in parts.
    Host,
}

impl Space {
    pub fn is_on_device(self) -> bool {
        !matches!(self, Self::Streamed | Self::Host)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Buffer {
    pub space: Space,
    #[serde(with = "crate::artifact::byte_count")]
    pub bytes: Bytes,
}

/// The mapped buffers that every transfer goes through: [`Staging::SLOTS`] for each direction, used in turn.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[doc(hidden)]
pub struct Staging {
    #[serde(with = "crate::artifact::byte_count")]
    pub upload_slot: Bytes,
    #[serde(with = "crate::artifact::byte_count")]
    pub download_slot: Bytes,
    /// The flags that kernels set where a value overflows a half, one at each aligned offset. The dispatches that
    /// [may](Dispatch::may_overflow) take them in turn.
    #[serde(default, with = "crate::artifact::byte_count")]
    pub overflow_flags: Bytes,
}

impl Staging {
    pub const SLOTS: usize = 2;
    pub const LARGEST_SLOT: Bytes = Bytes::mib(1);

    pub fn bytes(self) -> Bytes {
        (self.upload_slot + self.download_slot) * Self::SLOTS as u64 + self.overflow_flags
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Role {
    Input,
    Activation,
    /// An activation that backward reads.
    Saved,
    Gradient,
    Output,
    Weight,
    /// An optimiser's moment or counter.
    Optimizer,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct PlacedTensor {
    pub name: String,
    pub role: Role,
    pub ty: Type,
    #[serde(with = "crate::artifact::byte_count")]
    pub bytes: Bytes,
    pub location: Location,
    pub span: Span,
    /// Whether each word holds two `f16` elements.
    #[serde(default)]
    pub is_half: bool,
}

impl PlacedTensor {
    /// The whole words that hold its elements.
    #[doc(hidden)]
    pub fn filled_bytes(&self) -> Bytes {
        Bytes((self.ty.device_bytes().0 >> u8::from(self.is_half)).next_multiple_of(4))
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Location {
    pub buffer: usize,
    #[serde(with = "crate::artifact::byte_count")]
    pub offset: Bytes,
}

/// The steps from `first` to `last`, both included. Each port, dispatch and transfer has one number.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Span {
    pub first: usize,
    pub last: usize,
}

impl Span {
    pub(crate) fn at(step: usize) -> Self {
        Self { first: step, last: step }
    }

    pub(crate) fn join(self, other: Self) -> Self {
        Self { first: self.first.min(other.first), last: self.last.max(other.last) }
    }

    pub(crate) fn length(self) -> usize {
        self.last - self.first + 1
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Port {
    pub name: String,
    pub tensor: TensorId,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[doc(hidden)]
pub enum Step {
    Dispatch(Dispatch),
    Transfer(Transfer),
    Repeat { count: usize, body: Vec<Step>, handovers: Vec<Handover> },
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[doc(hidden)]
pub struct Dispatch {
    pub layer: String,
    pub shader: usize,
    pub workgroups: [u32; 2],
    /// Binding 0.
    pub output: TensorId,
    /// The share of the output that is written, if not all.
    pub part: Option<Part>,
    /// An operand that lies where the output will, and is read through binding 0.
    pub overwrites: Option<TensorId>,
    /// Bindings 1 and up.
    pub reads: Vec<TensorId>,
    pub flops: u64,
    /// The sizes of the product, where the shader computes one in tiles.
    #[serde(default)]
    pub product: Option<Product>,
    /// Whether the last binding is one of the [`Staging::overflow_flags`].
    #[serde(default)]
    pub may_overflow: bool,
}

/// `length` positions from `start`, of the `total` along one axis.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[doc(hidden)]
pub struct Part {
    pub start: usize,
    pub length: usize,
    pub total: usize,
    /// Whether each iteration of the enclosing repeat writes the positions after the last one's.
    pub advances: bool,
}

/// What one run or iteration wrote as `next`, the following one reads as `present`.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[doc(hidden)]
pub struct Handover {
    pub next: TensorId,
    pub present: TensorId,
}

impl Plan {
    pub fn bytes_in(&self, space: Space) -> Bytes {
        Bytes(self.buffers.iter().filter(|buffer| buffer.space == space).map(|buffer| buffer.bytes.0).sum())
    }

    /// The resident bytes that are not an optimiser's.
    pub fn weight_bytes(&self) -> Bytes {
        let resident = self.bytes_in(Space::Weights) + self.bytes_in(Space::State);
        Bytes(resident.0.saturating_sub(self.bytes_of(Role::Optimizer).0))
    }

    pub fn staging_bytes(&self) -> Bytes {
        self.staging.bytes()
    }

    /// All the device memory that an executor takes.
    pub fn total_bytes(&self) -> Bytes {
        self.bytes_in(Space::Weights) + self.bytes_in(Space::State) + self.bytes_in(Space::Arena) + self.staging_bytes()
    }

    pub fn space_of(&self, tensor: TensorId) -> Space {
        self.buffers[self[tensor].location.buffer].space
    }

    pub fn arena_tensors(&self) -> impl Iterator<Item = &PlacedTensor> {
        self.tensors.iter().filter(|tensor| self.buffers[tensor.location.buffer].space == Space::Arena)
    }

    /// The sum over tensors; a slot and its next value count once.
    pub fn bytes_of(&self, role: Role) -> Bytes {
        let next_values = self.next_values();
        let is_counted = |&(id, tensor): &(usize, &PlacedTensor)| {
            tensor.role == role && self.space_of(TensorId(id)).is_on_device() && !next_values.contains(&TensorId(id))
        };
        Bytes(self.tensors.iter().enumerate().filter(is_counted).map(|(_, tensor)| tensor.bytes.0).sum())
    }

    fn next_values(&self) -> HashSet<TensorId> {
        self.handovers.iter().map(|handover| handover.next).collect()
    }

    /// Each dispatch and transfer once, in order, with the number of times that one run executes it.
    #[doc(hidden)]
    pub fn flat_steps(&self) -> Vec<(&Step, u64)> {
        fn collect<'a>(steps: &'a [Step], times: u64, found: &mut Vec<(&'a Step, u64)>) {
            for step in steps {
                match step {
                    Step::Repeat { count, body, .. } => collect(body, times.saturating_mul(*count as u64), found),
                    _ => found.push((step, times)),
                }
            }
        }
        let mut found = Vec::new();
        collect(&self.steps, 1, &mut found);
        found
    }

    /// The dispatches among the [`flat_steps`](Self::flat_steps).
    #[doc(hidden)]
    pub fn dispatches(&self) -> Vec<(&Dispatch, u64)> {
        let steps = self.flat_steps().into_iter();
        steps.filter_map(|(step, times)| if let Step::Dispatch(it) = step { Some((it, times)) } else { None }).collect()
    }

    /// The weights that one run uploads, counted each time.
    pub fn streamed_bytes(&self) -> Bytes {
        let moved = |(step, times): (&Step, u64)| match step {
            Step::Transfer(it) if self.space_of(it.from) == Space::Streamed => {
                self[it.to].bytes.0.saturating_mul(times)
            }
            _ => 0,
        };
        Bytes(self.flat_steps().into_iter().map(moved).fold(0, u64::saturating_add))
    }

    /// What a dispatch reads and writes, with each tensor counted once.
    #[doc(hidden)]
    pub fn bytes_moved_by(&self, dispatch: &Dispatch) -> Bytes {
        let (length, total) = dispatch.part.map_or((1, 1), |part| (part.length as u64, part.total as u64));
        let read: u64 = dispatch.reads.iter().chain(&dispatch.overwrites).map(|&id| self[id].bytes.0).sum();
        Bytes(read + self[dispatch.output].bytes.0.saturating_mul(length) / total.max(1))
    }

    /// For each of the [`dispatches`](Self::dispatches), the offset of its overflow flag if it has one.
    #[doc(hidden)]
    pub fn overflow_flags(&self) -> Vec<Option<Bytes>> {
        let spacing = self.target.offset_alignment.0.max(4) as usize;
        let mut offsets = (0..self.staging.overflow_flags.0).step_by(spacing).map(Bytes).cycle();
        self.dispatches().iter().map(|(dispatch, _)| dispatch.may_overflow.then(|| offsets.next()).flatten()).collect()
    }

    pub fn dispatch_count(&self) -> u64 {
        self.dispatches().iter().map(|&(_, times)| times).fold(0, u64::saturating_add)
    }

    /// Of convolutions and matrix products, in one run.
    pub fn flops(&self) -> u64 {
        self.dispatches()
            .iter()
            .map(|(dispatch, times)| dispatch.flops.saturating_mul(*times))
            .fold(0, u64::saturating_add)
    }
}

impl std::ops::Index<TensorId> for Plan {
    type Output = PlacedTensor;

    fn index(&self, id: TensorId) -> &PlacedTensor {
        &self.tensors[id.0]
    }
}
