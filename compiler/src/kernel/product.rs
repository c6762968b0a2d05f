//! The kernels of matrix products and convolutions.

use std::array::from_fn;

use tenure_core::shape::with;
use tenure_core::{Bytes, DType, Product, Scalar, Tile};
use tenure_graph::ir::{Func, Graph, NodeId, Op};
use tenure_shaders::{Extent, ProductLoops, Sharing, Transposed};

use super::anchor::{Anchor, ColumnSums};
use super::derivation::{Arrangement, Derivation, Panels};
use super::element::Lowering;
use super::expr::{Expr, ExprId};
use super::index::{Index, ravel, unravel};
use super::lower::Point;
use super::registry::Key;
use super::tiling::{self, Tiling};

/// The columns of packed weights that lie side by side.
pub(super) const PANEL: usize = 32;

/// How a product's right operand is packed, if it is known and wide enough.
fn panels(graph: &Graph, id: NodeId) -> Option<Panels> {
    let Product { batches, columns, depth, taps, .. } = graph.product_at(id)?;
    let (width, is_filter) = (PANEL.min(columns.next_power_of_two()), graph[id].op != Op::MatMul);
    (graph[graph[id].inputs[1]].is_known && columns >= tiling::FEWEST_COLUMNS).then_some(Panels {
        batches,
        columns,
        depth,
        taps,
        width,
        is_filter,
    })
}

/// The size of a product's packed weights, if it has some.
pub(crate) fn packed_bytes(graph: &Graph, id: NodeId) -> Option<Bytes> {
    panels(graph, id).map(|panels| Bytes(4 * panels.shape().iter().product::<usize>() as u64))
}

/// Where the node multiplies a vector by a matrix that is stored as models have it, with a row for each result: that
/// matrix, before it is unpacked.
pub(super) fn rows_of_weights(graph: &Graph, id: NodeId) -> Option<NodeId> {
    if graph[id].op != Op::MatMul || !matches!(graph[id].ty.shape[..], [1, _]) {
        return None;
    }
    let views = graph.sources_of_view(graph[id].inputs[1]).map(|id| &graph[id]);
    let mut views = views.filter(|node| !matches!(node.op, Op::Slice { .. }));
    let (view, unpacked) = (views.next()?, views.next()?);
    matches!((&view.op, &unpacked.op), (Op::Permute(_), Op::Map(Func::Unpack))).then(|| unpacked.inputs[0])
}

