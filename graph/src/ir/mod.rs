//! The graph: an append-only list of single-result nodes, whose ids only point backwards.
//!
//! Repeat regions are flat. A node lies in a region when it depends on one of the region's [`Op::Carry`] nodes, and
//! values leave through [`Op::Final`] and [`Op::Collect`]. Whatever else a body reads is an invariant, computed once
//! outside it, so passes treat bodies like any other nodes.

mod infer;
mod infer_sizes;
mod numbering;
mod op;
mod present;
mod print;
mod product;
mod sized;
mod verify;

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

pub(crate) use infer::{is_known, result_region, result_type};
pub(crate) use infer_sizes::result_sizes;
pub use numbering::ValueNumbers;
pub use op::FoldTerms;
pub use op::{Conv, Reduction};
pub use op::{Func, Op};
pub use present::{Digit, Present};
pub use sized::{Shape, Sized};
pub use tenure_core::{Init, Kind, Parameter};
pub use verify::InvalidGraph;

use serde::{Deserialize, Serialize};
use tenure_core::{Assumptions, Ranges, Size, Type};

/// The position of a node in its graph.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct NodeId(pub usize);

/// The position of a repeat region in its graph.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct RegionId(pub usize);

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Node {
    pub op: Op,
    pub inputs: Vec<NodeId>,
    /// Where sizes vary, the type at the graph's example.
    pub ty: Type,
    /// The sizes of all axes, if one of them varies.
    pub varying: Option<Arc<[Size]>>,
    /// Set only in a padded graph. Without it, all positions are computed.
    pub present: Option<Present>,
    /// The innermost repeat region in which the node is computed.
    pub region: Option<RegionId>,
    /// Whether the value depends on constants and frozen weights alone, so that it is computed ahead of time.
    pub is_known: bool,
    /// Whether the node computes a gradient or an update.
    pub is_backward: bool,
    pub layer: Arc<str>,
}

impl Node {
    pub fn sizes(&self) -> Vec<Size> {
        self.varying.as_deref().map_or_else(|| Size::all(&self.ty.shape), <[_]>::to_vec)
    }

    pub fn type_at(&self, dims: &[usize]) -> Type {
        self.varying
            .as_ref()
            .map_or_else(|| self.ty.clone(), |sizes| Type::new(self.ty.dtype, Size::shape_at(sizes, dims)))
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Region {
    pub count: usize,
    /// In a padded graph, how many of the iterations reach a present position.
    pub present: Option<Size>,
    pub parent: Option<RegionId>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Named {
    pub name: String,
    pub node: NodeId,
    /// In a padded graph, the sizes of the corner of an input or output that is real.
    pub present: Option<Vec<Size>>,
}

/// Gives the state slot `slot` a new value, once per run, after every reader of the old one.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Commit {
    pub slot: NodeId,
    pub value: NodeId,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Graph {
    pub nodes: Vec<Node>,
    pub parameters: Vec<Parameter>,
    pub regions: Vec<Region>,
    pub inputs: Vec<Named>,
    pub outputs: Vec<Named>,
    /// Scalars that must be true, or the run fails with their name as its message.
    pub requirements: Vec<Named>,
    pub commits: Vec<Commit>,
    /// Inner tensors that [`Graph::select_outputs`] can return.
    pub layers: Vec<Named>,
    pub batching: Batching,
    pub doubts: Vec<Doubt>,
    /// Only the graph that was traced has them. No pass keeps them.
    pub own_gradients: Vec<OwnGradient>,
    /// The values of the dimensions for which it holds. While it is traced, its tracer has them.
    pub assumptions: Assumptions,
    /// The first layer that made a dimension keep one value.
    pub pinned_in: Option<String>,
}

/// A function whose gradient the model gives itself, as a PyTorch `autograd.Function` does.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct OwnGradient {
    /// Each of its results, and the node that stands for that result's gradient. All are [`Func::Marked`].
    pub results: Vec<(NodeId, NodeId)>,
    /// Each of its operands, and its gradient as computed from those.
    pub operands: Vec<(NodeId, NodeId)>,
}

/// Why training an imported graph may not be training the model that it was exported from.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Doubt {
    /// A tensor of the file, or a weight of that model which the file lacks.
    pub name: String,
    pub cause: DoubtKind,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum DoubtKind {
    /// The exporter has folded it into another tensor, or another into it.
    Rewritten,
    /// It may be a weight or a buffer. Its gradient is right either way.
    Unmarked,
}

/// Which inputs have the batch as their first axis.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub enum Batching {
    /// Those whose first axis is as long as the first input's.
    #[default]
    BySize,
    Inputs(Vec<String>),
    /// These, and their rows are known to be independent at any batch. The graph takes all up to its greatest.
    Proved(Vec<String>),
    /// The graph holds for its own batch only, for this reason.
    Refused(String),
}

#[derive(Debug, thiserror::Error)]
#[error("the model has no layer named `{0}`; `tenure inspect` lists the names")]
pub struct UnknownLayer(pub String);

impl Graph {
    pub fn nodes(&self) -> impl DoubleEndedIterator<Item = (NodeId, &Node)> {
        self.nodes.iter().enumerate().map(|(index, node)| (NodeId(index), node))
    }

