//! The one way to add nodes: it infers types, drops no-ops, folds small constants and merges duplicates.

use std::sync::Arc;

use rustc_hash::FxHashMap;
use tenure_core::shape::permuted;
use tenure_core::{Array, Scalar, Type};

use crate::interp;
use crate::ir::{Func, Graph, Node, NodeId, Op, is_known, result_region, result_type};

/// Larger results of constants stay nodes, and are computed only when the weights are loaded.
const FOLDED_ELEMENTS: usize = 64;

pub(crate) struct Builder {
    pub graph: Graph,
    /// The layer that new nodes belong to.
    pub layer: Arc<str>,
    pub is_backward: bool,
    existing: FxHashMap<(Op, Vec<NodeId>), NodeId>,
}

impl Builder {
    /// Continues `graph`.
    pub fn new(graph: Graph) -> Self {
        let existing = graph.nodes().map(|(id, node)| ((node.op.clone(), node.inputs.clone()), id)).collect();
        Self { graph, layer: "".into(), is_backward: false, existing }
    }

    pub fn push(&mut self, op: Op, inputs: &[NodeId]) -> Result<NodeId, String> {
        let ty = result_type(&self.graph, &op, inputs)?;
        let region = result_region(&self.graph, &op, inputs)?;
        if let Some(simpler) = self.simplified(&op, inputs, &ty)? {
            return Ok(simpler);
        }
        let key = (op, inputs.to_vec());
        if let Some(&id) = self.existing.get(&key) {
            return Ok(id);
        }
        let id = NodeId(self.graph.nodes.len());
        let (op, inputs) = key.clone();
        let is_known = is_known(&self.graph, &op, &inputs);
        let (layer, is_backward) = (self.layer.clone(), self.is_backward);
        self.graph.nodes.push(Node { op, inputs, ty, region, is_known, is_backward, layer });
        self.existing.insert(key, id);
        Ok(id)
    }

    fn simplified(&mut self, op: &Op, inputs: &[NodeId], ty: &Type) -> Result<Option<NodeId>, String> {
        let Some(&first) = inputs.first() else { return Ok(None) };
        if matches!(op, Op::Carry { .. } | Op::Final) || *op == Op::Map(Func::Detach) && ty.elements() > 0 {
            return Ok(None);
        }
        if ty.elements() == 0 {
            return self.push(Op::Constant(Array::from_scalars(ty.clone(), [])), &[]).map(Some);
        }
        let source = &self.graph[first];
        let (is_same, is_empty) = (source.ty == *ty, source.ty.elements() == 0);
        let simpler = match (op, &source.op) {
            (Op::Concat { .. }, _) if inputs.iter().any(|&id| self.graph[id].ty.elements() == 0) => {
                let filled: Vec<_> = inputs.iter().copied().filter(|&id| self.graph[id].ty.elements() > 0).collect();
                self.push(op.clone(), &filled)?
            }
            (Op::Pad { .. }, _) if is_empty => self.spread(inputs[1], ty)?,
            (Op::Reduce { kind, .. }, _) if is_empty => self.filled(kind.identity(ty.dtype), ty)?,
            (Op::MatMul | Op::Conv(_), _) if is_empty => self.filled(Scalar::Float(0.0), ty)?,
            (Op::Reshape(_) | Op::Broadcast(_) | Op::Pad { .. } | Op::Concat { .. }, _) if is_same => first,
            // A reduction over an axis of size 1 stays, since it shows that rows interact at another batch.
            (Op::Reduce { axes, .. }, _) if axes.is_empty() => first,
            (Op::Map(Func::Cast(_)), _) if is_same => first,
            (Op::Slice { steps, .. }, _) if is_same && steps.iter().all(|&step| step == 1) => first,
            (Op::Permute(order), _) if order.is_sorted() => first,
            (Op::Permute(order), Op::Permute(earlier)) => {
                let (both, inputs) = (Op::Permute(permuted(earlier, order)), source.inputs.clone());
                self.push(both, &inputs)?
            }
            (Op::Reshape(_), Op::Reshape(_)) | (Op::Broadcast(_), Op::Broadcast(_)) => {
                let inputs = source.inputs.clone();
                self.push(op.clone(), &inputs)?
            }
            _ => return self.folded(op, inputs, ty),
        };
        Ok(Some(simpler))
    }

    fn folded(&mut self, op: &Op, inputs: &[NodeId], ty: &Type) -> Result<Option<NodeId>, String> {
        let constant = |&id: &NodeId| match &self.graph[id].op {
            Op::Constant(array) => Some(array),
            _ => None,
        };
        match inputs.iter().map(constant).collect::<Option<Vec<_>>>() {
            Some(operands) if ty.elements() <= FOLDED_ELEMENTS => {
                let value = interp::apply(op, &operands, ty)?;
                self.push(Op::Constant(value), &[]).map(Some)
            }
            _ => Ok(None),
        }
    }

    fn filled(&mut self, value: Scalar, ty: &Type) -> Result<NodeId, String> {
        let scalar = self.push(Op::Constant(Array::scalar(ty.dtype, value)), &[])?;
        self.spread(scalar, ty)
    }

    fn spread(&mut self, scalar: NodeId, ty: &Type) -> Result<NodeId, String> {
        let ranked = self.push(Op::Reshape(vec![1; ty.shape.len()]), &[scalar])?;
        self.push(Op::Broadcast(ty.shape.clone()), &[ranked])
    }
}
