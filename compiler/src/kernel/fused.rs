//! Kernels: fused groups of nodes, each one anchor plus scalar load and store expressions.

use std::sync::Arc;

use tenure_core::plan::{Port, Role, Slab, TensorId, Window};
use tenure_core::{Bytes, Encoding, Size, Type, Work};
use tenure_graph::ir::{Region, RegionId};
use tenure_shaders::Extent;

use super::anchor::{Anchor, ColumnSums};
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
        let whole: u64 = kernel.reads().into_iter().chain(kernel.writes().skip(1)).map(|id| bytes(id).0).sum();
        let written = kernel.slab.map_or(bytes(kernel.output), |slab| slab.share_of(bytes(kernel.output)));
        Work::Dispatch { flops: kernel.performed_flops, bytes: written + whole }
    }

    /// The slot or carry whose next value the tensor is.
    pub fn replaced_by(&self, tensor: TensorId) -> Option<TensorId> {
        if let Home::Replacing(present) = self.tensors[tensor.0].home { Some(present) } else { None }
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
    /// Whether it is no value of the graph, but passes between the kernels of one product.
    pub is_scratch: bool,
}

impl Stored {
    /// Outside every region, in the plain encoding.
    pub fn new(name: String, role: Role, ty: Type, home: Home) -> Self {
        Self { name, role, encoding: Encoding::plain(ty.dtype), ty, home, region: None, is_scratch: false }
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
    /// A slot that stays in host memory.
    HostState(Derivation),
    /// The copy of a tensor that waits in host memory.
    Spilled,
}

#[derive(Clone, Debug)]
pub(crate) struct Kernel {
    pub layer: Arc<str>,
    pub region: Option<RegionId>,
    pub is_backward: bool,
    /// Whether it adds up along axes, which windows do not count as.
    pub is_sum: bool,
    pub exprs: Exprs,
    pub anchor: Anchor,
    /// What one invocation, or one call of a product's epilogue, writes.
    pub stores: Vec<Store>,
    pub output: TensorId,
    /// The share of the output that this kernel writes, if not all.
    pub slab: Option<Slab>,
    /// Where it writes only some rows of a slot, over the rest: a load of the present value, which no shader makes.
    pub kept: Option<ExprId>,
    /// Further outputs, whose stores go to the same indices.
    pub joined: Vec<(TensorId, Vec<Store>)>,
    /// One more, which the template fills itself: a product's [`ColumnSums`], or a softmax's maxima and sums.
    pub statistics: Option<TensorId>,
    /// As [`Dispatch`](tenure_core::plan::Dispatch) has them.
    pub flops: u64,
    pub performed_flops: u64,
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
        Self {
            layer: "".into(),
            region,
            is_backward: false,
            is_sum: false,
            exprs: Exprs::default(),
            anchor,
            stores: Vec::new(),
            output,
            slab: None,
            kept: None,
            joined: Vec::new(),
            statistics: None,
            flops: 0,
            performed_flops: 0,
            present_flops: 0.into(),
        }
    }

    /// The same, but for the first output alone.
    pub fn alone(&self) -> Self {
        let mut alone = Self { joined: Vec::new(), statistics: None, ..self.clone() };
        if let Anchor::Product { sums, .. } = &mut alone.anchor {
            *sums = ColumnSums::default();
        }
        alone
    }

    /// All outputs, in the order of their bindings. No kernel has both joined ones and statistics.
    pub fn writes(&self) -> impl Iterator<Item = TensorId> {
        [self.output].into_iter().chain(self.joined.iter().map(|it| it.0)).chain(self.statistics)
    }

    pub fn all_stores(&self) -> impl Iterator<Item = &Store> {
        self.stores.iter().chain(self.joined.iter().flat_map(|it| &it.1))
    }

    pub fn is_transfer(&self) -> bool {
        matches!(self.anchor, Anchor::Transfer { .. })
    }

    /// Whether its shader takes the values of the dimensions.
    pub fn reads_dims(&self) -> bool {
        let (over_results, summed) = self.anchor.loops();
        let is_size = |id: ExprId| matches!(self.exprs[id], Expr::Size(_));
        over_results.into_iter().chain(summed).any(Extent::varies)
            || self.exprs.needed(self.roots()).into_iter().any(is_size)
    }

    /// Whether it leaves the padding of its output unwritten.
    pub fn skips_results(&self) -> bool {
        self.anchor.loops().0.into_iter().any(Extent::varies)
    }

    /// Whether all stores come as four aligned neighbours.
    pub fn stores_whole_vectors(&self) -> bool {
        self.stores.chunks(4).all(|stores| {
            let is_next = |(offset, store): (i64, &Store)| {
                store.condition == stores[0].condition && store.index == stores[0].index.clone() + offset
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
        let stored = self.all_stores().flat_map(Store::roots);
        self.anchor.operands().into_iter().chain(stored).chain(self.anchor.column_terms()).chain(self.kept)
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
        // A row's stages and a column's terms are done before the same invocation stores the same elements.
        let is_written_later = |at: &Index| self.stores.iter().any(|store| store.index == *at);
        let is_row_wise = matches!(self.anchor, Anchor::RowWise { .. });
        self.slab.is_none()
            && !self.is_transfer()
            && self
                .exprs
                .loads(self.anchor.operands())
                .all(|(tensor, at)| tensor != operand || is_row_wise && is_written_later(at))
            && self
                .exprs
                .loads(self.anchor.column_terms())
                .all(|(tensor, at)| tensor != operand || is_written_later(at))
            && self.all_stores().all(is_aligned)
    }
}
