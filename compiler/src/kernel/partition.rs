//! Decides which nodes are stored. Every other node is computed inside each kernel that reads it.

use std::collections::{BTreeSet, HashMap};

use tenure_core::{DType, Kind, Scalar, Target};
use tenure_graph::ir::{FoldTerms, Func, Graph, Node, NodeId, Op, RegionId};

use super::attention::{Attention, attentions};
use super::ports::Ports;
use super::prologue::Prologue;
use super::row_wise::RowGroup;

/// Bounds the expression that one kernel inlines, and with it the shader's size and the compiler's recursion.
pub(super) const LARGEST_EXPRESSION: usize = 160;

pub(super) struct Partition {
    pub is_stored: Vec<bool>,
    /// The stored nodes that computing each node reads.
    pub sources: Vec<BTreeSet<NodeId>>,
    /// For a stored map, the reductions of its rows that its own kernel computes.
    pub stages: HashMap<NodeId, Vec<NodeId>>,
    /// For a thin product, the left operand that its own kernel computes.
    pub prologues: HashMap<NodeId, Prologue>,
    attentions: Vec<Attention>,
    /// For each sink and statistic of those, which.
    attending: HashMap<NodeId, usize>,
}

/// Who needs a node's elements.
#[derive(Clone, Copy, PartialEq)]
enum Demand {
    Nobody,
    /// One kernel, each element about once. It is named by its node and, for a concatenation, the operand.
    One(NodeId, usize),
    /// Several kernels, each element about once in each.
    Several,
    Many,
}

impl Partition {
    pub fn new(graph: &Graph, ports: &Ports, target: &Target) -> Self {
        let mut attentions = attentions(graph, target);
        let mut partition = loop {
            let partition = Self::with(attentions, graph, ports, target);
            // Attention that needs more bindings than there are, say, is left to the other kernels.
            let is_fused = |it: &Attention| it.inlined.iter().all(|id| !partition.is_stored[id.0]);
            if partition.attentions.iter().all(is_fused) {
                break partition;
            }
            attentions = partition.attentions.iter().filter(|it| is_fused(it)).cloned().collect();
        };
        partition.join_row_groups(graph, ports, target);
        partition.join_prologues(graph, ports, target);
        partition
    }

    fn with(attentions: Vec<Attention>, graph: &Graph, ports: &Ports, target: &Target) -> Self {
        let inlined = attentions.iter().flat_map(|it| it.inlined.iter().chain(&it.scaled)).copied().collect();
        let is_stored = stored_by_demand(graph, ports, &inlined);
        let numbered = attentions.iter().enumerate();
        let attending = numbered.flat_map(|(number, it)| it.results().map(move |id| (id, number))).collect();
        let (sources, stages, prologues) = Default::default();
        let mut partition = Self { is_stored, sources, stages, prologues, attentions, attending };
        partition.store_to_limits(graph, ports, target);
        partition
    }

    /// The attention whose kernels compute the node.
    pub fn attention_of(&self, id: NodeId) -> Option<&Attention> {
        self.attending.get(&id).map(|&number| &self.attentions[number])
    }

    fn join_row_groups(&mut self, graph: &Graph, ports: &Ports, target: &Target) {
        let mut uses = graph.use_counts();
        uses.iter_mut().zip(&ports.is_handed_over).for_each(|(count, &is_read)| *count += usize::from(is_read));
        for (id, _) in graph.nodes().rev() {
            let group = self.is_stored[id.0].then(|| RowGroup::ending_at(graph, id, &uses)).flatten();
            let Some(RowGroup { stages, inner }) = group else { continue };
            let reads = inner.iter().chain([&id]).flat_map(|member| &self.sources[member.0]);
            let reads = BTreeSet::from_iter(reads.copied().filter(|read| !inner.contains(read)));
            if reads.len() < target.max_bindings && stages.iter().all(|&stage| self.attention_of(stage).is_none()) {
                inner.iter().for_each(|member| self.is_stored[member.0] = false);
                self.sources[id.0] = reads;
                self.stages.insert(id, stages);
            }
        }
    }

    /// The stored nodes that reading `id` reads.
    pub fn read_through(&self, id: NodeId) -> BTreeSet<NodeId> {
        if self.is_stored[id.0] { [id].into() } else { self.sources[id.0].clone() }
    }

