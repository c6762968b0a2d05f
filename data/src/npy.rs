//! NumPy's `.npy` files, in either byte order and either axis order.

use std::path::Path;

use npyz::{Endianness, NpyHeader, Order, WriterBuilder};
use tenure_core::foreign::explain;
use tenure_core::movement::permute;
use tenure_core::{Array, ArrayError, DType, Type};

use crate::file::read_with;
use crate::{FileError, write_atomically};

const CODES: [(DType, &str); 12] = [
    (DType::Bool, "b1"),
    (DType::U8, "u1"),
    (DType::I8, "i1"),
    (DType::U16, "u2"),
    (DType::I16, "i2"),
    (DType::U32, "u4"),
    (DType::I32, "i4"),
    (DType::U64, "u8"),
    (DType::I64, "i8"),
    (DType::F16, "f2"),
    (DType::F32, "f4"),
    (DType::F64, "f8"),
];

pub fn read(path: impl AsRef<Path>) -> Result<Array, FileError> {
    read_with(path.as_ref(), parse)
}

fn parse(bytes: Vec<u8>) -> Result<Array, String> {
    NpyArray::parse(bytes)?.decode()
}

/// A file's elements, little-endian and in the file's own axis order.
pub(crate) struct NpyArray {
    pub ty: Type,
    pub is_column_major: bool,
    pub bytes: Vec<u8>,
}

impl NpyArray {
    pub fn decode(mut self) -> Result<Array, String> {
        if self.is_column_major {
            self.ty.shape.reverse();
        }
        let reversed = Vec::from_iter((0..self.ty.shape.len()).rev());
        let array = Array::from_le_bytes(self.ty, &self.bytes).map_err(|error| match error {
            ArrayError::Length { expected, found, .. } if found < expected => {
                format!("it is cut short ({error}); copy it again")
            }
            _ => error.to_string(),
        })?;
        Ok(if self.is_column_major { permute(&array, &reversed) } else { array })
    }

    pub fn parse(mut bytes: Vec<u8>) -> Result<Self, String> {
        let mut rest = &bytes[..];
        let header = has_shallow_header(&bytes).then(|| NpyHeader::from_reader(&mut rest).ok()).flatten();
        let header = header.ok_or_else(|| explain(&bytes, ".npy file", "write a plain array with numpy.save"))?;
        let start = bytes.len() - rest.len();
        let unsupported =
            || format!("it holds {}; save a plain array of floats, integers or bools", header.dtype().descr());
        let npyz::DType::Plain(code) = header.dtype() else { return Err(unsupported()) };
        let &(dtype, _) = CODES.iter().find(|(_, known)| code.to_string()[1..] == **known).ok_or_else(unsupported)?;
        if code.endianness() == Endianness::Big {
            bytes[start..].chunks_mut(dtype.size()).for_each(<[u8]>::reverse);
        }
        bytes.drain(..start);
        let ty = Type::new(dtype, Vec::from_iter(header.shape().iter().map(|&size| size as usize)));
        Ok(Self { ty, is_column_major: header.order() == Order::Fortran, bytes })
    }
}

/// The header's parser takes time that grows exponentially with its brackets, and trusts its stated length.
fn has_shallow_header(bytes: &[u8]) -> bool {
    let header = match bytes.get(6..).unwrap_or_default() {
        [1, _, a, b, rest @ ..] => rest.get(..u16::from_le_bytes([*a, *b]).into()),
        [_, _, a, b, 0, 0, rest @ ..] => rest.get(..u16::from_le_bytes([*a, *b]).into()),
        _ => None,
    };
    header.is_some_and(|text| text.iter().filter(|byte| b"([{".contains(byte)).count() <= 6)
}

/// NumPy has no `bf16`, so such an array is written as `f32`.
pub fn write(path: impl AsRef<Path>, array: &Array) -> Result<(), FileError> {
    let (dtype, code) = CODES.into_iter().find(|&(dtype, _)| dtype == array.dtype()).unwrap_or((DType::F32, "f4"));
    let code = format!("{}{code}", if dtype.size() == 1 { '|' } else { '<' });
    let shape: Vec<u64> = array.shape().iter().map(|&size| size as u64).collect();
    write_atomically(path.as_ref(), |file| {
        file.write_all(&header(npyz::DType::Plain(code.parse().map_err(std::io::Error::other)?), &shape)?)?;
        file.write_all(&array.cast(dtype).to_le_bytes())
    })
}

/// Whether [`write`] made the file that starts so. NumPy spells and pads its headers differently.
pub fn is_own(start: &[u8]) -> bool {
    let rewritten = |stored: npyz::NpyHeader| header(stored.dtype(), stored.shape());
    has_shallow_header(start)
        && npyz::NpyHeader::from_reader(start).and_then(rewritten).is_ok_and(|it| start.starts_with(&it))
}

fn header(descriptor: npyz::DType, shape: &[u64]) -> std::io::Result<Vec<u8>> {
    npyz::WriteOptions::new_header_only().dtype(descriptor).shape(shape).writer(Vec::new()).write_header_only()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn file(descriptor: &str, fortran: &str, shape: &str, elements: &[u8]) -> Vec<u8> {
        let header = format!("{{'descr': '{descriptor}', 'fortran_order': {fortran}, 'shape': {shape}, }}\n");
        [b"\x93NUMPY\x01\x00", &(header.len() as u16).to_le_bytes()[..], header.as_bytes(), elements].concat()
    }

    #[test]
    fn big_endian_column_major_files_hold_the_same_array() {
        let elements: Vec<u8> = [1.0f64, 4.0, 2.0, 5.0, 3.0, 6.0].iter().flat_map(|x| x.to_be_bytes()).collect();
        let array = parse(file(">f8", "True", "(2, 3)", &elements)).unwrap();
        assert_eq!(array, Array::new([2, 3], vec![1.0, 2.0, 3.0, 4.0, 5.0, 6.0]).unwrap().cast(DType::F64));
    }

    #[test]
    fn every_type_survives_a_round_trip() {
        let folder = tempfile::tempdir().unwrap();
        for (dtype, _) in CODES {
            for shape in [vec![], vec![0, 2], vec![3, 1]] {
                let array =
                    Array::from_ints(&*shape, (1..).take(shape.iter().product()).collect()).unwrap().cast(dtype);
                write(folder.path().join("x.npy"), &array).unwrap();
                assert_eq!(read(folder.path().join("x.npy")).unwrap(), array);
            }
        }
    }

    #[test]
    fn cut_foreign_and_pickled_files_are_refused() {
        assert!(parse(file("<f4", "False", "(3,)", &[0; 8])).unwrap_err().contains("needs 12 bytes, but there are 8"));
        assert!(parse(b"PK\x03\x04".to_vec()).unwrap_err().contains("numpy.save"));
        assert!(parse(file("|O", "False", "(1,)", &[0; 8])).unwrap_err().contains("plain array"));
        assert!(parse(file("<f4", "False", &"[".repeat(99), &[])).unwrap_err().contains("numpy.save"));
        assert!(parse(b"\x93NUMPY\x02\x00\xff\xff\xff\xff{".to_vec()).unwrap_err().contains("cut short"));
        assert!(parse(file("<f4", "False", "(99999999999, 99999999999)", &[])).is_err());
    }
}
