//! Weights that stay in Python's memory, and are read from there.

use numpy::{PyReadonlyArray1, PyUntypedArrayMethods};
use pyo3::prelude::*;
use tenure::{Loan, SharedBytes, Type, Value};

use crate::array::{self, Given};

#[derive(FromPyObject)]
pub enum Offered<'py> {
    Copied(Given<'py>),
    /// The bytes, the name of their type, and the shape.
    Lent(PyReadonlyArray1<'py, u8>, String, Vec<usize>),
}

impl Offered<'_> {
    pub fn into_value(self) -> PyResult<Value> {
        match self {
            Self::Copied(given) => array::from_python(given).map(Value::Own),
            Self::Lent(bytes, dtype, shape) => {
                let (address, length) = (bytes.as_slice()?.as_ptr() as usize, bytes.len());
                let held = Held { _owner: bytes.as_any().clone().unbind(), address, length };
                Ok(Value::Lent(Loan::new(Type::new(array::dtype(&dtype)?, shape), SharedBytes::all_of(held))))
            }
        }
    }
}

struct Held {
    _owner: Py<PyAny>,
    address: usize,
    length: usize,
}

impl AsRef<[u8]> for Held {
    fn as_ref(&self) -> &[u8] {
        // SAFETY: the array keeps the memory alive. Whatever could move it is a look at the tensor, after which the
        // mirror lends it anew before anything is read.
        #[allow(unsafe_code)]
        unsafe {
            std::slice::from_raw_parts(self.address as *const u8, self.length)
        }
    }
}
