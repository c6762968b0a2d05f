//! What the compiler and the runtime share: arrays, the [`Plan`] that fixes every byte of device memory, its checker,
//! and the [`Artifact`] file. It needs neither a GPU nor threads.

mod array;
mod artifact;
pub mod foreign;
mod labels;
pub mod limits;
mod loadable;
pub mod notes;
pub mod plan;
mod product;
mod remedy;
mod shared;
mod signature;
mod size;
mod target;
mod weights;

pub use array::{Access, Array, ArrayError, DType, Data, Encoding, Scalar, Type, device_int, movement, shape};
pub use artifact::{Artifact, ArtifactError, ArtifactStream, Source};
pub use bytesize::ByteSize as Bytes;
pub use labels::{imagenet_labels, labels_for};
pub use loadable::{Loadable, Residents, Wanted};
pub use plan::{Manifest, Plan, Rows, Slot};
pub use product::{Product, Tile};
pub use remedy::{Diagnosis, Explain, PlainWords, Remedy, Setting, Words};
pub use shared::SharedBytes;
pub use signature::{Dim, InputError, InputSpec, Shapes};
pub use size::{Assumptions, Condition, Cover, Notation, Range, Ranges, Size, Test};
pub use target::{DeviceClass, Limits, Matrices, Speed, Target, TargetFileError, Tuning, Work};
pub use weights::{Init, InterpretError, Kind, OwnWeights, Parameter, WeightError, Weights};
