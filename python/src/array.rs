//! Arrays cross as a pair: the elements as `float32` or `int64`, and the name of their own type.

use std::sync::Arc;

use numpy::ndarray::{ArrayD, ArrayViewD};
use numpy::{IntoPyArray, PyArrayMethods, PyReadonlyArrayDyn, PyUntypedArrayMethods, ToPyArray};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use tenure::{Array, DType, Data};

use crate::error::raised;

#[derive(FromPyObject)]
pub enum Elements<'py> {
    Floats(PyReadonlyArrayDyn<'py, f32>),
    Ints(PyReadonlyArrayDyn<'py, i64>),
}

pub type Given<'py> = (Elements<'py>, String);
pub type Returned<'py> = (Bound<'py, PyAny>, String);

pub fn dtype(name: &str) -> PyResult<DType> {
    use DType::*;
    let mut all = [F32, I64, Bool, U8, I8, U16, I16, U32, I32, U64, F16, BF16, F64].into_iter();
    all.find(|dtype| dtype.to_string() == name).ok_or_else(|| PyValueError::new_err(format!("no type `{name}`")))
}

/// The elements must be in row-major order.
pub fn from_python((elements, name): Given<'_>) -> PyResult<Array> {
    let array = match elements {
        Elements::Floats(values) => Array::new(values.shape(), values.to_vec()?),
        Elements::Ints(values) => Array::from_ints(values.shape(), values.to_vec()?),
    };
    Ok(array.map_err(raised)?.cast(dtype(&name)?))
}

pub fn all_from_python(named: Vec<(String, Given<'_>)>) -> PyResult<Vec<(String, Array)>> {
    named.into_iter().map(|(name, given)| Ok((name, from_python(given)?))).collect()
}

/// The NumPy array owns its elements, and nothing else.
pub fn to_python<'py>(py: Python<'py>, array: &Array) -> Returned<'py> {
    fn copied<'py, T: numpy::Element>(py: Python<'py>, shape: &[usize], values: &[T]) -> Bound<'py, PyAny> {
        ArrayViewD::from_shape(shape, values)
            .expect("an array has as many elements as its shape")
            .to_pyarray(py)
            .into_any()
    }
    let elements = match array.as_floats() {
        Some(values) => copied(py, array.shape(), values),
        None => copied(py, array.shape(), array.as_ints().unwrap_or_default()),
    };
    (elements, array.dtype().to_string())
}

/// As [`to_python`], with no copy of floats that nothing else holds. NumPy cannot resize such an array.
pub fn into_python(py: Python<'_>, array: Array) -> Returned<'_> {
    let Data::Float(values) = array.data().clone() else { return to_python(py, &array) };
    let ty = array.ty().clone();
    drop(array);
    let owned = ArrayD::from_shape_vec(ty.shape, Arc::unwrap_or_clone(values));
    (owned.expect("an array has as many elements as its shape").into_pyarray(py).into_any(), ty.dtype.to_string())
}

/// Whether `from_python` would give this array, bit for bit.
pub fn is_same((elements, name): &Given<'_>, array: &Array) -> bool {
    fn are_equal<T: numpy::Element + bytemuck::Pod>(given: &PyReadonlyArrayDyn<'_, T>, own: Option<&[T]>) -> bool {
        given
            .as_slice()
            .ok()
            .zip(own)
            .is_some_and(|(a, b)| bytemuck::cast_slice::<T, u8>(a) == bytemuck::cast_slice::<T, u8>(b))
    }
    *name == array.dtype().to_string()
        && match elements {
            Elements::Floats(values) => values.shape() == array.shape() && are_equal(values, array.as_floats()),
            Elements::Ints(values) => values.shape() == array.shape() && are_equal(values, array.as_ints()),
        }
}
