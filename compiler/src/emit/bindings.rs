//! The tensors that a kernel binds, and how it reads and writes each. Binding 0 is the output.

use tenure_core::plan::TensorId;
use tenure_core::{Access, Target};
use tenure_shaders::Binding;

use crate::kernel::{Home, Kernel, Kernels};

pub(super) struct Bindings<'a> {
    reads: &'a [TensorId],
    pub bound: Vec<Bound>,
}

pub(super) struct Bound {
    pub name: String,
    /// Whether each entry of the array holds four aligned neighbours.
    pub is_vector: bool,
    pub access: Access,
    is_writable: bool,
}

impl<'a> Bindings<'a> {
    pub fn new(kernels: &Kernels, kernel: &Kernel, reads: &'a [TensorId], target: &Target) -> Self {
        let tensors = [&kernel.output].into_iter().chain(reads).map(|id| &kernels.tensors[id.0]);
        let bound =
            tensors.zip(bound_as_vectors(kernel, reads)).enumerate().map(|(number, (tensor, is_vector))| Bound {
                name: if number == 0 { "output".into() } else { format!("input{number}") },
                is_vector,
                access: if is_vector {
                    tensor.encoding.vector_access(target.has_wide_loads)
                } else {
                    tensor.encoding.scalar_access()
                },
                is_writable: !matches!(tensor.home, Home::Weights(_)),
            });
        Self { reads, bound: bound.collect() }
    }

    pub fn of(&self, tensor: TensorId) -> &Bound {
        &self.bound[number(self.reads, tensor)]
    }

    pub fn declarations(&self) -> Vec<Binding> {
        let declare =
            |it: &Bound| Binding { name: it.name.clone(), element: it.access.entry, is_writable: it.is_writable };
        self.bound.iter().map(declare).collect()
    }
}

/// A tensor that is not in `reads` is read through the output's binding.
pub(super) fn number(reads: &[TensorId], tensor: TensorId) -> usize {
    reads.iter().position(|&read| read == tensor).map_or(0, |position| position + 1)
}

/// For each binding, whether every access is to a known component of a vector, and some access gains by that.
fn bound_as_vectors(kernel: &Kernel, reads: &[TensorId]) -> impl Iterator<Item = bool> {
    let (mut is_possible, mut has_neighbours) = (vec![true; reads.len() + 1], vec![false; reads.len() + 1]);
    // Writing one component of a vector may write all four, so a vector is stored whole or not at all.
    (is_possible[0], has_neighbours[0]) = (kernel.stores_whole_vectors(), true);
    for (tensor, index) in kernel.exprs.loads(kernel.roots()) {
        let (number, component) = (number(reads, tensor), index.as_component());
        is_possible[number] &= component.is_some();
        has_neighbours[number] |= component.is_some_and(|(_, component)| component > 0);
    }
    is_possible.into_iter().zip(has_neighbours).map(|(is_possible, helps)| is_possible && helps)
}
