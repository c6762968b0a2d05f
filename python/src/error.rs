//! Tenure's errors as the exceptions of `tenure.errors`, with their remedies in Python's words.

use pyo3::import_exception;
use pyo3::prelude::*;
use tenure::onnx::ImportError;
use tenure::{Cause, CompileError, Error, Explain, Failure, PlainWords, Setting, Words};

import_exception!(tenure.errors, BudgetError);
import_exception!(tenure.errors, DeviceError);
import_exception!(tenure.errors, DeviceLostError);
import_exception!(tenure.errors, FileError);
import_exception!(tenure.errors, InputError);
import_exception!(tenure.errors, MissingFeatureError);
import_exception!(tenure.errors, NoAdapterError);
import_exception!(tenure.errors, OutOfMemoryError);
import_exception!(tenure.errors, TraceError);

/// The library's settings, as the arguments that set them.
pub struct Arguments;

impl Words for Arguments {
    fn name(&self, setting: &Setting) -> String {
        match setting {
            Setting::Curve => "tenure.plan(..., curve=True)".into(),
            Setting::Describe => "`tenure devices --describe`".into(),
            Setting::Shape => "an example".into(),
            Setting::Tune => "tune=True".into(),
            _ => PlainWords.name(setting),
        }
    }

    fn with_value(&self, setting: &Setting, value: &str) -> String {
        match setting {
            Setting::Dim(name) => match value.split_once("..") {
                Some((least, greatest)) => format!("dims={{{name:?}: ({least}, {greatest})}}"),
                None => format!("dims={{{name:?}: {value}}}"),
            },
            Setting::Budget | Setting::Device | Setting::Output | Setting::Precision | Setting::Target => {
                format!("{}={value:?}", self.name(setting))
            }
            _ => PlainWords.with_value(setting, value),
        }
    }
}

pub fn message(error: &impl Explain) -> String {
    error.diagnosis().worded(&Arguments)
}

/// The exception whose class suits the cause.
pub fn raised(error: impl Into<Failure>) -> PyErr {
    let failure = error.into();
    let class: fn(String) -> PyErr = match failure.cause() {
        Cause::Compile(CompileError::OverBudget(over)) => {
            return BudgetError::new_err((message(&failure), over.smallest.total_bytes().0));
        }
        Cause::Compile(CompileError::NoRoom { .. } | CompileError::TooLarge { .. }) => BudgetError::new_err,
        Cause::Run(Error::NoAdapter | Error::UnknownAdapter { .. }) => NoAdapterError::new_err,
        Cause::Run(Error::MissingFeature { .. }) => MissingFeatureError::new_err,
        Cause::Run(Error::OutOfMemory { .. } | Error::OutOfHostMemory(_)) => OutOfMemoryError::new_err,
        Cause::Run(Error::DeviceLost(_)) => DeviceLostError::new_err,
        Cause::Run(Error::Input(_) | Error::Weights(_) | Error::Value(_) | Error::Overflow { .. })
        | Cause::Import(ImportError::Input(_))
        | Cause::Array(_)
        | Cause::Input(_)
        | Cause::Settings => InputError::new_err,
        Cause::Run(_) | Cause::WrongResult => DeviceError::new_err,
        Cause::Import(ImportError::File { .. })
        | Cause::Artifact(_)
        | Cause::File(_)
        | Cause::Io(_)
        | Cause::Target(_) => FileError::new_err,
        _ => TraceError::new_err,
    };
    class(message(&failure))
}
