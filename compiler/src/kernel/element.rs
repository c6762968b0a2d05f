//! The expression for one element of a node. Here movement ops become index arithmetic.

use rustc_hash::FxHashMap;
use tenure_core::shape::{inverse, permuted, with};
use tenure_core::{DType, Scalar, Size, Target, device_int};
use tenure_graph::ir::{FoldTerms, Func, Graph, NodeId, Op};

use super::expr::{Expr, ExprId, Exprs};
use super::index::{Atom, Index, ravel, reshaped};
use super::partition::{Partition, literal};
use super::registry::{Key, Registry};
use crate::CompileError;

/// Builds one kernel.
pub(super) struct Lowering<'a, 'g> {
    pub graph: &'g Graph,
    pub registry: &'a mut Registry<'g>,
    pub partition: &'a Partition,
    pub target: &'a Target,
    pub exprs: Exprs,
    /// The elements that the epilogue has in hand, such as the anchor's: each one's node, row-major position and value.
    pub absorbed: Vec<(NodeId, Index, ExprId)>,
    /// Set when the epilogue needs another element of those nodes.
    pub has_strayed: bool,
    /// The nodes of which the kernel needs one element only, and has it: the reductions of a row, or inner products.
    pub totals: FxHashMap<NodeId, ExprId>,
    /// Positions that the kernel's loops keep below these sizes, so that they need no mask.
    pub bounded: Vec<(Index, Size)>,
    pub refusal: Option<CompileError>,
    elements: FxHashMap<(NodeId, Vec<Index>), ExprId>,
}

impl<'a, 'g> Lowering<'a, 'g> {
    pub fn new(registry: &'a mut Registry<'g>, partition: &'a Partition, target: &'a Target) -> Self {
        let (graph, (exprs, totals, elements)) = (registry.graph, Default::default());
        Self {
            graph,
            registry,
            partition,
            target,
            exprs,
            absorbed: Vec::new(),
            has_strayed: false,
            totals,
            bounded: Vec::new(),
            refusal: None,
            elements,
        }
    }

    /// Loads the element if the node is stored, and computes it otherwise.
    pub fn element(&mut self, id: NodeId, at: &[Index]) -> ExprId {
        if let Some((_, position, total)) = self.absorbed.iter().find(|absorbed| absorbed.0 == id) {
            self.has_strayed |= ravel(at, &self.graph[id].ty.shape) != *position;
            return *total;
        }
        let key = (id, at.to_vec());
        if let Some(&expr) = self.totals.get(&id).or(self.elements.get(&key)) {
            return expr;
        }
        let expr = if let Some(&(tensor, first)) = self.registry.stacked.get(&id) {
            let ty = &self.graph[id].ty;
            self.exprs.push(Expr::Load(tensor, ravel(at, &ty.shape) + first as i64), ty.dtype)
        } else if self.partition.is_stored[id.0] {
            let load = Expr::Load(self.registry.tensor(Key::Value(id)), self.address(id, at));
            self.exprs.push(load, self.graph[id].ty.dtype)
        } else {
            self.computed(id, at)
        };
        self.elements.insert(key, expr);
        expr
    }

    pub fn computed(&mut self, id: NodeId, at: &[Index]) -> ExprId {
        let node = &self.graph[id];
        if let Some(value) = literal(node) {
            return self.literal(id, value);
        }
        let Some(&source) = node.inputs.first() else {
            return match &node.op {
                Op::Size(size) => self.exprs.push(Expr::Size(size.clone()), DType::I32),
                Op::Below { size, .. } => self.below(at[0].clone(), size),
                _ => self.exprs.push(Expr::Position(at[0].clone()), DType::I32),
            };
        };
        let from = &self.graph[source].ty.shape;
        let moved = match &node.op {
            Op::Map(func) => {
                let operands = Vec::from_iter(node.inputs.iter().map(|&input| self.element(input, at)));
                if *func == Func::Mask && self.exprs[operands[0]] == Expr::Literal(Scalar::Int(1)) {
                    return operands[1];
                }
                let is_plain = *func == Func::Div || *func == Func::Unpack && self.graph[source].ty == node.ty;
                if is_plain && self.exprs[operands[1]] == Expr::Literal(Scalar::Float(1.0)) {
                    return operands[0];
                }
                return self.apply(id, *func, operands);
            }
            Op::Pad { before, .. } => {
                let fill = self.element(node.inputs[1], &[]);
                let inner = at.iter().zip(before).map(|(index, &before)| index.clone() + -(before as i64));
                return self.element_or(source, &inner.collect::<Vec<_>>(), fill);
            }
            &Op::Fold { axis, stride, dilation, .. } => return self.folded(id, at, axis, [stride, dilation]),
            &Op::Chunk { axis } => {
                let start = self.iteration(source) * node.ty.shape[axis] as i64;
                return self.element(node.inputs[1], &with(at, axis, start + at[axis].clone()));
            }
            Op::Reshape(shape) => reshaped(at, shape, from),
            Op::Permute(order) => permuted(at, &inverse(order)),
            Op::Broadcast(_) => at.iter().zip(from).map(|(index, &size)| index.clone() * i64::from(size > 1)).collect(),
            Op::Slice { starts, steps, .. } => {
                (0..at.len()).map(|axis| at[axis].clone() * steps[axis] as i64 + starts[axis] as i64).collect()
            }
            &Op::Unfold { axis, stride, dilation, .. } => {
                let position = at[axis].clone() * stride as i64 + at[from.len()].clone() * dilation as i64;
                with(&at[..from.len()], axis, position)
            }
            &Op::Gather { axis } => {
                let after = axis + self.graph[node.inputs[1]].ty.shape.len();
                let expr = self.element(node.inputs[1], &at[axis..after]);
                [&at[..axis], &[Atom::Value { expr, extent: from[axis] as i64 }.into()], &at[after..]].concat()
            }
            other => unreachable!("the partition stores every {other}"),
        };
        self.element(source, &moved)
    }

