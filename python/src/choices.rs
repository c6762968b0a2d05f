//! The options that `compile` and `Trainer` share with the command.

use pyo3::prelude::*;
use tenure::{Bytes, PlanCache, Planner, Precision, Session, TargetChoice};

use crate::device;
use crate::error::{InputError, raised};

/// What to compile for. A file is read once, when this is made.
#[pyclass(frozen, module = "tenure._native")]
pub struct Target(TargetChoice);

#[pymethods]
impl Target {
    #[new]
    fn new(name: &str) -> PyResult<Self> {
        let known = r#""device", "portable", "portable-cpu", or the file that `tenure devices --describe` wrote"#;
        TargetChoice::named(name).ok_or_else(|| refusal("target", name, known))?.settled().map(Self).map_err(raised)
    }
}

fn refusal(name: &str, given: &str, known: &str) -> PyErr {
    InputError::new_err(format!("{name} is {given:?}; give {known}"))
}

#[derive(FromPyObject)]
pub struct Choices {
    budget: Option<String>,
    precision: String,
    target: Py<Target>,
    device: Option<String>,
    tune: bool,
    build: String,
}

impl Choices {
    pub fn open(self) -> PyResult<Session> {
        self.of_library()?.open_on(device::open(self.device)?).map_err(raised)
    }

    /// It opens a device only where a choice asks for one.
    pub fn planner(self) -> PyResult<Planner> {
        if self.tune || self.target.get().0 == TargetChoice::Device {
            return self.open().map(|session| session.planner);
        }
        self.of_library()?.planner().map_err(raised)
    }

    pub fn of_library(&self) -> PyResult<tenure::Choices> {
        let precision = match &*self.precision {
            "f32" => Precision::F32,
            "f16" => Precision::F16,
            "q8" => Precision::Q8,
            "q4" => Precision::Q4,
            other => return Err(refusal("precision", other, r#""f32", "f16", "q8" or "q4""#)),
        };

        let parse = |text: &String| {
            text.trim().parse::<Bytes>().map_err(|_| refusal("budget", text, r#""512MiB", "8GB" or a number of bytes"#))
        };
        let mut choices = tenure::Choices::default();
        // Each graph says whether its rows are independent.
        choices.options.any_batch = true;
        (choices.target, choices.tune) = (Some(self.target.get().0.clone()), self.tune);
        (choices.options.precision, choices.options.budget) = (precision, self.budget.as_ref().map(parse).transpose()?);
        (choices.device, choices.cache) = (self.device.clone(), PlanCache::of_user(self.build.clone()));
        Ok(choices)
    }
}

#[pyfunction]
pub fn check_choices(choices: Choices) -> PyResult<()> {
    choices.of_library().map(drop)
}
