//! The one way to add nodes: it infers types, drops no-ops, folds small constants and merges duplicates.

use std::borrow::Cow;
use std::sync::Arc;

use rustc_hash::FxHashMap;
use tenure_core::shape::permuted;
use tenure_core::{Array, Assumptions, Scalar, Size, Type};

use crate::interp;
use crate::ir::{Func, Graph, Node, NodeId, Op, Present, Sized, is_known, result_region, result_sizes, result_type};

/// Larger results of constants stay nodes, and are computed only when the weights are loaded.
const FOLDED_ELEMENTS: usize = 64;

pub(crate) struct Builder {
    pub graph: Graph,
    /// The layer that new nodes belong to.
    pub layer: Arc<str>,
    pub is_backward: bool,
    existing: FxHashMap<(Op, Vec<NodeId>, Option<Present>), NodeId>,
}

impl Builder {
    /// Continues `graph`.
    pub fn new(graph: Graph) -> Self {
        let existing = graph
            .nodes()
            .map(|(id, node)| ((node.op.clone(), node.inputs.clone(), node.present.clone()), id))
            .collect();
        Self { graph, layer: "".into(), is_backward: false, existing }
    }

    pub fn push(
        &mut self,
        op: Op,
        inputs: &[NodeId],
        present: Option<Present>,
        known: &mut Assumptions,
    ) -> Result<NodeId, String> {
        let reads_varying = inputs.iter().any(|&id| self.graph[id].varying.is_some());
        let op = match op {
            Op::Sized(sized) if !reads_varying && sized.sizes().iter().all(|size| size.fixed() >= Some(0)) => {
                sized.at(&[])
            }
            Op::Size(size) if size.is_fixed() => Op::Size(size).at(&[]),
            _ if reads_varying => Sized::of(&op).map_or(op, Op::Sized),
            _ => op,
        };
        let ty = result_type(&self.graph, &op, inputs, &known.example)?;
        let region = result_region(&self.graph, &op, inputs)?;
        let sizes =
            (reads_varying || matches!(op, Op::Sized(_))).then(|| result_sizes(&self.graph, &op, inputs, &ty, known));
        let varying = sizes.filter(|sizes| !sizes.iter().all(Size::is_fixed)).map(Arc::from);
        let is_known = is_known(&self.graph, &op, inputs);
        let (layer, is_backward, present) = (self.layer.clone(), self.is_backward, present.filter(|_| !is_known));
        let node = Node { op, inputs: inputs.to_vec(), ty, varying, present, region, is_known, is_backward, layer };
        if let Some(simpler) = self.simplified(&node, known)? {
            return Ok(simpler);
        }
        let key = (node.op.clone(), node.inputs.clone(), node.present.clone());
        Ok(*self.existing.entry(key).or_insert_with(|| {
            self.graph.nodes.push(node);
            NodeId(self.graph.nodes.len() - 1)
        }))
    }

    fn simplified(&mut self, node: &Node, known: &mut Assumptions) -> Result<Option<NodeId>, String> {
        let Node { op, inputs, ty, .. } = node;
        let Some(&first) = inputs.first() else { return Ok(None) };
        if matches!(op, Op::Carry { .. } | Op::Final) || *op == Op::Map(Func::Detach) && ty.elements() > 0 {
            return Ok(None);
        }
        if ty.elements() == 0 {
            return self.empty(node, known);
        }
        let source = &self.graph[first];
        let (is_same, is_empty) = (source.ty == *ty && source.varying == node.varying, source.ty.elements() == 0);
        let present = node.present.clone();
        let simpler = match (&*kind(op, known), &*kind(&source.op, known)) {
            (Op::Concat { .. }, _) if inputs.iter().any(|&id| self.graph[id].ty.elements() == 0) => {
                let filled: Vec<_> = inputs.iter().copied().filter(|&id| self.graph[id].ty.elements() > 0).collect();
                self.push(op.clone(), &filled, present, known)?
            }
            (Op::Pad { .. }, _) if is_empty => self.spread(inputs[1], node, known)?,
            (Op::Reduce { kind, .. }, _) if is_empty => self.filled(kind.identity(ty.dtype), node, known)?,
            (Op::MatMul | Op::Conv(_), _) if is_empty => self.filled(Scalar::Float(0.0), node, known)?,
            (Op::Reshape(_) | Op::Broadcast(_) | Op::Pad { .. } | Op::Concat { .. }, _) if is_same => first,
            // A reduction over an axis of size 1 stays, since it shows that rows interact at another batch.
            (Op::Reduce { axes, .. }, _) if axes.is_empty() => first,
            (Op::Map(Func::Cast(_)), _) if is_same => first,
            (Op::Slice { steps, .. }, _) if is_same && steps.iter().all(|&step| step == 1) => first,
            (Op::Permute(order), _) if order.is_sorted() => first,
            (Op::Permute(order), Op::Permute(earlier)) => {
                let (both, inputs) = (Op::Permute(permuted(earlier, order)), source.inputs.clone());
                self.push(both, &inputs, present, known)?
            }
            (Op::Reshape(_), Op::Reshape(_)) | (Op::Broadcast(_), Op::Broadcast(_)) => {
                let inputs = source.inputs.clone();
                self.push(op.clone(), &inputs, present, known)?
            }
            _ => return self.folded(node, known),
        };
        Ok(Some(simpler))
    }

    fn folded(&mut self, node: &Node, known: &mut Assumptions) -> Result<Option<NodeId>, String> {
        let constant = |&id: &NodeId| match &self.graph[id].op {
            Op::Constant(array) => Some(array),
            _ => None,
        };
        match node.inputs.iter().map(constant).collect::<Option<Vec<_>>>() {
            Some(operands) if node.is_known && node.ty.elements() <= FOLDED_ELEMENTS => {
                let value = interp::apply(&node.op, &operands, &node.ty)?;
                self.push(Op::Constant(value), &[], None, known).map(Some)
            }
            _ => Ok(None),
        }
    }

    /// A constant with no elements, broadcast along the axes that vary.
    fn empty(&mut self, node: &Node, known: &mut Assumptions) -> Result<Option<NodeId>, String> {
        let shape = Vec::from_iter(node.sizes().iter().map(|size| size.fixed().unwrap_or(1) as usize));
        let nothing = Op::Constant(Array::from_scalars(Type::new(node.ty.dtype, shape), []));
        let (nothing, spread) = (self.push(nothing, &[], None, known)?, Op::Sized(Sized::Broadcast(node.sizes())));
        match node.varying {
            None => Ok(Some(nothing)),
            Some(_) if node.op == spread && node.inputs == [nothing] => Ok(None),
            Some(_) => self.push(spread, &[nothing], None, known).map(Some),
        }
    }

    fn filled(&mut self, value: Scalar, like: &Node, known: &mut Assumptions) -> Result<NodeId, String> {
        let scalar = self.push(Op::Constant(Array::scalar(like.ty.dtype, value)), &[], None, known)?;
        self.spread(scalar, like, known)
    }

    fn spread(&mut self, scalar: NodeId, like: &Node, known: &mut Assumptions) -> Result<NodeId, String> {
        let ranked = self.push(Op::Reshape(vec![1; like.ty.shape.len()]), &[scalar], None, known)?;
        self.push(Op::Sized(Sized::Broadcast(like.sizes())), &[ranked], None, known)
    }
}

/// The op as it is at the example, to match on.
fn kind<'a>(op: &'a Op, known: &Assumptions) -> Cow<'a, Op> {
    match op {
        Op::Sized(sized) => Cow::Owned(sized.at(&known.example)),
        _ => Cow::Borrowed(op),
    }
}
