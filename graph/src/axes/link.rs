//! How each primitive relates the axes of its result and of its operands.

use super::Cut;
use crate::ir::{Graph, NodeId, Op};

/// One way to compute a node in parts.
#[derive(Clone, Debug)]
pub struct Link {
    /// None where the op sums or compares along the cut, so that the parts' results must be combined.
    pub result: Option<Cut>,
    /// None for an operand that each part needs whole.
    pub operands: Vec<Option<Cut>>,
    /// Whether a position of the result reads other positions than its own, as a window or a slice does.
    pub shifts: bool,
}

impl Link {
    /// Every link that cuts a whole axis, the cheapest first.
    pub fn all(graph: &Graph, id: NodeId) -> Vec<Self> {
        let (node, shape) = (&graph[id], &graph[id].ty.shape);
        let (rank, from) = (shape.len(), node.inputs.first().map_or(&[][..], |&first| &graph[first].ty.shape));
        let link = |result: Option<usize>, operands: &[Option<usize>], shifts: bool| {
            let operands = operands.iter().map(|axis| axis.map(Cut::along)).collect();
            Self { result: result.map(Cut::along), operands, shifts }
        };
        let each = |rule: &dyn Fn(usize) -> (Vec<Option<usize>>, bool)| {
            let links = (0..rank).map(|axis| (axis, rule(axis)));
            Vec::from_iter(links.map(|(axis, (operands, shifts))| link(Some(axis), &operands, shifts)))
        };
        let all_at = |axis: usize| vec![Some(axis); node.inputs.len()];
        let is_kept = |axis: usize| match (&node.varying, &graph[node.inputs[0]].varying) {
            (None, None) => from[axis] == shape[axis],
            _ => node.sizes()[axis] == graph[node.inputs[0]].sizes()[axis],
        };
        let at_example =
            if let Op::Sized(sized) = &node.op { Some(sized.at(&graph.assumptions.example)) } else { None };
        match at_example.as_ref().unwrap_or(&node.op) {
            Op::Map(_) | Op::Carry { .. } | Op::Final => each(&|axis| (all_at(axis), false)),
            Op::Permute(order) => each(&|axis| (vec![Some(order[axis])], false)),
            Op::Broadcast(_) => each(&|axis| (vec![is_kept(axis).then_some(axis)], false)),
            Op::Slice { steps, .. } => each(&|axis| (all_at(axis), !is_kept(axis) || steps[axis] != 1)),
            Op::Pad { .. } => each(&|axis| (vec![Some(axis), None], !is_kept(axis))),
            Op::Concat { axis: along } | Op::Fold { axis: along, .. } => each(&|axis| (all_at(axis), axis == *along)),
            &Op::Unfold { axis: along, .. } => each(&|axis| {
                let source = if axis + 1 == rank { along } else { axis };
                (vec![Some(source)], source == along)
            }),
            &Op::Gather { axis: along } => {
                let positions = &graph[node.inputs[1]];
                let after = along + positions.ty.shape.len();
                let others = each(&|axis| match axis {
                    _ if axis < along => (vec![Some(axis), None], false),
                    _ if axis < after => (vec![None, Some(axis - along)], false),
                    _ => (vec![Some(axis + along + 1 - after), None], false),
                });
                // Positions that are known, as a resize's are, say which range of the source a part reads.
                let is_known =
                    after == along + 1 && matches!(crate::interp::constant(graph, node.inputs[1]), Some(Ok(_)));
                is_known.then(|| link(Some(along), &[Some(along), None], true)).into_iter().chain(others).collect()
            }
            Op::Reduce { axes, .. } => {
                (0..rank).map(|axis| link((!axes.contains(&axis)).then_some(axis), &[Some(axis)], false)).collect()
            }
            Op::MatMul => {
                let mut links =
                    each(&|axis| (vec![(axis + 1 != rank).then_some(axis), (axis + 2 != rank).then_some(axis)], false));
                links.push(link(None, &[Some(rank - 1), Some(rank - 2)], false));
                links
            }
            Op::Conv(conv) => {
                let mut links = each(&|axis| match axis {
                    1 => (vec![(conv.groups > 1).then_some(1), Some(0)], conv.groups > 1),
                    _ => (vec![Some(axis), None], axis > 1),
                });
                links[1..].rotate_left(1);
                links.extend((conv.groups == 1).then(|| link(None, &[Some(1), Some(1)], false)));
                links
            }
            Op::Reshape(_) => (0..rank).filter_map(|axis| Self::to_result(graph, id, Cut::along(axis)).pop()).collect(),
            &(Op::Chunk { axis: along } | Op::Collect { axis: along }) => {
                let mut links = each(&|axis| (vec![None, Some(axis)], false));
                links.remove(along);
                links
            }
            _ => Vec::new(),
        }
    }

    /// The links that cut the result so.
    pub fn to_result(graph: &Graph, id: NodeId, cut: Cut) -> Vec<Self> {
        if let Op::Reshape(shape) = &graph[id].op {
            let source = cut.regrouped(shape, &graph[graph[id].inputs[0]].ty.shape);
            return Vec::from_iter(source.map(|_| Self { result: Some(cut), operands: vec![source], shifts: false }));
        }
        Self::matching(graph, id, cut, |link| link.result)
    }

    /// The links that cut the operand at `position` so.
    pub fn from_operand(graph: &Graph, id: NodeId, position: usize, cut: Cut) -> Vec<Self> {
        if let Op::Reshape(shape) = &graph[id].op {
            let result = cut.regrouped(&graph[graph[id].inputs[0]].ty.shape, shape);
            return Vec::from_iter(result.map(|_| Self { result, operands: vec![Some(cut)], shifts: false }));
        }
        Self::matching(graph, id, cut, |link| link.operands[position])
    }

    fn matching(graph: &Graph, id: NodeId, cut: Cut, side: impl Fn(&Self) -> Option<Cut>) -> Vec<Self> {
        let mut links = Self::all(graph, id);
        links.retain(|link| side(link) == Some(Cut::along(cut.axis)) && (cut.outer == 1 || !link.shifts));
        let cuts = links.iter_mut().flat_map(|link| link.operands.iter_mut().chain([&mut link.result]));
        cuts.flatten().for_each(|other| other.outer = cut.outer);
        links
    }

    /// How many positions there are to cut: the result's or, if it has none, the operands'.
    pub fn length(&self, graph: &Graph, id: NodeId) -> usize {
        self.lengths(graph, id).next().unwrap_or(1)
    }

    /// Of the result and then of the operands, as far as they are cut.
    pub fn lengths(&self, graph: &Graph, id: NodeId) -> impl Iterator<Item = usize> {
        let cuts = [&self.result].into_iter().chain(&self.operands);
        let nodes = [id].into_iter().chain(graph[id].inputs.iter().copied());
        cuts.zip(nodes).filter_map(|(cut, id)| Some(cut.as_ref()?.length(&graph[id].ty.shape)))
    }
}

/// The op for a result of another shape, where no position shifts.
pub fn resized(op: &Op, shape: Vec<usize>) -> Op {
    match op {
        Op::Reshape(_) => Op::Reshape(shape),
        Op::Broadcast(_) => Op::Broadcast(shape),
        Op::Slice { starts, steps, .. } => Op::Slice { starts: starts.clone(), steps: steps.clone(), shape },
        _ => op.clone(),
    }
}
