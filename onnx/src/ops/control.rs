//! Branches and loops. Loops are written out, so they have gradients and budgets as any other nodes do.

use tenure_core::{DType, Scalar};
use tenure_graph::Tensor;

use super::ValueOperator;
use crate::node::{Node, Result, known, position, size, steps};
use crate::scope::{Scope, Value};

pub(super) const OPERATORS: &[(&str, ValueOperator)] = &[("If", branch), ("Loop", repeat), ("Scan", scan)];

fn is_true(condition: Tensor<'_>) -> Result<bool> {
    Ok(known(condition)?.scalars().all(|flag| flag.to_f64() != 0.0))
}

/// Where the condition is not known, both branches run.
fn branch<'t>(node: &Node<'t>, scope: &mut Scope<'t>) -> Result<Vec<Value<'t>>> {
    let (condition, branches) = (node.input(0)?.reshape([]), [node.graph("then_branch")?, node.graph("else_branch")?]);
    let undecided = match is_true(condition) {
        Ok(holds) => return scope.call(branches[usize::from(!holds)], Vec::new()),
        Err(fault) => fault,
    };
    let taken = only_if(condition, || scope.call(branches[0], Vec::new()))?;
    let other = only_if(!condition, || scope.call(branches[1], Vec::new()))?;
    selected(condition, taken, other).ok_or(undecided)
}

/// Traces `body`, whose checks then fail a run only where `condition` holds.
fn only_if<T>(condition: Tensor<'_>, body: impl FnOnce() -> T) -> T {
    let tracer = condition.tracer();
    let earlier = tracer.graph().requirements.len();
    let (result, checks) = (body(), tracer.graph().requirements[earlier..].to_vec());
    for (position, check) in (earlier..).zip(checks) {
        let relaxed = tracer.tensor(check.node).maximum(!condition).id;
        tracer.edit(|graph| graph.requirements[position].node = relaxed);
    }
    result
}

/// None unless both sides are tensors of the same types.
fn selected<'t>(condition: Tensor<'t>, if_true: Vec<Value<'t>>, if_false: Vec<Value<'t>>) -> Option<Vec<Value<'t>>> {
    let choose = |(a, b): (&Value<'t>, &Value<'t>)| {
        let (a, b) = (a.tensor().ok()?, b.tensor().ok()?);
        (a.dtype() == b.dtype() && a.tracer().same(&a.sizes(), &b.sizes()))
            .then(|| Value::Tensor(condition.select(a, b)))
    };
    if_true.iter().zip(&if_false).map(choose).collect()
}

fn repeat<'t>(node: &Node<'t>, scope: &mut Scope<'t>) -> Result<Vec<Value<'t>>> {
    let (body, trips, tracer) = (node.graph("body")?, node.known_number(0)?, node.tracer);
    let mut carried = node.operands.get(2..).unwrap_or_default().to_vec();
    let count = body.outputs.len().checked_sub(1 + carried.len()).ok_or("its body has too few outputs")?;
    let (mut goes_on, mut scanned) =
        (node.optional(1).unwrap_or(tracer.scalar(DType::Bool, Scalar::Int(1))), vec![Vec::new(); count]);
    for iteration in (0..).take_while(|&iteration| trips.is_none_or(|trips| (iteration as f64) < trips)) {
        // A loop that may end early runs to its count, and keeps the values that it ended with.
        let undecided = match is_true(goes_on) {
            Ok(false) => break,
            Ok(true) => None,
            Err(fault) if count == 0 && trips.is_some_and(|trips| steps(trips as usize).is_ok()) => Some(fault),
            Err(fault) => return Err(fault),
        };
        let counter = tracer.scalar(DType::I64, Scalar::Int(steps(iteration + 1)? as i64 - 1));
        let (arguments, is_running) =
            ([vec![Value::Tensor(counter), Value::Tensor(goes_on)], carried.clone()].concat(), goes_on.reshape([]));
        let mut results = only_if(is_running, || scope.call(body, arguments))?;
        for (items, item) in scanned.iter_mut().zip(results.split_off(1 + carried.len())) {
            items.push(item.tensor()?);
        }
        let condition = results.remove(0).tensor()?;
        goes_on = if node.optional(1).is_some() { condition.minimum(is_running) } else { goes_on };
        carried = match undecided {
            Some(fault) => selected(is_running, results, carried).ok_or(fault)?,
            None => results,
        };
    }
    let stacked = if scanned.first().is_some_and(Vec::is_empty) {
        let arguments = [tracer.scalar(DType::I64, Scalar::Int(0)), goes_on].map(Value::Tensor);
        let items = never_run(node, scope, [&arguments[..], &carried].concat())?.split_off(1 + carried.len());
        items.iter().map(|item| Ok(none_like(item.tensor()?, 0))).collect::<Result<_>>()?
    } else {
        Vec::from_iter(scanned.iter().map(|items| tracer.stack(items, 0)))
    };
    Ok(carried.into_iter().chain(stacked.into_iter().map(Value::Tensor)).collect())
}

