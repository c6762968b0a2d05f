//! Operators whose results are known at compile time.

use tenure_core::{Array, DType, Scalar, Size, Type};
use tenure_graph::Tensor;
use tenure_graph::ir::{Func, Op};

use super::Operator;
use crate::node::{Node, Result, checked, size};

pub(super) const OPERATORS: &[(&str, Operator)] = &[
    ("Constant", constant),
    ("ConstantOfShape", constant_of_shape),
    ("EyeLike", eye_like),
    ("Range", range),
    ("Shape", shape),
    ("Size", |node| Ok(node.tracer.sizes(&[node.input(0)?.elements()]).reshape([]))),
];

fn constant<'t>(node: &Node<'t>) -> Result<Tensor<'t>> {
    let tracer = node.tracer;
    let vector = |values: Vec<f32>| Array::from_data(Type::new(DType::F32, [values.len()]), values);
    let spellings = [
        node.tensor("value")?.map(|array| tracer.constant(array)),
        node.optional_float("value_float")?.map(|value| tracer.scalar(DType::F32, Scalar::Float(value))),
        node.floats("value_floats")?.map(|values| tracer.constant(vector(values))),
        node.optional_int("value_int")?.map(|value| tracer.scalar(DType::I64, Scalar::Int(value))),
        node.ints("value_ints")?.map(|values| tracer.ints(values)),
    ];
    spellings.into_iter().flatten().next().ok_or("only dense constants of numbers are supported".into())
}

fn constant_of_shape<'t>(node: &Node<'t>) -> Result<Tensor<'t>> {
    let shape = checked(node.required_sizes("shape", 0)?)?;
    let value = node.tensor("value")?.unwrap_or(Array::scalar(DType::F32, Scalar::Float(0.0)));
    Ok(node.tracer.constant(value).reshape([]).broadcast_to(shape))
}

fn range<'t>(node: &Node<'t>) -> Result<Tensor<'t>> {
    node.ignore(&["stash_type"]);
    if let Some(range) = varying_range(node) {
        return Ok(range);
    }
    let number = |position| -> Result<Scalar> {
        node.known(position)?.and_then(|array| array.scalars().next()).ok_or("it needs three numbers".into())
    };
    let (start, limit, step) = (number(0)?, number(1)?, number(2)?);
    if step.to_f64() == 0.0 {
        return Err("the step is zero".into());
    }
    let dtype = node.input(0)?.dtype();
    // A double is held as the nearest f32, whose shortest decimal spelling gives back a step such as 0.01.
    let real = |number: Scalar| match dtype {
        DType::F64 => number.to_string().parse().unwrap_or(number.to_f64()),
        _ => number.to_f64(),
    };
    let distance = match (start, limit) {
        (Scalar::Int(start), Scalar::Int(limit)) => (i128::from(limit) - i128::from(start)) as f64,
        _ => real(limit) - real(start),
    };
    let count = size((distance / real(step)).ceil().max(0.0) as i64)?;
    node.tracer.reserve_table(&[count])?;
    let (first, stride) = (real(start), real(step));
    let value = |index: usize| match (start, step) {
        (Scalar::Int(start), Scalar::Int(step)) => Scalar::Int(start.wrapping_add(step.wrapping_mul(index as i64))),
        _ => Scalar::Float((first + stride * index as f64) as f32).cast(dtype),
    };
    Ok(node.tracer.constant(Array::from_scalars(Type::new(dtype, [count]), (0..count).map(value))))
}

/// Where it runs over whole numbers, and an end is a size that varies.
fn varying_range<'t>(node: &Node<'t>) -> Option<Tensor<'t>> {
    let (tracer, ends) = (node.tracer, [node.optional(0)?, node.optional(1)?]);
    ends.iter().any(|end| !end.node().is_known).then_some(())?;
    let (start, limit) = (whole_number(ends[0])?, whole_number(ends[1])?);
    let step = Some(tracer.pin_signed(&whole_number(node.optional(2)?)?))
        .filter(|step| (1..1 << 31).contains(&step.unsigned_abs()))?;
    let count = tracer.most((limit - &start) * step.signum(), 0).div_ceil(step.abs());
    Some((tracer.iota(count) * tracer.int(step) + tracer.size(start)).cast(ends[0].dtype()))
}

fn whole_number(x: Tensor<'_>) -> Option<Size> {
    match (x.only_number(), x.node().op) {
        (Some(Scalar::Float(number)), _) => (number.fract() == 0.0).then(|| (number as i64).into()),
        (None, Op::Map(Func::Cast(DType::F32 | DType::F64))) => whole_number(x.operands()[0]),
        _ => x.size_values()?.pop(),
    }
}

fn shape<'t>(node: &Node<'t>) -> Result<Tensor<'t>> {
    let shape = node.input(0)?.sizes();
    let rank = shape.len() as i64;
    let clamped = |axis: i64| if axis < 0 { axis + rank } else { axis }.clamp(0, rank) as usize;
    let axes = clamped(node.int("start", 0)?)..clamped(node.int("end", rank)?);
    Ok(node.tracer.sizes(shape.get(axes).unwrap_or_default()))
}

fn eye_like<'t>(node: &Node<'t>) -> Result<Tensor<'t>> {
    let (x, [_, _]) = node.sized(0)?;
    let is_one = (x.coordinates(1) - x.coordinates(0)).equal(node.tracer.int(node.int("k", 0)?));
    Ok(is_one.cast(node.dtype("dtype", x.dtype())?))
}
