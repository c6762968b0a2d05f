//! What of an ONNX file is trained. The format does not say, and exporters put buffers and constants among the weights.

mod signature;
mod uses;

use std::collections::HashMap;

use tenure_core::{Array, Kind};
use tenure_graph::ir::{Doubt, DoubtKind};

use self::signature::Signature;
use self::uses::{Readers, Use};
use super::external::Folders;
use super::{Model, proto, tensor};

/// How PyTorch's older exporter starts the name of a tensor that it has computed from others.
const COMPUTED: &str = "onnx::";

#[derive(Default)]
pub(super) struct Roles {
    /// Of the initialisers that become parameters. The others are constants.
    kinds: HashMap<String, Kind>,
    pub doubts: Vec<Doubt>,
}

impl Roles {
    pub fn of(graph: &proto::Graph, producer: &str, folders: &Folders) -> Self {
        let floats = Vec::from_iter(graph.initializers.iter().filter(|stored| stored.is_float()));
        let readers = Readers::of(graph);
        match Signature::of(graph) {
            Some(signature) => Self::by_signature(&floats, &signature, signature.rewritten(graph), &readers),
            None => Self::by_use(&floats, producer == "pytorch", &readers, folders),
        }
    }

    /// None for a constant. A mask with infinities is never trained.
    pub fn kind(&self, name: &str, array: &Array) -> Option<Kind> {
        let is_mask = array.as_floats().is_some_and(|values| values.iter().any(|value| value.is_infinite()));
        self.kinds.get(name).map(|&kind| if is_mask { Kind::Buffer } else { kind })
    }

    fn by_signature(
        floats: &[&proto::Tensor],
        signature: &Signature<'_>,
        rewritten: Vec<&str>,
        readers: &Readers<'_>,
    ) -> Self {
        let kind = |stored: &proto::Tensor| match signature.is_parameter(&stored.name) {
            Some(true) => Some(Kind::Trainable),
            _ if stored.dims.is_empty() => None,
            // What the exporter has made of weights stands in their place.
            None if !rewritten.is_empty() && readers.use_of(stored) == Use::Weight => Some(Kind::Trainable),
            _ => Some(Kind::Buffer),
        };
        let kinds = floats.iter().filter_map(|stored| Some((stored.name.clone(), kind(stored)?))).collect();
        let doubt = |name: &str| Doubt { name: name.into(), cause: DoubtKind::Rewritten };
        Self { kinds, doubts: rewritten.into_iter().map(doubt).collect() }
    }

    fn by_use(floats: &[&proto::Tensor], is_from_pytorch: bool, readers: &Readers<'_>, folders: &Folders) -> Self {
        let mut roles = Self::default();
        for &stored in floats {
            let (name, usage) = (&stored.name, readers.use_of(stored));
            let is_computed = name.starts_with(COMPUTED);
            // PyTorch writes its constants as nodes, and others write them as initialisers.
            if stored.dims.is_empty() && (!is_from_pytorch || usage == Use::Setting) {
                continue;
            }
            let is_fixed = usage == Use::Setting;
            roles.kinds.insert(name.clone(), if is_fixed { Kind::Buffer } else { Kind::Trainable });
            let is_folded = readers.is_filter_with_norm(name, is_computed);
            let is_copy = is_computed && floats.iter().any(|other| is_transpose(stored, other, folders));
            let cause = match usage {
                _ if is_fixed => continue,
                _ if is_folded || is_copy || readers.is_merged(name) => DoubtKind::Rewritten,
                Use::Unclear => DoubtKind::Unmarked,
                _ => continue,
            };
            roles.doubts.push(Doubt { name: name.clone(), cause });
        }
        roles
    }
}

/// Whether a weight that two layers share has become two tensors. Those that the exporter computed are not compared,
/// since they would be one if they were equal.
fn is_transpose(computed: &proto::Tensor, other: &proto::Tensor, folders: &Folders) -> bool {
    let (&[rows, columns], false) = (&computed.dims[..], other.name.starts_with(COMPUTED)) else { return false };
    if other.dims != [columns, rows] {
        return false;
    }
    let [Ok(computed), Ok(other)] = [computed, other].map(|stored| tensor::decode(stored, folders)) else {
        return false;
    };
    let (rows, columns) = (rows as usize, columns as usize);
    (0..rows * columns).all(|at| computed.get(at) == other.get(at % columns * rows + at / columns))
}

impl proto::Tensor {
    fn is_float(&self) -> bool {
        tensor::dtype(self.element.into()).is_ok_and(|dtype| dtype.is_float())
    }
}

impl Model {
    /// The names of the initialisers that become parameters.
    pub fn weights(&self) -> impl Iterator<Item = &str> {
        let names = self.graph.initializers.iter().map(|tensor| tensor.name.as_str());
        names.filter(|&name| self.roles.kinds.contains_key(name))
    }

    /// Whether a batch norm takes its statistics from the batch.
    pub fn has_batch_statistics(&self) -> bool {
        let is_set = |node: &proto::Node, name| node.attributes.iter().any(|it| it.name == name && it.int != 0);
        let mut norms = self.graph.nodes.iter().filter(|node| node.op_type == "BatchNormalization");
        norms.any(|node| is_set(node, "training_mode") || self.opset < 7 && !is_set(node, "is_test"))
    }
}
