use std::path::PathBuf;

use pyo3::prelude::*;
use tenure::data::store;

use crate::array::{self, Returned};
use crate::error::raised;

#[pyclass(frozen)]
pub struct FeatureStore(store::FeatureStore);

#[pymethods]
impl FeatureStore {
    #[new]
    fn new(py: Python<'_>, folder: PathBuf) -> PyResult<Self> {
        py.detach(|| store::FeatureStore::open(folder)).map(Self).map_err(raised)
    }

    fn names(&self) -> Vec<&str> {
        self.0.names().collect()
    }

    fn get<'py>(&self, py: Python<'py>, name: &str) -> PyResult<Option<Returned<'py>>> {
        Ok(py.detach(|| self.0.get(name)).map_err(raised)?.map(|vector| array::to_python(py, &vector)))
    }
}
