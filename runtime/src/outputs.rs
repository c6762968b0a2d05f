use tenure_core::movement::concat;
use tenure_core::{Array, DType};

use crate::Error;

/// The results of one run, in the model's order. They are host arrays, and keep nothing alive on the device.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Outputs(pub(crate) Vec<(String, Array)>);

impl Outputs {
    /// The rows of all parts, of which there is at least one.
    pub(crate) fn joined(mut parts: Vec<Self>) -> Result<Self, Error> {
        if parts.len() == 1 {
            return Ok(parts.remove(0));
        }
        if !parts.iter().all(|part| part.row_types().eq(parts[0].row_types())) {
            return Err(Error::Value("the plans of one batch differ in their outputs; compile the model again".into()));
        }
        let rows = |position: usize| Vec::from_iter(parts.iter().map(|part| &part.0[position].1));
        Ok(Self(parts[0].0.iter().enumerate().map(|(at, (name, _))| (name.clone(), concat(&rows(at), 0))).collect()))
    }

    fn row_types(&self) -> impl Iterator<Item = (&str, DType, &[usize])> {
        self.iter().map(|(name, array)| (name, array.dtype(), &array.shape()[1..]))
    }

    pub fn get(&self, name: &str) -> Option<&Array> {
        self.iter().find(|output| output.0 == name).map(|output| output.1)
    }

    /// The gradient of a weight or an input, where backward was asked for.
    pub fn gradient(&self, name: &str) -> Option<&Array> {
        self.get(&format!("{}{name}", tenure_core::plan::GRADIENT_PREFIX))
    }

    pub fn iter(&self) -> impl ExactSizeIterator<Item = (&str, &Array)> {
        self.0.iter().map(|(name, array)| (name.as_str(), array))
    }
}

impl IntoIterator for Outputs {
    type Item = (String, Array);
    type IntoIter = std::vec::IntoIter<Self::Item>;

    fn into_iter(self) -> Self::IntoIter {
        self.0.into_iter()
    }
}

/// Panics where [`Outputs::get`] gives none, as a map does.
impl std::ops::Index<&str> for Outputs {
    type Output = Array;

    fn index(&self, name: &str) -> &Array {
        self.get(name).unwrap_or_else(|| panic!("the model has no output named `{name}`"))
    }
}
