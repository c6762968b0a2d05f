//! The guards' pass over all places, which every call makes. In Python it takes twice as long.

use pyo3::prelude::*;
use pyo3::{PyTraverseError, PyVisit};

/// Places in Python's containers, and the very objects that they hold.
#[pyclass]
pub struct Places {
    classes: Vec<(Py<PyAny>, Py<PyAny>)>,
    sizes: Vec<(Py<PyAny>, usize)>,
    orders: Vec<Order>,
    places: Vec<Place>,
}

/// A dict, and its keys in their order.
type Order = (Py<PyAny>, Vec<Py<PyAny>>);

/// A container, a key, and the value under it.
type Place = (Py<PyAny>, Py<PyAny>, Py<PyAny>);

#[pymethods]
impl Places {
    #[new]
    fn new(
        classes: Vec<(Py<PyAny>, Py<PyAny>)>,
        sizes: Vec<(Py<PyAny>, usize)>,
        orders: Vec<Order>,
        places: Vec<Place>,
    ) -> Self {
        Self { classes, sizes, orders, places }
    }

    /// The positions of the places that hold another object. None where an object has another class, or a container
    /// has gained, lost or reordered entries.
    fn changed(&self, py: Python<'_>) -> Option<Vec<usize>> {
        // A run leaves the caches cold. In so short a loop many loads overlap, and the others then find their objects.
        if self.classes.iter().any(|(value, class)| value.bind(py).get_type_ptr().cast() != class.as_ptr()) {
            return None;
        }
        for (container, size) in &self.sizes {
            if container.bind(py).len().ok()? != *size {
                return None;
            }
        }
        let mut changed = Vec::new();
        for (position, (container, key, value)) in self.places.iter().enumerate() {
            if !container.bind(py).get_item(key).ok()?.is(value) {
                changed.push(position);
            }
        }
        for (container, keys) in &self.orders {
            for (key, expected) in container.bind(py).try_iter().ok()?.zip(keys) {
                if !key.ok()?.is(expected) {
                    return None;
                }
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
        let in_classes = self.classes.iter().flat_map(|(value, class)| [value, class]);
        let in_sizes = self.sizes.iter().map(|(container, _)| container);
        let in_orders = self.orders.iter().flat_map(|(container, keys)| keys.iter().chain([container]));
        let in_places = self.places.iter().flat_map(|(container, key, value)| [container, key, value]);
        in_classes.chain(in_sizes).chain(in_orders).chain(in_places).try_for_each(|it| visit.call(it))
    }
}
