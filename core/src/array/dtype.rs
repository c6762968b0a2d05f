//! Element types and single values.

use std::fmt;
use std::hash::{Hash, Hasher};

use serde::{Deserialize, Serialize};

/// The type of a tensor's elements. Every float type is computed in `f32`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[non_exhaustive]
pub enum DType {
    Bool,
    U8,
    I8,
    U16,
    I16,
    U32,
    I32,
    U64,
    I64,
    F16,
    BF16,
    F32,
    F64,
}

impl DType {
    pub fn is_float(self) -> bool {
        matches!(self, Self::F16 | Self::BF16 | Self::F32 | Self::F64)
    }

    /// Bytes per element in a file.
    pub fn size(self) -> usize {
        match self {
            Self::Bool | Self::U8 | Self::I8 => 1,
            Self::U16 | Self::I16 | Self::F16 | Self::BF16 => 2,
            Self::U32 | Self::I32 | Self::F32 => 4,
            Self::U64 | Self::I64 | Self::F64 => 8,
        }
    }

    /// Whether the type has values that the device's 32-bit signed integers lack.
    pub fn is_wide_integer(self) -> bool {
        matches!(self, Self::U32 | Self::U64 | Self::I64)
    }

    /// Brings an integer into the type's range, as a C cast does.
    pub fn wrap(self, value: i64) -> i64 {
        match self {
            Self::Bool => i64::from(value != 0),
            Self::U8 => i64::from(value as u8),
            Self::I8 => i64::from(value as i8),
            Self::U16 => i64::from(value as u16),
            Self::I16 => i64::from(value as i16),
            Self::U32 => i64::from(value as u32),
            Self::I32 => i64::from(value as i32),
            _ => value,
        }
    }

    /// Rounds a float to the nearest value that the type holds.
    pub fn round(self, value: f32) -> f32 {
        match self {
            Self::F16 => half::f16::from_f32(value).to_f32(),
            Self::BF16 => half::bf16::from_f32(value).to_f32(),
            _ => value,
        }
    }
}

impl fmt::Display for DType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&format!("{self:?}").to_ascii_lowercase())
    }
}

/// One element. Floats compare by their bits, so that a NaN equals itself.
#[derive(Clone, Copy, Debug)]
pub enum Scalar {
    Float(f32),
    Int(i64),
}

impl Scalar {
    pub fn to_f64(self) -> f64 {
        match self {
            Self::Float(value) => value.into(),
            Self::Int(value) => value as f64,
        }
    }

    pub fn cast(self, to: DType) -> Self {
        match self {
            Self::Float(value) if to.is_float() => Self::Float(to.round(value)),
            Self::Int(value) if to.is_float() => Self::Float(to.round(value as f32)),
            Self::Float(value) if to == DType::Bool => Self::Int(i64::from(value != 0.0)),
            Self::Float(value) => Self::Int(to.wrap(value as i64)),
            Self::Int(value) => Self::Int(to.wrap(value)),
        }
    }

    fn bits(self) -> (bool, i64) {
        match self {
            Self::Float(value) => (true, value.to_bits().into()),
            Self::Int(value) => (false, value),
        }
    }
}

impl PartialEq for Scalar {
    fn eq(&self, other: &Self) -> bool {
        self.bits() == other.bits()
    }
}

impl Eq for Scalar {}

impl Hash for Scalar {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.bits().hash(state);
    }
}

impl fmt::Display for Scalar {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Float(value) => write!(f, "{value:?}"),
            Self::Int(value) => write!(f, "{value}"),
        }
    }
}
