//! Tensors in host memory, their types, and how a device stores them.

mod dtype;
mod encoding;
pub mod movement;
pub mod shape;

use std::hash::{Hash, Hasher};
use std::sync::Arc;

use half::{bf16, f16};
use serde::{Deserialize, Serialize};

pub use self::dtype::{DType, Scalar};
pub use self::encoding::{Access, Encoding, device_int};
pub use self::shape::Type;
use self::shape::checked_elements;
use crate::limits::{MAX_ELEMENTS, MAX_RANK};

#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum ArrayError {
    #[error("shape {shape:?} needs {expected} {unit}, but there are {found}")]
    Length { shape: Vec<usize>, expected: usize, found: usize, unit: &'static str },
    #[error("shape {0:?} is above the limit of {MAX_ELEMENTS} elements")]
    TooLarge(Vec<usize>),
    #[error("{0} axes are above the limit of {MAX_RANK}; merge some")]
    Rank(usize),
    #[error("the value {value} does not fit {holder}")]
    Range { value: i128, holder: String },
}

/// A row-major tensor in host memory. It has no tie to a device or a graph, and clones share their elements.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Array {
    ty: Type,
    data: Data,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
/// The elements of an array. All floats are held as `f32`, and all else as `i64`.
pub enum Data {
    Float(Arc<Vec<f32>>),
    Int(Arc<Vec<i64>>),
}

impl From<Vec<f32>> for Data {
    fn from(values: Vec<f32>) -> Self {
        Self::Float(values.into())
    }
}

impl From<Vec<i64>> for Data {
    fn from(values: Vec<i64>) -> Self {
        Self::Int(values.into())
    }
}

impl Array {
    /// An `f32` array.
    pub fn new(shape: impl Into<Vec<usize>>, values: Vec<f32>) -> Result<Self, ArrayError> {
        let ty = Type::new(DType::F32, shape);
        check_length(&ty.shape, values.len(), 1, "elements")?;
        Ok(Self::from_data(ty, values))
    }

    /// An `i64` array; [`cast`](Self::cast) gives the other integer types and `bool`.
    pub fn from_ints(shape: impl Into<Vec<usize>>, values: Vec<i64>) -> Result<Self, ArrayError> {
        let ty = Type::new(DType::I64, shape);
        check_length(&ty.shape, values.len(), 1, "elements")?;
        Ok(Self::from_data(ty, values))
    }

    pub fn scalar(dtype: DType, value: Scalar) -> Self {
        Self::from_scalars(Type::new(dtype, []), [value.cast(dtype)])
    }

    /// Decodes little-endian elements, as tensor files hold them.
    pub fn from_le_bytes(ty: Type, bytes: &[u8]) -> Result<Self, ArrayError> {
        fn decode<const N: usize, T>(bytes: &[u8], element: impl Fn([u8; N]) -> T) -> Vec<T> {
            bytes.as_chunks().0.iter().map(|&chunk| element(chunk)).collect()
        }
        check_length(&ty.shape, bytes.len(), ty.dtype.size(), "bytes")?;
        let wrap = |value| ty.dtype.wrap(value);
        let data: Data = match ty.dtype {
            DType::F16 => decode(bytes, |b| f16::from_le_bytes(b).to_f32()).into(),
            DType::BF16 => decode(bytes, |b| bf16::from_le_bytes(b).to_f32()).into(),
            DType::F32 => decode(bytes, f32::from_le_bytes).into(),
            DType::F64 => decode(bytes, |b| f64::from_le_bytes(b) as f32).into(),
            DType::Bool | DType::U8 | DType::I8 => decode(bytes, |[b]| wrap(b.into())).into(),
            DType::U16 | DType::I16 => decode(bytes, |b| wrap(u16::from_le_bytes(b).into())).into(),
            DType::U32 | DType::I32 => decode(bytes, |b| wrap(u32::from_le_bytes(b).into())).into(),
            DType::U64 | DType::I64 => decode(bytes, i64::from_le_bytes).into(),
        };
        let array = Self { ty, data };
        match array.as_ints().filter(|_| array.dtype() == DType::U64).and_then(|ints| ints.iter().find(|&&v| v < 0)) {
            Some(&value) => Err(ArrayError::Range { value: (value as u64).into(), holder: "63 bits".into() }),
            None => Ok(array),
        }
    }

