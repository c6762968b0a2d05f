//! Matrix products and convolutions, as one family: a convolution's rows are its output pixels, its batches are its
//! groups, and its left operand is read once for each tap of the window.

use tenure_core::Product;

use super::{Graph, NodeId, Op};

impl Graph {
    /// The sizes of the product that a node computes, if it is one.
    pub fn product_at(&self, id: NodeId) -> Option<Product> {
        let node = &self[id];
        let (out, right) = (&node.ty.shape, &self[*node.inputs.get(1)?].ty.shape);
        let count = |sizes: &[usize]| sizes.iter().product::<usize>();
        match (&node.op, &out[..]) {
            (Op::MatMul, [batch @ .., rows, columns]) => Some(Product {
                batches: count(batch),
                rows: *rows,
                columns: *columns,
                taps: 1,
                depth: right[batch.len()],
            }),
            (Op::Conv(conv), [samples, channels, image @ ..]) => Some(Product {
                batches: conv.groups,
                rows: samples * count(image),
                columns: channels / conv.groups,
                taps: count(&right[2..]),
                depth: right[1],
            }),
            _ => None,
        }
    }

    /// How many terms a product sums for each element, and zero for any other node.
    pub fn terms_per_element(&self, id: NodeId) -> usize {
        self.product_at(id).map_or(0, |shape| shape.taps * shape.depth)
    }

    /// A product's multiplications and additions.
    pub fn flops_of(&self, id: NodeId) -> u64 {
        (2 * self[id].ty.elements() as u64).saturating_mul(self.terms_per_element(id) as u64)
    }
}