impl Lowering<'_, '_> {
    /// None if the node is no product, or too thin for tiles.
    pub fn tiled_product(&mut self, id: NodeId, tiling: Tiling) -> Option<(Anchor, Vec<Point>)> {
        let (node, shape) = (&self.graph[id], self.graph.product_at(id)?);
        let mut tile =
            tiling::tile(&shape, self.target, tiling).filter(|_| rows_of_weights(self.graph, id).is_none())?;
        let variable = Index::variable;
        let (batch, row, tap) =
            (variable("batch", shape.batches), variable("row", shape.rows), variable("tap", shape.taps));
        let (width, k) = (tile.columns(), variable("k", shape.depth.next_multiple_of(4)));
        let panel = variable("panel", shape.columns.div_ceil(width)) * width as i64;
        let in_quad = |length: usize, lane: usize| variable("quad", length.div_ceil(4)) * 4 + lane as i64;
        let zero = self.literal(id, Scalar::Float(0.0));

        if let (Op::MatMul, [leading @ .., _, _]) =
            (&node.op, &self.coordinates(id, &batch, &row, Index::default())[..])
        {
            self.visit_only_present(id, leading);
        }
        let left = |this: &mut Self, row: &Index, k: &Index| {
            let at = this.coordinates(id, &batch, row, Index::default());
            this.guarded(&[(k.clone(), shape.depth)], zero, |this| this.left(id, &at, &batch, &tap, k.clone()))
        };
        let right = |this: &mut Self, k: &Index, column: Index| {
            let column = panel.clone() + column;
            let at = this.coordinates(id, &batch, &Index::default(), column.clone());
            this.packed(id, &batch, &column, &tap, k).unwrap_or_else(|| {
                this.guarded(&[(k.clone(), shape.depth)], zero, |this| this.right(id, &at, &tap, k.clone()))
            })
        };
        let mut lhs = from_fn(|lane| left(self, &row, &in_quad(shape.depth, lane)));
        let mut rhs = from_fn(|lane| right(self, &k, in_quad(width, lane)));

        // Registers transpose for free, so each operand is read along whichever axis lies together in memory.
        let transposed = Transposed {
            lhs: shape.rows.is_multiple_of(4)
                && self.replace_if_fewer_loads(&mut lhs, |this, lane| left(this, &in_quad(shape.rows, lane), &k)),
            rhs: self.replace_if_fewer_loads(&mut rhs, |this, lane| {
                right(this, &in_quad(shape.depth, lane), variable("column", width))
            }),
        };
        if let Tile::Registers { rows, .. } = &mut tile {
            *rows = rows.next_multiple_of(if transposed.lhs { 4 } else { 1 });
        }

        let point = |lane: usize| {
            let column = in_quad(shape.columns, lane);
            let condition = self.condition(&[(column.clone(), shape.columns)]);
            let total = self.exprs.push(Expr::Total(lane), node.ty.dtype);
            Point { at: self.coordinates(id, &batch, &row, column), total: Some(total), condition }
        };
        let points = (0..shape.columns.min(4)).map(point).collect();
        let parts = if tiling == Tiling::InParts { tiling::depth_parts(&shape, self.target) } else { 1 };
        let (loops, sharing) = (self.product_loops(id, &shape, transposed), self.sharing(&shape, parts));
        Some((
            Anchor::Product { shape, loops, tile, transposed, sharing, lhs, rhs, sums: ColumnSums::default() },
            points,
        ))
    }

    pub fn sharing(&self, shape: &Product, parts: usize) -> Sharing {
        Sharing { parts, teams: tiling::teams(shape, self.target), matrices: None }
    }

    /// Where a tile's four totals lie among so many batches, rows and columns.
    pub fn place_of_totals(shape @ [batches, rows, columns]: [usize; 3]) -> Index {
        ravel(
            &[
                Index::variable("batch", batches),
                Index::variable("row", rows),
                Index::variable("quad", columns / 4) * 4,
            ],
            &shape,
        )
    }

    /// The anchor's four totals, with their places from `first` on.
    pub fn totals_from(&mut self, first: Index) -> Vec<(Index, ExprId)> {
        (0..4).map(|lane| (first.clone() + lane as i64, self.exprs.push(Expr::Total(lane), DType::F32))).collect()
    }

    /// The batch, row and column of the element `at`.
    pub fn position(&self, id: NodeId, at: &[Index]) -> [Index; 3] {
        let out = &self.graph[id].ty.shape;
        match (&self.graph[id].op, at) {
            (Op::Conv(conv), _) => {
                let (group, column) = at[1].div_rem(out[1] / conv.groups);
                [group, ravel(&with(at, 1, Index::default()), &with(out, 1, 1)), column]
            }
            _ => [ravel(&at[..at.len() - 2], out), at[at.len() - 2].clone(), at[at.len() - 1].clone()],
        }
    }

    fn product_loops(&self, id: NodeId, shape: &Product, transposed: Transposed) -> ProductLoops {
        let (out, digits) = (&self.graph[id].ty.shape, self.digits(id));
        let over = |axes: &[usize]| self.extent_over(&digits, out, axes.iter().copied());
        let all = Vec::from_iter(0..out.len());
        let (batches, rows, columns) = match (&self.graph[id].op, &all[..]) {
            (Op::MatMul, [batch @ .., rows, columns]) => {
                (over(batch), over(&[*rows]), over(&[*columns]).without_gaps())
            }
            _ => (Extent::all(shape.batches), over(&[&[0], &all[2..]].concat()), Extent::all(shape.columns)),
        };
        let rows =
            if transposed.lhs { Extent::nested([rows.in_groups_of(4), Extent::all(4)].into_iter()) } else { rows };
        ProductLoops { batches, rows, columns, depth: self.extent(&digits, out.len(), shape.depth).in_groups_of(4) }
    }

