//! Attention for GPUs, forward and backward, in kernels that never store a matrix of all queries and keys.
//!
//! It is known by its structure, however it was spelled. The *scores* are the nodes that follow elementwise from an
//! *inner product* of queries and keys. All that read them must be *sinks*: products, and sums over the keys. Each sink
//! is one kernel, which computes the scores that it needs anew. The first computes the softmax as it goes, and keeps
//! each row's maximum and sum, its *statistics*, for the others.

mod gate;
mod lower;
mod softmax;

use std::collections::{BTreeMap, BTreeSet};

use tenure_core::{DType, DeviceClass, Target};
use tenure_graph::ir::{Func, Graph, Node, NodeId, Op, Reduction};

use self::softmax::Softmax;
use super::partition::literal;

/// Of queries and of keys. Fewer leave a workgroup idle, and more would loop beyond a driver's limit.
const LENGTHS: std::ops::RangeInclusive<usize> = 8..=32_768;
const DEEPEST: usize = 256;
/// Masks, a softmax, dropout and their gradients take far fewer.
const MOST_SCORES: usize = 128;

#[derive(Clone)]
pub(crate) struct Attention {
    /// That of the queries and keys and, with backward, that of the result's gradient and the values.
    pub inner_products: Vec<NodeId>,
    pub(super) sinks: BTreeMap<NodeId, Sink>,
    pub(super) softmax: Softmax,
    /// The nodes that must not be stored.
    pub(super) inlined: BTreeSet<NodeId>,
    /// Those that need not be: the queries or keys times a number.
    pub(super) scaled: Vec<NodeId>,
}

#[derive(Clone)]
pub(super) struct Sink {
    /// Which of its operands is a score.
    operand: usize,
    /// Whether that has the keys before the queries.
    is_flipped: bool,
    pub inner_products: Vec<NodeId>,
}

impl Attention {
    /// The sinks and the statistics.
    pub fn results(&self) -> impl Iterator<Item = NodeId> {
        self.sinks.keys().copied().chain([self.softmax.greatest, self.softmax.sum])
    }

    pub(super) fn is_statistic(&self, id: NodeId) -> bool {
        [self.softmax.greatest, self.softmax.sum].contains(&id)
    }

    pub(super) fn keeps_statistics_in(&self, sink: NodeId) -> bool {
        sink == self.softmax.result && self.softmax.is_read_later
    }

    /// The inner products whose FLOPs a plan counts with this sink, though others compute them too.
    pub(super) fn counted_in(&self, sink: NodeId) -> impl Iterator<Item = NodeId> {
        let counter = move |id: &NodeId| match self.sinks[&self.softmax.result].inner_products.contains(id) {
            true => Some(self.softmax.result),
            false => self.sinks.iter().rev().find(|it| it.1.inner_products.contains(id)).map(|it| *it.0),
        };
        self.inner_products.iter().copied().filter(move |id| counter(id) == Some(sink))
    }
}

/// None for a software driver, where the kernel's barriers would cost more than the memory saves.
pub(crate) fn attentions(graph: &Graph, target: &Target) -> Vec<Attention> {
    let is_maximum = |node: &Node| matches!(node.op, Op::Reduce { kind: Reduction::Max, .. });
    if target.class == DeviceClass::Software || !graph.nodes.iter().any(is_maximum) {
        return Vec::new();
    }
    let mut readers = vec![Vec::new(); graph.nodes.len()];
    graph.nodes().for_each(|(id, node)| node.inputs.iter().for_each(|input| readers[input.0].push(id)));
    let search = Search { graph, readers, roots: graph.roots().collect() };
    let (mut found, mut taken) = (Vec::new(), BTreeSet::new());
    for (id, _) in graph.nodes().filter(|(id, _)| is_inner_product(graph, *id)) {
        let Some(attention) = (!taken.contains(&id)).then(|| search.attention_from(id)).flatten() else { continue };
        let nodes = Vec::from_iter(attention.results().chain(attention.inlined.iter().copied()));
        if nodes.iter().all(|id| !taken.contains(id)) {
            taken.extend(nodes);
            found.push(attention);
        }
    }
    found
}

fn is_inner_product(graph: &Graph, id: NodeId) -> bool {
    let is_computed = graph[id].op == Op::MatMul && !graph[id].is_known && graph[id].ty.dtype == DType::F32;
    let fits =
        |it: tenure_core::Product| it.depth <= DEEPEST && LENGTHS.contains(&it.rows) && LENGTHS.contains(&it.columns);
    is_computed && graph.product_at(id).is_some_and(fits)
}

struct Search<'g> {
    graph: &'g Graph,
    readers: Vec<Vec<NodeId>>,
    roots: BTreeSet<NodeId>,
}

/// Each with whether it has the keys before the queries.
type Scores = BTreeMap<NodeId, bool>;