    pub fn inputs(&self) -> &[Named] {
        &self.inputs
    }

    pub fn outputs(&self) -> &[Named] {
        &self.outputs
    }

    pub fn layers(&self) -> &[Named] {
        &self.layers
    }

    /// The type of one of its inputs, outputs or layers.
    pub fn type_of(&self, named: &Named) -> &Type {
        &self[named.node].ty
    }

    /// The values of its dimensions for which it holds.
    pub fn ranges(&self) -> &Ranges {
        &self.assumptions.ranges
    }

    /// The values of its dimensions at which it takes inputs of these types, if there are any.
    pub fn dims_of(&self, types: &[&Type]) -> Option<Vec<usize>> {
        let inputs = || self.inputs.iter().map(|input| &self[input.node]);
        let axes = || inputs().zip(types).flat_map(|(input, ty)| input.sizes().into_iter().zip(&ty.shape));
        let value = |dim: usize| axes().find(|(size, _)| size.as_dim() == Some(dim)).map(|(_, &value)| value);
        let dims = (0..self.ranges().dims.len()).map(value).collect::<Option<Vec<_>>>()?;
        let fits = inputs().map(|input| input.type_at(&dims)).eq(types.iter().map(|&ty| ty.clone()));
        (fits && self.ranges().contains(&dims)).then_some(dims)
    }

    pub fn parameters(&self) -> &[Parameter] {
        &self.parameters
    }

    /// The parameters that the outputs depend on.
    pub fn used_parameters(&self) -> Vec<&Parameter> {
        self.ancestors(self.roots()).into_iter().filter_map(|id| self.parameter_at(id)).collect()
    }

    /// The parameters to which a run gives new values.
    pub fn changed_parameters(&self) -> impl Iterator<Item = &Parameter> {
        self.commits.iter().filter_map(|commit| self.parameter_at(commit.slot))
    }

    /// Returns these layers instead of the outputs; what only follows them is never computed.
    pub fn select_outputs(mut self, names: &[impl AsRef<str>]) -> Result<Self, UnknownLayer> {
        let find = |name: &str| {
            let named = self.outputs.iter().chain(&self.layers).find(|layer| layer.name == name);
            named.cloned().ok_or_else(|| UnknownLayer(name.into()))
        };
        self.outputs = names.iter().map(|name| find(name.as_ref())).collect::<Result<_, _>>()?;
        Ok(self)
    }

    /// Makes state slots of the parameters that `becomes_state` gives a replacement for.
    pub fn thaw(&mut self, becomes_state: impl Fn(&Parameter) -> Option<Parameter>) {
        for index in 0..self.nodes.len() {
            if let Op::Weight(parameter) | Op::State(parameter) = self.nodes[index].op
                && let Some(slot) = becomes_state(&self.parameters[parameter])
            {
                (self.nodes[index].op, self.parameters[parameter]) = (Op::State(parameter), slot);
            }
            self.nodes[index].is_known = is_known(self, &self.nodes[index].op, &self.nodes[index].inputs);
        }
    }

    /// The parameter that a node stands for.
    pub fn parameter_at(&self, id: NodeId) -> Option<&Parameter> {
        match self[id].op {
            Op::Weight(index) | Op::State(index) => Some(&self.parameters[index]),
            _ => None,
        }
    }

    /// The parameter that a node is the slot of, or the slot of a piece of.
    pub fn slot_at(&self, id: NodeId) -> Option<&Parameter> {
        let is_piece = matches!(self[id].op, Op::Slice { .. });
        let Op::State(index) = self[if is_piece { self[id].inputs[0] } else { id }].op else { return None };
        Some(&self.parameters[index]).filter(|parameter| parameter.is_in_pieces == is_piece)
    }

