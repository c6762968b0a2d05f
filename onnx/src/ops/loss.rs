//! Losses over class labels.

use tenure_core::Scalar;
use tenure_graph::Tensor;

use super::Operator;
use crate::node::{Node, Result};

pub(super) const OPERATORS: &[(&str, Operator)] = &[
    ("NegativeLogLikelihoodLoss", |node| likelihood_loss(node, node.input(0)?)),
    ("SoftmaxCrossEntropyLoss", |node| {
        let log_probabilities = node.input(0)?.log_softmax(1);
        node.also_give([log_probabilities]);
        likelihood_loss(node, log_probabilities)
    }),
];

fn likelihood_loss<'t>(node: &Node<'t>, log_probabilities: Tensor<'t>) -> Result<Tensor<'t>> {
    let (labels, tracer) = (node.input(1)?, node.tracer);
    let counts = match node.optional_int("ignore_index")? {
        Some(ignored) => !labels.equal(tracer.scalar(labels.dtype(), Scalar::Int(ignored))),
        None => labels.full_like(0.0).equal(0.0),
    };
    let labels = counts.select(labels, 0.0);
    let one = tracer.scalar(log_probabilities.dtype(), Scalar::Float(1.0));
    let weights = counts.select(node.optional(2).map_or(one, |weights| weights.gather(0, labels)), 0.0);
    let losses = counts.select(-log_probabilities.at_labels(labels) * weights, 0.0);
    Ok(match node.choice("reduction", &["mean", "sum", "none"])? {
        "mean" => losses.total() / weights.total(),
        "sum" => losses.total(),
        _ => losses,
    })
}