    fn replace_if_fewer_loads(&mut self, quad: &mut [ExprId; 4], other: impl Fn(&mut Self, usize) -> ExprId) -> bool {
        let loads = self.exprs.vector_loads(*quad);
        if loads <= 1 {
            return false;
        }
        let other = from_fn(|lane| other(self, lane));
        let has_fewer = self.exprs.vector_loads(other) < loads;
        if has_fewer {
            *quad = other;
        }
        has_fewer
    }

    /// The term at `position` of the sum that gives the element `at`.
    pub fn product_term(&mut self, id: NodeId, at: &[Index], position: Index) -> ExprId {
        let shape = self.graph.product_at(id).expect("an anchor that is no reduction is a product");
        let (tap, k) = position.div_rem(shape.depth);
        let [batch, _, column] = self.position(id, at);
        let left = self.left(id, at, &batch, &tap, k.clone());
        let factors =
            vec![left, self.packed(id, &batch, &column, &tap, &k).unwrap_or_else(|| self.right(id, at, &tap, k))];
        self.apply(id, Func::Mul, factors)
    }

    /// An element of a known right operand. Its packing does not depend on the rows, so all batches share it.
    fn packed(&mut self, id: NodeId, batch: &Index, column: &Index, tap: &Index, k: &Index) -> Option<ExprId> {
        let (node, panels) = (&self.graph[id], panels(self.graph, id)?);
        let (panel, within) = column.div_rem(panels.width);
        let position = panels.position([batch.clone(), panel, tap.clone(), k.clone(), within]);
        let tensor = self
            .registry
            .tensor(Key::Arranged(Derivation { node: node.inputs[1], arrangement: Arrangement::Panels(panels) }));
        Some(self.exprs.push(Expr::Load(tensor, position), node.ty.dtype))
    }

    pub fn coordinates(&self, id: NodeId, batch: &Index, row: &Index, column: Index) -> Vec<Index> {
        let out = &self.graph[id].ty.shape;
        match &self.graph[id].op {
            Op::Conv(conv) => {
                let channel = ravel(&[batch.clone(), column], &[conv.groups, out[1] / conv.groups]);
                with(&unravel(row.clone(), &with(out, 1, 1)), 1, channel)
            }
            _ => [unravel(batch.clone(), &out[..out.len() - 2]), vec![row.clone(), column]].concat(),
        }
    }

    fn left(&mut self, id: NodeId, at: &[Index], group: &Index, tap: &Index, k: Index) -> ExprId {
        let node = &self.graph[id];
        let (source, filters) = (node.inputs[0], &self.graph[node.inputs[1]].ty.shape);
        let Op::Conv(conv) = &node.op else { return self.element(source, &with(at, at.len() - 1, k)) };
        let pixel = unravel(tap.clone(), &filters[2..]).into_iter().enumerate().map(|(axis, offset)| {
            let corner = at[2 + axis].clone() * conv.strides[axis] as i64 + -(conv.padding[axis].0 as i64);
            corner + offset * conv.dilations[axis] as i64
        });
        let at: Vec<_> = [at[0].clone(), group.clone() * filters[1] as i64 + k].into_iter().chain(pixel).collect();
        let bounds: Vec<_> = at.iter().cloned().zip(self.graph[source].ty.shape.iter().copied()).skip(2).collect();
        let zero = self.literal(id, Scalar::Float(0.0));
        self.guarded(&bounds, zero, |this| this.element(source, &at))
    }

    fn right(&mut self, id: NodeId, at: &[Index], tap: &Index, k: Index) -> ExprId {
        let source = self.graph[id].inputs[1];
        let at = match self.graph[id].op {
            Op::MatMul => with(at, at.len() - 2, k),
            _ => [vec![at[1].clone(), k], unravel(tap.clone(), &self.graph[source].ty.shape[2..])].concat(),
        };
        self.element(source, &at)
    }
}
