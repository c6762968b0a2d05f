//! The options that `compile` and `Trainer` share with the command.

use pyo3::prelude::*;
use tenure::{Bytes, Options, Precision};

use crate::error::InputError;

#[derive(FromPyObject)]
pub struct Choices {
    budget: Option<String>,
    precision: String,
    pub target: String,
    pub device: Option<String>,
    pub tune: bool,
}

impl Choices {
    pub fn options(&self) -> PyResult<Options> {
        let refusal =
            |name: &str, given: &str, known: &str| InputError::new_err(format!("{name} is {given:?}; give {known}"));
        let precision = match &*self.precision {
            "f32" => Precision::F32,
            "f16" => Precision::F16,
            other => return Err(refusal("precision", other, r#""f32" or "f16""#)),
        };
        if !["device", "portable"].contains(&&*self.target) {
            return Err(refusal("target", &self.target, r#""device" or "portable""#));
        }
        let parse = |text: &String| {
            text.trim().parse::<Bytes>().map_err(|_| refusal("budget", text, r#""512MiB", "8GB" or a number of bytes"#))
        };
        let budget = self.budget.as_ref().map(parse).transpose()?;
        Ok(budget.into_iter().fold(Options::default().precision(precision), Options::budget))
    }
}
