//! Kernels: fused groups of nodes, each one anchor plus scalar load and store expressions.

use std::sync::Arc;

use tenure_shaders::{Product, Team, Tile};

use super::expr::{ExprId, Exprs};
use super::index::Index;
use super::recipe::Recipe;
use crate::ir::{Reduction, Region, RegionId, id};
use crate::plan::{Part, Port, Role};
use crate::{Bytes, Type};

id!(
    /// A tensor that has a place in device memory.
    TensorId,
    "t"
);

#[derive(Debug)]
pub(crate) struct Kernels {
    pub tensors: Vec<Stored>,
    pub kernels: Vec<Kernel>,
    pub regions: Vec<Region>,
    pub inputs: Vec<Port>,
    pub outputs: Vec<Port>,
    pub requirements: Vec<Port>,
}

impl Kernels {
    pub fn tensors(&self) -> impl Iterator<Item = (TensorId, &Stored)> {
        self.tensors.iter().enumerate().map(|(index, tensor)| (TensorId(index), tensor))
    }

    /// The regions around `region`, outermost first and itself last.
    pub fn nesting(&self, region: Option<RegionId>) -> Vec<RegionId> {
        let mut nesting = Vec::from_iter(std::iter::successors(region, |region| self.regions[region.0].parent));
        nesting.reverse();
        nesting
    }
}

#[derive(Debug)]
pub(crate) struct Stored {
    pub name: String,
    pub role: Role,
    pub ty: Type,
    pub home: Home,
    /// The tensor holds one value per iteration of this region, and keeps it through any region inside.
    pub region: Option<RegionId>,
}

impl Stored {
    /// Whole `vec4`s, so that any tensor can be bound as an array of them.
    pub fn bytes(&self) -> Bytes {
        Bytes(self.ty.device_bytes().0.max(1).next_multiple_of(16))
    }
}

#[derive(Debug)]
pub(crate) enum Home {
    Arena,
    Weights(Recipe),
    State(Recipe),
    /// The next value of a state slot or carry, in that tensor's place.
    Replacing(TensorId),
}

#[derive(Debug)]
pub(crate) struct Kernel {
    pub layer: Arc<str>,
    pub region: Option<RegionId>,
    pub is_backward: bool,
    pub exprs: Exprs,
    pub anchor: Anchor,
    /// What one invocation, or one call of a product's epilogue, writes.
    pub stores: Vec<Store>,
    pub output: TensorId,
    /// The share of the output that this kernel writes, if not all.
    pub part: Option<Part>,
    pub flops: u64,
}

#[derive(Debug, PartialEq, Eq, Hash)]
pub(crate) struct Store {
    pub index: Index,
    pub value: ExprId,
    pub condition: Option<ExprId>,
}

/// The loop structure, with the names of the variables that its expressions use.
#[derive(Debug, PartialEq, Eq, Hash)]
pub(crate) enum Anchor {
    /// One invocation per `item`.
    Map { items: usize },
    /// Per `item`, total `i` combines `terms[i]` over every `step`.
    Reduce { items: usize, steps: usize, kind: Reduction, terms: Vec<ExprId>, team: Team },
    /// A matrix product or convolution; `tenure_shaders::Product` names its variables.
    Product { shape: Product, tile: Tile, lhs: [ExprId; 4], rhs: [ExprId; 4] },
}

impl Anchor {
    pub fn operands(&self) -> Vec<ExprId> {
        match self {
            Self::Map { .. } => Vec::new(),
            Self::Reduce { terms, .. } => terms.clone(),
            Self::Product { lhs, rhs, .. } => [*lhs, *rhs].concat(),
        }
    }
}

impl Store {
    pub fn roots(&self) -> Vec<ExprId> {
        let mut roots = Vec::from_iter(self.condition.into_iter().chain([self.value]));
        self.index.for_each_value(&mut |id| roots.push(id));
        roots
    }
}

impl Kernel {
    pub fn roots(&self) -> impl Iterator<Item = ExprId> {
        self.anchor.operands().into_iter().chain(self.stores.iter().flat_map(Store::roots))
    }

    /// The tensors that the kernel reads, in the order of their first load.
    pub fn reads(&self) -> Vec<TensorId> {
        let mut reads = Vec::new();
        for (tensor, _) in self.exprs.loads(self.roots()) {
            if !reads.contains(&tensor) {
                reads.push(tensor);
            }
        }
        reads
    }

    /// The rule for working in place: each element of the operand is read only to compute the element that replaces it.
    pub fn can_overwrite(&self, operand: TensorId) -> bool {
        let is_aligned =
            |store: &Store| self.exprs.loads(store.roots()).all(|(tensor, at)| tensor != operand || *at == store.index);
        self.part.is_none()
            && self.exprs.loads(self.anchor.operands()).all(|(tensor, _)| tensor != operand)
            && self.stores.iter().all(is_aligned)
    }
}
