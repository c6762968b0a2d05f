//! The header of the present version, key by key.
//!
//! These types exist only to be stored. The compiler's own may change freely, and then the conversions here fail to
//! build; a change to the types here is a new version, with a step in [`migrate`](super::migrate).

use std::collections::BTreeMap;

use serde::{Deserialize, Deserializer, Serialize, Serializer};
use serde_json::Value;

use super::storable::{Storable, read_key, stored_as, stored_enum, stored_struct, variant_of};
use crate::plan::{self, TensorId};
use crate::target::StoredTarget;
use crate::{Bytes, Size, Target};

/// What an artifact says before its tensors.
pub(super) struct Header {
    pub manifest: plan::Manifest,
    /// Where each of the stretches that follow the header goes, and its length.
    pub residents: Vec<(plan::Location, usize)>,
    pub notes: BTreeMap<String, String>,
}

impl Header {
    pub fn to_json(&self) -> serde_json::Result<Vec<u8>> {
        serde_json::to_vec(&self.stored())
    }
}

impl Serialize for plan::Manifest {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        self.stored().serialize(serializer)
    }
}

impl<'de> Deserialize<'de> for plan::Manifest {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Manifest::deserialize(deserializer).map(Self::restored)
    }
}

stored_struct!(StoredHeader for Header {
    manifest = manifest: plan::Manifest,
    residents = residents: Vec<(plan::Location, usize)>,
    notes = notes: BTreeMap<String, String>,
});
stored_struct!(Manifest for plan::Manifest {
    plans = plans: Vec<plan::Plan>,
    slots = slots: Vec<plan::Slot>,
    rows = rows: plan::Rows,
});
stored_enum!(Rows for plan::Rows { Independent { inputs: Vec<String>, whole_only: Vec<usize> }, Fixed { reason: String } });
stored_struct!(Slot for plan::Slot {
    name = name: String,
    kind = kind: crate::Kind,
    ty = ty: crate::Type,
    location = location: plan::Location,
    order = order: Vec<usize>,
    pieces = pieces: Vec<plan::SlotPiece>,
});
stored_struct!(SlotPiece for plan::SlotPiece {
    location = location: plan::Location,
    starts = starts: Vec<usize>,
    shape = shape: Vec<usize>,
});
stored_enum!(Kind for crate::Kind { Trainable, Buffer, Training, Cache });

stored_struct!(Plan for plan::Plan {
    target = target: Target,
    ranges = ranges: crate::Ranges,
    buffers = buffers: Vec<plan::Buffer>,
    staging = staging: plan::Staging,
    tensors = tensors: Vec<plan::PlacedTensor>,
    shaders = shaders: Vec<String>,
    inputs = inputs: Vec<plan::Port>,
    outputs = outputs: Vec<plan::Port>,
    requirements = requirements: Vec<plan::Port>,
    steps = steps: Vec<plan::Step>,
    handovers = handovers: Vec<plan::Handover>,
    lower_bound = lower_bound: Bytes,
    measures = measures: Vec<plan::Measure>,
    recomputed_flops = recomputed_flops: u64,
});
stored_struct!(Buffer for plan::Buffer { space = space: plan::Space, bytes = bytes: Bytes });
stored_enum!(Space for plan::Space { Weights, State, Arena, Streamed, HostState, Host });
stored_struct!(Staging for plan::Staging {
    upload_slot = upload_slot: Bytes,
    download_slot = download_slot: Bytes,
    overflow_flags = overflow_flags: Bytes,
    dims = dims: Bytes,
});
stored_struct!(Port for plan::Port { name = name: String, tensor = tensor: TensorId, present = present: Option<Vec<Size>> });
stored_struct!(Ranges for crate::Ranges {
    dims = dims: Vec<crate::Range>,
    conditions = conditions: Vec<crate::Condition>,
});
stored_struct!(Range for crate::Range { name = name: String, least = least: usize, greatest = greatest: usize });
stored_struct!(Condition for crate::Condition { size = size: Size, test = test: crate::Test });
stored_enum!(Test for crate::Test { Zero, NotZero, NotNegative });

#[derive(Clone, Serialize, Deserialize)]
#[serde(try_from = "Vec<i64>", into = "Vec<i64>")]
pub(super) struct StoredSize(Size);

impl From<StoredSize> for Vec<i64> {
    fn from(size: StoredSize) -> Self {
        size.0.to_numbers()
    }
}

