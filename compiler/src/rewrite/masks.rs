//! Saves a comparison for backward as bits, where that frees the tensor that was compared.
//!
//! A ReLU's gradient needs one bit of each element, and a max pool's one bit for each element of each window.

use tenure_core::shape::with;
use tenure_core::{Array, Bytes, DType, Scalar, Type};
use tenure_graph::ir::{Func, Graph, NodeId, Op, Reduction};
use tenure_graph::rebuild::{Rebuild, prune};
use tenure_graph::{Tensor, TraceError};

use crate::kernel::{Layout, Ports, choose_layouts};

const WORD: usize = 32;
/// A shorter axis would save little, and cost a kernel.
const SHORTEST_AXIS: usize = 4;

/// The new graph, and how many masks it packs.
pub(crate) fn save_masks_as_bits(graph: &Graph) -> Result<(Graph, usize), TraceError> {
    let layouts = choose_layouts(graph, &Ports::new(graph, Bytes(u64::MAX)));
    let axis = |id: NodeId| packing_axis(&graph[id].ty.shape, layouts[id.0]);
    let masks = Vec::from_iter(freeing_masks(graph).into_iter().filter(|&id| axis(id).is_some()));
    let early = graph.ancestors_until(masks.iter().copied(), |id| !graph[id].is_backward);

    // Each mask is computed as soon as the forward pass has its operands.
    let mut places = Vec::from_iter(graph.nodes().map(|(id, _)| id));
    for &id in &early {
        places[id.0] = graph[id].inputs.iter().map(|input| places[input.0]).max().unwrap_or(NodeId(0));
    }
    let mut order = Vec::from_iter(graph.nodes().map(|(id, _)| id));
    order.sort_by_key(|id| (places[id.0], early.contains(id) && !graph[*id].inputs.is_empty()));
    let rebuilt = Rebuild::run(graph, |rebuild| {
        let tracer = rebuild.tracer;
        rebuild.map_in_order(order, |id, operands| {
            tracer.set_backward(graph[id].is_backward && !early.contains(&id));
            let axis = masks.binary_search(&id).ok().and_then(|_| axis(id))?;
            Some(through_bits(tracer.push_within(graph[id].op.clone(), operands, graph[id].present.clone()), axis))
        });
    })?;
    Ok((prune(&rebuilt)?, masks.len()))
}

fn packing_axis(shape: &[usize], layout: Layout) -> Option<usize> {
    // A word across the batch would keep it from being chunked.
    layout.fastest_axis(shape).filter(|&axis| axis > 0 && shape[axis] >= SHORTEST_AXIS)
}

/// In order, the masks that backward derives from forward values alone, of which it needs at least one for nothing else.
fn freeing_masks(graph: &Graph) -> Vec<NodeId> {
    // Whether a node of the backward pass could be computed in the forward pass. The gradient's seed is a detach.
    let mut is_early = vec![false; graph.nodes.len()];
    for (id, node) in graph.nodes().filter(|(_, node)| node.is_backward && node.region.is_none()) {
        let is_plain = !matches!(node.op, Op::Map(Func::Detach) | Op::State(_) | Op::Final | Op::Collect { .. });
        is_early[id.0] = is_plain && node.inputs.iter().all(|input| is_early[input.0] || !graph[*input].is_backward);
    }
    let is_mask = |id: NodeId| {
        let node = &graph[id];
        is_early[id.0]
            && node.ty.dtype == DType::Bool
            && matches!(node.op, Op::Map(_))
            && !node.op.is_view()
            && !node.is_known
    };
    let (mut masks, mut is_needed_late) = (Vec::new(), vec![false; graph.nodes.len()]);
    graph.roots().for_each(|id| is_needed_late[id.0] = true);
    for (id, node) in graph.nodes().rev() {
        if is_needed_late[id.0] && is_mask(id) {
            masks.push(id);
        } else if node.is_backward && !is_early[id.0] || is_needed_late[id.0] && (is_early[id.0] || node.op.is_view()) {
            node.inputs.iter().for_each(|input| is_needed_late[input.0] = true);
        }
    }
    let is_computed = |id: NodeId| !graph[id].is_backward && !graph[id].op.is_view();
    masks.retain(|&mask| {
        let between = graph.ancestors_until([mask], is_computed);
        let mut compared = between.iter().flat_map(|&id| &graph[id].inputs).filter(|&&id| is_computed(id));
        compared.any(|&id| {
            let is_large = WORD * graph[id].ty.elements() >= SHORTEST_AXIS * graph[mask].ty.elements();
            is_large && !is_needed_late[id.0] && !graph[id].is_known
        })
    });
    masks.reverse();
    masks
}

/// The same mask, by way of a tensor that holds it in whole words along `axis`.
fn through_bits(mask: Tensor<'_>, axis: usize) -> Tensor<'_> {
    let (tracer, shape) = (mask.tracer(), mask.shape());
    let (words, width) = (shape[axis].div_ceil(WORD), shape[axis].min(WORD));
    let grouped = mask.pad_axis(axis, 0, words * width - shape[axis]);
    let grouped = grouped.reshape([&shape[..axis], &[words, width], &shape[axis + 1..]].concat());
    let bits = (0..width).map(|bit| Scalar::Int((1i32 << bit).into()));
    let bits =
        tracer.constant(Array::from_scalars(Type::new(DType::I32, with(&vec![1; shape.len() - axis], 0, width)), bits));
    let present =
        mask.node().present.map(|it| it.on_axes(|other| (other != axis).then(|| other + usize::from(other > axis))));
    let sum = Op::Reduce { kind: Reduction::Sum, axes: vec![axis + 1] };
    let packed = tracer.push_within(sum, &[grouped.select(bits, 0.0)], present);
    tracer.set_backward(true);
    let unpacked = !packed.map(Func::BitAnd, &[bits]).equal(0.0);
    unpacked.reshape(with(&shape, axis, words * width)).narrow(axis as isize, 0, shape[axis])
}
