//! On a GPU, a small product of a few rows takes less time than its dispatch. It then computes its left operand itself,
//! as its *prologue*, even where that takes reductions of a row, as a norm or a softmax does. Each team repeats them.

use tenure_core::shape::with;
use tenure_core::{DType, DeviceClass, Product, Target};
use tenure_graph::ir::{Func, Graph, NodeId, Op, Reduction};

use super::element::Lowering;
use super::expr::{Expr, ExprId};
use super::index::{Index, reshaped};
use super::partition::Partition;
use super::ports::Ports;
use super::reduction::LONGEST_UNROLLED;
use super::tiling;

/// A larger product would repeat its prologue for longer than a dispatch takes.
const MOST_MULTIPLICATIONS: usize = 1 << 22;

pub(super) struct Prologue {
    operand: NodeId,
    stages: Vec<NodeId>,
}

impl Partition {
    pub fn join_prologues(&mut self, graph: &Graph, ports: &Ports, target: &Target) {
        let mut uses = graph.use_counts();
        uses.iter_mut().zip(&ports.is_handed_over).for_each(|(count, &is_read)| *count += usize::from(is_read));
        for (id, _) in graph.nodes().filter(|(id, _)| is_small_and_thin(graph, *id, target)) {
            let Some(operand) = self.private_operand(graph, id, &uses) else { continue };
            let mut reads = &self.sources[id.0] | &self.sources[operand.0];
            reads.remove(&operand);
            // Packed weights may take a binding beside those of their source.
            if reads.len() + 1 < target.max_bindings {
                (self.sources[id.0], self.is_stored[operand.0]) = (reads, false);
                self.prologues
                    .insert(id, Prologue { operand, stages: self.stages.remove(&operand).unwrap_or_default() });
            }
        }
    }

    /// The stored map whose rows the product alone reads as its own, if that has a kernel to itself.
    fn private_operand(&self, graph: &Graph, product: NodeId, uses: &[usize]) -> Option<NodeId> {
        let (mut id, depth) = (graph[product].inputs[0], graph.terms_per_element(product));
        let is_private = |id: NodeId| {
            uses[id.0] == 1 && graph[id].region == graph[product].region && graph[id].ty.shape.last() == Some(&depth)
        };
        while is_private(id) && !self.is_stored[id.0] {
            id = match graph[id].op {
                Op::Reshape(_) => graph[id].inputs[0],
                Op::Map(Func::Mask) => graph[id].inputs[1],
                _ => return None,
            };
        }
        let (node, is_whole_row) = (&graph[id], |axes: &[usize]| axes == [graph[id].ty.shape.len() - 1]);
        let is_epilogue_of = |&source: &NodeId| {
            graph[source].op.is_anchor() && uses[source.0] == 1 && graph[source].ty.elements() == node.ty.elements()
        };
        let has_own_kernel = match self.stages.get(&id) {
            Some(stages) => {
                matches!(&graph[stages[0]].op, Op::Reduce { axes, .. } if is_whole_row(axes))
                    && stages.iter().all(|&stage| skips_no_term_of(graph, product, stage))
            }
            None => !self.sources[id.0].iter().any(is_epilogue_of),
        };
        let is_map = matches!(node.op, Op::Map(_)) && !node.is_known && !node.is_backward;
        (is_private(id) && is_map && has_own_kernel && self.attention_of(product).is_none()).then_some(id)
    }
}

/// Whether the product's loop over its depth, which a stage takes too, has all that is present in the stage's row.
fn skips_no_term_of(graph: &Graph, product: NodeId, stage: NodeId) -> bool {
    let bounds = |id: NodeId, axis: usize| {
        let digits = graph[id].present.iter().flat_map(|present| &present.digits).filter(|digit| digit.axis == axis);
        Vec::from_iter(digits.map(|digit| (digit.stride, digit.length, &digit.size)))
    };
    let of_row = bounds(stage, graph[stage].ty.shape.len() - 1);
    bounds(product, graph[product].ty.shape.len()).iter().all(|bound| of_row.contains(bound))
}

fn is_small_and_thin(graph: &Graph, id: NodeId, target: &Target) -> bool {
    let suits = |shape: Product| {
        tiling::is_thin(&shape, target)
            && tiling::depth_parts(&shape, target) == 1
            && shape.columns >= tiling::FEWEST_COLUMNS
            && shape.depth > LONGEST_UNROLLED
            && graph[id].ty.elements().saturating_mul(shape.depth) <= MOST_MULTIPLICATIONS
    };
    let is_computed = graph[id].op == Op::MatMul && !graph[id].is_known;
    target.class == DeviceClass::Gpu && is_computed && graph.product_at(id).is_some_and(suits)
}

impl Lowering<'_, '_> {
    /// For the row of the product's element `at`, each reduction with its term for one step, which has these positions.
    pub fn stages_of_prologue(
        &mut self,
        product: NodeId,
        at: &[Index],
        positions: impl Iterator<Item = Index>,
    ) -> Vec<(Reduction, ExprId)> {
        let Some(Prologue { operand, stages }) = self.partition.prologues.get(&product) else { return Vec::new() };
        let graph = self.graph;
        let [left, own] = [graph[product].inputs[0], *operand].map(|id| &graph[id].ty.shape);
        let points = Vec::from_iter(positions.map(|position| reshaped(&with(at, at.len() - 1, position), left, own)));
        let stage = |(number, &stage): (usize, &NodeId)| {
            let Op::Reduce { kind, .. } = graph[stage].op else { unreachable!("a stage is a reduction") };
            let terms = Vec::from_iter(points.iter().map(|at| self.element(graph[stage].inputs[0], at)));
            let total = self.exprs.push(Expr::EarlySum(number), DType::F32);
            self.totals.insert(stage, total);
            (kind, self.combined(stage, kind, &terms))
        };
        stages.iter().enumerate().map(stage).collect()
    }
}
