//! A plain CPU interpreter of the graph. It folds constants, prepares weights and is the oracle in tests; it never
//! stands in for the device.

mod arithmetic;
mod codes;
mod work;

use std::collections::{BTreeSet, HashMap};

use tenure_core::movement::{self, Strided, concat, permute};

pub use tenure_core::InterpretError;
pub use work::check_folding;

use tenure_core::limits::MAX_EVALUATED;
use tenure_core::{Array, Init, OwnWeights, Scalar, Type, Weights};

use crate::ir::{Graph, NodeId, Op, RegionId};

/// Runs a graph again and again, and keeps its state between runs.
pub struct Interpreter<'a> {
    evaluator: Evaluator<'a>,
    state: HashMap<NodeId, Array>,
}

impl<'a> Interpreter<'a> {
    pub fn new(graph: &'a Graph, weights: &'a dyn Weights) -> Self {
        Self { evaluator: Evaluator::new(graph, weights), state: HashMap::new() }
    }

    /// Takes the inputs and gives the outputs, both in the graph's order.
    pub fn run(&mut self, inputs: &[Array]) -> Result<Vec<Array>, InterpretError> {
        let graph = self.evaluator.graph;
        let Some(dims) = graph.dims_of(&Vec::from_iter(inputs.iter().map(Array::ty))) else {
            return Err(InterpretError::Value("the inputs differ from the graph's in number, type or shape".into()));
        };
        self.evaluator.dims = dims;
        self.evaluator.values = self.state.clone();
        self.evaluator.values.extend(graph.inputs.iter().map(|input| input.node).zip(inputs.iter().cloned()));
        for requirement in &graph.requirements {
            if self.evaluator.value(requirement.node)?.get(0) == Scalar::Int(0) {
                return Err(InterpretError::Value(requirement.name.clone()));
            }
        }
        self.evaluator.evaluate(&graph.ancestors(graph.roots()), None)?;
        let value = |id: NodeId| self.evaluator.values[&id].clone();
        self.state.extend(graph.commits.iter().map(|commit| (commit.slot, value(commit.value))));
        Ok(graph.outputs.iter().map(|output| value(output.node)).collect())
    }
}

/// The node's value, if the graph alone determines it and that takes little work.
pub fn constant(graph: &Graph, id: NodeId) -> Option<Result<Array, InterpretError>> {
    graph[id].is_known.then(|| constant_at(graph, id, &[]))?
}

/// As [`constant`], for a node that depends on sizes too.
pub(crate) fn constant_at(graph: &Graph, id: NodeId, dims: &[usize]) -> Option<Result<Array, InterpretError>> {
    let is_given = |&id: &NodeId| graph.parameter_at(id).is_none_or(|it| matches!(it.init, Init::Given(_)));
    let needed = graph.ancestors([id]);
    (needed.iter().all(is_given) && work::total(graph, &needed) <= MAX_EVALUATED)
        .then(|| Evaluator { dims: dims.to_vec(), ..Evaluator::new(graph, &OwnWeights) }.value(id))
}

pub struct Evaluator<'a> {
    graph: &'a Graph,
    weights: &'a dyn Weights,
    dims: Vec<usize>,
    pub values: HashMap<NodeId, Array>,
}

impl<'a> Evaluator<'a> {
    pub fn new(graph: &'a Graph, weights: &'a dyn Weights) -> Self {
        Self { graph, weights, dims: Vec::new(), values: HashMap::new() }
    }

    pub fn value(&mut self, id: NodeId) -> Result<Array, InterpretError> {
        self.evaluate(&self.graph.ancestors([id]), None)?;
        Ok(self.values[&id].clone())
    }

    /// The value, without a copy for each transposition and slice that leads to it.
    pub fn strided(&mut self, id: NodeId) -> Result<Strided, InterpretError> {
        let (mut source, mut views) = (id, Vec::new());
        while let op @ (Op::Permute(_) | Op::Slice { .. }) = &self.graph[source].op {
            views.push(op);
            source = self.graph[source].inputs[0];
        }
        Ok(views.into_iter().rfold(Strided::of(&self.value(source)?), |value, op| match op {
            Op::Permute(order) => value.permute(order),
            Op::Slice { starts, steps, shape } => value.slice(starts, steps, shape),
            _ => value,
        }))
    }