    /// The node, what it picks its elements from, what that does, and so on.
    pub fn sources_of_view(&self, id: NodeId) -> impl Iterator<Item = NodeId> {
        let source = |node: &Node| node.inputs[usize::from(matches!(node.op, Op::Chunk { .. }))];
        std::iter::successors(Some(id), move |&id| self[id].op.is_movement().then(|| source(&self[id])))
    }

    /// Whether the node is known, or a view of weights that kernels unpack.
    pub fn is_frozen(&self, id: NodeId) -> bool {
        self[id].is_known || self.sources_of_view(id).any(|id| self[id].op == Op::Map(Func::Unpack))
    }

    /// Whether storing the node would copy elements that a kernel can compute, or read from a smaller tensor.
    pub fn repeats_elements(&self, id: NodeId) -> bool {
        let repeats = |op: &Op| matches!(op, Op::Broadcast(_) | Op::Unfold { .. } | Op::Iota(_) | Op::Below { .. });
        self.sources_of_view(id).any(|id| repeats(&self[id].op))
    }

    /// Whether the node is an input or a slot, or a box of one that can be on the device without the rest.
    pub fn is_window(&self, mut id: NodeId) -> bool {
        let mut is_chunk = false;
        loop {
            id = match &self[id].op {
                Op::Input { .. } => return true,
                Op::State(_) => return !is_chunk,
                Op::Slice { steps, .. } if steps.iter().all(|&step| step == 1) => self[id].inputs[0],
                Op::Chunk { .. } if !std::mem::replace(&mut is_chunk, true) => self[id].inputs[1],
                _ => return false,
            };
        }
    }

    /// The nodes whose values a run hands over: outputs, requirements and commits.
    pub fn roots(&self) -> impl Iterator<Item = NodeId> {
        let named = self.outputs.iter().chain(&self.requirements).map(|named| named.node);
        named.chain(self.commits.iter().flat_map(|commit| [commit.slot, commit.value]))
    }

    /// All that `roots` need, themselves included, in order. A carry needs the value that replaces it.
    pub fn ancestors(&self, roots: impl IntoIterator<Item = NodeId>) -> BTreeSet<NodeId> {
        self.ancestors_until(roots, |_| false)
    }

    /// As [`ancestors`](Self::ancestors), without the nodes that are at hand and what only they need.
    pub fn ancestors_until(
        &self,
        roots: impl IntoIterator<Item = NodeId>,
        is_at_hand: impl Fn(NodeId) -> bool,
    ) -> BTreeSet<NodeId> {
        let mut finals: Option<HashMap<NodeId, NodeId>> = None;
        let (mut found, mut pending) = (BTreeSet::new(), Vec::from_iter(roots));
        while let Some(id) = pending.pop() {
            if !is_at_hand(id) && found.insert(id) {
                pending.extend(&self[id].inputs);
                if matches!(self[id].op, Op::Carry { .. }) {
                    let is_final = |(id, node): (NodeId, &Node)| (node.op == Op::Final).then(|| (node.inputs[0], id));
                    pending.extend(finals.get_or_insert_with(|| self.nodes().filter_map(is_final).collect()).get(&id));
                }
            }
        }
        found
    }

    /// The region that `node` hands a value out of.
    pub fn region_left_by(&self, node: &Node) -> Option<RegionId> {
        matches!(node.op, Op::Final | Op::Collect { .. }).then(|| self[node.inputs[0]].region).flatten()
    }

    /// `region` and the regions around it, innermost first.
    pub fn enclosing(&self, region: Option<RegionId>) -> impl Iterator<Item = RegionId> {
        std::iter::successors(region, |region| self.regions[region.0].parent)
    }

    /// The products' multiplications and additions in one run.
    pub fn flops(&self) -> u64 {
        let times =
            |node: &Node| self.enclosing(node.region).map(|it| self.regions[it.0].count as u64).product::<u64>();
        let computed = self.nodes().filter(|(_, node)| !node.is_known);
        computed.map(|(id, node)| self.flops_of(id).saturating_mul(times(node))).fold(0, u64::saturating_add)
    }

    /// How often each node is read, by other nodes and as a root.
    pub fn use_counts(&self) -> Vec<usize> {
        let mut counts = vec![0; self.nodes.len()];
        for id in self.nodes.iter().flat_map(|node| node.inputs.iter().copied()).chain(self.roots()) {
            counts[id.0] += 1;
        }
        counts
    }
}

impl std::ops::Index<NodeId> for Graph {
    type Output = Node;

    fn index(&self, id: NodeId) -> &Node {
        &self.nodes[id.0]
    }
}
