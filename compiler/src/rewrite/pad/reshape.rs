//! A reshape of a padded tensor. It usually moves no element: the runs of the old axes are dealt out to the new ones.

use tenure_core::{Condition, Ranges, Size};
use tenure_graph::ir::Op;

use super::padded::{Axis, Padded, Run};

pub(super) fn reshape<'t>(x: Padded<'t>, dense: &[Axis]) -> Padded<'t> {
    let ranges = x.x.tracer().ranges();
    let regrouped =
        |x: &Padded<'t>, axes: Vec<Axis>| Padded::apply(Op::Reshape(Axis::shape(&axes)), std::slice::from_ref(x), axes);
    if let Some(axes) = dealt_out(&x.axes, dense, &ranges) {
        return regrouped(&x, axes);
    }
    let x = (0..x.axes.len()).fold(x, Padded::repeated);
    if let Some(axes) = dealt_out(&x.axes, dense, &ranges) {
        return regrouped(&x, axes);
    }
    let flat = |axes: &[Axis]| Axis::of(axes.iter().flat_map(Axis::runs).cloned());
    regrouped(&regrouped(&x, vec![flat(&x.axes)]).laid_out(0, &flat(dense)), dense.to_vec())
}

/// The layout of each new axis. None if one of them would end in the middle of a run, or mix copies with elements.
fn dealt_out(old: &[Axis], new: &[Axis], ranges: &Ranges) -> Option<Vec<Axis>> {
    // Each is one run, or copies. The innermost is the last.
    let mut stock = Vec::new();
    for alike in old.chunk_by(|a, b| a.runs().is_empty() == b.runs().is_empty()) {
        match Axis::of(alike.iter().flat_map(Axis::runs).cloned()).runs() {
            _ if alike[0].runs().is_empty() => stock.push(Axis::Copies(alike.iter().map(Axis::size).product())),
            runs => stock.extend(runs.iter().filter(|run| run.length != 1).map(|run| Axis::Runs(vec![run.clone()]))),
        }
    }
    let mut axes = new.iter().rev().map(|axis| take(&mut stock, axis.size(), ranges)).collect::<Option<Vec<_>>>()?;
    axes.reverse();
    stock.is_empty().then_some(axes)
}

/// Takes an axis of the size `needed` from the inner end of the stock.
fn take(stock: &mut Vec<Axis>, mut needed: Size, ranges: &Ranges) -> Option<Axis> {
    let mut taken = Vec::new();
    while needed != 1.into() {
        let next = stock.pop()?;
        if let Some(rest) = quotient(&needed, &next.size(), ranges) {
            taken.push(next);
            needed = rest;
            continue;
        }
        let left = quotient(&next.size(), &needed, ranges)?;
        let (outer, inner) = match (next.runs(), needed.fixed()) {
            ([], None) if !left.is_fixed() => (Axis::Copies(left), Axis::Copies(needed)),
            ([run], Some(length @ 1..)) if run.length.is_multiple_of(length as usize) => (
                Axis::Runs(vec![Run { length: run.length / length as usize, size: left }]),
                Axis::fixed(length as usize),
            ),
            _ => return None,
        };
        stock.push(outer);
        taken.push(inner);
        break;
    }
    match taken.iter().filter(|axis| axis.runs().is_empty()).count() {
        0 => Some(Axis::of(taken.iter().rev().flat_map(Axis::runs).cloned())),
        copies => (copies == taken.len()).then(|| Axis::Copies(taken.iter().map(Axis::size).product())),
    }
}

/// Where the division leaves no remainder for any value of the dimensions.
fn quotient(size: &Size, divisor: &Size, ranges: &Ranges) -> Option<Size> {
    size.div_exact(divisor).or_else(|| {
        let guess =
            divisor.fixed().filter(|&it| it > 0).map_or(1.into(), |divisor| ranges.simplify(&size.div_floor(divisor)));
        ranges.proves(&Condition::equal(&guess * divisor, size)).then_some(guess)
    })
}
