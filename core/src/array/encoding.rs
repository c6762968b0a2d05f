//! How a tensor's elements lie in the 32-bit words of a device. Nothing else knows.

use std::borrow::Cow;

use half::slice::{HalfBitsSliceExt, HalfFloatSliceExt};
use half::{bf16, f16};

use super::{Array, ArrayError, DType, Data, Type, check_length};
use crate::Bytes;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Encoding {
    /// One `f32` in each word.
    F32,
    /// One `i32` in each word, for every integer type and `bool`.
    I32,
    /// Two halves in each word. Kernels unpack them to `f32`, so no device feature is needed.
    F16,
    /// The upper halves of two `f32`s in each word. This and the rest are for weights, which no kernel writes.
    BF16,
    /// Four signed bytes in each word.
    I8,
    /// Eight signed numbers of four bits in each word.
    I4,
}

/// How a kernel binds a tensor, reads it and writes it. The functions are those of `scalar.wgsl`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Access {
    /// The WGSL type of the bound array's entries.
    pub entry: &'static str,
    /// What turns an entry into its value, if anything must.
    pub load: Option<&'static str>,
    /// The reverse.
    pub store: Option<&'static str>,
    /// Where one entry holds several elements or vectors: how many. `load` then takes the position too.
    pub packed: Option<usize>,
}

impl Access {
    const fn direct(entry: &'static str) -> Self {
        Self { entry, load: None, store: None, packed: None }
    }

    const fn read_only(entry: &'static str, load: &'static str, packed: Option<usize>) -> Self {
        Self { entry, load: Some(load), store: None, packed }
    }

    const fn through(entry: &'static str, load: &'static str, store: &'static str) -> Self {
        Self { entry, load: Some(load), store: Some(store), packed: None }
    }
}

impl Encoding {
    /// One word for each element. Inputs and outputs always have it, and all state but caches.
    pub fn plain(dtype: DType) -> Self {
        if dtype.is_float() { Self::F32 } else { Self::I32 }
    }

    pub fn is_plain(self) -> bool {
        self.elements_per_word() == 1
    }

    pub fn can_hold(self, dtype: DType) -> bool {
        matches!(self, Self::I32 | Self::I8 | Self::I4) != dtype.is_float()
    }

    /// The greatest finite size that it holds, if a computed value can be above it.
    pub fn largest(self) -> Option<f32> {
        match self {
            Self::F32 | Self::I32 | Self::BF16 | Self::I8 | Self::I4 => None,
            Self::F16 => Some(f16::MAX.to_f32()),
        }
    }

    /// The whole words that hold this many elements.
    pub fn bytes(self, elements: usize) -> Bytes {
        Bytes(4 * elements.div_ceil(self.elements_per_word()) as u64)
    }

    /// For one element at a time. A tensor that is not [plain](Self::is_plain) cannot be written so.
    pub fn scalar_access(self) -> Access {
        match self {
            Self::F32 => Access::direct("f32"),
            Self::I32 => Access::direct("i32"),
            Self::F16 => Access::read_only("u32", "from_half", Some(2)),
            Self::BF16 => Access::read_only("u32", "from_upper_half", Some(2)),
            Self::I8 => Access::read_only("u32", "from_byte", Some(4)),
            Self::I4 => Access::read_only("u32", "from_nibble", Some(8)),
        }
    }

    /// For four aligned neighbours at a time.
    pub fn vector_access(self, has_wide_loads: bool) -> Access {
        match self {
            Self::F32 if has_wide_loads => Access::through("vec2<u64>", "from_wide", "to_wide"),
            Self::F32 => Access::direct("vec4<f32>"),
            Self::I32 => Access::direct("vec4<i32>"),
            Self::F16 => Access::through("vec2<u32>", "from_halves", "to_halves"),
            Self::BF16 => Access::read_only("vec2<u32>", "from_upper_halves", None),
            Self::I8 => Access::read_only("i32", "from_bytes", None),
            Self::I4 => Access::read_only("i32", "from_nibbles", Some(2)),
        }
    }

