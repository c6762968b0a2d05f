//! Winograd's method for 3x3 convolutions with frozen filters, which takes a quarter of the multiplications.
//!
//! Each 4x4 *tile* of results needs 6x6 inputs. Those and the filters are transformed, as polynomials are by taking
//! their values at six points, after which the convolution is 36 matrix products. A third kernel transforms these back.
//! The transformed filters are four times as large, and are computed ahead of time.

mod lower;
mod transforms;

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};
use tenure_core::{Bytes, DType, Product, Target, Work};
use tenure_graph::ir::{Graph, NodeId, Op};

pub(super) use self::transforms::transformed_filters;
use super::product::PANEL;
use super::tiling::{self, Tiling};
use crate::Options;

const TILE: usize = 4;
const SPAN: usize = TILE + 2;
const PRODUCTS: usize = SPAN * SPAN;
/// It costs memory, so it must be estimated to take at most this share of the plain kernel's time.
const WORTHWHILE: f64 = 0.8;

/// The filters, by their output and input channels, for which a program uses the method.
#[derive(Clone, Debug, Serialize, Deserialize)]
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
