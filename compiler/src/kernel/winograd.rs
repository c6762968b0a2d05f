//! Winograd's method for 3x3 convolutions with frozen filters, which takes a quarter of the multiplications.
//!
//! Each 4x4 *tile* of results needs 6x6 inputs. Those and the filters are transformed, as polynomials are by taking
//! their values at six points, after which the convolution is 36 matrix products. A third kernel transforms these back.
//! The transformed filters are four times as large, and are computed ahead of time.

use std::array::from_fn;
use std::collections::{BTreeMap, BTreeSet};

use tenure_core::plan::TensorId;
use tenure_core::{Array, Bytes, DType, Product, Scalar, Target, Type, Work};
use tenure_graph::ir::{Func, Graph, NodeId, Op};
use tenure_shaders::{Extent, ProductLoops, Transposed};

use super::derivation::{Arrangement, Derivation, Panels};
use super::element::Lowering;
use super::expr::{Expr, ExprId};
use super::fused::{Anchor, ColumnSums, Kernel};
use super::index::{Index, ravel, unravel};
use super::lower::Point;
use super::product::PANEL;
use super::registry::Key;
use super::tiling::{self, Tiling};
use crate::{CompileError, Options};

const TILE: usize = 4;
const SPAN: usize = TILE + 2;
const PRODUCTS: usize = SPAN * SPAN;
/// The points are 0, plus and minus these two, and infinity. They lose fewer digits than 1 and 2 do.
const A: f32 = 0.75;
const B: f32 = 1.5;
/// It costs memory, so it must be estimated to take at most this share of the plain kernel's time.
const WORTHWHILE: f64 = 0.8;

/// The filters, by their output and input channels, for which a program uses the method.
#[derive(Clone, Debug)]
pub(crate) struct Winograd(BTreeSet<[usize; 2]>);

impl Winograd {
    pub const NOWHERE: Self = Self(BTreeSet::new());

    pub fn where_it_wins(graphs: &[Graph], options: &Options, target: &Target) -> Self {
        let mut gains = BTreeMap::<_, f64>::new();
        // The transforms would magnify the rounding of halves.
        for graph in graphs.iter().filter(|_| options.precision.narrow_encoding().is_none()) {
            for (id, shape) in graph.nodes().filter_map(|(id, _)| Some((id, products(graph, id)?))) {
                let [plain, transformed] = seconds(graph, id, &shape, target);
                *gains.entry([shape.columns, shape.depth]).or_default() += WORTHWHILE * plain - transformed;
            }
        }
        Self(gains.into_iter().filter(|gain| gain.1 > 0.0).map(|gain| gain.0).collect())
    }

    pub fn is_anywhere(&self) -> bool {
        !self.0.is_empty()
    }

    pub(super) fn computes(&self, graph: &Graph, id: NodeId, target: &Target) -> bool {
        products(graph, id).is_some_and(|shape| {
            self.0.contains(&[shape.columns, shape.depth])
                && operand_bytes(&shape).iter().all(|&bytes| bytes <= target.largest_tensor().0)
                && tiling::tile(&shape, target, Tiling::Whole).is_some()
        })
    }
}

/// The products that take the place of the node, if the method suits it.
fn products(graph: &Graph, id: NodeId) -> Option<Product> {
    let node = &graph[id];
    let (Op::Conv(conv), &[samples, columns, height, width]) = (&node.op, &node.ty.shape[..]) else { return None };
    let (filters, depth) = (&graph[node.inputs[1]], graph[node.inputs[0]].ty.shape[1]);
    let is_plain =
        conv.groups == 1 && conv.strides == [1, 1] && conv.dilations == [1, 1] && filters.ty.shape[2..] == [3, 3];
    // The padding of an image whose size varies would reach all results of a tile.
    let has_fixed_image = graph.ranges().dims.is_empty()
        || node.present.as_ref().is_some_and(|it| it.is_exact && it.digits.iter().all(|digit| digit.axis == 0));
    let is_frozen = filters.is_known && !node.is_known && node.ty.dtype == DType::F32;
    let rows = samples * height.div_ceil(TILE) * width.div_ceil(TILE);
    (is_plain && has_fixed_image && is_frozen && columns.is_multiple_of(4) && depth.is_multiple_of(4))
        .then_some(Product { batches: PRODUCTS, rows, columns, taps: 1, depth })
}

