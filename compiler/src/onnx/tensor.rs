//! The elements of ONNX tensors, wherever a file keeps them.

use std::fs::File;
use std::path::{Component, Path};

use memmap2::{Mmap, MmapOptions};

use super::proto;
use crate::shape::checked_elements;
use crate::{Array, ArrayError, DType, Type};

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

/// `folder` is the model's, where its external data lies.
pub(super) fn decode(tensor: &proto::Tensor, folder: &Path) -> Result<Array, String> {
    let shape: Result<Vec<usize>, _> = tensor.dims.iter().map(|&size| size.try_into()).collect();
    let ty = Type::new(dtype(tensor.element.into())?, shape.map_err(|_| "a size is negative")?);
    let array = if tensor.location == 1 {
        let elements = checked_elements(&ty.shape).ok_or_else(|| ArrayError::TooLarge(ty.shape.clone()).to_string())?;
        let bytes = external(tensor, (elements * ty.dtype.size()) as u64, folder)?;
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

fn external(tensor: &proto::Tensor, length: u64, folder: &Path) -> Result<Mmap, String> {
    let entry = |key| tensor.external.iter().find(|entry| entry.key == key).map(|entry| entry.value.as_str());
    let number = |key| entry(key).map(str::parse::<u64>).transpose().map_err(|_| format!("its {key} is no number"));
    let location = Path::new(entry("location").ok_or("its external data has no location")?);
    if !location.components().all(|part| matches!(part, Component::Normal(_) | Component::CurDir)) {
        return Err(format!("its data is in `{}`, but must be inside the model's folder", location.display()));
    }
    if let Some(stated) = number("length")?.filter(|&stated| stated != length) {
        return Err(format!("its shape needs {length} bytes, but its external data has {stated}"));
    }
    let (path, offset) = (folder.join(location), number("offset")?.unwrap_or(0));
    let mapped = File::open(&path).and_then(|file| {
        let is_whole = file.metadata()?.len() >= offset.saturating_add(length);
        // SAFETY: the mapping is only read, lies within the file, and ends as soon as its elements are decoded.
        #[allow(unsafe_code)]
        is_whole.then(|| unsafe { MmapOptions::new().offset(offset).len(length as usize).map(&file) }).transpose()
    });
    match mapped {
        Ok(Some(bytes)) => Ok(bytes),
        Ok(None) => Err(format!("its data file `{}` is cut short; copy it again", path.display())),
        Err(error) => Err(format!("cannot read its data file `{}`: {error}; keep it beside the model", path.display())),
    }
}