impl TryFrom<Vec<i64>> for StoredSize {
    type Error = &'static str;

    fn try_from(numbers: Vec<i64>) -> Result<Self, Self::Error> {
        Size::from_numbers(&numbers).map(Self).ok_or("a size is no formula")
    }
}

stored_enum!(Measure for plan::Measure {
    Pieces,
    Chunks { batch: usize, rows: usize },
    TwoPasses { coupling: String },
    Tiles { first: String, last: String, count: usize },
    Masks { count: usize },
    Recomputation { tensors: usize, products: usize },
    Streaming { tensors: usize },
    Sweeps { sweeps: usize, tiles: usize },
    HostState { tensors: usize },
    Spilling { tensors: usize },
});

stored_struct!(Tensor for plan::PlacedTensor {
    name = name: String,
    role = role: plan::Role,
    ty = ty: crate::Type,
    bytes = bytes: Bytes,
    location = location: plan::Location,
    span = span: plan::Span,
    encoding = encoding: crate::Encoding,
});
stored_enum!(Role for plan::Role { Input, Activation, Saved, Gradient, Output, Weight, Optimizer, Cache });
stored_struct!(Type for crate::Type { dtype = dtype: crate::DType, shape = shape: Vec<usize> });
stored_enum!(DType for crate::DType { Bool, U8, I8, U16, I16, U32, I32, U64, I64, F16, BF16, F32, F64 });
stored_enum!(Encoding for crate::Encoding { F32, I32, F16, BF16, I8, I4 });
stored_struct!(Location for plan::Location { buffer = buffer: usize, offset = offset: Bytes });
stored_struct!(Span for plan::Span { first = first: usize, last = last: usize });

stored_enum!(Step for plan::Step {
    Dispatch(dispatch: plan::Dispatch),
    Transfer(transfer: plan::Transfer),
    Repeat { count: usize, present: Option<Size>, body: Vec<plan::Step>, handovers: Vec<plan::Handover> },
});
stored_struct!(Dispatch for plan::Dispatch {
    layer = layer: String,
    shader = shader: usize,
    workgroups = workgroups: [u32; 2],
    is_sliced = is_sliced: bool,
    present = present: Option<plan::PresentWork>,
    output = output: TensorId,
    part = slab: Option<plan::Slab>,
    overwrites = overwrites: Option<TensorId>,
    others = others: Vec<plan::Written>,
    reads = reads: Vec<TensorId>,
    flops = flops: u64,
    performed_flops = performed_flops: u64,
    product = product: Option<crate::Product>,
    may_overflow = may_overflow: bool,
});
stored_struct!(Written for plan::Written { tensor = tensor: TensorId, overwrites = overwrites: Option<TensorId> });
stored_struct!(PresentWork for plan::PresentWork { workgroups = workgroups: Size, flops = flops: Size });
stored_struct!(Slab for plan::Slab {
    start = start: usize,
    length = length: usize,
    total = total: usize,
    advances = advances: bool,
});
stored_struct!(Product for crate::Product {
    batches = batches: usize,
    rows = rows: usize,
    columns = columns: usize,
    taps = taps: usize,
    depth = depth: usize,
});
stored_struct!(Transfer for plan::Transfer { from = from: TensorId, to = to: TensorId, window = window: plan::Window });
stored_struct!(Window for plan::Window { starts = starts: Vec<usize>, advance = advance: Option<(usize, usize)> });
stored_struct!(Handover for plan::Handover { next = next: TensorId, present = present: TensorId });

stored_as!(bool, u64, usize, String, [u32; 2], BTreeMap<String, String>);
stored_as!(Bytes => u64, Bytes::as_u64, Bytes);
stored_as!(TensorId => usize, |id: &TensorId| id.0, TensorId);
stored_as!(Target => StoredTarget, StoredTarget::from, Target::from);

#[cfg(test)]
mod tests {
    use super::*;

    /// If this fails, the format has changed, and needs a new version.
    #[test]
    fn a_header_of_the_present_version_is_written_back_byte_for_byte() {
        let (json, _) = super::super::sections(include_bytes!("../../../tests/data/tiny/artifact_v8.tenure")).unwrap();
        assert!(Header::checked(json, super::super::VERSION).unwrap().to_json().unwrap() == json);
    }
}
stored_as!(Size => StoredSize, |size: &Size| StoredSize(size.clone()), |size: StoredSize| size.0);
