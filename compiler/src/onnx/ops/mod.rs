//! The operators, by family. Each family has one table from names to functions.

mod elementwise;
mod loss;
mod nn;
mod reduce;
mod resize;
mod shape;
mod source;

use super::node::{Node, Result};
use super::{is_standard, proto};
use crate::Tensor;

pub(super) type Operator = for<'t> fn(&Node<'t>) -> Result<Tensor<'t>>;

pub(super) fn find(node: &proto::Node) -> Option<Operator> {
    let families = [elementwise::find, loss::find, nn::find, reduce::find, resize::find, shape::find, source::find];
    families.iter().find_map(|find| find(&node.op_type)).filter(|_| is_standard(&node.domain))
}
