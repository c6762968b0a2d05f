//! Chooses the order in memory of each tensor's axes. The graph keeps its logical shapes, and since kernels compute
//! every address, no layout ever needs a transposition of its own.

use serde::{Deserialize, Serialize};
use tenure_core::shape::strides;
use tenure_graph::ir::{Func, Graph, Node, NodeId, Op};

use super::ports::Ports;

/// Row-major, except that one axis may be moved innermost: axis 1 gives channels-last.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) struct Layout {
    innermost: Option<usize>,
}

impl Layout {
    /// The axes from outermost to innermost.
    pub fn order(self, rank: usize) -> Vec<usize> {
        (0..rank).filter(|&axis| Some(axis) != self.innermost).chain(self.innermost).collect()
    }

    /// The axis along which neighbours in memory lie.
    pub fn fastest_axis(self, shape: &[usize]) -> Option<usize> {
        self.order(shape.len()).into_iter().rfind(|&axis| shape[axis] > 1)
    }
}

/// Convolutions write channels-last, and the rest follow their operands. Whatever the host sees is row-major.
pub(crate) fn choose_layouts(graph: &Graph, ports: &Ports) -> Vec<Layout> {
    let mut layouts: Vec<Layout> = Vec::new();
    for (id, node) in graph.nodes() {
        let innermost = match graph.slot_at(id) {
            Some(slot) => slot.innermost.filter(|&axis| slot.ty.shape[axis] > 1),
            None => innermost_axis(graph, node, &layouts).filter(|&axis| node.ty.shape[axis] > 1),
        };
        layouts.push(Layout { innermost });
    }
    for (_, node) in graph.nodes() {
        // A depthwise kernel reads the filters of neighbouring channels together.
        if matches!(node.op, Op::Conv(_)) && graph[node.inputs[1]].is_known {
            layouts[node.inputs[1].0] = Layout { innermost: Some(0) };
        }
        // So does any convolution, of codes.
        if node.op == Op::Map(Func::Unpack) && node.ty.shape.len() > 2 {
            layouts[node.inputs[0].0] = Layout { innermost: Some(0) };
        }
    }
    for commit in graph.commits.iter().filter(|commit| may_be_computed_in(graph, commit.value, commit.slot)) {
        layouts[commit.value.0] = layouts[commit.slot.0];
    }
    for (id, _) in graph.nodes().filter(|(id, _)| ports.is_handed_over[id.0]) {
        layouts[id.0] = Layout::default();
    }
    layouts
}

fn innermost_axis(graph: &Graph, node: &Node, layouts: &[Layout]) -> Option<usize> {
    let of = |operand: usize| layouts[node.inputs[operand].0].innermost;
    match &node.op {
        _ if node.is_known => None,
        Op::Conv(_) => Some(1),
        Op::Fold { .. } => of(0).filter(|&axis| axis < node.ty.shape.len()),
        Op::Map(_) | Op::Concat { .. } => (0..node.inputs.len()).find_map(of),
        Op::Broadcast(_) | Op::Slice { .. } | Op::Pad { .. } | Op::Unfold { .. } | Op::Reduce { .. } => of(0),
        Op::Chunk { .. } | Op::Collect { .. } => of(1),
        Op::Permute(order) => order.iter().position(|&axis| Some(axis) == of(0)),
        Op::Gather { axis } => of(0)
            .filter(|kept| kept != axis)
            .map(|kept| if kept < *axis { kept } else { kept + graph[node.inputs[1]].ty.shape.len() - 1 }),
        Op::Reshape(shape) => {
            let kept = strides(&graph[node.inputs[0]].ty.shape)[of(0)?];
            strides(shape).into_iter().position(|stride| stride == kept)
        }
        _ => None,
    }
}

/// An update keeps its other rows only in the slot that has them.
pub(super) fn may_be_computed_in(graph: &Graph, value: NodeId, slot: NodeId) -> bool {
    match graph[value].op {
        Op::Update { .. } => graph[value].inputs[0] == slot,
        ref op => matches!(op, Op::Map(_)),
    }
}
