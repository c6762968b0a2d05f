//! Sequences and optionals whose lengths are known. They are lists while tracing, and never reach the graph.

use tenure_core::{DType, Scalar};

use super::ValueOperator;
use crate::node::{Node, Result, position, sizes, steps};
use crate::scope::{Scope, Value};

pub(super) const OPERATORS: &[(&str, ValueOperator)] = &[
    ("ConcatFromSequence", concat),
    ("Identity", |node, _| Ok(vec![node.value(0)])),
    ("Optional", |node, _| {
        node.ignore(&["type"]);
        Ok(vec![node.value(0)])
    }),
    ("OptionalGetElement", |node, _| Ok(vec![node.value(0)])),
    ("OptionalHasElement", |node, _| scalar(node, DType::Bool, (!matches!(node.value(0), Value::Absent)).into())),
    ("SequenceAt", |node, _| {
        let items = node.value(0).sequence()?;
        Ok(vec![Value::Tensor(items[place(node, 1, items.len())?])])
    }),
    ("SequenceConstruct", |node, _| Ok(vec![Value::Sequence(node.inputs()?)])),
    ("SequenceEmpty", |node, _| node.dtype("dtype", DType::F32).map(|_| vec![Value::Sequence(Vec::new())])),
    ("SequenceErase", |node, _| {
        let mut items = node.value(0).sequence()?;
        items.remove(place(node, 1, items.len())?);
        Ok(vec![Value::Sequence(items)])
    }),
    ("SequenceInsert", insert),
    ("SequenceLength", |node, _| scalar(node, DType::I64, node.value(0).sequence()?.len() as i64)),
    ("SequenceMap", map),
    ("SplitToSequence", split),
];

fn scalar<'t>(node: &Node<'t>, dtype: DType, value: i64) -> Result<Vec<Value<'t>>> {
    Ok(vec![Value::Tensor(node.tracer.scalar(dtype, Scalar::Int(value)))])
}

/// The item that an input names, or else the last.
fn place(node: &Node<'_>, input: usize, length: usize) -> Result<usize> {
    let index = node.known_number(input)?.unwrap_or(-1.0) as i64;
    position(index, length).map_err(|_| format!("a sequence of {length} has no item {index}").into())
}

fn insert<'t>(node: &Node<'t>, _: &mut Scope<'t>) -> Result<Vec<Value<'t>>> {
    let mut items = node.value(0).sequence()?;
    let is_appended = node.known_number(2)?.is_none_or(|index| index == items.len() as f64);
    items.insert(if is_appended { items.len() } else { place(node, 2, items.len())? }, node.input(1)?);
    Ok(vec![Value::Sequence(items)])
}

fn concat<'t>(node: &Node<'t>, _: &mut Scope<'t>) -> Result<Vec<Value<'t>>> {
    let (items, axis, tracer) = (node.value(0).sequence()?, node.int("axis", 0)? as isize, node.tracer);
    Ok(vec![Value::Tensor(if node.flag("new_axis", false)? {
        tracer.stack(&items, axis)
    } else {
        tracer.concat(&items, axis)
    })])
}

fn split<'t>(node: &Node<'t>, _: &mut Scope<'t>) -> Result<Vec<Value<'t>>> {
    let (x, axis, keeps_axis) = (node.input(0)?, node.int("axis", 0)? as isize, node.flag("keepdims", true)?);
    let (length, given) = (x.dim(axis), node.ints_or_input("split", 1)?.map(|lengths| sizes(&lengths)).transpose()?);
    let even = |size: usize| {
        Ok((0..steps(length.div_ceil(size.max(1)))?).map(|part| size.min(length - part * size)).collect())
    };
    let lengths: Result<Vec<_>> = match given {
        Some(lengths) if node.input(1)?.rank() > 0 => Ok(lengths),
        given => even(given.map_or(1, |lengths| lengths[0])),
    };
    let (mut start, mut items) = (0, Vec::new());
    for size in lengths? {
        items.push(if keeps_axis || node.optional(1).is_some() {
            x.narrow(axis, start, size)
        } else {
            x.at(axis, start)
        });
        start += size;
    }
    if start == length {
        Ok(vec![Value::Sequence(items)])
    } else {
        Err(format!("the parts do not add up to {length}").into())
    }
}

fn map<'t>(node: &Node<'t>, scope: &mut Scope<'t>) -> Result<Vec<Value<'t>>> {
    let (body, mut outputs) = (node.graph("body")?, vec![Vec::new(); node.output_count()]);
    for index in 0..node.value(0).sequence()?.len() {
        let argument = |value: &Value<'t>| match value {
            Value::Sequence(items) => items.get(index).map_or(Value::Absent, |&item| Value::Tensor(item)),
            other => other.clone(),
        };
        for (items, result) in outputs.iter_mut().zip(scope.call(body, node.operands.iter().map(argument).collect())?) {
            items.push(result.tensor()?);
        }
    }
    Ok(outputs.into_iter().map(Value::Sequence).collect())
}
