//! The tensors that a kernel binds, and how it reads and writes each.

use tenure_core::plan::{TensorId, Written};
use tenure_core::{Access, Encoding, Target};
use tenure_shaders::Binding;

use super::block::Block;
use crate::kernel::{Anchor, Home, Kernel, Kernels};

/// In the order of their bindings.
pub(super) struct Tensors {
    pub writes: Vec<Written>,
    /// Without those that are overwritten.
    pub reads: Vec<TensorId>,
}

impl Tensors {
    /// `overwrites` is the operand that the kernel's first output replaces. The others replace only their slots.
    pub fn of(kernels: &Kernels, kernel: &Kernel, overwrites: Option<TensorId>) -> Self {
        let mut reads = kernel.reads();
        let mut writes = vec![Written { tensor: kernel.output, overwrites }];
        for tensor in kernel.writes().skip(1) {
            let overwrites = kernels.replaced_by(tensor).filter(|slot| reads.contains(slot));
            writes.push(Written { tensor, overwrites });
        }
        reads.retain(|&read| writes.iter().all(|it| it.overwrites != Some(read)));
        Self { writes, reads }
    }

    pub fn bound(&self) -> impl Iterator<Item = TensorId> {
        self.writes.iter().map(|it| it.tensor).chain(self.reads.iter().copied())
    }

    /// The binding through which the kernel reads the tensor, and zero if it does not.
    pub fn number(&self, tensor: TensorId) -> usize {
        let sources = self.writes.iter().map(|it| it.overwrites).chain(self.reads.iter().copied().map(Some));
        sources.enumerate().find(|it| it.1 == Some(tensor)).map_or(0, |it| it.0)
    }
}

pub(super) struct Bindings<'a> {
    tensors: &'a Tensors,
    pub bound: Vec<Bound>,
}

pub(super) struct Bound {
    pub name: String,
    /// Whether each entry of the array holds four aligned neighbours.
    pub is_vector: bool,
    pub encoding: Encoding,
    pub access: Access,
    /// Where it is read in blocks, which then take the place of vectors.
    pub block: Option<Block>,
    is_writable: bool,
}

impl Bound {
    /// The WGSL type of the array's entries.
    pub fn entry(&self) -> &'static str {
        self.block.map_or(self.access.entry, Block::entry)
    }

    pub fn elements_per_entry(&self) -> usize {
        self.block.map_or(self.access.packed.unwrap_or(1) * if self.is_vector { 4 } else { 1 }, Block::elements)
    }
}

impl<'a> Bindings<'a> {
    pub fn new(kernels: &Kernels, kernel: &Kernel, tensors: &'a Tensors, target: &Target) -> Self {
        let bind = |(number, (id, is_vector)): (usize, (TensorId, bool))| {
            let tensor = &kernels.tensors[id.0];
            // A template that stores a tensor itself calls no helper.
            let is_wide = target.has_wide_loads && kernel.statistics != Some(id);
            let is_read_only = number >= tensors.writes.len();
            let loads =
                || Vec::from_iter(kernel.exprs.loads(kernel.roots()).filter(|load| load.0 == id).map(|load| load.1));
            let block = (is_read_only && !tensor.encoding.is_plain())
                .then(|| Block::of(tensor.encoding, &loads(), is_wide))
                .flatten();
            let is_vector = is_vector && block.is_none();
            Bound {
                block,
                name: match number {
                    0 => "output".into(),
                    _ if number < tensors.writes.len() => format!("output{number}"),
                    _ => format!("input{number}"),
                },
                is_vector,
                encoding: tensor.encoding,
                access: if is_vector {
                    tensor.encoding.vector_access(is_wide)
                } else {
                    tensor.encoding.scalar_access()
                },
                is_writable: !matches!(tensor.home, Home::Weights(_)),
            }
        };
        Self { tensors, bound: tensors.bound().zip(bound_as_vectors(kernel, tensors)).enumerate().map(bind).collect() }
    }

    pub fn of(&self, tensor: TensorId) -> &Bound {
        &self.bound[self.tensors.number(tensor)]
    }

    pub fn declarations(&self) -> Vec<Binding> {
        let declare = |it: &Bound| Binding { name: it.name.clone(), element: it.entry(), is_writable: it.is_writable };
        self.bound.iter().map(declare).collect()
    }
}

/// For each binding, whether every access is to a known component of a vector, and some access gains by that.
fn bound_as_vectors(kernel: &Kernel, tensors: &Tensors) -> impl Iterator<Item = bool> {
    let count = tensors.bound().count();
    let (mut is_possible, mut has_neighbours) = (vec![true; count], vec![false; count]);
    for (number, tensor) in kernel.writes().enumerate() {
        has_neighbours[number] = true;
        is_possible[number] = if kernel.statistics == Some(tensor) {
            matches!(kernel.anchor, Anchor::Product { .. })
        } else {
            // Writing one component of a vector may write all four, so a vector is stored whole or not at all.
            kernel.stores_whole_vectors()
        };
    }
    for (tensor, index) in kernel.exprs.loads(kernel.roots()) {
        let (number, component) = (tensors.number(tensor), index.as_component());
        is_possible[number] &= component.is_some();
        has_neighbours[number] |= component.is_some_and(|(_, component)| component > 0);
    }
    is_possible.into_iter().zip(has_neighbours).map(|(is_possible, helps)| is_possible && helps)
}