impl Search<'_> {
    fn attention_from(&self, first: NodeId) -> Option<Attention> {
        let (graph, scores) = (self.graph, self.scores_from(first)?);
        let inner_products = Vec::from_iter(scores.keys().copied().filter(|&id| graph[id].op == Op::MatMul));
        let readers = scores.keys().flat_map(|id| &self.readers[id.0]).filter(|id| !scores.contains_key(id));
        let mut sinks: BTreeMap<_, _> =
            readers.map(|&id| Some((id, self.sink(id, &scores)?))).collect::<Option<_>>()?;
        let (softmax, of_rows) = self.softmax(&scores, &sinks)?;
        sinks.retain(|id, _| ![softmax.greatest, softmax.sum].contains(id));

        let mut inlined = BTreeSet::from_iter(scores.keys().copied().chain(of_rows));
        self.add_private_operands(&mut inlined, &scores);
        let is_in_region = inlined.iter().chain(sinks.keys()).all(|&id| graph[id].region == graph[first].region);
        let is_private = inlined.iter().chain([&softmax.greatest]).all(|id| !self.roots.contains(id));
        let is_nested = inner_products.iter().flat_map(|&id| &graph[id].inputs).any(|id| scores.contains_key(id));
        let scaled =
            inner_products.iter().flat_map(|&id| &graph[id].inputs).filter_map(|&id| self.scaling(id)).collect();
        let attention = Attention { inner_products, sinks, softmax, inlined, scaled };
        (is_in_region && is_private && !is_nested && attention.inner_products.len() <= 2).then_some(attention)
    }

    /// All that follow elementwise from `first`, and from the other inner products that those read.
    fn scores_from(&self, first: NodeId) -> Option<Scores> {
        let (graph, mut scores, mut pending) = (self.graph, Scores::new(), vec![(first, false)]);
        while let Some((id, is_flipped)) = pending.pop() {
            match scores.insert(id, is_flipped) {
                Some(earlier) if earlier == is_flipped => continue,
                None if scores.len() <= MOST_SCORES && !(is_flipped && graph[id].op == Op::MatMul) => {}
                _ => return None,
            }
            pending.extend(self.readers[id.0].iter().filter_map(|&it| Some((it, is_flipped ^ self.flips(it)?))));
            if let Some(flips) = self.flips(id) {
                let operands = graph[id].inputs.iter().filter(|&&it| self.leads_to_inner_product(it));
                pending.extend(operands.map(|&it| (it, is_flipped ^ flips)));
            }
        }
        Some(scores)
    }

    /// For a node that keeps its operands' matrices as they are or transposes them, which of the two.
    fn flips(&self, id: NodeId) -> Option<bool> {
        let node = &self.graph[id];
        let (shape, rank) = (&node.ty.shape, node.ty.shape.len());
        let matrix = shape.last_chunk::<2>().filter(|_| !node.is_known)?;
        match &node.op {
            Op::Map(_) => Some(false),
            Op::Reshape(_) => self.graph[node.inputs[0]].ty.shape.ends_with(matrix).then_some(false),
            Op::Permute(order) => order.iter().copied().eq((0..rank - 2).chain([rank - 1, rank - 2])).then_some(true),
            _ => None,
        }
    }

    fn leads_to_inner_product(&self, id: NodeId) -> bool {
        let (mut seen, mut pending) = (BTreeSet::new(), vec![id]);
        while let Some(id) = pending.pop().filter(|_| seen.len() < MOST_SCORES) {
            if is_inner_product(self.graph, id) {
                return true;
            }
            if seen.insert(id) && self.flips(id).is_some() {
                pending.extend(&self.graph[id].inputs);
            }
        }
        false
    }

    fn sink(&self, id: NodeId, scores: &Scores) -> Option<Sink> {
        let (graph, node) = (self.graph, &self.graph[id]);
        let mut operands = (0..node.inputs.len()).filter(|&at| scores.contains_key(&node.inputs[at]));
        let operand = operands.next().filter(|_| operands.next().is_none())?;
        let is_flipped = scores[&node.inputs[operand]];
        let is_sink = match &node.op {
            Op::Reduce { axes, .. } => !is_flipped && axes[..] == [node.ty.shape.len() - 1],
            // A wider one would compute its scores many times over.
            Op::MatMul => node.ty.shape[node.ty.shape.len() - 1 - operand] <= DEEPEST,
            _ => false,
        };
        let sources = graph.ancestors_until([node.inputs[operand]], |id| !scores.contains_key(&id));
        let inner_products = sources.into_iter().filter(|&id| graph[id].op == Op::MatMul).collect();
        (is_sink && node.ty.dtype == DType::F32).then_some(Sink { operand, is_flipped, inner_products })
    }

    /// The product with a number that the node is a view of.
    fn scaling(&self, id: NodeId) -> Option<NodeId> {
        let is_number = |id: NodeId| match &self.graph[id] {
            node if matches!(node.op, Op::Broadcast(_)) => self.graph[node.inputs[0]].ty.elements() == 1,
            node => literal(node).is_some(),
        };
        match (&self.graph[id].op, &self.graph[id].inputs[..]) {
            (Op::Map(Func::Mul), factors) => factors.iter().any(|&it| is_number(it)).then_some(id),
            (Op::Reshape(_) | Op::Permute(_) | Op::Broadcast(_), &[source])
            | (Op::Map(Func::Mask), &[_, source, _]) => self.scaling(source),
            _ => None,
        }
    }

    /// Adds the matrices that only scores need, as dropout's random numbers are.
    fn add_private_operands(&self, inlined: &mut BTreeSet<NodeId>, scores: &Scores) {
        let elementwise = scores.keys().filter(|&&id| self.flips(id).is_some());
        let mut pending = BTreeSet::from_iter(elementwise.flat_map(|&id| &self.graph[id].inputs).copied());
        while let Some(id) = pending.pop_last() {
            let readers = &self.readers[id.0];
            let is_alike = |it: &NodeId| inlined.contains(it) && self.graph[*it].region == self.graph[id].region;
            if self.flips(id).is_some()
                && !self.roots.contains(&id)
                && readers.iter().all(is_alike)
                && inlined.insert(id)
            {
                pending.extend(&self.graph[id].inputs);
            }
        }
    }
}
