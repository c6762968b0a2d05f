//! What the runtime and the artifact file need of a compiled program, without knowing the compiler.

use std::ops::Deref;

use crate::plan::PlacedTensor;
use crate::{Bytes, InterpretError, Manifest, SharedBytes, Weights};

/// Resident tensors with their words, computed one at a time so that the host never holds a second model.
pub type Residents<'a> =
    Box<dyn ExactSizeIterator<Item = Result<(&'a PlacedTensor, SharedBytes), InterpretError>> + 'a>;

/// Which of a program's resident tensors are asked for.
#[derive(Clone, Copy)]
pub enum Wanted<'a> {
    /// Those that the plans from this position on bring.
    FromPlan(usize),
    /// Those that are computed from a parameter whose name passes this test.
    ComputedFrom(&'a dyn Fn(&str) -> bool),
}

/// Plans, and the means to compute their resident tensors: the weights and the first state, which are loaded once.
pub trait Loadable {
    fn manifest(&self) -> &Manifest;

    /// All of them, in the order of [`residents`](Self::residents).
    fn resident_tensors(&self) -> Vec<&PlacedTensor>;

    fn residents<'a>(&'a self, weights: &'a dyn Weights, wanted: Wanted<'_>) -> Residents<'a>;

    /// Of the streamed weights among those, the ones that `weights` cannot [lend](Weights::lend) as they are needed.
    fn bytes_to_copy(&self, weights: &dyn Weights, wanted: Wanted<'_>) -> Bytes;
}

impl<P: Deref<Target: Loadable>> Loadable for P {
    fn manifest(&self) -> &Manifest {
        (**self).manifest()
    }

    fn resident_tensors(&self) -> Vec<&PlacedTensor> {
        (**self).resident_tensors()
    }

    fn residents<'a>(&'a self, weights: &'a dyn Weights, wanted: Wanted<'_>) -> Residents<'a> {
        (**self).residents(weights, wanted)
    }

    fn bytes_to_copy(&self, weights: &dyn Weights, wanted: Wanted<'_>) -> Bytes {
        (**self).bytes_to_copy(weights, wanted)
    }
}
