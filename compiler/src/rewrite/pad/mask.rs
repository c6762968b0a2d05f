//! Hides the padding of a tensor.

use tenure_core::shape::with;
use tenure_graph::Tensor;
use tenure_graph::ir::{Digit, Func, Op, Present};

/// `x` with `fill` at every position of `axes` that is not present.
pub(in crate::rewrite) fn masked<'t>(x: Tensor<'t>, present: &Present, axes: &[usize], fill: Tensor<'t>) -> Tensor<'t> {
    let (tracer, shape) = (x.tracer(), x.shape());
    let others = present.on_axes(|axis| (!axes.contains(&axis)).then_some(axis));
    present.digits.iter().filter(|digit| axes.contains(&digit.axis)).fold(x, |x, digit| {
        let Digit { axis, stride, length, ref size } = *digit;
        let flags = tracer.push(Op::Below { length, size: size.clone() }, &[]).reshape([1, length, 1]);
        let flags = flags.broadcast_to([shape[axis] / digit.period(), length, stride]);
        let flags = flags.reshape(with(&vec![1; shape.len()], axis, shape[axis])).broadcast_to(&*shape);
        tracer.push_within(Op::Map(Func::Mask), &[flags, x, fill.broadcast_to(&*shape)], Some(others.clone()))
    })
}