    pub fn read_to_compute(&self, id: NodeId) -> BTreeSet<NodeId> {
        self.sources[id.0].clone()
    }

    /// Stores more operands wherever a kernel would bind too many tensors or grow too large.
    fn store_to_limits(&mut self, graph: &Graph, ports: &Ports, target: &Target) {
        let max_reads = target.max_bindings - 1;
        let mut sizes: Vec<usize> = Vec::new();
        for (id, node) in graph.nodes() {
            let is_leaf = matches!(node.op, Op::Concat { .. })
                || node.is_known && self.is_stored[id.0]
                || ports.needs_no_kernel(graph, id);
            // A softmax's sums lie in one tensor with its maxima.
            let maxima = self.attention_of(id).filter(|it| it.softmax.sum == id).map(|it| [it.softmax.greatest]);
            let operands = if is_leaf { &[][..] } else { maxima.as_ref().map_or(&node.inputs[..], |it| it) };
            loop {
                let inlined = || operands.iter().copied().filter(|id| !self.is_stored[id.0]);
                let sources: BTreeSet<_> = operands.iter().flat_map(|&id| self.read_through(id)).collect();
                // A product's weights are packed into a tensor of their own, even if its other operand reads them too.
                let is_crowded = sources.len() + usize::from(node.op.is_contraction()) > max_reads;
                let inner: usize = inlined().map(|id| sizes[id.0]).sum();
                let size = match fold_terms(graph, node) {
                    Some(terms) => terms * (inner + 2),
                    // Its flags come down to one comparison.
                    None if node.op == Op::Map(Func::Mask) => {
                        inlined().find(|&id| id == node.inputs[1]).map_or(0, |id| sizes[id.0]) + 2
                    }
                    None if regroups_axes(graph, node) => 2 * inner + 8,
                    None => inner + 1,
                };
                let culprit = match (is_crowded, size > LARGEST_EXPRESSION) {
                    (true, _) => inlined().max_by_key(|id| self.sources[id.0].len()),
                    (_, true) => inlined().max_by_key(|id| sizes[id.0]),
                    _ => None,
                };
                let Some(culprit) = culprit else {
                    self.sources.push(sources);
                    sizes.push(size);
                    break;
                };
                self.is_stored[culprit.0] = true;
            }
        }
    }
}

/// The value of all elements, if a kernel can spell it out and needs no tensor.
pub(super) fn literal(node: &Node) -> Option<Scalar> {
    match &node.op {
        Op::Constant(array) => array.uniform(),
        _ => None,
    }
}

/// The region in which the kernels that produce `node` run.
pub(super) fn kernel_region(graph: &Graph, node: &Node) -> Option<RegionId> {
    match node.op {
        Op::Carry { region, .. } => graph.regions[region.0].parent,
        _ => graph.region_left_by(node).or(node.region),
    }
}

fn fold_terms(graph: &Graph, node: &Node) -> Option<usize> {
    let Op::Fold { axis, stride, dilation, .. } = node.op else { return None };
    let from = &graph[node.inputs[0]].ty.shape;
    Some(FoldTerms::new(from[axis], from[from.len() - 1], stride, dilation).count)
}

fn regroups_axes(graph: &Graph, node: &Node) -> bool {
    let long_axes = |node: &Node| node.ty.shape.iter().copied().filter(|&size| size > 1).collect::<Vec<_>>();
    matches!(node.op, Op::Reshape(_)) && long_axes(node) != long_axes(&graph[node.inputs[0]])
}

impl Demand {
    fn add(&mut self, more: Self) {
        *self = match (*self, more) {
            (so_far, _) if so_far == Self::Nobody || so_far == more => more,
            (Self::Many, _) | (_, Self::Many) => Self::Many,
            _ => Self::Several,
        };
    }
}

