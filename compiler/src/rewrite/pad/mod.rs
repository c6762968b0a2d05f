//! Replaces a graph whose sizes vary by one with fixed shapes: those of the greatest sizes.
//!
//! The real elements of a tensor are then *present*, and the rest is padding, which holds whatever memory held. It is
//! masked wherever it could reach a present result: in sums, products and windows. Each node notes which of its
//! positions are present, so that its kernel skips the rest.

mod mask;
mod movement;
mod padded;
mod reshape;

use tenure_core::{DType, Scalar, Size, Type};
use tenure_graph::ir::{Digit, Func, Graph, Named, NodeId, Op, Present, Reduction, Sized};
use tenure_graph::rebuild::{Rebuild, prune};
use tenure_graph::{Tensor, TraceError};

pub(super) use self::mask::masked;
use self::padded::{Axis, Padded, aligned};

pub(super) fn pad_to_greatest(graph: Graph) -> Result<Graph, TraceError> {
    if graph.ranges().dims.is_empty() {
        return Ok(graph);
    }
    let (graph, ranges) = (&graph, graph.ranges());
    let is_given = |dim: usize| graph.inputs.iter().any(|input| graph[input.node].sizes().contains(&Size::dim(dim)));
    if let Some(unread) = (0..ranges.dims.len()).find(|&dim| !is_given(dim)) {
        let name = &ranges.dims[unread].name;
        return Err(TraceError::of_graph(format!("a run cannot tell `{name}`; make it the size of an input's axis")));
    }
    let is_beyond_32_bits = |size: &Size| ranges.greatest(&size.most(-size.clone())) > i32::MAX.into();
    let mut results = Vec::new();
    let mut padded = Rebuild::run(graph, |rebuild| {
        let (tracer, mut layouts) = (rebuild.tracer, vec![Vec::new(); graph.nodes.len()]);
        rebuild.map(rebuild.interface(), |id, operands| {
            let operand = |(&x, old): (_, &NodeId)| Padded { x, axes: layouts[old.0].clone() };
            let operands = Vec::from_iter(operands.iter().zip(&graph[id].inputs).map(operand));
            let axes = Vec::from_iter(graph[id].sizes().iter().map(|size| Axis::dense(size, ranges)));
            let Padded { x, axes } = match (Sized::of(&graph[id].op), &operands[..]) {
                (Some(Sized::Input { position, dtype, .. }), _) => Padded {
                    x: tracer.push(Op::Input { position, ty: Type::new(dtype, Axis::shape(&axes)) }, &[]),
                    axes,
                },
                (Some(Sized::Iota(_)), _) => Padded { x: tracer.iota(axes[0].length()), axes },
                (Some(op), _) => movement::sized(op, operands, axes),
                (None, []) if graph[id].op.sizes().into_iter().any(is_beyond_32_bits) => {
                    return Some(
                        tracer.fail("a size that the model computes with is beyond 32 bits; give a smaller range"),
                    );
                }
                (None, []) => Padded { x: tracer.push(graph[id].op.clone(), &[]), axes },
                (None, _) => computed(&graph[id].op, operands, axes),
            };
            layouts[id.0] = axes;
            Some(x)
        });
        for output in graph.outputs.iter().take_while(|_| !tracer.has_failed()) {
            tracer.follow(&graph[output.node]);
            results
                .push(Padded { x: rebuild.value(output.node), axes: layouts[output.node.0].clone() }.all_dense().x.id);
        }
    })?;
    padded.outputs.iter_mut().zip(results).for_each(|(output, node)| output.node = node);
    let ports = padded.inputs.iter_mut().chain(&mut padded.outputs);
    for (port, old) in ports.zip(graph.inputs.iter().chain(&graph.outputs)) {
        port.present = graph[old.node].varying.as_deref().map(<[_]>::to_vec);
    }
    let always_holds =
        |check: &&Named| matches!(&padded[check.node].op, Op::Constant(flag) if flag.get(0) == Scalar::Int(1));
    padded.requirements = padded.requirements.iter().filter(|check| !always_holds(check)).cloned().collect();
    prune(&padded)
}

/// For each node, whether it is sure to be computed ahead of time once it is padded.
pub(super) fn known_once_padded(graph: &Graph) -> Vec<bool> {
    let long_axes = |id: NodeId| Vec::from_iter(graph[id].sizes().into_iter().filter(|size| *size != 1.into()));
    let mut is_known = Vec::<bool>::new();
    for (id, node) in graph.nodes() {
        let needs_no_size = match &node.op {
            Op::Map(func) => *func != Func::Detach,
            Op::Sized(Sized::Iota(_) | Sized::Broadcast(_)) | Op::Permute(_) | Op::Gather { .. } => true,
            Op::Sized(Sized::Slice { starts, .. }) => starts.iter().all(Size::is_fixed),
            Op::Sized(Sized::Reshape(_)) => long_axes(id) == long_axes(node.inputs[0]),
            _ => false,
        };
        is_known.push(node.is_known || needs_no_size && node.inputs.iter().all(|input| is_known[input.0]));
    }
    is_known
}

