//! What of an ONNX file is trained. The format does not say, and exporters put their own constants among the weights.

use std::collections::HashSet;

use super::{Model, proto, tensor};
use crate::Array;
use crate::ir::Kind;

impl Model {
    /// The names of the initialisers that become parameters.
    pub fn weights(&self) -> impl Iterator<Item = &str> {
        self.weight_tensors().map(|tensor| tensor.name.as_str())
    }

    /// Whether a batch norm takes its statistics from the batch.
    #[doc(hidden)]
    pub fn has_batch_statistics(&self) -> bool {
        norms(&self.graph).flat_map(|node| &node.attributes).any(|it| it.name == "training_mode" && it.int != 0)
    }

    /// A weight which shows that the exporter has changed the model's parameters: it has a generated name, or it is a
    /// freshly initialised vector that several nodes read.
    #[doc(hidden)]
    pub fn rewritten_weight(&self) -> Option<&str> {
        let (mut read, mut shared) = (HashSet::new(), HashSet::new());
        for node in &self.graph.nodes {
            let inputs = HashSet::<_>::from_iter(&node.inputs);
            shared.extend(inputs.into_iter().filter(|&name| !read.insert(name) || node.op_type == "Identity"));
        }
        let is_rewritten = |stored: &&proto::Tensor| {
            let is_shared = stored.dims.len() == 1 && shared.contains(&stored.name);
            let is_suspect = |array: Array| match self.kind_of(&stored.name, &array) {
                Kind::Trainable => is_generated(&stored.name) || array.uniform().is_some(),
                _ => false,
            };
            (is_shared || is_generated(&stored.name)) && tensor::decode(stored, &self.folders).is_ok_and(is_suspect)
        };
        self.weight_tensors().find(is_rewritten).map(|stored| stored.name.as_str())
    }

    /// Not trained are a batch norm's statistics, a mask with infinities, and an exporter's fill of one value.
    pub(super) fn kind_of(&self, name: &str, array: &Array) -> Kind {
        let is_statistic = self.statistics.contains(name);
        let is_mask = array.as_floats().is_some_and(|values| values.iter().any(|value| value.is_infinite()));
        let is_fill = is_generated(name) && array.uniform().is_some();
        if is_statistic || is_mask || is_fill { Kind::Buffer } else { Kind::Trainable }
    }

    fn weight_tensors(&self) -> impl Iterator<Item = &proto::Tensor> {
        let is_float =
            |stored: &proto::Tensor| tensor::dtype(stored.element.into()).is_ok_and(|dtype| dtype.is_float());
        self.graph.initializers.iter().filter(move |stored| is_float(stored) && !stored.dims.is_empty())
    }
}

pub(super) fn statistics(graph: &proto::Graph) -> HashSet<String> {
    norms(graph).flat_map(|node| node.inputs.iter().skip(3)).cloned().collect()
}

fn norms(graph: &proto::Graph) -> impl Iterator<Item = &proto::Node> {
    graph.nodes.iter().filter(|node| node.op_type == "BatchNormalization")
}

/// As PyTorch's two exporters name what has no name in the model.
fn is_generated(name: &str) -> bool {
    name.starts_with("onnx::") || name.strip_prefix("val_").is_some_and(|number| number.parse::<u32>().is_ok())
}
