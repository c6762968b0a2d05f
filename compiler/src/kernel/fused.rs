//! Kernels: fused groups of nodes, each one anchor plus scalar load and store expressions.

use std::sync::Arc;

use tenure_core::plan::{Port, Role, Slab, TensorId, Window};
use tenure_core::{Bytes, Encoding, Product, Size, Tile, Type, Work};
use tenure_graph::ir::{Reduction, Region, RegionId};
use tenure_shaders::{Extent, ProductLoops, Team, Transposed};

use super::derivation::Derivation;
use super::expr::{Expr, ExprId, Exprs};
use super::index::Index;

#[derive(Clone, Debug)]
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

    /// How often one run executes the kernel.
    pub fn times(&self, kernel: &Kernel) -> u64 {
        self.nesting(kernel.region).iter().fold(1, |times, it| times.saturating_mul(self.regions[it.0].count as u64))
    }

    /// What one execution of the kernel does, for the estimate of time.
    pub fn work_of(&self, kernel: &Kernel) -> Work {
        let bytes = |id: TensorId| self.tensors[id.0].bytes();
        if let Anchor::Transfer { source, .. } = kernel.anchor {
            return Work::Transfer(bytes(source).min(bytes(kernel.output)));
        }
        let read: u64 = kernel.reads().into_iter().map(|id| bytes(id).0).sum();
        let written = kernel.slab.map_or(bytes(kernel.output), |slab| slab.share_of(bytes(kernel.output)));
        Work::Dispatch { flops: kernel.flops, bytes: written + read }
    }

    pub fn add(&mut self, tensor: Stored) -> TensorId {
        self.tensors.push(tensor);
        TensorId(self.tensors.len() - 1)
    }
}

#[derive(Clone, Debug)]
pub(crate) struct Stored {
    pub name: String,
    pub role: Role,
    pub ty: Type,
    pub home: Home,
    /// The tensor holds one value per iteration of this region, and keeps it through any region inside.
    pub region: Option<RegionId>,
    pub encoding: Encoding,
}

impl Stored {
    /// Outside every region, in the plain encoding.
    pub fn new(name: String, role: Role, ty: Type, home: Home) -> Self {
        Self { name, role, encoding: Encoding::plain(ty.dtype), ty, home, region: None }
    }

    /// Whole `vec4`s, so that any tensor can be bound as an array of them.
    pub fn bytes(&self) -> Bytes {
        Bytes(self.encoding.bytes(self.ty.elements()).0.max(1).next_multiple_of(16))
    }
}

#[derive(Clone, Debug)]
pub(crate) enum Home {
    Arena,
    Weights(Derivation),
    State(Derivation),
    /// The next value of a state slot or carry, in that tensor's place.
    Replacing(TensorId),
    /// A weight that stays in host memory.
    Streamed(Derivation),
    /// An input or output that stays in host memory.
    Host,
}

#[derive(Clone, Debug)]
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
    pub slab: Option<Slab>,
    pub flops: u64,
    /// Those of the present positions.
    pub present_flops: Size,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Store {
    pub index: Index,
    pub value: ExprId,
    pub condition: Option<ExprId>,
    /// The flags that all hold where the value is real, and not computed from padding. None if that is not known.
    pub presence: Option<Vec<ExprId>>,
}

/// The loop structure, with the names of the variables that its expressions use.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Anchor {
    /// One invocation per `item`.
    Map { items: Extent },
    /// Per `item`, total `i` combines `terms[i]` over every `step`.
    Reduce { items: Extent, steps: Extent, kind: Reduction, terms: Vec<ExprId>, team: Team },
    /// Per `item`, total `i` combines the term of `stages[i]` over every `step`, and may use the totals before it. Then
    /// each `step` stores its elements.
    RowWise { items: Extent, steps: Extent, stages: Vec<(Reduction, ExprId)>, team: Team },
    /// A matrix product or convolution; `tenure_shaders::Structure` names its variables.
    Product {
        shape: Product,
        loops: ProductLoops,
        tile: Tile,
        transposed: Transposed,
        lhs: [ExprId; 4],
        rhs: [ExprId; 4],
    },
    /// No shader, but a copy between the host and the device.
    Transfer { source: TensorId, window: Window },
}

impl Anchor {
    pub fn operands(&self) -> Vec<ExprId> {
        match self {
            Self::Map { .. } | Self::Transfer { .. } => Vec::new(),
            Self::Reduce { terms, .. } => terms.clone(),
            Self::RowWise { stages, .. } => stages.iter().map(|stage| stage.1).collect(),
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
    pub fn transfer(source: TensorId, output: TensorId, window: Window, region: Option<RegionId>) -> Self {
        Self::empty(Anchor::Transfer { source, window }, output, region)
    }

    /// One that belongs to no layer, and computes and stores nothing yet.
    pub fn empty(anchor: Anchor, output: TensorId, region: Option<RegionId>) -> Self {
        let (layer, exprs, stores, flops) = Default::default();
        let present_flops = 0.into();
        Self { layer, region, is_backward: false, exprs, anchor, stores, output, slab: None, flops, present_flops }
    }

    pub fn is_transfer(&self) -> bool {
        matches!(self.anchor, Anchor::Transfer { .. })
    }

    /// Whether its shader takes the values of the dimensions.
    pub fn reads_dims(&self) -> bool {
        let extents = match &self.anchor {
            Anchor::Map { items } => vec![items],
            Anchor::Reduce { items, steps, .. } | Anchor::RowWise { items, steps, .. } => vec![items, steps],
            Anchor::Product { loops, .. } => vec![&loops.batches, &loops.rows, &loops.columns, &loops.depth],
            Anchor::Transfer { .. } => Vec::new(),
        };
        let is_size = |id: ExprId| matches!(self.exprs[id], Expr::Size(_));
        extents.into_iter().any(Extent::varies) || self.exprs.needed(self.roots()).into_iter().any(is_size)
    }

    /// Whether all stores come as four aligned neighbours.
    pub fn stores_whole_vectors(&self) -> bool {
        self.stores.chunks(4).all(|stores| {
            let is_next = |(offset, store): (i64, &Store)| {
                store.condition.is_none() && store.index == stores[0].index.clone() + offset
            };
            stores.len() == 4
                && matches!(stores[0].index.as_component(), Some((_, 0)))
                && (0..).zip(stores).all(is_next)
        })
    }

    /// Makes the kernel read `new` wherever it read `old`.
    pub fn redirect(&mut self, old: TensorId, new: TensorId) {
        match &mut self.anchor {
            Anchor::Transfer { source, .. } if *source == old => *source = new,
            _ => self.exprs.redirect(old, new),
        }
    }

    pub fn roots(&self) -> impl Iterator<Item = ExprId> {
        self.anchor.operands().into_iter().chain(self.stores.iter().flat_map(Store::roots))
    }

    /// The tensors that the kernel reads, in the order of their first load.
    pub fn reads(&self) -> Vec<TensorId> {
        if let Anchor::Transfer { source, .. } = self.anchor {
            return vec![source];
        }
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
        // A row's stages are done before the same invocation stores the same step.
        let is_written_later = |at: &Index| {
            matches!(self.anchor, Anchor::RowWise { .. }) && self.stores.iter().any(|store| store.index == *at)
        };
        self.slab.is_none()
            && !self.is_transfer()
            && self.exprs.loads(self.anchor.operands()).all(|(tensor, at)| tensor != operand || is_written_later(at))
            && self.stores.iter().all(is_aligned)
    }
}
