//! Chooses the tensors that are stored in fewer bits. Kernels still compute and accumulate in `f32`.

use std::collections::HashSet;

use tenure_core::plan::TensorId;
use tenure_core::{DType, Encoding, Scalar, Target};
use tenure_graph::ir::{Func, Graph, NodeId, Op};

use super::anchor::Anchor;
use super::derivation::{Arrangement, Derivation};
use super::expr::Expr;
use super::fused::{Home, Kernel, Kernels, Store};
use crate::Precision;

impl Kernels {
    /// Narrows the weights of products and gathers, and the activations that only forward kernels write.
    pub fn choose_encodings(&mut self, graph: &Graph, precision: Precision, target: &Target) {
        let operands = large_operands(graph);
        self.narrow_without_loss(graph, &operands);
        let Some(narrow) = precision.narrow_encoding() else { return };
        let exact = self.exact(narrow, target);
        for (id, tensor) in self.tensors.iter_mut().enumerate() {
            let is_large = match &tensor.home {
                Home::Weights(derivation) => operands.contains(&derivation.node),
                home => matches!(home, Home::Arena),
            };
            if is_large
                && tensor.encoding.is_plain()
                && narrow.can_hold(tensor.ty.dtype)
                && !exact.contains(&TensorId(id))
            {
                tensor.encoding = narrow;
            }
        }
        for kernel in self.kernels.iter_mut().filter(|it| self.tensors[it.output.0].encoding == narrow) {
            clear_padding(kernel);
        }
    }

    /// Stores codes in their bits, and the weights that the model has in 16 bits in those.
    fn narrow_without_loss(&mut self, graph: &Graph, operands: &HashSet<NodeId>) {
        let returned = HashSet::<_>::from_iter(self.outputs.iter().map(|port| port.tensor.0));
        let moved = HashSet::<_>::from_iter(self.kernels.iter().filter(|it| it.is_transfer()).flat_map(Kernel::reads));
        for (id, tensor) in self.tensors.iter_mut().enumerate() {
            let Home::Weights(Derivation { node, arrangement }) = &tensor.home else { continue };
            let is_transformed = matches!(arrangement, Arrangement::Winograd(_));
            if operands.contains(node) && !is_transformed && !returned.contains(&id) && !moved.contains(&TensorId(id)) {
                tensor.encoding = narrow_encoding(graph, *node).unwrap_or(tensor.encoding);
            }
        }
    }

    /// Whether the kernel takes one more binding, in which it flags a value that its output cannot hold.
    pub fn may_overflow(&self, kernel: &Kernel) -> bool {
        self.tensors[kernel.output.0].encoding.largest().is_some() && !kernel.is_transfer()
    }

    /// The tensors that must keep all their bits.
    fn exact(&self, narrow: Encoding, target: &Target) -> HashSet<TensorId> {
        let ports = self.inputs.iter().chain(&self.outputs).chain(&self.requirements);
        let mut exact = HashSet::from_iter(ports.map(|port| port.tensor));
        exact.extend(self.leading_to_a_softmax());
        exact.extend(self.tensors().filter(|(_, tensor)| tensor.is_scratch).map(|(id, _)| id));
        for kernel in &self.kernels {
            if !can_narrow_its_output(kernel, target) || stores_number_beyond(kernel, narrow) {
                exact.insert(kernel.output);
            }
            if let Anchor::Transfer { source, .. } = kernel.anchor {
                exact.insert(source);
            } else if let Home::Replacing(present) = self.tensors[kernel.output.0].home {
                exact.insert(present);
            }
            exact.extend(read_to_the_last_bit(kernel).chain(kernel.statistics));
        }
        exact
    }

    /// All that lead to one elementwise, since they may hold a mask's -1e9 or the like.
    fn leading_to_a_softmax(&self) -> HashSet<TensorId> {
        let mut masked = HashSet::new();
        for kernel in self.kernels.iter().rev() {
            let exprs = &kernel.exprs;
            if masked.contains(&kernel.output) {
                masked.extend(exprs.loads(kernel.stores.iter().flat_map(Store::roots)).map(|(tensor, _)| tensor));
            }
            let is_shifted = |operands: &[_]| matches!(exprs[operands[0]], Expr::Apply(Func::Sub, _));
            let is_power = |&id: &_| matches!(&exprs[id], Expr::Apply(Func::Exp, operands) if is_shifted(operands));
            let powers = exprs.needed(kernel.roots()).into_iter().filter(is_power);
            masked.extend(exprs.loads(powers).map(|(tensor, _)| tensor));
        }
        masked
    }
}