    /// The array's words. A value that does not fit is an error, never wrapped or made infinite.
    pub fn encode(self, array: &Array) -> Result<Cow<'_, [u32]>, ArrayError> {
        match (array.data(), self) {
            (Data::Int(values), Self::I8 | Self::I4) => Ok(self.packed(values, |&code| code as u32).into()),
            (Data::Float(values), Self::BF16) => {
                Ok(self.packed(values, |&it| bf16::from_f32(it).to_bits().into()).into())
            }
            (Data::Int(values), _) => values.iter().map(|&value| device_int(value).map(|word| word as u32)).collect(),
            (Data::Float(values), Self::F16) => packed_halves(values).map(Cow::Owned),
            (Data::Float(values), _) => Ok(bytemuck::cast_slice(values).into()),
        }
    }

    /// The array that these words hold, in an encoding that kernels write.
    pub fn decode(self, ty: Type, mut words: Vec<u32>) -> Result<Array, ArrayError> {
        if self == Self::F16 {
            let halves = bytemuck::cast_slice::<u32, u16>(&words).iter().take(ty.elements());
            words = halves.map(|&bits| f16::from_bits(bits).to_f32().to_bits()).collect();
        }
        Self::decode_plain(ty, words)
    }

    /// The array that these words hold in the [plain](Self::plain) encoding.
    pub fn decode_plain(ty: Type, words: Vec<u32>) -> Result<Array, ArrayError> {
        check_length(&ty.shape, words.len(), 1, "elements")?;
        if ty.dtype.is_float() {
            let mut values: Vec<f32> = bytemuck::cast_vec(words);
            if ty.dtype.size() < size_of::<f32>() {
                values.iter_mut().for_each(|value| *value = ty.dtype.round(*value));
            }
            Ok(Array::from_data(ty, values))
        } else {
            Ok(Array::from_data(ty, Vec::from_iter(words.into_iter().map(|word| i64::from(word as i32)))))
        }
    }

    /// Of each element.
    pub fn bits(self) -> u32 {
        match self {
            Self::F32 | Self::I32 => 32,
            Self::F16 | Self::BF16 => 16,
            Self::I8 => 8,
            Self::I4 => 4,
        }
    }

    /// Whether its words are just the little-endian bytes of such elements.
    pub fn stores_bytes_of(self, dtype: DType) -> bool {
        matches!((self, dtype), (Self::F32, DType::F32) | (Self::F16, DType::F16) | (Self::BF16, DType::BF16))
    }

    pub fn elements_per_word(self) -> usize {
        (u32::BITS / self.bits()) as usize
    }

    /// The first element takes the lowest bits.
    fn packed<T>(self, values: &[T], bits_of: impl Fn(&T) -> u32) -> Vec<u32> {
        let (bits, mask) = (self.bits(), u32::MAX >> (u32::BITS - self.bits()));
        let word = |values: &[T]| values.iter().rfold(0, |word, value| word << bits | bits_of(value) & mask);
        values.chunks(self.elements_per_word()).map(word).collect()
    }
}

pub fn device_int(value: i64) -> Result<i32, ArrayError> {
    i32::try_from(value)
        .map_err(|_| ArrayError::Range { value: value.into(), holder: "the device's 32-bit integers".into() })
}

fn packed_halves(values: &[f32]) -> Result<Vec<u32>, ArrayError> {
    if let Some(&value) = values.iter().find(|value| value.is_finite() && value.abs() > f16::MAX.to_f32()) {
        return Err(ArrayError::Range { value: value as i128, holder: "f16".into() });
    }
    let mut words = vec![0; values.len().div_ceil(2)];
    let halves = bytemuck::cast_slice_mut::<u32, u16>(&mut words)[..values.len()].reinterpret_cast_mut::<f16>();
    halves.convert_from_f32_slice(values);
    Ok(words)
}