/// Of the transformed inputs, the transformed filters, and their products.
fn operand_bytes(shape: &Product) -> [u64; 3] {
    let Product { rows, columns, depth, .. } = *shape;
    [rows * depth, depth * columns.next_multiple_of(PANEL), rows * columns].map(|it| (4 * PRODUCTS * it) as u64)
}

fn flops(shape: &Product) -> u64 {
    2 * (shape.batches * shape.rows) as u64 * (shape.columns * shape.depth) as u64
}

/// The estimates for the plain kernel, and for the three.
fn seconds(graph: &Graph, id: NodeId, shape: &Product, target: &Target) -> [f64; 2] {
    let [x, filters, y] = [graph[id].inputs[0], graph[id].inputs[1], id].map(|id| graph[id].ty.device_bytes().0);
    let [inputs, wide_filters, products] = operand_bytes(shape);
    let kernel = |flops, bytes| target.speed.seconds(Work::Dispatch { flops, bytes: Bytes(bytes) });
    let transforms = kernel(0, x + inputs) + kernel(0, products + y);
    [kernel(graph.flops_of(id), x + filters + y), transforms + kernel(flops(shape), inputs + wide_filters + products)]
}

/// For each point, the coefficients of the polynomial that is zero at all the others.
fn input_matrix() -> [[f32; SPAN]; SPAN] {
    let (product, sum) = (A * A * B * B, A * A + B * B);
    let at = |point: f32, other: f32| [0.0, -point * other * other, -other * other, point, 1.0, 0.0];
    [[product, 0.0, -sum, 0.0, 1.0, 0.0], at(A, B), at(-A, B), at(B, A), at(-B, A), [0.0, product, 0.0, -sum, 0.0, 1.0]]
}

/// For each point, its powers over the value that the polynomial above has there.
fn filter_matrix() -> [[f64; 3]; SPAN] {
    let (a, b) = (f64::from(A), f64::from(B));
    let at = |point: f64, other: f64| {
        [1.0, point, point * point].map(|power| power / (2.0 * point * point * (point * point - other * other)))
    };
    [[1.0 / (a * a * b * b), 0.0, 0.0], at(a, b), at(-a, b), at(b, a), at(-b, a), [0.0, 0.0, 1.0]]
}

/// For each result, that power of each point.
fn result_matrix() -> [[f32; SPAN]; TILE] {
    from_fn(|power| {
        let of = |point: f32| (0..power).fold(1.0, |product, _| product * point);
        [of(0.0), of(A), of(-A), of(B), of(-B), f32::from(power == TILE - 1)]
    })
}

/// From `[column, depth, 3, 3]` to the panels of the 36 products.
pub(super) fn transformed_filters(filters: &Array, panels: &Panels) -> Array {
    let (matrix, shape) = (filter_matrix(), panels.shape());
    let (filters, per_product) =
        (filters.as_floats().expect("filters are floats"), shape[1..].iter().product::<usize>());
    let times = |row: &[f64; 3], values: [f64; 3]| row[0] * values[0] + row[1] * values[1] + row[2] * values[2];
    let mut transformed = vec![0.0; PRODUCTS * per_product];
    for place in 0..per_product {
        let (panel, k) = (place / panels.width / panels.depth, place / panels.width % panels.depth);
        let column = panel * panels.width + place % panels.width;
        let Some(filter) = filters.get(9 * (column * panels.depth + k)..).and_then(<[_]>::first_chunk::<9>) else {
            continue;
        };
        for (down, row) in matrix.iter().enumerate() {
            let half = from_fn(|x| times(row, from_fn(|y| filter[3 * y + x].into())));
            for (across, row) in matrix.iter().enumerate() {
                transformed[(down * SPAN + across) * per_product + place] = times(row, half) as f32;
            }
        }
    }
    Array::from_data(Type::new(DType::F32, shape), transformed)
}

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