    pub fn to_le_bytes(&self) -> Vec<u8> {
        match (&self.data, self.dtype()) {
            (Data::Float(values), DType::F16) => values.iter().flat_map(|&v| f16::from_f32(v).to_le_bytes()).collect(),
            (Data::Float(values), DType::BF16) => {
                values.iter().flat_map(|&v| bf16::from_f32(v).to_le_bytes()).collect()
            }
            (Data::Float(values), DType::F64) => values.iter().flat_map(|&v| f64::from(v).to_le_bytes()).collect(),
            (Data::Float(values), _) => values.iter().flat_map(|v| v.to_le_bytes()).collect(),
            (Data::Int(values), dtype) => {
                values.iter().flat_map(|v| v.to_le_bytes().into_iter().take(dtype.size())).collect()
            }
        }
    }

    pub fn ty(&self) -> &Type {
        &self.ty
    }

    pub fn dtype(&self) -> DType {
        self.ty.dtype
    }

    pub fn shape(&self) -> &[usize] {
        &self.ty.shape
    }

    /// The elements, if they are of any float type.
    pub fn as_floats(&self) -> Option<&[f32]> {
        match &self.data {
            Data::Float(values) => Some(values),
            Data::Int(_) => None,
        }
    }

    /// The elements, if they are of any integer type or `bool`.
    pub fn as_ints(&self) -> Option<&[i64]> {
        match &self.data {
            Data::Float(_) => None,
            Data::Int(values) => Some(values),
        }
    }

    pub fn scalars(&self) -> impl ExactSizeIterator<Item = Scalar> + '_ {
        (0..self.ty.elements()).map(|index| self.get(index))
    }

    pub fn cast(&self, dtype: DType) -> Self {
        let ty = Type::new(dtype, self.shape());
        let is_exact = dtype == self.dtype() || self.dtype().is_float() && matches!(dtype, DType::F32 | DType::F64);
        if is_exact {
            Self { ty, data: self.data.clone() }
        } else {
            Self::from_scalars(ty, self.scalars().map(|v| v.cast(dtype)))
        }
    }

    pub fn reshape(&self, shape: impl Into<Vec<usize>>) -> Result<Self, ArrayError> {
        let ty = Type::new(self.dtype(), shape);
        check_length(&ty.shape, self.ty.elements(), 1, "elements")?;
        Ok(Self { ty, data: self.data.clone() })
    }

    /// The elements at one position of the first axis, which stays with a size of 1.
    pub fn row(&self, position: usize) -> Option<Self> {
        self.rows(position..position + 1)
    }

    /// A range of the first axis.
    pub fn rows(&self, range: std::ops::Range<usize>) -> Option<Self> {
        let rows = self.shape().first().filter(|&&rows| range.start <= range.end && range.end <= rows)?;
        let (length, ty) = (
            self.ty.elements() / rows.max(&1),
            Type::new(self.dtype(), crate::shape::with(self.shape(), 0, range.len())),
        );
        Some(match &self.data {
            Data::Float(values) => Self::from_data(ty, values[range.start * length..range.end * length].to_vec()),
            Data::Int(values) => Self::from_data(ty, values[range.start * length..range.end * length].to_vec()),
        })
    }

    /// Unchecked: `data` must have the elements of `ty`.
    pub fn from_data(ty: Type, data: impl Into<Data>) -> Self {
        Self { ty, data: data.into() }
    }

    pub fn from_scalars(ty: Type, values: impl IntoIterator<Item = Scalar>) -> Self {
        let values = values.into_iter();
        let data: Data = if ty.dtype.is_float() {
            values.map(|value| value.to_f64() as f32).collect::<Vec<_>>().into()
        } else {
            let int = |value| match value {
                Scalar::Int(value) => value,
                Scalar::Float(value) => value as i64,
            };
            values.map(int).collect::<Vec<_>>().into()
        };
        Self { ty, data }
    }

    pub fn data(&self) -> &Data {
        &self.data
    }

    pub fn get(&self, index: usize) -> Scalar {
        match &self.data {
            Data::Float(values) => Scalar::Float(values[index]),
            Data::Int(values) => Scalar::Int(values[index]),
        }
    }

    /// The value of every element, if all are the same.
    pub fn uniform(&self) -> Option<Scalar> {
        let mut values = self.scalars();
        values.next().filter(|&first| values.all(|value| value == first))
    }
}

fn check_length(shape: &[usize], found: usize, per_element: usize, unit: &'static str) -> Result<(), ArrayError> {
    let expected = per_element * checked_elements(shape)?;
    if found == expected { Ok(()) } else { Err(ArrayError::Length { shape: shape.to_vec(), expected, found, unit }) }
}

/// Arrays are equal when their types and all their bits are.
impl PartialEq for Array {
    fn eq(&self, other: &Self) -> bool {
        self.ty == other.ty && self.scalars().eq(other.scalars())
    }
}

impl Eq for Array {}

impl Hash for Array {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.ty.hash(state);
        self.scalars().take(16).for_each(|value| value.hash(state));
    }
}
