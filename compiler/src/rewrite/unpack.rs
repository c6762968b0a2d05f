//! Frozen weights that kernels unpack as they read them.
//!
//! A known value is usually arranged ahead of time for each product that reads it, so a frozen layer under backward is
//! stored twice. Behind [`Func::Unpack`] it is stored once, and each view of it is an address.

use tenure_core::shape::gcd;
use tenure_core::{DType, Kind};
use tenure_graph::ir::{Func, Graph, NodeId, Op};
use tenure_graph::rebuild::{Rebuild, prune};
use tenure_graph::{Tensor, TraceError};

use crate::Precision;

/// The neighbours in a row that share a scale. A row that it does not divide has smaller groups, down to the least.
const GROUP: usize = 32;
const LEAST_GROUP: usize = 8;
/// A smaller weight would save nothing, and is often the most sensitive.
const FEWEST_ELEMENTS: usize = 1024;

/// Rounds the weights to whole multiples of one scale for each group, where the precision asks for that.
pub(super) fn quantize(graph: Graph, precision: Precision) -> Result<Graph, TraceError> {
    let Some(bits) = precision.bits_of_codes() else { return Ok(graph) };
    let is_weight = operands_of_layers(&graph);
    replace(graph, &is_weight, |weight| {
        let group = gcd(weight.shape()[1..].iter().product::<usize>() as i64, GROUP as i64) as usize;
        let bits = if is_sensitive(weight) { bits.max(8) } else { bits };
        if group >= LEAST_GROUP { in_groups(weight, group, bits) } else { weight }
    })
}

/// Leaves the matrices as the model holds them, so that a file's bytes can be uploaded as they are.
pub(crate) fn hold_as_given(graph: Graph) -> Result<Graph, TraceError> {
    let is_weight = operands_of_layers(&graph);
    replace(graph, &is_weight, |weight| match weight.rank() {
        2 => weight.map(Func::Unpack, &[weight.full_like(1.0)]),
        _ => weight,
    })
}

fn replace(graph: Graph, is_chosen: &[bool], new: impl Fn(Tensor<'_>) -> Tensor<'_>) -> Result<Graph, TraceError> {
    if !is_chosen.contains(&true) {
        return Ok(graph);
    }
    prune(&Rebuild::run(&graph, |rebuild| {
        let tracer = rebuild.tracer;
        rebuild.map(rebuild.interface(), |id, operands| {
            is_chosen[id.0].then(|| new(tracer.push(graph[id].op.clone(), operands)))
        });
    })?)
}

fn is_sensitive(weight: Tensor<'_>) -> bool {
    let graph = weight.tracer().graph();
    graph.ancestors([weight.id]).into_iter().filter_map(|id| graph.parameter_at(id)).any(|it| it.is_sensitive)
}

fn in_groups(weight: Tensor<'_>, group: usize, bits: u32) -> Tensor<'_> {
    let groups = weight.cast(DType::F32).reshape([weight.ty().elements() / group, group]);
    let (shape, scales) = (weight.shape(), groups.apply(Op::Scales { bits }));
    let codes = weight.tracer().push(Op::Codes { bits }, &[groups, scales]).reshape(&*shape);
    codes.map(Func::Unpack, &[scales.cast(weight.dtype()).broadcast_to(groups.shape()).reshape(shape)])
}

/// For each node, whether it is computed from frozen weights, and products or gathers alone read it, through views.
fn operands_of_layers(graph: &Graph) -> Vec<bool> {
    let mut is_from_weights = vec![false; graph.nodes.len()];
    for (id, node) in graph.nodes().filter(|(_, node)| node.is_known) {
        // A buffer is a table of positions, a mask or the like.
        let is_weight = graph.parameter_at(id).is_some_and(|parameter| parameter.kind == Kind::Trainable);
        is_from_weights[id.0] = is_weight || node.inputs.iter().any(|it| is_from_weights[it.0]);
    }
    let mut has_other_reader = vec![false; graph.nodes.len()];
    graph.roots().for_each(|root| has_other_reader[root.0] = true);
    for (id, node) in graph.nodes().rev() {
        for (position, input) in node.inputs.iter().enumerate() {
            has_other_reader[input.0] |= match node.op {
                Op::MatMul | Op::Conv(_) => node.is_known,
                Op::Gather { .. } => node.is_known || position > 0,
                _ => !node.op.is_movement() || has_other_reader[id.0],
            };
        }
    }
    let is_large = |id: NodeId| graph[id].ty.shape.len() > 1 && graph[id].ty.elements() >= FEWEST_ELEMENTS;
    let is_operand = |id: NodeId| is_from_weights[id.0] && !has_other_reader[id.0] && !graph[id].op.is_movement();
    graph.nodes().map(|(id, node)| is_operand(id) && is_large(id) && node.ty.dtype.is_float()).collect()
}
