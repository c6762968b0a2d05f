//! Tenure's errors as the exceptions of `tenure.errors`.

use std::fmt::Display;

use pyo3::prelude::*;
use pyo3::{PyTypeInfo, import_exception};
use tenure::{CompileError, TuneError};

import_exception!(tenure.errors, BudgetError);
import_exception!(tenure.errors, DeviceError);
import_exception!(tenure.errors, DeviceLostError);
import_exception!(tenure.errors, FileError);
import_exception!(tenure.errors, InputError);
import_exception!(tenure.errors, MissingFeatureError);
import_exception!(tenure.errors, NoAdapterError);
import_exception!(tenure.errors, OutOfMemoryError);
import_exception!(tenure.errors, TraceError);

pub trait Raise<T> {
    fn or_raise<E: PyTypeInfo>(self) -> PyResult<T>;
}

impl<T, F: Display> Raise<T> for Result<T, F> {
    fn or_raise<E: PyTypeInfo>(self) -> PyResult<T> {
        self.map_err(|error| PyErr::new::<E, _>(error.to_string()))
    }
}

pub fn of_run(error: tenure::Error) -> PyErr {
    use tenure::Error::*;
    let raise: fn(String) -> PyErr = match error {
        NoAdapter | UnknownAdapter { .. } => NoAdapterError::new_err,
        MissingFeature { .. } => MissingFeatureError::new_err,
        OutOfMemory { .. } | OutOfHostMemory(_) => OutOfMemoryError::new_err,
        DeviceLost(_) => DeviceLostError::new_err,
        Input(_) | Weights(_) | Value(_) => InputError::new_err,
        _ => DeviceError::new_err,
    };
    raise(error.to_string())
}

pub fn of_compile(error: CompileError) -> PyErr {
    match error {
        CompileError::OverBudget(over) => BudgetError::new_err((over.to_string(), over.smallest.total_bytes().0)),
        CompileError::NoRoom { .. } | CompileError::TooLarge { .. } => BudgetError::new_err(error.to_string()),
        _ => TraceError::new_err(error.to_string()),
    }
}

pub fn of_tune(error: TuneError) -> PyErr {
    match error {
        TuneError::Compile(error) => of_compile(error),
        TuneError::Run(error) => of_run(error),
        TuneError::Cache(error) => FileError::new_err(error.to_string()),
        _ => DeviceError::new_err(error.to_string()),
    }
}
