//! Folds per-channel scales and shifts that follow a convolution, as a batch norm's do, into its weights and one bias.

use std::collections::HashMap;

use tenure_core::shape::with;
use tenure_graph::ir::{Func, Graph, NodeId, Op, Sized};
use tenure_graph::rebuild::rewrite;
use tenure_graph::{Tensor, TraceError};

/// `conv + bias`, as nodes of the new graph.
#[derive(Clone, Copy)]
struct Affine {
    conv: NodeId,
    bias: Option<NodeId>,
}

pub(super) fn fold_affine(graph: &Graph) -> Result<Graph, TraceError> {
    let uses = graph.use_counts();
    let mut affine: HashMap<NodeId, Affine> = HashMap::new();
    rewrite(graph, |id, operands| {
        let (node, tracer) = (&graph[id], operands.first()?.tracer());
        if matches!(node.op, Op::Conv(_)) && graph[node.inputs[1]].is_known && !node.is_known {
            let conv = tracer.push(node.op.clone(), operands);
            affine.insert(id, Affine { conv: conv.id, bias: None });
            return Some(conv);
        }
        let Op::Map(func @ (Func::Add | Func::Mul)) = node.op else { return None };
        let side = (0..2).find(|&side| affine.contains_key(&node.inputs[side]) && uses[node.inputs[side].0] == 1)?;
        let (earlier, values) = (affine[&node.inputs[side]], per_channel(operands[1 - side])?);
        let (conv, bias) = (tracer.tensor(earlier.conv), earlier.bias.map(|bias| tracer.tensor(bias)));
        let (conv, bias) = match func {
            Func::Add => (conv, Some(bias.map_or(values, |bias| bias + values))),
            _ => (scaled(conv, values), bias.map(|bias| bias * values)),
        };
        affine.insert(id, Affine { conv: conv.id, bias: bias.map(|bias| bias.id) });
        Some(bias.map_or(conv, |bias| conv + bias))
    })
}

/// The values before their broadcast, if they are known and vary along the channels alone.
fn per_channel(x: Tensor<'_>) -> Option<Tensor<'_>> {
    let node = x.tracer().graph()[x.id].clone();
    let source =
        if matches!(Sized::of(&node.op), Some(Sized::Broadcast(_))) { x.tracer().tensor(node.inputs[0]) } else { x };
    (source.node().is_known && source.ty().elements() == source.dim(1)).then_some(source)
}

fn scaled<'t>(conv: Tensor<'t>, scale: Tensor<'t>) -> Tensor<'t> {
    let tracer = conv.tracer();
    let node = tracer.graph()[conv.id].clone();
    let [x, weight] = [0, 1].map(|operand| tracer.tensor(node.inputs[operand]));
    let outer = tracer.enter(node.layer);
    let weight = weight * scale.reshape(with(&vec![1; weight.rank()], 0, scale.dim(1)));
    let conv = tracer.push(node.op, &[x, weight]);
    tracer.enter(outer);
    conv
}
