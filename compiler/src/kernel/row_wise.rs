//! One kernel for a map that is normalised by reductions of its own rows: a softmax or a layer norm, in any spelling.

use std::collections::{BTreeMap, BTreeSet};

use tenure_graph::ir::{Graph, NodeId, Op};

use super::anchor::Anchor;
use super::element::Lowering;
use super::expr::Expr;
use super::index::{Index, unravel};
use super::lower::Point;
use super::partition::LARGEST_EXPRESSION;
use super::tiling;

/// The totals are the components of one vector.
const MOST_STAGES: usize = 4;

/// The reductions that only `result` needs, all over the same last axes, and the nodes between them and it.
pub(super) struct RowGroup {
    pub stages: Vec<NodeId>,
    /// With the stages, and without the result.
    pub inner: BTreeSet<NodeId>,
}

impl RowGroup {
    /// `uses` counts each node's readers, the host among them.
    pub fn ending_at(graph: &Graph, result: NodeId, uses: &[usize]) -> Option<Self> {
        let (end, mut row_axes) = (&graph[result], None);
        let (mut reached, mut pending) = (Vec::new(), BTreeMap::from([(result, uses[result.0])]));
        while let Some((id, readers)) = pending.pop_last().filter(|_| reached.len() < LARGEST_EXPRESSION) {
            let node = &graph[id];
            let mut keeps_rows = || match &node.op {
                Op::Map(_) => true,
                Op::Broadcast(shape) => *shape == end.ty.shape && id != result,
                Op::Reduce { axes, .. } => {
                    let is_of_rows =
                        graph[node.inputs[0]].ty.shape == end.ty.shape && axes[0] + axes.len() == end.ty.shape.len();
                    is_of_rows && id != result && node.ty.dtype.is_float() && *row_axes.get_or_insert(axes) == axes
                }
                _ => false,
            };
            if readers == uses[id.0] && !node.is_known && node.region == end.region && keeps_rows() {
                reached.push(id);
                node.inputs.iter().for_each(|&input| *pending.entry(input).or_default() += 1);
            }
        }
        let (mut stages, mut inner) = (Vec::new(), BTreeSet::new());
        for id in reached.into_iter().skip(1).rev() {
            let is_stage = graph[id].op.is_anchor();
            stages.extend(is_stage.then_some(id));
            if is_stage || graph[id].inputs.iter().any(|input| inner.contains(input)) {
                inner.insert(id);
            }
        }
        (1..=MOST_STAGES).contains(&stages.len()).then_some(Self { stages, inner })
    }
}

impl Lowering<'_, '_> {
    /// The kernel's structure for the map `id`, which has these stages.
    pub fn row_wise(&mut self, id: NodeId, stages: &[NodeId]) -> (Anchor, Vec<Point>) {
        let (graph, shape) = (self.graph, &self.graph[id].ty.shape);
        let Op::Reduce { axes, .. } = &graph[stages[0]].op else { unreachable!("a stage is a reduction") };
        let (outer, row) = shape.split_at(axes[0]);
        let (items, length) = (outer.iter().product(), row.iter().product::<usize>());
        let width = if length % 4 == 0 { 4 } else { 1 };
        let steps = length / width;
        let point = |lane: usize| {
            let within = unravel(Index::variable("step", steps) * width as i64 + lane as i64, row);
            [unravel(Index::variable("item", items), outer), within].concat()
        };
        let (points, mut reductions) = (Vec::from_iter((0..width).map(point)), Vec::new());
        for (number, &stage) in stages.iter().enumerate() {
            let Op::Reduce { kind, .. } = graph[stage].op else { unreachable!("a stage is a reduction") };
            let terms = Vec::from_iter(points.iter().map(|at| self.element(graph[stage].inputs[0], at)));
            reductions.push((kind, self.combined(stage, kind, &terms)));
            let total = self.exprs.push(Expr::Total(number), graph[stage].ty.dtype);
            self.totals.insert(stage, total);
        }
        let (team, mut digits) = (tiling::team(items, steps, true, self.target), self.digits(id));
        digits.retain(|digit| stages.iter().all(|&stage| self.digits(stage).contains(digit)));
        let items = self.extent_over(&digits, shape, 0..outer.len());
        let steps = self.extent_over(&digits, shape, outer.len()..shape.len()).in_groups_of(width);
        let anchor = Anchor::RowWise { items, steps, stages: reductions, team };
        (anchor, points.into_iter().map(|at| Point { at, total: None, condition: None }).collect())
    }
}
