//! Products whose depth is cut into parts, since their results alone would not fill a GPU. One kernel sums each part
//! into `[part, batch, row, column]`, and the next adds the parts in a fixed order.

use tenure_core::plan::TensorId;
use tenure_core::{Product, Scalar};
use tenure_graph::ir::{NodeId, Reduction};
use tenure_shaders::Extent;

use super::anchor::Anchor;
use super::element::Lowering;
use super::expr::{Expr, ExprId};
use super::fused::Kernel;
use super::index::{Index, ravel, unravel};
use super::tiling::{self, Tiling};
use crate::CompileError;

impl Lowering<'_, '_> {
    pub fn product_in_parts(mut self, id: NodeId, shape: &Product) -> Result<Kernel, CompileError> {
        let parts = tiling::depth_parts(shape, self.target);
        let sizes = [parts, shape.batches, shape.rows, shape.columns.next_multiple_of(4)];
        let (anchor, first) = match self.tiled_product(id, Tiling::InParts) {
            Some((anchor, _)) => (anchor, Self::place_of_totals([parts * shape.batches, sizes[2], sizes[3]])),
            None => self.thin_parts(id, sizes),
        };
        let output = self.registry.scratch(id, sizes.into());
        let stored = self.totals_from(first);
        let mut kernel = self.scratch_kernel(id, anchor, output, stored);
        self.count_flops(&mut kernel, id);
        self.finished(kernel)
    }

    /// For a product with too few rows for tiles: a team for each four columns of each part. With where those go.
    fn thin_parts(&mut self, id: NodeId, sizes @ [parts, ..]: [usize; 4]) -> (Anchor, Index) {
        let (items, length) = (sizes.iter().product::<usize>() / 4, self.graph.terms_per_element(id));
        let (first, steps) = (Index::variable("item", items) * 4, length.div_ceil(4 * parts));
        let (at, zero) = (unravel(first.clone(), &sizes), self.literal(id, Scalar::Float(0.0)));
        let start = (at[0].clone() * steps as i64 + Index::variable("step", steps)) * 4;
        let of_column = |lane: i64| {
            let element = self.coordinates(id, &at[1], &at[2], at[3].clone() + lane);
            let terms = [0, 1, 2, 3].map(|offset| {
                let position = start.clone() + offset;
                self.guarded(&[(position.clone(), length)], zero, |this| this.product_term(id, &element, position))
            });
            self.combined(id, Reduction::Sum, &terms)
        };
        let (terms, team) = ((0..4).map(of_column).collect(), tiling::team(items, steps, false, self.target));
        (
            Anchor::Reduce {
                items: Extent::all(items),
                steps: Extent::all(steps),
                kind: Reduction::Sum,
                terms,
                stages: Vec::new(),
                team,
                reads_ahead: false,
            },
            first,
        )
    }

    /// What one part adds to the element `at`.
    pub fn part(&mut self, id: NodeId, parts: TensorId, at: &[Index], part: Index) -> ExprId {
        let ([batch, row, column], shape) = (self.position(id, at), &self.registry.tensors[parts.0].ty.shape);
        self.exprs.push(Expr::Load(parts, ravel(&[part, batch, row, column], shape)), self.graph[id].ty.dtype)
    }
}