    /// Computes those of `needed` that lie directly in `region` and have no value yet.
    fn evaluate(&mut self, needed: &BTreeSet<NodeId>, region: Option<RegionId>) -> Result<(), InterpretError> {
        let graph = self.graph;
        for &id in needed {
            let node = &graph[id];
            if node.region != region || self.values.contains_key(&id) {
                continue;
            }
            if let Some(body) = graph.region_left_by(node) {
                self.repeat(needed, body)?;
                continue;
            }
            let value = match node.op {
                Op::Weight(index) | Op::State(index) => graph.parameters[index].load(self.weights)?,
                _ => {
                    let operands: Vec<_> = node.inputs.iter().map(|input| &self.values[input]).collect();
                    apply(&node.op.at(&self.dims), &operands, &node.type_at(&self.dims))
                        .map_err(|cause| InterpretError::Value(format!("{}: {cause}", node.layer)))?
                }
            };
            self.values.insert(id, value);
        }
        Ok(())
    }

    fn repeat(&mut self, needed: &BTreeSet<NodeId>, region: RegionId) -> Result<(), InterpretError> {
        let graph = self.graph;
        let exits: Vec<_> = needed.iter().filter(|&&id| graph.region_left_by(&graph[id]) == Some(region)).collect();
        let mut history = vec![Vec::new(); exits.len()];
        for _ in 0..graph.regions[region.0].count {
            self.evaluate(needed, Some(region))?;
            for (&&exit, history) in exits.iter().zip(&mut history) {
                if graph[exit].op == Op::Final {
                    history.clear();
                }
                history.push(self.values[&graph[exit].inputs[1]].clone());
            }
            self.values.retain(|&id, _| graph[id].region != Some(region));
            for (&&exit, history) in exits.iter().zip(&history).filter(|&(&&exit, _)| graph[exit].op == Op::Final) {
                self.values.insert(graph[exit].inputs[0], history[0].clone());
            }
        }
        self.values.retain(|&id, _| graph[id].region != Some(region));
        for (&exit, history) in exits.into_iter().zip(history) {
            let value = match graph[exit].op {
                Op::Collect { axis } => concat(&history.iter().collect::<Vec<_>>(), axis),
                _ => history[0].clone(),
            };
            self.values.insert(exit, value);
        }
        Ok(())
    }
}

/// The result, of type `ty`, of an op that needs nothing but its operands.
pub fn apply(op: &Op, operands: &[&Array], ty: &Type) -> Result<Array, String> {
    Ok(match (op, operands) {
        (Op::Constant(array), []) | (Op::Carry { .. }, &[array]) => array.clone(),
        (&Op::Iota(length), []) => Array::from_data(ty.clone(), Vec::from_iter(0..length as i64)),
        (&Op::Fold { axis, stride, dilation, .. }, [x]) => arithmetic::fold(x, axis, stride, dilation, ty),
        (Op::Map(func), _) => arithmetic::map(*func, operands, ty)?,
        (Op::Reduce { kind, axes }, [x]) => arithmetic::reduce(*kind, x, axes, ty)?,
        (Op::MatMul, [a, b]) => arithmetic::matmul(a, b, ty),
        (Op::Conv(conv), [x, w]) => arithmetic::conv(conv, x, w, ty),
        (Op::Reshape(_), [x]) => Array::from_data(ty.clone(), x.data().clone()),
        (Op::Permute(order), [x]) => permute(x, order),
        (Op::Broadcast(shape), [x]) => movement::broadcast(x, shape),
        (Op::Slice { starts, steps, shape }, [x]) => movement::slice(x, starts, steps, shape),
        (Op::Pad { before, after }, [x, fill]) => movement::pad(x, fill, before, after),
        (Op::Concat { axis }, _) => concat(operands, *axis),
        (&Op::Unfold { axis, stride, dilation, .. }, [x]) => movement::unfold(x, axis, stride, dilation, &ty.shape),
        (Op::Gather { axis }, [x, positions]) => movement::gather(x, positions, *axis, ty)?,
        (Op::Update { axis }, [x, positions, rows]) => movement::update(x, positions, rows, *axis)?,
        (Op::Scales { bits }, [groups]) => codes::scales(groups, *bits, ty),
        (Op::Codes { bits }, [groups, scales]) => codes::codes(groups, scales, *bits, ty),
        (Op::Chunk { axis }, [counter, x]) => movement::chunk(x, *axis, counter.get(0).to_f64() as usize, &ty.shape),
        _ => return Err(format!("{op} has no value before the run")),
    })
}