/// The results of a body that has no step, which give the types of what it would have stacked.
fn never_run<'t>(node: &Node<'t>, scope: &mut Scope<'t>, arguments: Vec<Value<'t>>) -> Result<Vec<Value<'t>>> {
    only_if(node.tracer.scalar(DType::Bool, Scalar::Int(0)), || scope.call(node.graph("body")?, arguments))
}

fn none_like(item: Tensor<'_>, axis: isize) -> Tensor<'_> {
    item.unsqueeze(axis).narrow(axis, 0, 0)
}

fn scan<'t>(node: &Node<'t>, scope: &mut Scope<'t>) -> Result<Vec<Value<'t>>> {
    let results = if node.opset >= 9 {
        scan_once(node, scope, node.inputs()?)?
    } else if node.optional(0).is_some() {
        return Err("lengths for each sequence are not supported; export with opset 9 or later".into());
    } else {
        // Opset 8 scans each row of a batch.
        let inputs = (1..node.operands.len().max(2)).map(|at| node.input(at)).collect::<Result<Vec<_>>>()?;
        let row = |row| scan_once(node, scope, inputs.iter().map(|input| input.at(0, row)).collect());
        let rows = (0..steps(inputs[0].dim(0))?).map(row).collect::<Result<Vec<_>>>()?;
        let stacked = |output: usize| node.tracer.stack(&Vec::from_iter(rows.iter().map(|row| row[output])), 0);
        (0..rows.first().map_or(0, Vec::len)).map(stacked).collect()
    };
    Ok(results.into_iter().map(Value::Tensor).collect())
}

fn scan_once<'t>(node: &Node<'t>, scope: &mut Scope<'t>, mut states: Vec<Tensor<'t>>) -> Result<Vec<Tensor<'t>>> {
    let (body, scanned) = (node.graph("body")?, size(node.int("num_scan_inputs", 0)?)?);
    let first = states.len().checked_sub(scanned).filter(|_| scanned > 0).ok_or("`num_scan_inputs` is wrong")?;
    let (inputs, count) =
        (states.split_off(first), body.outputs.len().checked_sub(first).ok_or("its body has too few outputs")?);
    let setting = |name, at: usize| -> Result<i64> {
        Ok(node.ints(name)?.and_then(|values| values.get(at).copied()).unwrap_or(0))
    };
    let input_axis = |at: usize| position(setting("scan_input_axes", at)?, inputs[at].rank()).map(|axis| axis as isize);
    let (length, mut outputs) = (steps(inputs[0].dim(input_axis(0)?))?, vec![Vec::new(); count]);
    if length == 0 {
        let item = |at: usize| input_axis(at).map(|axis| inputs[at].max_over(&[axis], false));
        let arguments = states.iter().copied().map(Ok).chain((0..scanned).map(item)).map(|it| it.map(Value::Tensor));
        let items = never_run(node, scope, arguments.collect::<Result<_>>()?)?.split_off(first);
        for (at, item) in items.iter().enumerate() {
            states.push(none_like(item.tensor()?, setting("scan_output_axes", at)? as isize));
        }
        node.ignore(&["directions", "scan_input_directions", "scan_output_directions"]);
        return Ok(states);
    }
    for step in 0..length {
        for (at, input) in inputs.iter().enumerate() {
            let is_reversed = setting(if node.opset < 9 { "directions" } else { "scan_input_directions" }, at)? != 0;
            states.push(input.at(input_axis(at)?, if is_reversed { length - 1 - step } else { step }));
        }
        let results = scope.call(body, states.into_iter().map(Value::Tensor).collect())?;
        states = results.iter().map(Value::tensor).collect::<Result<_>>()?;
        outputs.iter_mut().zip(states.split_off(first)).for_each(|(items, item)| items.push(item));
    }
    for (at, mut items) in outputs.into_iter().enumerate() {
        if setting("scan_output_directions", at)? != 0 {
            items.reverse();
        }
        states.push(node.tracer.stack(&items, setting("scan_output_axes", at)? as isize));
    }
    Ok(states)
}