/// Goes from the last node to the first. Each is stored or not by the demand for it, and passes a demand to its operands.
fn stored_by_demand(graph: &Graph, ports: &Ports, inlined: &BTreeSet<NodeId>) -> Vec<bool> {
    let uses = graph.use_counts();
    let repeats = Vec::from_iter(graph.nodes().map(|(id, _)| graph.repeats_elements(id)));
    let (trails, is_position) = (trailing_products(graph, &uses), positions(graph));
    // A product that is stored anyway, less its mean say, is cheaper to compute again than to store too.
    let is_shifted_anchor = |node: &Node| match (&node.op, &node.inputs[..]) {
        (Op::Map(Func::Sub), &[x, shift]) => graph[x].op.is_contraction() && uses[x.0] > 1 && repeats[shift.0],
        _ => false,
    };
    // Loading widens its elements anyway.
    let is_from_a_cache = |id: NodeId| {
        let is_cache = |id: NodeId| graph.slot_at(id).is_some_and(|slot| slot.kind == Kind::Cache);
        graph.sources_of_view(id).any(|id| is_cache(id) || matches!(graph[id].op, Op::Update { .. }))
    };
    // One kernel for all pieces of a streamed table would need them on the device at once.
    let is_from_a_table =
        |&id: &NodeId| matches!(graph[id].op, Op::Gather { .. }) && graph.is_frozen(graph[id].inputs[0]);

    let mut is_stored = ports.is_handed_over.clone();
    let mut demands = vec![Demand::Nobody; graph.nodes.len()];
    graph.commits.iter().for_each(|commit| demands[commit.value.0].add(Demand::One(commit.slot, 0)));
    for (id, node) in graph.nodes().rev() {
        if ports.needs_no_kernel(graph, id) {
            is_stored[id.0] = true;
            continue;
        }
        is_stored[id.0] |= match node.op {
            _ if node.is_known => !repeats[id.0] && literal(node).is_none(),
            _ if node.op.is_view() || is_position[id.0] || inlined.contains(&id) => false,
            Op::Map(Func::Cast(_)) if is_from_a_cache(node.inputs[0]) && node.ty.dtype == DType::F32 => false,
            Op::Map(Func::Select) if node.inputs[1..].iter().any(is_from_a_table) => true,
            Op::Map(_) if is_shifted_anchor(node) => demands[id.0] == Demand::Many,
            Op::Map(_) | Op::Fold { .. } => matches!(demands[id.0], Demand::Several | Demand::Many),
            _ => true,
        };
        let own = if is_stored[id.0] { Demand::One(id, 0) } else { demands[id.0] };
        for (operand, &input) in node.inputs.iter().enumerate() {
            demands[input.0].add(match node.op {
                _ if graph[input].region != kernel_region(graph, node) || inlined.contains(&id) => Demand::Many,
                Op::Concat { .. } => Demand::One(id, operand),
                Op::Update { .. } if operand == 2 => own,
                Op::Map(Func::Mask) if trails[input.0] => Demand::Many,
                Op::Map(_) | Op::Reshape(_) | Op::Permute(_) | Op::Carry { .. } | Op::Final | Op::Collect { .. } => own,
                Op::Reduce { .. } | Op::Slice { .. } | Op::Pad { .. } | Op::Fold { .. } if !trails[input.0] => own,
                _ => Demand::Many,
            });
        }
    }
    is_stored
}

/// For each node, whether it can be the epilogue of a product, which is the cheapest place for it.
fn trailing_products(graph: &Graph, uses: &[usize]) -> Vec<bool> {
    let mut trails = Vec::<bool>::new();
    for (_, node) in graph.nodes() {
        let follows = node.op.is_one_to_one() && node.inputs.iter().any(|id| trails[id.0] && uses[id.0] == 1);
        trails.push(node.op.is_contraction() || follows);
    }
    trails
}

/// For each node, whether it adds, multiplies or compares coordinates and sizes, which costs less than a load.
fn positions(graph: &Graph) -> Vec<bool> {
    let mut is_position = Vec::<bool>::new();
    for (_, node) in graph.nodes() {
        let is_cheap = match node.op {
            Op::Iota(_) | Op::Size(_) | Op::Map(Func::Add | Func::Sub | Func::Mul | Func::Cast(_) | Func::Detach) => {
                true
            }
            Op::Map(Func::Less | Func::LessEqual) => true,
            _ => node.op.is_movement() || literal(node).is_some(),
        };
        is_position.push(is_cheap && !node.ty.dtype.is_float() && node.inputs.iter().all(|id| is_position[id.0]));
    }
    is_position
}
