//! Einstein summation, as one batched product for each operand after the first.

use tenure_core::Size;
use tenure_core::shape::permuted;
use tenure_graph::Tensor;

use crate::node::{Node, Result};

/// A letter, or an axis under the ellipsis by its distance from the last.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Label {
    Hidden(std::cmp::Reverse<usize>),
    Letter(char),
}

struct Term<'t> {
    x: Tensor<'t>,
    labels: Vec<Label>,
}

pub(super) fn einsum<'t>(node: &Node<'t>) -> Result<Tensor<'t>> {
    let (equation, operands) =
        (node.text("equation")?.ok_or("`equation` is missing")?.replace(' ', ""), node.inputs()?);
    let (left, right) = equation.split_once("->").map_or((&*equation, None), |(left, right)| (left, Some(right)));
    let mismatch = || {
        format!("`{equation}` does not suit {}", tenure_core::shape::join(operands.iter().map(|it| it.ty()), " and "))
    };
    let term = |(text, &x): (&str, &Tensor<'t>)| {
        let labels = labels(text, x.rank().checked_sub(text.chars().filter(|&it| it != '.').count())?);
        (labels.len() == x.rank()).then_some(Term { x, labels })
    };
    let terms: Option<Vec<_>> = left.split(',').zip(&operands).map(term).collect();
    let terms = terms.filter(|_| left.split(',').count() == operands.len()).ok_or_else(mismatch)?;

    let mut all = Vec::from_iter(terms.iter().flat_map(|term| term.labels.iter().copied()));
    all.sort();
    let groups = || all.chunk_by(PartialEq::eq);
    let hidden = groups().filter(|same| matches!(same[0], Label::Hidden(_))).count();
    let implicit = groups().filter(|same| same.len() == 1 || matches!(same[0], Label::Hidden(_))).map(|same| same[0]);
    let output = right.map_or_else(|| implicit.collect(), |text| labels(text, hidden));

    let needed_after =
        |count: usize| [output.clone(), terms[count..].iter().flat_map(|term| term.labels.clone()).collect()].concat();
    let mut total = terms[0].diagonal().summed(&needed_after(1));
    for (number, term) in terms.iter().enumerate().skip(1) {
        let needed = needed_after(number + 1);
        total = total
            .times(&term.diagonal().summed(&[needed.clone(), total.labels.clone()].concat()), &needed)
            .summed(&needed);
    }
    let order: Option<Vec<_>> = output.iter().map(|&label| total.axis(label)).collect();
    Ok(total.x.permute(order.ok_or_else(mismatch)?))
}

fn labels(text: &str, hidden: usize) -> Vec<Label> {
    let (before, hidden, after) =
        text.split_once("...").map_or((text, 0, ""), |(before, after)| (before, hidden, after));
    let hidden = (0..hidden).rev().map(|distance| Label::Hidden(std::cmp::Reverse(distance)));
    before.chars().map(Label::Letter).chain(hidden).chain(after.chars().map(Label::Letter)).collect()
}

impl Term<'_> {
    fn axis(&self, label: Label) -> Option<usize> {
        self.labels.iter().position(|&own| own == label)
    }

    fn size(&self, label: Label) -> Size {
        self.axis(label).map_or(1.into(), |axis| self.x.size(axis as isize))
    }

    /// With each label once.
    fn diagonal(&self) -> Self {
        let (mut x, mut labels) = (self.x, self.labels.clone());
        for axis in (0..labels.len()).rev() {
            if let Some(first) = self.axis(labels[axis]).filter(|&first| first < axis) {
                x = x
                    .coordinates(first as isize)
                    .equal(x.coordinates(axis as isize))
                    .select(x, 0.0)
                    .sum(&[axis as isize], false);
                labels.remove(axis);
            }
        }
        Self { x, labels }
    }

    fn summed(&self, kept: &[Label]) -> Self {
        let axes = (0..).zip(&self.labels).filter(|(_, label)| !kept.contains(label)).map(|(axis, _)| axis);
        Self {
            x: self.x.sum(&Vec::from_iter(axes), false),
            labels: self.labels.iter().copied().filter(|it| kept.contains(it)).collect(),
        }
    }

    /// The product, summed over the labels that both have and that are not `kept`.
    fn times(&self, other: &Self, kept: &[Label]) -> Self {
        let (common, rows): (Vec<_>, Vec<_>) = self.labels.iter().partition(|&&label| other.axis(label).is_some());
        let (batch, depth): (Vec<_>, Vec<_>) = common.into_iter().partition(|label| kept.contains(label));
        let columns = Vec::from_iter(other.labels.iter().copied().filter(|&label| self.axis(label).is_none()));
        let size = |label: &Label| {
            let (own, other) = (self.size(*label), other.size(*label));
            self.x.tracer().broadcast(std::slice::from_ref(&own), &[other]).map_or(own, |mut both| both.remove(0))
        };
        let matrices = |term: &Self, first: &[Label], second: &[Label]| {
            let labels = [&batch[..], first, second].concat();
            let order = Vec::from_iter(labels.iter().filter_map(|&label| term.axis(label)));
            let shape =
                Vec::from_iter(batch.iter().map(size).chain([first, second].map(|it| it.iter().map(size).product())));
            term.x
                .permute(&*order)
                .broadcast_to(Vec::from_iter(permuted(&term.labels, &order).iter().map(size)))
                .reshape(shape)
        };
        let (product, labels) =
            (matrices(self, &rows, &depth).matmul(matrices(other, &depth, &columns)), [batch, rows, columns].concat());
        Self { x: product.reshape(Vec::from_iter(labels.iter().map(size))), labels }
    }
}
