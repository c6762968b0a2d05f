//! The padded forms of the ops that move elements.

use tenure_core::Size;
use tenure_core::shape::with;
use tenure_graph::Tensor;
use tenure_graph::ir::{Op, Reduction, Sized};

use super::padded::{Axis, Padded, aligned, fitted};
use super::reshape::reshape;

/// `dense` are the result's axes, where the op does not take them over from its operand.
pub(super) fn sized<'t>(op: Sized, mut operands: Vec<Padded<'t>>, dense: Vec<Axis>) -> Padded<'t> {
    let x = operands.remove(0);
    let ranges = x.x.tracer().ranges();
    let simplified = |sizes: Vec<Size>| Vec::from_iter(sizes.iter().map(|size| ranges.simplify(size)));
    match op {
        Sized::Reshape(_) => reshape(x, &dense),
        Sized::Broadcast(_) => broadcast(x, dense),
        Sized::Slice { starts, steps, .. } => slice(x, &simplified(starts), &steps, &dense),
        Sized::Pad { before, after } => pad(x, &simplified(before), &simplified(after), &operands[0], &dense),
        Sized::Fold { axis, stride, dilation, .. } => {
            let x = x.dense(axis).dense(dense.len());
            let axes = with(&x.axes[..dense.len()], axis, dense[axis].clone());
            let fold = Op::Fold { axis, length: dense[axis].length(), stride, dilation };
            Padded::apply(fold, &[x.masked(&[axis], x.x.identity(Reduction::Sum))], axes)
        }
        Sized::Input { .. } | Sized::Iota(_) => unreachable!("a source has no operand"),
    }
}

fn broadcast(x: Padded<'_>, dense: Vec<Axis>) -> Padded<'_> {
    let spread = |(own, dense): (&Axis, Axis)| match *own == Axis::fixed(1) {
        true if dense.size().is_fixed() => dense,
        true => Axis::Copies(dense.size()),
        false => own.clone(),
    };
    let axes = Vec::from_iter(x.axes.iter().zip(dense).map(spread));
    Padded::apply(Op::Broadcast(Axis::shape(&axes)), &[x], axes)
}

fn slice<'t>(mut x: Padded<'t>, starts: &[Size], steps: &[isize], dense: &[Axis]) -> Padded<'t> {
    let tracer = x.x.tracer();
    let (mut fixed_starts, mut fixed_steps, mut axes) = (vec![0; dense.len()], vec![1; dense.len()], x.axes.clone());
    for (axis, (start, &step)) in starts.iter().zip(steps).enumerate() {
        let length = dense[axis].length();
        if *start == 0.into() && step == 1 && x.axes[axis].size() == dense[axis].size() {
            continue;
        }
        axes[axis] = dense[axis].clone();
        if let Some(start) = start.fixed() {
            x = x.dense(axis);
            let reach = start as usize + (length - 1) * step.max(0) as usize + 1;
            x.x = fitted(x.x, axis, reach.max(x.axes[axis].length()));
            (fixed_starts[axis], fixed_steps[axis]) = (start as usize, step);
        } else {
            x = x.picked(axis, tracer.iota(length).detach() * tracer.int(step) + tracer.size(start), &dense[axis]);
        }
    }
    Padded::apply(Op::Slice { starts: fixed_starts, steps: fixed_steps, shape: Axis::shape(&axes) }, &[x], axes)
}

fn pad<'t>(x: Padded<'t>, before: &[Size], after: &[Size], fill: &Padded<'t>, dense: &[Axis]) -> Padded<'t> {
    let (tracer, rank, zero) = (x.x.tracer(), dense.len(), Size::from(0));
    let padded = Vec::from_iter((0..rank).filter(|&axis| before[axis] != zero || after[axis] != zero));
    let x = padded.iter().fold(x, |x, &axis| x.dense(axis));
    let (mut ahead, mut behind, mut axes) = (vec![0; rank], vec![0; rank], x.axes.clone());
    for &axis in &padded {
        // Where the margin before varies, it is one position, which is then repeated.
        ahead[axis] = before[axis].fixed().map_or(1, |margin| margin as usize);
        let size = x.axes[axis].size() + ahead[axis] + &after[axis];
        axes[axis] = Axis::dense(&size, &tracer.ranges());
        behind[axis] = axes[axis].length().saturating_sub(ahead[axis] + x.axes[axis].length());
    }
    let followed = Vec::from_iter(padded.iter().copied().filter(|&axis| after[axis] != zero));
    let result =
        Padded::apply(Op::Pad { before: ahead, after: behind }, &[x.masked(&followed, fill.x), fill.clone()], axes);
    padded.into_iter().filter(|&axis| !before[axis].is_fixed()).fold(result, |result, axis| {
        let positions = tracer.iota(dense[axis].length()).detach() + tracer.size(Size::from(1) - &before[axis]);
        result.picked(axis, positions.maximum(0.0), &dense[axis])
    })
}

pub(super) fn concat<'t>(parts: Vec<Padded<'t>>, along: usize, dense: Vec<Axis>) -> Padded<'t> {
    let mut parts = Vec::from_iter(parts.into_iter().map(|part| part.dense(along)));
    let layout =
        |(axis, dense): (usize, &Axis)| if axis == along { dense.clone() } else { aligned(&mut parts, axis, dense) };
    let axes = Vec::from_iter(dense.iter().enumerate().map(layout));
    let earlier = Vec::from_iter(parts[..parts.len() - 1].iter().map(|part| &part.axes[along]));
    if earlier.iter().all(|axis| axis.size().is_fixed()) {
        return Padded::apply(Op::Concat { axis: along }, &parts, axes);
    }
    // The padding between the parts is stepped over.
    let tracer = parts[0].x.tracer();
    let (positions, mut end) = (tracer.iota(dense[along].length()).detach(), Size::from(0));
    let places = earlier.into_iter().fold(positions, |places: Tensor<'t>, axis| {
        end = &end + axis.size();
        positions.less(tracer.size(&end)).select(places, places + tracer.size(Size::from(axis.length()) - axis.size()))
    });
    let joined = tracer.push(Op::Concat { axis: along }, &Vec::from_iter(parts.iter().map(|part| part.x)));
    let gapped = with(&axes, along, Axis::fixed(joined.dim(along as isize)));
    Padded { x: joined, axes: gapped }.picked(along, places, &dense[along])
}
