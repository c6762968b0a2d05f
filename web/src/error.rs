//! The runtime's errors, as a page's `TenureError`.

use tenure_core::{ArtifactError, Diagnosis, Explain, InputError, PlainWords, Remedy, Setting, Words};
use tenure_runtime::Error;
use wasm_bindgen::prelude::*;

#[wasm_bindgen]
extern "C" {
    type TenureError;
    #[wasm_bindgen(constructor)]
    fn new(code: &str, message: &str) -> TenureError;
}

pub struct Failure(Error);

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self(error)
    }
}

impl From<InputError> for Failure {
    fn from(error: InputError) -> Self {
        Self(error.into())
    }
}

impl From<Failure> for JsValue {
    fn from(Failure(error): Failure) -> Self {
        TenureError::new(code_of(&error), &diagnosis_of(&error).worded(&Flags)).into()
    }
}

/// `tenure.d.ts` describes each.
fn code_of(error: &Error) -> &'static str {
    match error {
        Error::MissingFeature { .. } => "unsupported",
        Error::OutOfMemory { .. } | Error::OutOfHostMemory(_) => "out-of-memory",
        Error::DeviceLost(_) => "device-lost",
        Error::Artifact(ArtifactError::Newer(_)) => "newer-file",
        Error::Artifact(ArtifactError::Foreign(_)) => "wrong-file",
        Error::Artifact(_) => "damaged-file",
        Error::Input(_) | Error::Value(_) => "input",
        Error::Overflow { .. } => "overflow",
        _ => "internal",
    }
}

/// A page can neither compile nor choose among devices, so its ways out are others.
fn diagnosis_of(error: &Error) -> Diagnosis {
    let Diagnosis { problem, remedies } = error.diagnosis();
    let for_page = |remedy| match remedy {
        Remedy::Change(Setting::Device) => None,
        Remedy::Other(_) => Some(remedy),
        setting => Some(setting.recompiled()),
    };
    match error {
        Error::Artifact(_) => Diagnosis::new(problem).within("cannot load the model"),
        Error::DeviceLost(device) => {
            format!("{device} was lost, by a reset or for lack of memory; load the model again, on a new device").into()
        }
        Error::MissingFeature { .. } if remedies.contains(&portable()) => {
            Diagnosis::new(problem).trying([portable().recompiled()])
        }
        _ => Diagnosis::new(problem).trying(remedies.into_iter().filter_map(for_page)),
    }
}

fn portable() -> Remedy {
    Remedy::set(Setting::Target, "portable")
}

/// The options of `tenure compile`.
struct Flags;

impl Words for Flags {
    fn name(&self, setting: &Setting) -> String {
        format!("--{}", PlainWords.name(setting))
    }

    fn with_value(&self, setting: &Setting, value: &str) -> String {
        match setting {
            Setting::Dim(name) => format!("--dim {name}={value}"),
            _ => format!("{} {value}", self.name(setting)),
        }
    }
}
