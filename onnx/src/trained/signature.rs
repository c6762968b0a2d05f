//! What PyTorch's default exporter notes about the model's own tensors.

use std::collections::{BTreeSet, HashMap, HashSet};

use crate::proto::{self, note};

const SIGNATURE: &str = "pkg.torch.export.ExportedProgram.graph_signature";
/// On a tensor, those that the optimiser computed it from, as a list in Python's spelling.
const FOLDED_FROM: &str = "pkg.onnxscript.optimizer.folded_from";

pub(super) struct Signature<'a> {
    /// By their names in the model.
    tensors: HashMap<&'a str, Entry<'a>>,
    /// A line for each, which starts with the name of its call.
    outputs: &'a str,
}

struct Entry<'a> {
    /// Its name in calls.
    operand: &'a str,
    is_parameter: bool,
}

impl<'a> Signature<'a> {
    /// Its lines read `p_fc_weight: PARAMETER target='fc.weight'`.
    pub fn of(graph: &'a proto::Graph) -> Option<Self> {
        let entry = |line: &'a str| {
            let (operand, rest) = line.split_once(": ")?;
            let (kind, target) = rest.split_once(" target='")?;
            Some((target.split('\'').next()?, Entry { operand, is_parameter: kind == "PARAMETER" }))
        };
        let (inputs, outputs) = note(&graph.notes, SIGNATURE)?.split_once("# outputs")?;
        Some(Self { tensors: inputs.lines().filter_map(entry).collect(), outputs })
    }

    /// None for a tensor that the exporter has added.
    pub fn is_parameter(&self, name: &str) -> Option<bool> {
        self.tensors.get(name).map(|entry| entry.is_parameter)
    }

    /// The parameters that the file does not use as the model did. It also leaves out those that the model never reads,
    /// and the second names of tied ones, which changes nothing.
    pub fn rewritten(&self, graph: &'a proto::Graph) -> Vec<&'a str> {
        let stored = HashSet::<&str>::from_iter(graph.initializers.iter().map(|it| &*it.name));
        let parameters = || self.tensors.iter().filter(|(_, entry)| entry.is_parameter);
        let by_operand = HashMap::<_, _>::from_iter(parameters().map(|(&name, entry)| (entry.operand, name)));
        let (mut rewritten, mut named) = (BTreeSet::new(), HashSet::new());
        for node in graph.nodes.iter().flat_map(proto::Node::with_nested) {
            let Some(call) = node.call() else { continue };
            let in_call = BTreeSet::from_iter(words(call).filter_map(|operand| by_operand.get(operand).copied()));
            rewritten.extend(in_call.iter().filter(|name| !stored.contains(*name)));
            let read = node.inputs.iter().filter(|name| self.is_parameter(name) == Some(true));
            rewritten.extend(read.map(String::as_str).filter(|name| !in_call.contains(name)));
            named.extend(in_call);
        }
        let sources = graph.inner_values.iter().filter_map(|value| note(&value.notes, FOLDED_FROM));
        let sources = sources.flat_map(|list| list.split('\''));
        rewritten.extend(sources.filter(|name| self.is_parameter(name) == Some(true)));
        // Where tensors were computed ahead, or calls are missing, a parameter that is gone may have been used.
        let is_added =
            |it: &proto::Tensor| !it.dims.is_empty() && it.is_float() && self.is_parameter(&it.name).is_none();
        if named.is_empty() || graph.initializers.iter().any(is_added) || self.lacks_arithmetic(graph) {
            rewritten.extend(parameters().map(|(&name, _)| name).filter(|name| !stored.contains(name)));
        }
        rewritten.into_iter().collect()
    }

    /// Whether a sum or a product is read but never made. The optimiser drops one whose operand happens to be 0 or 1.
    fn lacks_arithmetic(&self, graph: &'a proto::Graph) -> bool {
        let calls = || graph.nodes.iter().flat_map(proto::Node::with_nested).filter_map(proto::Node::call);
        let made = HashSet::<&str>::from_iter(
            calls().filter_map(|call| call.strip_prefix('%').and_then(|it| words(it).next())),
        );
        let read = calls().flat_map(|call| call.split('%').skip(1)).chain(self.outputs.lines());
        let is_arithmetic = |name: &&str| {
            ["add", "sub", "mul", "div"].contains(&name.trim_end_matches(|c: char| c.is_ascii_digit() || c == '_'))
        };
        read.filter_map(|text| words(text).next()).filter(is_arithmetic).any(|name| !made.contains(name))
    }
}

fn words(text: &str) -> impl Iterator<Item = &str> {
    text.split(|c: char| !c.is_alphanumeric() && c != '_')
}
