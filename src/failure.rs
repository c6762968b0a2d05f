//! The error of a session or a job: a typed cause, and what to try.

use std::fmt;

use tenure_core::{Diagnosis, Explain, Remedy};

use crate::data::FileError;
use crate::interp::InterpretError;
use crate::ir::UnknownLayer;
use crate::onnx::ImportError;
use crate::{
    ArrayError, ArtifactError, CompileError, InputError, RowsInteract, TargetFileError, TraceError, WeightError,
};

pub(crate) type Result<T, E = Failure> = std::result::Result<T, E>;

#[derive(Debug, thiserror::Error)]
#[error("{diagnosis}")]
pub struct Failure {
    cause: Box<Cause>,
    diagnosis: Diagnosis,
}

#[derive(Debug)]
#[non_exhaustive]
pub enum Cause {
    /// The settings make no sense together.
    Settings,
    /// The model, its weights or the data do not suit the job.
    Unsuitable,
    /// A file is in the way of a result, or another job is writing there.
    Occupied,
    /// A result is not what it must be: a loss that is not finite, or an output that differs from the expected one.
    WrongResult,
    Interrupted,
    Array(ArrayError),
    Artifact(ArtifactError),
    Compile(CompileError),
    #[cfg(feature = "jobs")]
    Download(crate::data::hub::HubError),
    File(FileError),
    Import(ImportError),
    Input(InputError),
    Io(std::io::Error),
    Json(serde_json::Error),
    Layer(UnknownLayer),
    Rows(RowsInteract),
    /// Of the device, or of a run on it.
    Run(crate::Error),
    Target(TargetFileError),
    #[cfg(feature = "jobs")]
    Text(crate::data::text::TextError),
    Trace(TraceError),
    Weights(InterpretError),
}

impl Failure {
    pub fn new(cause: Cause, diagnosis: impl Into<Diagnosis>) -> Self {
        Self { cause: cause.into(), diagnosis: diagnosis.into() }
    }

    pub fn settings(problem: impl Into<Diagnosis>) -> Self {
        Self::new(Cause::Settings, problem)
    }

    pub fn unsuitable(problem: impl Into<Diagnosis>) -> Self {
        Self::new(Cause::Unsuitable, problem)
    }

    pub fn cause(&self) -> &Cause {
        &self.cause
    }

    pub fn trying(self, remedies: impl IntoIterator<Item = Remedy>) -> Self {
        Self { diagnosis: self.diagnosis.trying(remedies), ..self }
    }

    /// With `place` before the problem.
    pub fn within(self, place: impl fmt::Display) -> Self {
        Self { diagnosis: self.diagnosis.within(place), ..self }
    }

    /// With one more line after the problem.
    pub fn noting(mut self, line: impl fmt::Display) -> Self {
        self.diagnosis.problem += &format!("\n  {line}");
        self
    }
}

impl Explain for Failure {
    fn diagnosis(&self) -> Diagnosis {
        self.diagnosis.clone()
    }
}

/// Lets `?` turn each of these errors into a failure, with the diagnosis that the function gives.
macro_rules! causes {
    ($diagnose:path: $($variant:ident($error:ty)),*) => {$(
        impl From<$error> for Failure {
            fn from(error: $error) -> Self {
                let diagnosis = $diagnose(&error);
                Self::new(Cause::$variant(error.into()), diagnosis)
            }
        }
    )*};
}

causes!(Explain::diagnosis: Compile(CompileError), File(FileError), Import(ImportError), Input(InputError));
causes!(Explain::diagnosis: Run(crate::Error), Trace(TraceError), Weights(InterpretError), Artifact(ArtifactError));
causes!(Explain::diagnosis: Target(TargetFileError));
causes!(Diagnosis::new: Array(ArrayError), Json(serde_json::Error), Layer(UnknownLayer));
causes!(Diagnosis::new: Rows(RowsInteract), Weights(WeightError));
#[cfg(feature = "jobs")]
causes!(Diagnosis::new: Download(crate::data::hub::HubError), Text(crate::data::text::TextError));

impl From<std::io::Error> for Failure {
    /// A writer's error may carry a diagnosis through [`std::io::Write`].
    fn from(error: std::io::Error) -> Self {
        let carried = error.get_ref().and_then(|inner| inner.downcast_ref::<Diagnosis>()).cloned();
        let diagnosis = carried.unwrap_or_else(|| Diagnosis::new(&error));
        Self::new(Cause::Io(error), diagnosis)
    }
}
