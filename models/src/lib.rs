//! Layers and networks written with Tenure's tracing API, and the sources of their weights.

mod builtin;
mod checkpoint;
mod inception;
pub mod language;
pub mod layers;
mod pyramid;
mod random;
mod resnet;
mod vgg;

pub use builtin::{BUILTINS, Builtin};
pub use checkpoint::Checkpoint;
pub use random::RandomWeights;
pub use tenure_core::imagenet_labels;