/// `dense` are the result's axes, for an op that does not take them over from an operand.
fn computed<'t>(op: &Op, mut operands: Vec<Padded<'t>>, dense: Vec<Axis>) -> Padded<'t> {
    match *op {
        Op::Map(_) => {
            let axes =
                Vec::from_iter(dense.iter().enumerate().map(|(axis, dense)| aligned(&mut operands, axis, dense)));
            Padded::apply(op.clone(), &operands, axes)
        }
        Op::Permute(ref order) => {
            Padded::apply(op.clone(), &operands, tenure_core::shape::permuted(&operands[0].axes, order))
        }
        Op::Reduce { kind, ref axes } => reduce(operands.remove(0), kind, axes),
        Op::MatMul => matmul(operands, &dense),
        Op::Conv(ref conv) => {
            let (filters, x) = (operands.remove(1).all_dense(), operands.remove(0));
            let x = (1..dense.len()).fold(x, Padded::dense);
            // Without padding after it, no window of a present result reaches beyond the image.
            let overhung = Vec::from_iter((2..dense.len()).filter(|axis| conv.padding[axis - 2].1 > 0));
            let axes = tenure_core::shape::with(&dense, 0, x.axes[0].clone());
            Padded::apply(op.clone(), &[x.masked(&overhung, x.x.identity(Reduction::Sum)), filters], axes)
        }
        Op::Concat { axis } => movement::concat(operands, axis, dense),
        Op::Gather { axis } => operands.remove(0).gather(axis, &operands[0]),
        Op::Update { .. } => {
            let mut operands = Vec::from_iter(operands.into_iter().map(Padded::all_dense));
            operands[1] = operands[1].masked(&[0], operands[1].x.tracer().int(-1));
            Padded::apply(op.clone(), &operands, dense)
        }
        Op::Unfold { axis, .. } => {
            let x = operands.remove(0).dense(axis);
            let axes =
                [tenure_core::shape::with(&x.axes, axis, dense[axis].clone()), vec![dense[dense.len() - 1].clone()]];
            Padded::apply(op.clone(), &[x], axes.concat())
        }
        // What crosses the border of a repeat has one layout on both sides.
        _ => Padded::apply(op.clone(), &Vec::from_iter(operands.into_iter().map(Padded::all_dense)), dense),
    }
}

fn reduce<'t>(x: Padded<'t>, kind: Reduction, reduced: &[usize]) -> Padded<'t> {
    let x = reduced.iter().fold(x, |x, &axis| x.repeated(axis));
    let (tracer, fill) = (x.x.tracer(), x.x.identity(kind));
    let axes = reduced.iter().fold(x.axes.clone(), |axes, &axis| tenure_core::shape::with(&axes, axis, Axis::fixed(1)));
    // A check that holds for the greatest sizes holds for all.
    let is_settled = |flags: Tensor<'_>| flags.value().and_then(|flags| flags.uniform()) == fill.only_number();
    if x.x.dtype() == DType::Bool && is_settled(x.x) {
        return Padded { x: fill.broadcast_to(Axis::shape(&axes)), axes };
    }
    let op = Op::Reduce { kind, axes: reduced.to_vec() };
    Padded { x: tracer.push_within(op, &[x.masked(reduced, fill).x], Some(Axis::present(&x.axes))), axes }
}

fn matmul<'t>(mut operands: Vec<Padded<'t>>, dense: &[Axis]) -> Padded<'t> {
    let (rows, columns) = (dense.len() - 2, dense.len() - 1);
    let mut axes = Vec::from_iter((0..rows).map(|axis| aligned(&mut operands, axis, &dense[axis])));
    let (right, left) = (operands.remove(1), operands.remove(0));
    let depth = Axis::common([&left.axes[columns], &right.axes[rows]]).stored(&left.x.tracer().ranges());
    let (left, right) = (left.laid_out(columns, &depth), right.laid_out(rows, &depth));
    axes.extend([left.axes[rows].clone(), right.axes[columns].clone()]);
    // Both, since zero times what memory held may be NaN.
    let zero = left.x.identity(Reduction::Sum);
    let factors = [left.masked(&[columns], zero).x, right.masked(&[rows], zero).x];
    let digits: Vec<Digit> = axes.iter().chain([&depth]).enumerate().flat_map(|(at, axis)| axis.digits(at)).collect();
    Padded { x: left.x.tracer().push_within(Op::MatMul, &factors, Some(Present::exactly(digits))), axes }
}
