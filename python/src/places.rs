//! The guards' pass over all places, which every call makes. In Python it takes twice as long.

use pyo3::prelude::*;
use pyo3::{PyTraverseError, PyVisit};

/// Places in Python's containers, and the very objects that they hold.
#[pyclass]
pub struct Places {
    sizes: Vec<(Py<PyAny>, usize)>,
    places: Vec<Place>,
}

/// A container, a key, the value under it, and that value's class where it counts.
type Place = (Py<PyAny>, Py<PyAny>, Py<PyAny>, Option<Py<PyAny>>);

#[pymethods]
impl Places {
    #[new]
    fn new(sizes: Vec<(Py<PyAny>, usize)>, places: Vec<Place>) -> Self {
        Self { sizes, places }
    }

    /// The positions of the places that hold another object. None where a container has gained or lost entries.
    fn changed(&self, py: Python<'_>) -> Option<Vec<usize>> {
        for (container, size) in &self.sizes {
            if container.bind(py).len().ok()? != *size {
                return None;
            }
        }
        let mut changed = Vec::new();
        for (position, (container, key, value, class)) in self.places.iter().enumerate() {
            let found = container.bind(py).get_item(key).ok()?;
            if !found.is(value) || class.as_ref().is_some_and(|class| found.get_type_ptr().cast() != class.as_ptr()) {
                changed.push(position);
            }
        }
        Some(changed)
    }

    /// The place is to hold this from now on.
    fn expect(&mut self, position: usize, value: Py<PyAny>) {
        self.places[position].2 = value;
    }

    /// A script may keep its trainer in one of the containers, and only Python's collector frees such a circle.
    fn __traverse__(&self, visit: PyVisit<'_>) -> Result<(), PyTraverseError> {
        let in_places = self
            .places
            .iter()
            .flat_map(|(container, key, value, class)| [container, key, value].into_iter().chain(class));
        self.sizes.iter().map(|(container, _)| container).chain(in_places).try_for_each(|it| visit.call(it))
    }
}
