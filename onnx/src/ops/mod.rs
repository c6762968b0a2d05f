//! The operators, by family. Each family has one table from names to functions.

mod attention;
mod control;
mod einsum;
mod elementwise;
mod idioms;
mod index;
mod integer;
mod loss;
mod nn;
mod quantized;
mod random;
mod recurrent;
mod reduce;
mod resize;
mod resize_varying;
mod sample;
mod sequence;
mod shape;
mod signal;
mod source;

use std::collections::HashMap;
use std::sync::LazyLock;

use tenure_graph::Tensor;

use super::node::{Node, Result};
use super::scope::{Scope, Value};
use super::{is_standard, proto};

/// Gives the first result, and any others through [`Node::also_give`].
pub(super) type Operator = for<'t> fn(&Node<'t>) -> Result<Tensor<'t>>;
/// For sequences, and for operators with graphs of their own.
pub(super) type ValueOperator = for<'t> fn(&Node<'t>, &mut Scope<'t>) -> Result<Vec<Value<'t>>>;

#[derive(Clone, Copy)]
pub(super) enum Definition {
    OfTensors(Operator),
    OfValues(ValueOperator),
}

fn families() -> Vec<(&'static str, Vec<(&'static str, Definition)>)> {
    let tensors =
        |table: &[(&'static str, Operator)]| Vec::from_iter(table.iter().map(|it| (it.0, Definition::OfTensors(it.1))));
    let values = |table: &[(&'static str, ValueOperator)]| {
        Vec::from_iter(table.iter().map(|it| (it.0, Definition::OfValues(it.1))))
    };
    vec![
        ("Elementwise", tensors(elementwise::OPERATORS)),
        ("Bits", tensors(integer::OPERATORS)),
        ("Products, convolution and pooling", tensors(nn::OPERATORS)),
        ("Reductions and normalisation", tensors(reduce::OPERATORS)),
        ("Attention", tensors(attention::OPERATORS)),
        ("Recurrent layers", tensors(recurrent::OPERATORS)),
        ("Losses", tensors(loss::OPERATORS)),
        ("Quantisation", tensors(quantized::OPERATORS)),
        ("Resizing and sampling", [tensors(resize::OPERATORS), tensors(sample::OPERATORS)].concat()),
        ("Signals", tensors(signal::OPERATORS)),
        ("Movement", tensors(shape::OPERATORS)),
        ("Indexing", tensors(index::OPERATORS)),
        ("Constants", tensors(source::OPERATORS)),
        ("Random", tensors(random::OPERATORS)),
        ("Control flow", values(control::OPERATORS)),
        ("Sequences and optionals", values(sequence::OPERATORS)),
    ]
}

/// The supported operators, by family.
pub fn operators() -> Vec<(&'static str, Vec<&'static str>)> {
    families().into_iter().map(|(family, table)| (family, table.into_iter().map(|entry| entry.0).collect())).collect()
}

pub(super) fn find(node: &proto::Node) -> Option<Definition> {
    static ALL: LazyLock<HashMap<&str, Definition>> =
        LazyLock::new(|| families().into_iter().flat_map(|it| it.1).collect());
    ALL.get(node.op_type.as_str()).copied().filter(|_| is_standard(&node.domain))
}

/// The node's results.
pub(super) fn run<'t>(node: Node<'t>, scope: &mut Scope<'t>) -> Result<Vec<Value<'t>>> {
    let results = match find(node.proto).ok_or("the operator is not supported")? {
        Definition::OfTensors(operator) => operator(&node).map(|first| vec![Value::Tensor(first)]),
        Definition::OfValues(operator) => operator(&node, scope),
    };
    node.tracer.status().map_err(|error| error.cause)?;
    node.finish(results?)
}

/// Why a standard operator is left out.
pub(super) fn reason_against(operator: &str) -> Option<&'static str> {
    match operator {
        "Compress" | "ImageDecoder" | "NonMaxSuppression" | "NonZero" | "Unique" => {
            Some("its shape depends on its data")
        }
        "RegexFullMatch" | "StringConcat" | "StringNormalizer" | "StringSplit" | "TfIdfVectorizer" => {
            Some("it is for text")
        }
        _ => None,
    }
}
