//! Lets a product sum the columns of its own tiles, as a batch norm or a bias's gradient needs. That saves reading its
//! output again. `rewrite/block_sums.rs` cuts such sums into blocks of the tile's rows.

use std::array::from_fn;

use tenure_core::{Condition, DType, Product, Scalar, Target, Tile};
use tenure_graph::ir::{Graph, NodeId, Op, Reduction};

use super::anchor::{Anchor, ColumnSums};
use super::element::Lowering;
use super::expr::{Expr, ExprId};
use super::fused::Kernel;
use super::index::{Index, ravel};
use super::partition::literal;
use super::tiling::{self, Tiling};

/// The rows of the tiles in which the node is computed, if it is a product that can sum their columns.
pub(crate) fn summed_rows(graph: &Graph, id: NodeId, target: &Target) -> Option<usize> {
    let shape = graph.product_at(id).filter(|it| it.batches == 1 && it.columns.is_multiple_of(4))?;
    let tile = tiling::tile(&shape, target, Tiling::WithSums).filter(|tile| matches!(tile, Tile::Workgroup { .. }))?;
    let is_plain = graph[id].ty.dtype == DType::F32 && !graph[id].is_known;
    (is_plain && tiling::depth_parts(&shape, target) == 1 && shape.rows > tile.rows()).then_some(tile.rows())
}

/// Whether the node sums `[tile, row of the tile, column]` over the rows, with zeros after the product's last.
pub(super) fn sums_tiles(graph: &Graph, id: NodeId, shape: &Product, tile_rows: usize) -> bool {
    if graph[id].op != (Op::Reduce { kind: Reduction::Sum, axes: vec![1] }) || graph[id].ty.dtype != DType::F32 {
        return false;
    }
    let blocks = &graph[graph[id].inputs[0]];
    let is_filled_with_zeros = || {
        let padded = &graph[blocks.inputs[0]];
        padded.op
            == (Op::Pad { before: vec![0, 0], after: vec![shape.rows.next_multiple_of(tile_rows) - shape.rows, 0] })
            && padded.ty.shape[1] == shape.columns
            && literal(&graph[padded.inputs[1]]) == Some(Scalar::Float(0.0))
    };
    blocks.op == Op::Reshape(vec![shape.rows.div_ceil(tile_rows), tile_rows, shape.columns])
        && (shape.rows.is_multiple_of(tile_rows) || is_filled_with_zeros())
}

impl Lowering<'_, '_> {
    /// Gives the kernel those of the `candidates` that need only the elements of `value` that it stores, at `places`,
    /// and for which it has bindings left.
    pub fn add_column_sums(
        &mut self,
        kernel: &mut Kernel,
        value: NodeId,
        places: &[Vec<Index>],
        candidates: &[NodeId],
    ) {
        let Anchor::Product { shape, tile, ref loops, .. } = kernel.anchor else { return };
        // A tile must hold the rows of one block.
        if loops.rows != loops.rows.without_gaps() || loops.columns.varies() {
            return;
        }
        let tiles = loops.rows.count().div_ceil(tile.rows() as i64);
        let (block, row) = Index::variable("row", shape.rows).div_rem(tile.rows());
        let column = |lane: usize| Index::variable("quad", shape.columns / 4) * 4 + lane as i64;
        let (mut taken, mut terms) = (Vec::new(), Vec::<[ExprId; 4]>::new());
        for &sum in candidates {
            let (mut reads, blocks) = (self.partition.read_to_compute(sum).into_iter(), self.graph[sum].ty.shape[0]);
            let is_covered = Condition::at_most(self.extent(&self.digits(sum), 0, blocks).count(), &tiles);
            if !self.graph.ranges().proves(&is_covered)
                || reads.any(|read| candidates.contains(&read) && taken.first() != Some(&read))
            {
                continue;
            }
            self.has_strayed = false;
            let own = from_fn(|lane| {
                self.absorbed =
                    vec![(value, ravel(&places[lane], &self.graph[value].ty.shape), kernel.stores[lane].value)];
                let (at, early) = (block.clone() * shape.columns as i64 + column(lane), Expr::EarlySum(lane));
                self.absorbed.extend(taken.first().map(|&first| (first, at, self.exprs.push(early, DType::F32))));
                self.element(self.graph[sum].inputs[0], &[block.clone(), row.clone(), column(lane)])
            });
            let reads = self.tensors_read(kernel.roots().chain(terms.concat()).chain(own));
            if self.has_strayed || reads + 2 > self.target.max_bindings {
                // What was built for it is remembered, and may be wrong for the next.
                break;
            }
            taken.push(sum);
            terms.push(own);
        }
        let is_read = |id: ExprId| matches!(self.exprs[id], Expr::EarlySum(_));
        let early = self.exprs.needed(terms.concat()).into_iter().any(is_read).then(|| terms.remove(0));
        if let Anchor::Product { sums, .. } = &mut kernel.anchor
            && !taken.is_empty()
        {
            *sums = ColumnSums { early, late: terms };
            kernel.statistics = Some(self.registry.stack(&taken));
        }
    }
}
