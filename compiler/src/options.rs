//! What to compile for, besides the device.

use serde::{Deserialize, Serialize};
use tenure_core::{Bytes, Encoding};

/// How weights and activations are stored. Arithmetic is in `f32` either way.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Precision {
    #[default]
    F32,
    F16,
    /// Frozen weights take 8 bits each, and a scale for each group of them. All else is in `f32`.
    Q8,
    /// The same with 4 bits.
    Q4,
}

impl Precision {
    /// That of the weights and activations which are rounded as they are stored, if any are.
    pub(crate) fn narrow_encoding(self) -> Option<Encoding> {
        match self {
            Self::F32 | Self::Q8 | Self::Q4 => None,
            Self::F16 => Some(Encoding::F16),
        }
    }

    /// That of frozen weights, or of their codes.
    pub(crate) fn encoding_of_weights(self) -> Encoding {
        match self {
            Self::F32 => Encoding::F32,
            Self::F16 => Encoding::F16,
            Self::Q8 => Encoding::I8,
            Self::Q4 => Encoding::I4,
        }
    }

    pub(crate) fn bits_of_codes(self) -> Option<u32> {
        matches!(self, Self::Q8 | Self::Q4).then(|| self.encoding_of_weights().bits())
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Options {
    /// Whether tensors share arena bytes. Turning it off tells a kernel's fault from the memory plan's.
    pub reuse_memory: bool,
    /// Whether to serve every batch, where rows are independent. A larger one than the graph's runs in parts.
    pub any_batch: bool,
    /// The most device memory that the program may take. The graphs are rewritten until they fit, with the same results.
    pub budget: Option<Bytes>,
    /// Whether to meet the budget without chunking the batch and without computing any product twice.
    pub whole_batch: bool,
    pub precision: Precision,
    /// Whether frozen matrices stay row by row, as the model has them. That suits products with one row, and a table
    /// that a product reads too is then stored once.
    pub holds_weights_as_given: bool,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            reuse_memory: true,
            any_batch: false,
            budget: None,
            whole_batch: false,
            precision: Precision::F32,
            holds_weights_as_given: false,
        }
    }
}

impl Options {
    pub fn any_batch(self) -> Self {
        Self { any_batch: true, ..self }
    }

    pub fn budget(self, budget: Bytes) -> Self {
        Self { budget: Some(budget), ..self }
    }

    pub fn precision(self, precision: Precision) -> Self {
        Self { precision, ..self }
    }

    pub fn whole_batch(self) -> Self {
        Self { whole_batch: true, ..self }
    }
}
