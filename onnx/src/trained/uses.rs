//! What a stored tensor is, by the operators that read it.

use std::collections::{HashMap, HashSet};

use crate::proto;

/// On a node, the rule by which the default exporter's optimiser made it.
const RULE: &str = "pkg.onnxscript.rewriter.rule_name";
/// These hand on the elements of their first operand.
const MOVERS: [&str; 12] = [
    "Cast",
    "CastLike",
    "Expand",
    "Flatten",
    "Identity",
    "Reshape",
    "Slice",
    "Split",
    "Squeeze",
    "Tile",
    "Transpose",
    "Unsqueeze",
];

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Use {
    /// Where a layer takes its weights.
    Weight,
    /// A statistic, a bound, a scale of a resize, or the like.
    Setting,
    /// In plain arithmetic, as both a learned position and a fixed mean are.
    Unclear,
}

pub(super) struct Readers<'a> {
    /// Each with the operand's position.
    readers: HashMap<&'a str, Vec<(&'a proto::Node, usize)>>,
    writers: HashMap<&'a str, &'a proto::Node>,
}

impl<'a> Readers<'a> {
    pub fn of(graph: &'a proto::Graph) -> Self {
        let (mut readers, mut writers) = (HashMap::<_, Vec<_>>::new(), HashMap::new());
        for node in graph.nodes.iter().flat_map(proto::Node::with_nested) {
            for (position, name) in node.inputs.iter().enumerate() {
                readers.entry(name.as_str()).or_default().push((node, position));
            }
            writers.extend(node.outputs.iter().map(|name| (name.as_str(), node)));
        }
        Self { readers, writers }
    }

    pub fn use_of(&self, stored: &proto::Tensor) -> Use {
        let (mut uses, mut seen, mut pending) = (HashSet::new(), HashSet::new(), vec![stored.name.as_str()]);
        while let Some(name) = pending.pop() {
            for &(node, position) in self.reading(name) {
                if node.op_type == "Concat" || position == 0 && MOVERS.contains(&&*node.op_type) {
                    pending.extend(node.outputs.iter().map(String::as_str).filter(|&name| seen.insert(name)));
                    // What is joined to an activation is no weight of the layer that reads both.
                    let is_joined = node.op_type == "Concat" && node.inputs.iter().any(|it| self.is_computed(it));
                    uses.extend(is_joined.then_some(Use::Unclear));
                } else {
                    uses.extend(self.use_by(node, position, stored.dims.len()));
                }
            }
        }
        match [Use::Weight, Use::Setting, Use::Unclear].map(|it| uses.contains(&it)) {
            [true, false, false] => Use::Weight,
            [false, _, false] => Use::Setting,
            _ => Use::Unclear,
        }
    }

    /// Whether the older exporter has made one tensor of several that were equal. It gives the others' names to copies.
    pub fn is_merged(&self, name: &str) -> bool {
        self.reading(name).len() > 1 && self.reading(name).iter().any(|(node, _)| node.op_type == "Identity")
    }

    /// Whether it belongs to a layer that a batch norm may have been folded into.
    pub fn is_filter_with_norm(&self, name: &str, is_computed: bool) -> bool {
        self.reading(name).iter().any(|(node, _)| {
            let is_fused = proto::note(&node.notes, RULE).is_some_and(|rule| rule.contains("BatchNorm"));
            is_fused || is_computed && node.op_type.starts_with("Conv")
        })
    }

    /// None where only its shape or type is read.
    fn use_by(&self, node: &proto::Node, position: usize, rank: usize) -> Option<Use> {
        let other = || self.writer(node.inputs.get(usize::from(position == 0))?);
        Some(match (&*node.op_type, position) {
            ("Shape" | "Size" | "CastLike", _) => return None,
            ("Conv" | "ConvTranspose" | "Gemm" | "PRelu", 1..) | ("DeformConv", 1 | 3) => Use::Weight,
            ("MatMul" | "Einsum" | "Gemm", _) | ("Gather", 0) | ("GRU" | "LSTM" | "RNN", 1..=3 | 7) => Use::Weight,
            (operator, 1 | 2) if operator.ends_with("Normalization") => Use::Weight,
            ("Add", _) if other().is_some_and(|it| self.takes_bias(it, rank)) => Use::Weight,
            ("Mul", _) if rank == 1 && other().is_some_and(|it| self.is_normalised(it)) => Use::Weight,
            ("BatchNormalization", 3..) | ("Clip" | "Pad" | "Resize" | "Upsample" | "Dropout" | "OneHot", 1..) => {
                Use::Setting
            }
            ("Equal" | "Greater" | "GreaterOrEqual" | "Less" | "LessOrEqual" | "Range", _) => Use::Setting,
            ("NegativeLogLikelihoodLoss" | "SoftmaxCrossEntropyLoss", 2) => Use::Setting,
            (operator, 1..) if operator.starts_with("QLinear") || operator.ends_with("uantizeLinear") => Use::Setting,
            _ => Use::Unclear,
        })
    }

    /// Whether what is added to the node's result is the bias of a layer that is written out.
    fn takes_bias(&self, node: &proto::Node, rank: usize) -> bool {
        match &*node.op_type {
            "Conv" | "ConvTranspose" | "Gemm" => node.inputs.len() == 2 && rank == 1,
            "MatMul" => rank == 1,
            "Mul" => rank == 1 && node.inputs.iter().filter_map(|it| self.writer(it)).any(|it| self.is_normalised(it)),
            _ => false,
        }
    }

    /// Whether the node divides by a root, as a layer norm that is written out does.
    fn is_normalised(&self, node: &proto::Node) -> bool {
        let divisor = node.inputs.get(1).and_then(|name| self.writer(name));
        node.op_type == "Div" && divisor.is_some_and(|it| it.op_type == "Sqrt")
    }

    /// Whether a node made it by more than moving elements.
    fn is_computed(&self, name: &str) -> bool {
        let source = |node: &&'a proto::Node| self.writer(node.inputs.first()?);
        let mut chain = std::iter::successors(self.writer(name), source).take(self.writers.len());
        chain.any(|node| !MOVERS.contains(&&*node.op_type) && node.op_type != "Concat")
    }

    fn reading(&self, name: &str) -> &[(&'a proto::Node, usize)] {
        self.readers.get(name).map_or(&[], Vec::as_slice)
    }

    fn writer(&self, name: &str) -> Option<&'a proto::Node> {
        self.writers.get(name).copied()
    }
}