    /// The sum over the windows that hold the element. Each element gathers its own terms, so nothing needs atomics.
    fn folded(&mut self, id: NodeId, at: &[Index], axis: usize, [stride, dilation]: [usize; 2]) -> ExprId {
        let source = self.graph[id].inputs[0];
        let from = &self.graph[source].ty.shape;
        let terms = FoldTerms::new(from[axis], from[at.len()], stride, dilation);
        let (step, other_step) = if terms.tries_windows { (stride, dilation) } else { (dilation, stride) };
        let zero = self.literal(id, Scalar::Float(0.0));
        let sum = (0..terms.count).fold(None, |sum, number| {
            let skipped = if step == 1 { at[axis].div_rem(other_step).1 } else { Index::default() };
            let tried = skipped + (number * if step == 1 { other_step } else { 1 }) as i64;
            let (other, misfit) = match step {
                1 => (at[axis].div_rem(other_step).0 + -(number as i64), Index::default()),
                _ => (at[axis].clone() + -((number * step) as i64)).div_rem(other_step),
            };
            let (window, tap) = if terms.tries_windows { (tried, other) } else { (other, tried) };
            let bounds = [(window.clone(), from[axis]), (tap.clone(), from[at.len()]), (misfit, 1)];
            let term =
                self.guarded(&bounds, zero, |this| this.element(source, &[with(at, axis, window), vec![tap]].concat()));
            Some(sum.map_or(term, |sum| self.apply(id, Func::Add, vec![sum, term])))
        });
        sum.unwrap_or(zero)
    }

    /// The element, or `fill` where a coordinate lies outside the node.
    pub fn element_or(&mut self, id: NodeId, at: &[Index], fill: ExprId) -> ExprId {
        let bounds: Vec<_> = at.iter().cloned().zip(self.graph[id].ty.shape.iter().copied()).collect();
        self.guarded(&bounds, fill, |lowering| lowering.element(id, at))
    }

    /// `value` where every index is below its bound, and `fill` elsewhere.
    pub fn guarded(
        &mut self,
        bounds: &[(Index, usize)],
        fill: ExprId,
        value: impl FnOnce(&mut Self) -> ExprId,
    ) -> ExprId {
        if bounds.iter().any(|(index, bound)| index.range().1 < 0 || index.range().0 >= *bound as i64) {
            return fill;
        }
        let value = value(self);
        match self.condition(bounds) {
            Some(inside) => {
                self.exprs.push(Expr::Apply(Func::Select, vec![inside, value, fill]), self.exprs.dtype(value))
            }
            None => value,
        }
    }

    /// Whether every index is below its bound, unless that is certain.
    pub fn condition(&mut self, bounds: &[(Index, usize)]) -> Option<ExprId> {
        let doubtful = bounds.iter().filter(|(index, bound)| index.range().0 < 0 || index.range().1 >= *bound as i64);
        doubtful.fold(None, |all, (index, bound)| {
            let inside = self.exprs.push(Expr::Inside(index.clone(), *bound), DType::Bool);
            Some(all.map_or(inside, |all| self.exprs.push(Expr::Apply(Func::Min, vec![all, inside]), DType::Bool)))
        })
    }

    pub fn address(&self, id: NodeId, at: &[Index]) -> Index {
        let order = self.registry.layouts[id.0].order(at.len());
        ravel(&permuted(at, &order), &permuted(&self.graph[id].ty.shape, &order))
    }

    pub fn iteration(&mut self, counter: NodeId) -> Index {
        let extent = self.graph[counter].region.map_or(1, |region| self.graph.regions[region.0].count as i64);
        Atom::Value { expr: self.element(counter, &[]), extent }.into()
    }

    /// A literal of the node's element type.
    pub fn literal(&mut self, id: NodeId, value: Scalar) -> ExprId {
        if let Scalar::Int(value) = value
            && let Err(error) = device_int(value)
        {
            self.refuse(id, error.to_string());
        }
        self.exprs.push(Expr::Literal(value), self.graph[id].ty.dtype)
    }

    /// `func`, as a step of computing the node `id`.
    pub fn apply(&mut self, id: NodeId, func: Func, operands: Vec<ExprId>) -> ExprId {
        self.exprs.push(Expr::Apply(func, operands), self.graph[id].ty.dtype)
    }

    fn refuse(&mut self, id: NodeId, cause: String) {
        let layer = &self.graph[id].layer;
        let layer = if layer.is_empty() { "the model".into() } else { layer.to_string() };
        self.refusal.get_or_insert(CompileError::Unsupported { layer, cause });
    }
}
