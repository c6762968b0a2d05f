//! The three kernels.

use std::array::from_fn;

use tenure_core::plan::TensorId;
use tenure_core::{DType, Product, Scalar};
use tenure_graph::ir::{Func, NodeId, Op};
use tenure_shaders::{Extent, ProductLoops, Transposed};

use super::transforms::{input_matrix, result_matrix};
use super::{PRODUCTS, SPAN, TILE, flops, products};
use crate::CompileError;
use crate::kernel::anchor::{Anchor, ColumnSums};
use crate::kernel::derivation::{Arrangement, Derivation, Panels};
use crate::kernel::element::Lowering;
use crate::kernel::expr::{Expr, ExprId};
use crate::kernel::fused::Kernel;
use crate::kernel::index::{Index, ravel, unravel};
use crate::kernel::lower::Point;
use crate::kernel::product::PANEL;
use crate::kernel::registry::Key;
use crate::kernel::tiling::{self, Tiling};

/// What one invocation of a transform takes: four channels of one tile.
struct Share {
    items: Extent,
    sample: Index,
    corner: [Index; 2],
    /// Of the first channel, among `[tile, channel]`.
    place: Index,
    channel: Index,
}

impl Lowering<'_, '_> {
    /// Writes `[product, tile, channel]`.
    pub fn winograd_inputs(mut self, id: NodeId) -> Result<Kernel, CompileError> {
        let (node, shape) = (&self.graph[id], self.winograd_shape(id));
        let Op::Conv(conv) = &node.op else { unreachable!("the method is for convolutions") };
        let Share { items, sample, corner, place, channel } = self.share(id, shape.depth);
        let zero = self.literal(id, Scalar::Float(0.0));
        let lanes: [_; 4] = from_fn(|lane| {
            let pixel =
                |axis: usize, offset: usize| corner[axis].clone() + (offset as i64 - conv.padding[axis].0 as i64);
            let at = |y, x| [sample.clone(), channel.clone() + lane as i64, pixel(0, y), pixel(1, x)];
            let inputs = from_fn(|y| from_fn(|x| self.element_or(node.inputs[0], &at(y, x), zero)));
            self.transformed(id, &input_matrix(), inputs)
        });
        let stored = (0..4 * PRODUCTS).map(|number| {
            let (product, lane) = (number / 4, number % 4);
            (
                place.clone() + (product * shape.rows * shape.depth + lane) as i64,
                lanes[lane][product / SPAN][product % SPAN],
            )
        });
        let output = self.registry.scratch(id, vec![PRODUCTS, shape.rows, shape.depth]);
        let kernel = self.scratch_kernel(id, Anchor::Map { items }, output, stored.collect());
        self.finished(kernel)
    }

    /// Writes `[product, tile, column]`.
    pub fn winograd_products(mut self, id: NodeId, inputs: TensorId) -> Result<Kernel, CompileError> {
        let (shape, variable) = (self.winograd_shape(id), Index::variable);
        let Product { batches, rows, columns, depth, .. } = shape;
        let tile = tiling::tile(&shape, self.target, Tiling::Whole).expect("the method needs tiles");
        let panels =
            Panels { batches, columns, depth, taps: 1, width: PANEL.min(columns.next_power_of_two()), is_filter: true };
        let derivation =
            Derivation { node: self.graph[id].inputs[1], arrangement: Arrangement::Winograd(panels.clone()) };
        let (filters, batch) = (self.registry.tensor(Key::Arranged(derivation)), variable("batch", batches));

        let left =
            ravel(&[batch.clone(), variable("row", rows), variable("quad", depth / 4) * 4], &[batches, rows, depth]);
        let first_column = variable("panel", columns.div_ceil(tile.columns())) * tile.columns() as i64;
        let (panel, within) = (first_column + variable("quad", tile.columns() / 4) * 4).div_rem(panels.width);
        let right = panels.position([batch, panel, Index::default(), variable("k", depth), within]);
        let [lhs, rhs] = [(inputs, left), (filters, right)].map(|(tensor, first)| {
            from_fn(|lane| self.exprs.push(Expr::Load(tensor, first.clone() + lane as i64), DType::F32))
        });

        let [batches, columns, depth] = [batches, columns, depth / 4].map(Extent::all);
        let loops = ProductLoops { batches, rows: self.tiles(id), columns, depth };
        let (transposed, sums) = (Transposed::default(), ColumnSums::default());
        let anchor =
            Anchor::Product { shape, loops, tile, transposed, sharing: self.sharing(&shape, 1), lhs, rhs, sums };
        let sizes = [shape.batches, shape.rows, shape.columns];
        let (output, stored) =
            (self.registry.scratch(id, sizes.into()), self.totals_from(Self::place_of_totals(sizes)));
        let mut kernel = self.scratch_kernel(id, anchor, output, stored);
        self.count_flops(&mut kernel, id);
        self.finished(Kernel { performed_flops: flops(&shape), ..kernel })
    }