/// The operands of products, the tables of gathers, and what is unpacked for either.
fn large_operands(graph: &Graph) -> HashSet<NodeId> {
    let stored = |id: NodeId| graph.sources_of_view(id).find(|&it| !graph.repeats_elements(it)).unwrap_or(id);
    let operands = graph.nodes().flat_map(|(_, node)| match node.op {
        Op::MatMul | Op::Conv(_) => node.inputs.clone(),
        Op::Gather { .. } => vec![node.inputs[0]],
        Op::Map(Func::Unpack) => vec![node.inputs[0], stored(node.inputs[1])],
        _ => Vec::new(),
    });
    operands.collect()
}

/// One that holds each value of a known node. Only loading and casting round: arithmetic keeps the digits of `f32`.
fn narrow_encoding(graph: &Graph, id: NodeId) -> Option<Encoding> {
    let node = &graph[id];
    match (&node.op, node.ty.dtype) {
        (Op::Permute(_) | Op::Reshape(_) | Op::Slice { .. } | Op::Concat { .. }, _)
        | (Op::Map(Func::Cast(_)), DType::F32 | DType::F64) => {
            let of_all = node.inputs.iter().map(|&input| narrow_encoding(graph, input));
            of_all.reduce(|a, b| a.filter(|_| a == b))?.filter(|encoding| encoding.can_hold(node.ty.dtype))
        }
        (Op::Codes { bits: 4 }, _) => Some(Encoding::I4),
        (Op::Codes { .. }, _) => Some(Encoding::I8),
        (Op::Weight(_) | Op::Map(Func::Cast(_)), DType::F16) => Some(Encoding::F16),
        (Op::Weight(_) | Op::Map(Func::Cast(_)) | Op::Scales { .. }, DType::BF16) => Some(Encoding::BF16),
        _ => None,
    }
}

fn can_narrow_its_output(kernel: &Kernel, target: &Target) -> bool {
    // A long sum leaves a half's range, and a short one may add up the parts of such a one.
    let is_sum = kernel.is_sum || matches!(kernel.anchor, Anchor::Reduce { .. }) && kernel.flops == 0;
    let can_flag_overflow = kernel.reads().len() + kernel.writes().count() < target.max_bindings;
    // Elements that share a word must be written together.
    let writes_whole_words = kernel.stores_whole_vectors();
    let knows_its_padding = kernel.stores.iter().all(|store| store.presence.is_some());
    !kernel.is_backward
        && !is_sum
        && !kernel.is_transfer()
        && writes_whole_words
        && can_flag_overflow
        && knows_its_padding
}

/// What is computed from padding is stored as zero, or it could be taken for an overflow.
fn clear_padding(kernel: &mut Kernel) {
    for store in &mut kernel.stores {
        for &is_present in store.presence.iter().flatten() {
            let dtype = kernel.exprs.dtype(store.value);
            let zero = kernel.exprs.push(Expr::Literal(Scalar::Float(0.0)), dtype);
            store.value = kernel.exprs.push(Expr::Apply(Func::Select, vec![is_present, store.value, zero]), dtype);
        }
    }
}

fn stores_number_beyond(kernel: &Kernel, encoding: Encoding) -> bool {
    let largest = encoding.largest().unwrap_or(f32::INFINITY);
    let is_beyond =
        |id| matches!(kernel.exprs[id], Expr::Literal(Scalar::Float(it)) if it.is_finite() && it.abs() > largest);
    kernel.exprs.needed(kernel.stores.iter().flat_map(Store::roots)).into_iter().any(is_beyond)
}

/// A maximum is found again by comparing it with the elements, and a position must not move.
fn read_to_the_last_bit(kernel: &Kernel) -> impl Iterator<Item = TensorId> {
    let needs_all_bits = kernel.exprs.needed(kernel.roots()).into_iter().filter(|&id| match kernel.exprs[id] {
        Expr::Apply(Func::Equal | Func::Reinterpret, _) => true,
        Expr::Apply(Func::Cast(to), _) => !to.is_float(),
        _ => false,
    });
    kernel.exprs.loads(needs_all_bits).map(|(tensor, _)| tensor)
}
