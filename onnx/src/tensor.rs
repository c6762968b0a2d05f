//! The elements of ONNX tensors, wherever a file keeps them.

use tenure_core::shape::checked_elements;
use tenure_core::{Array, DType, Type};

use super::external::Folders;
use super::proto;

pub(super) fn dtype(code: i64) -> Result<DType, String> {
    Ok(match code {
        1 => DType::F32,
        2 => DType::U8,
        3 => DType::I8,
        4 => DType::U16,
        5 => DType::I16,
        6 => DType::I32,
        7 => DType::I64,
        9 => DType::Bool,
        10 => DType::F16,
        11 => DType::F64,
        12 => DType::U32,
        13 => DType::U64,
        16 => DType::BF16,
        8 => return Err("strings are not supported; tokenise before the model".into()),
        _ => return Err(format!("ONNX's element type {code} is not supported; use a float, integer or bool type")),
    })
}

pub(super) fn decode(tensor: &proto::Tensor, folders: &Folders) -> Result<Array, String> {
    let shape: Result<Vec<usize>, _> = tensor.dims.iter().map(|&size| size.try_into()).collect();
    let ty = Type::new(dtype(tensor.element.into())?, shape.map_err(|_| "a size is negative")?);
    let array = if tensor.location == 1 {
        let elements = checked_elements(&ty.shape).map_err(|error| error.to_string())?;
        let bytes = folders.map(tensor, elements as u64 * ty.dtype.size() as u64)?;
        Array::from_le_bytes(ty, &bytes)
    } else if tensor.raw.is_empty() {
        let bytes = listed(tensor, ty.dtype);
        Array::from_le_bytes(ty, &bytes)
    } else {
        Array::from_le_bytes(ty, &tensor.raw)
    };
    array.map_err(|error| error.to_string())
}

/// The bytes of elements that are kept as a list of numbers, which may be of a wider type.
fn listed(tensor: &proto::Tensor, dtype: DType) -> Vec<u8> {
    let narrowed = |value: u64| value.to_le_bytes().into_iter().take(dtype.size());
    match dtype {
        DType::F32 => tensor.floats.iter().flat_map(|value| value.to_le_bytes()).collect(),
        DType::F64 => tensor.doubles.iter().flat_map(|value| value.to_le_bytes()).collect(),
        DType::I64 => tensor.int64s.iter().flat_map(|value| value.to_le_bytes()).collect(),
        DType::U32 | DType::U64 => tensor.uint64s.iter().copied().flat_map(narrowed).collect(),
        _ => tensor.int32s.iter().flat_map(|&value| narrowed(value as u64)).collect(),
    }
}
