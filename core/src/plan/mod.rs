//! The plan: plain data that says which buffers to take, where each tensor lies, and which steps to run.

mod bounds;
mod check;
mod inputs;
mod manifest;
mod measure;
mod pause;
mod print;
mod range;
mod timeline;
mod totals;
mod transfer;

use serde::{Deserialize, Serialize};

use crate::{Array, Encoding, InterpretError, Product, SharedBytes};

pub use check::InvalidPlan;
pub use manifest::{Manifest, Rows, Slot, SlotPiece};
pub use measure::Measure;
pub use timeline::{Event, Tenure, Timeline};
pub use transfer::{Transfer, Window};

use crate::{Bytes, Limits, Ranges, Size, Target, Type};

/// Before a tensor's name, the output that holds its gradient.
pub const GRADIENT_PREFIX: &str = "gradient:";
/// The scalar input that an optimiser adds.
pub const LEARNING_RATE: &str = "learning_rate";

/// The position of a tensor among those that have a place in memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct TensorId(pub usize);

#[derive(Clone, Debug)]
pub struct Plan {
    pub target: Target,
    /// The values of the dimensions for which it holds. Its tensors have the shapes of the greatest.
    pub ranges: Ranges,
    pub buffers: Vec<Buffer>,
    pub staging: Staging,
    pub tensors: Vec<PlacedTensor>,
    /// WGSL modules, each with the entry point `main`. Identical layers share one.
    pub shaders: Vec<String>,
    pub inputs: Vec<Port>,
    pub outputs: Vec<Port>,
    /// Flags that must come back true; the name of one that does not is the run's error.
    pub requirements: Vec<Port>,
    /// A run uploads the inputs, takes these steps, and downloads the requirements and outputs.
    pub steps: Vec<Step>,
    /// The state that each run leaves for the next.
    pub handovers: Vec<Handover>,
    /// The peak of live arena bytes.
    pub lower_bound: Bytes,
    /// What was done to fit the budget and the target's limits.
    pub measures: Vec<Measure>,
    /// The part of [`flops`](Self::flops) that those add.
    pub recomputed_flops: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Space {
    /// Bound read-only. The others are always bound writable, since wgpu refuses one buffer bound both ways.
    Weights,
    State,
    Arena,
    /// Weights in host memory, which steps upload as they are needed.
    Streamed,
    /// Slots in host memory. Steps upload each, and download its next value into its place.
    HostState,
    /// Inputs and outputs in host memory, which steps move in parts, and the tensors that wait there.
    Host,
}

impl Space {
    pub fn is_on_device(self) -> bool {
        !matches!(self, Self::Streamed | Self::HostState | Self::Host)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Buffer {
    pub space: Space,
    pub bytes: Bytes,
}

/// The mapped buffers that every transfer goes through: [`Staging::SLOTS`] for each direction, used in turn.
#[derive(Clone, Copy, Debug)]
pub struct Staging {
    pub upload_slot: Bytes,
    pub download_slot: Bytes,
    /// The flags that kernels set where a value overflows a half, one at each aligned offset. The dispatches that
    /// [may](Dispatch::may_overflow) take them in turn.
    pub overflow_flags: Bytes,
    /// The uniform buffer in which kernels find the values of the dimensions.
    pub dims: Bytes,
}

impl Staging {
    pub const SLOTS: usize = 2;
    pub const LARGEST_SLOT: Bytes = Bytes::mib(1);
    /// An `i32` for each dimension.
    pub const DIMS: Bytes = Bytes(4 * crate::limits::MAX_DIMS as u64);

    /// The most that it takes with slots of this size, without overflow flags.
    pub fn bytes_with(slot: Bytes) -> Bytes {
        Self { upload_slot: slot, download_slot: slot, overflow_flags: Bytes(0), dims: Self::DIMS }.bytes()
    }

    pub fn bytes(self) -> Bytes {
        (self.upload_slot + self.download_slot) * Self::SLOTS as u64 + self.overflow_flags + self.dims
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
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
    /// What earlier runs have left for later ones, row by row.
    Cache,
}

#[derive(Clone, Debug)]
pub struct PlacedTensor {
    pub name: String,
    pub role: Role,
    pub ty: Type,
    pub bytes: Bytes,
    pub location: Location,
    pub span: Span,
    pub encoding: Encoding,
}

impl PlacedTensor {
    /// The whole words that hold its elements.
    pub fn filled_bytes(&self) -> Bytes {
        self.encoding.bytes(self.ty.elements())
    }

    /// The words that hold these values of it.
    pub fn encode(&self, values: &Array) -> Result<SharedBytes, InterpretError> {
        SharedBytes::encoded(values, self.encoding).map_err(|cause| match self.encoding.largest() {
            Some(_) => InterpretError::Overflow { name: self.name.clone(), cause },
            None => InterpretError::Value(format!("`{}`: {cause}", self.name)),
        })
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Location {
    pub buffer: usize,
    pub offset: Bytes,
}

/// The steps from `first` to `last`, both included. Each port, dispatch and transfer has one number.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Span {
    pub first: usize,
    pub last: usize,
}

impl Span {
    pub fn at(step: usize) -> Self {
        Self { first: step, last: step }
    }

    pub fn join(self, other: Self) -> Self {
        Self { first: self.first.min(other.first), last: self.last.max(other.last) }
    }

    pub fn length(self) -> usize {
        self.last - self.first + 1
    }
}

#[derive(Clone, Debug)]
pub struct Port {
    pub name: String,
    pub tensor: TensorId,
    /// Where sizes vary, those of the array, which lies in the first corner of the tensor.
    pub present: Option<Vec<Size>>,
}

#[derive(Clone, Debug)]
pub enum Step {
    Dispatch(Dispatch),
    Transfer(Transfer),
    /// Where sizes vary, only the first `present` iterations run, which is at least one.
    Repeat {
        count: usize,
        present: Option<Size>,
        body: Vec<Step>,
        handovers: Vec<Handover>,
    },
}

#[derive(Clone, Debug)]
pub struct Dispatch {
    pub layer: String,
    pub shader: usize,
    pub workgroups: [u32; 2],
    /// Whether it is too long for one launch, and so takes one for each row of its grid.
    pub is_sliced: bool,
    /// Where the shader reads the dimensions, from a binding after all others: its work for their values.
    pub present: Option<PresentWork>,
    /// Binding 0.
    pub output: TensorId,
    /// The share of the output that is written, if not all.
    pub slab: Option<Slab>,
    /// An operand that lies where the output will, and is read through binding 0.
    pub overwrites: Option<TensorId>,
    /// What it writes besides, each whole, in the next bindings.
    pub others: Vec<Written>,
    /// The bindings after those.
    pub reads: Vec<TensorId>,
    /// Of the model's products, as they are defined.
    pub flops: u64,
    /// Those that the shader takes for them: fewer by Winograd's method, and more where attention's scores are not kept.
    pub performed_flops: u64,
    /// The sizes of the product, where the shader computes one in tiles.
    pub product: Option<Product>,
    /// Whether the binding after the reads is one of the [`Staging::overflow_flags`].
    pub may_overflow: bool,
}

#[derive(Clone, Copy, Debug)]
pub struct Written {
    pub tensor: TensorId,
    /// An operand that lies where it will, and is read through its binding.
    pub overwrites: Option<TensorId>,
}

impl Dispatch {
    /// The output, and then the others.
    pub fn writes(&self) -> impl Iterator<Item = Written> {
        [Written { tensor: self.output, overwrites: self.overwrites }].into_iter().chain(self.others.iter().copied())
    }

    /// All that it reads, through whichever binding.
    pub fn operands(&self) -> impl Iterator<Item = TensorId> {
        self.writes().filter_map(|it| it.overwrites).chain(self.reads.iter().copied())
    }

    /// In the order of their bindings.
    pub fn bound(&self) -> impl Iterator<Item = TensorId> {
        self.writes().map(|it| it.tensor).chain(self.reads.iter().copied())
    }

    /// For the greatest sizes.
    pub fn launch_count(&self) -> u64 {
        if self.is_sliced { self.workgroups[1].max(1).into() } else { 1 }
    }
}

#[derive(Clone, Debug)]
pub struct PresentWork {
    /// The first so many of the grid have some.
    pub workgroups: Size,
    pub flops: Size,
}

/// The share of a tensor that one dispatch writes: `length` positions from `start`, of the `total` along one axis.
#[derive(Clone, Copy, Debug)]
pub struct Slab {
    pub start: usize,
    pub length: usize,
    pub total: usize,
    /// Whether each iteration of the enclosing repeat writes the positions after the last one's.
    pub advances: bool,
}

impl Slab {
    /// Of the whole tensor's bytes.
    pub fn share_of(self, whole: Bytes) -> Bytes {
        Bytes(whole.0.saturating_mul(self.length as u64) / self.total.max(1) as u64)
    }
}

/// What one run or iteration wrote as `next`, the following one reads as `present`.
#[derive(Clone, Copy, Debug)]
pub struct Handover {
    pub next: TensorId,
    pub present: TensorId,
}

impl Plan {
    /// Those of its target, without matrix units that no shader uses.
    pub fn needs(&self) -> Limits {
        let uses_matrices = self.shaders.iter().any(|wgsl| wgsl.contains("enable wgpu_cooperative_matrix;"));
        Limits { matrices: self.target.matrices.filter(|_| uses_matrices), ..self.target.limits.clone() }
    }

    /// For the greatest sizes.
    pub fn input_type(&self, name: &str) -> Option<&Type> {
        self.inputs.iter().find(|port| port.name == name).map(|port| &self[port.tensor].ty)
    }
}

impl std::ops::Index<TensorId> for Plan {
    type Output = PlacedTensor;

    fn index(&self, id: TensorId) -> &PlacedTensor {
        &self.tensors[id.0]
    }
}