    pub fn winograd_results(&mut self, id: NodeId, products: TensorId) -> (Anchor, Vec<Point>) {
        let (shape, image) = (self.winograd_shape(id), &self.graph[id].ty.shape[2..]);
        let Share { items, sample, corner, place, channel } = self.share(id, shape.columns);
        let lanes: [_; 4] = from_fn(|lane| {
            let at = |y: usize, x: usize| place.clone() + ((y * SPAN + x) * shape.rows * shape.columns + lane) as i64;
            let loaded = from_fn(|y| from_fn(|x| self.exprs.push(Expr::Load(products, at(y, x)), DType::F32)));
            self.transformed(id, &result_matrix(), loaded)
        });
        // A place beyond every tile's image would, once reshaped, be taken for another of the same tile.
        let [height, width] = [0, 1].map(|axis| image[axis].min(TILE));
        let point = |number: usize| {
            let (offsets, lane) = ([number / 4 / width, number / 4 % width], number % 4);
            let [y, x] = [0, 1].map(|axis| corner[axis].clone() + offsets[axis] as i64);
            let condition = self.condition(&[(y.clone(), image[0]), (x.clone(), image[1])]);
            let at = vec![sample.clone(), channel.clone() + lane as i64, y, x];
            Point { at, total: Some(lanes[lane][offsets[0]][offsets[1]]), condition }
        };
        (Anchor::Map { items }, (0..4 * height * width).map(point).collect())
    }

    fn winograd_shape(&self, id: NodeId) -> Product {
        products(self.graph, id).expect("the method was chosen for the node")
    }

    fn tiles(&self, id: NodeId) -> Extent {
        let shape = &self.graph[id].ty.shape;
        let in_image = Extent::all(shape[2].div_ceil(TILE) * shape[3].div_ceil(TILE));
        Extent::nested([self.extent(&self.digits(id), 0, shape[0]), in_image].into_iter())
    }

    fn share(&self, id: NodeId, channels: usize) -> Share {
        let (shape, items) =
            (&self.graph[id].ty.shape, Extent::nested([self.tiles(id), Extent::all(channels / 4)].into_iter()));
        let place = Index::variable("item", items.length()) * 4;
        let at = unravel(place.clone(), &[shape[0], shape[2].div_ceil(TILE), shape[3].div_ceil(TILE), channels]);
        let corner = [1, 2].map(|axis| at[axis].clone() * TILE as i64);
        Share { items, sample: at[0].clone(), corner, place, channel: at[3].clone() }
    }

    /// `matrix` times `block` times the transpose of `matrix`.
    fn transformed<const N: usize>(
        &mut self,
        id: NodeId,
        matrix: &[[f32; SPAN]; N],
        block: [[ExprId; SPAN]; SPAN],
    ) -> [[ExprId; N]; N] {
        let half = block.map(|row| matrix.map(|factors| self.combination(id, factors, row)));
        matrix.map(|factors| from_fn(|x| self.combination(id, factors, half.map(|row| row[x]))))
    }

    fn combination(&mut self, id: NodeId, factors: [f32; SPAN], values: [ExprId; SPAN]) -> ExprId {
        let mut sum = None;
        for (factor, mut term) in factors.into_iter().zip(values).filter(|it| it.0 != 0.0).rev() {
            if factor != 1.0 {
                let factor = self.literal(id, Scalar::Float(factor));
                term = self.apply(id, Func::Mul, vec![factor, term]);
            }
            sum = Some(sum.map_or(term, |sum| self.apply(id, Func::Add, vec![sum, term])));
        }
        sum.expect("no row of a transform is zero")
    }
}
