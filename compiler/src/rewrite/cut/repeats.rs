//! Gives a part its own copy of each repeat that it runs through, such as a recurrent layer's.

use std::collections::HashMap;
use std::iter::Peekable;

use tenure_graph::Tensor;
use tenure_graph::ir::{Graph, NodeId, Op, RegionId};
use tenure_graph::rebuild::Rebuild;

/// Whether values enter or leave a repeat by this op.
pub(super) fn is_border(op: &Op) -> bool {
    matches!(op, Op::Carry { .. } | Op::Chunk { .. } | Op::Final | Op::Collect { .. })
}

/// The repeat that the node leaves, or else lies in.
pub(super) fn repeat_of(graph: &Graph, id: NodeId) -> Option<RegionId> {
    graph.region_left_by(&graph[id]).or(graph[id].region)
}

pub(super) struct Copies<'a, 't> {
    rebuild: &'a Rebuild<'t>,
    /// The nodes of those repeats that are copied whole, in order.
    pending: Peekable<std::vec::IntoIter<NodeId>>,
    values: HashMap<NodeId, Tensor<'t>>,
    regions: HashMap<RegionId, RegionId>,
}

impl<'a, 't> Copies<'a, 't> {
    pub fn new(rebuild: &'a Rebuild<'t>, whole: Vec<NodeId>) -> Self {
        Self { rebuild, pending: whole.into_iter().peekable(), values: HashMap::new(), regions: HashMap::new() }
    }

    /// Of a node that is read whole.
    pub fn value(&self, id: NodeId) -> Tensor<'t> {
        self.values.get(&id).copied().unwrap_or_else(|| self.rebuild.value(id))
    }

    /// Copies the nodes before this one.
    pub fn catch_up(&mut self, next: NodeId) {
        let Rebuild { old, tracer, .. } = *self.rebuild;
        while let Some(id) = self.pending.next_if(|&id| id < next) {
            let operands = Vec::from_iter(old[id].inputs.iter().map(|&input| self.value(input)));
            tracer.follow(&old[id]);
            let copy = tracer.push_within(self.moved(old[id].op.clone()), &operands, old[id].present.clone());
            self.values.insert(id, copy);
        }
    }

    /// The op, for the copy of its repeat.
    pub fn moved(&mut self, op: Op) -> Op {
        let Op::Carry { region, position } = op else { return op };
        let region = *self.regions.entry(region).or_insert_with(|| self.rebuild.tracer.region_like(region));
        Op::Carry { region, position }
    }
}
