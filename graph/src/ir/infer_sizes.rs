//! The sizes of an op's result where its operands' vary, and what they must have in common.

use tenure_core::shape::{permuted, with};
use tenure_core::{Assumptions, Condition, Size, Type};

use super::{Graph, NodeId, Op, Sized};

/// `ty` is the result at the example, where the op is known to suit its operands. The ranges shrink to where it still
/// does, and to where no axis that varies is empty, or empty at some values only.
pub(crate) fn result_sizes(graph: &Graph, op: &Op, inputs: &[NodeId], ty: &Type, known: &mut Assumptions) -> Vec<Size> {
    let operands = Vec::from_iter(inputs.iter().map(|&id| graph[id].sizes()));
    let mut sizes = match op {
        Op::Sized(sized) => of_sized(sized, operands.first().map_or(&[], |first| first), known),
        _ => of_plain(op, &operands, ty, known),
    };
    for size in sizes.iter_mut().filter(|size| !size.is_fixed()) {
        if !known.ask(Condition::at_most(1, &*size)) {
            *size = known.pin(size).into();
        }
    }
    sizes
}

fn of_sized(op: &Sized, x: &[Size], known: &mut Assumptions) -> Vec<Size> {
    for size in op.sizes() {
        known.ask(Condition::at_most(0, size));
    }
    match op {
        Sized::Input { shape, .. } => shape.clone(),
        Sized::Iota(length) => vec![length.clone()],
        Sized::Reshape(shape) => {
            known.ask(Condition::equal(x.iter().product::<Size>(), shape.iter().product::<Size>()));
            shape.clone()
        }
        Sized::Broadcast(shape) => {
            for (from, to) in x.iter().zip(shape).filter(|(from, _)| from.fixed() != Some(1)) {
                let is_kept = from.at(&known.example) == to.at(&known.example);
                known.ask(if is_kept { Condition::equal(from, to) } else { Condition::equal(from, 1) });
            }
            shape.clone()
        }
        Sized::Slice { starts, steps, shape } => {
            for axis in (0..x.len()).filter(|_| shape.iter().all(|size| size.fixed() != Some(0))) {
                for position in [starts[axis].clone(), &starts[axis] + (&shape[axis] - 1) * steps[axis]] {
                    known.ask(Condition::at_most(0, &position));
                    known.ask(Condition::at_most(position + 1, &x[axis]));
                }
            }
            shape.clone()
        }
        Sized::Pad { before, after } => (0..x.len()).map(|axis| &x[axis] + &before[axis] + &after[axis]).collect(),
        &Sized::Fold { axis, ref length, stride, dilation } => {
            let taps = known.pin(&x[x.len() - 1]) as usize;
            known.ask(Condition::equal(window_count(length, taps, stride, dilation), &x[axis]));
            with(&x[..x.len() - 1], axis, length.clone())
        }
    }
}

fn of_plain(op: &Op, operands: &[Vec<Size>], ty: &Type, known: &mut Assumptions) -> Vec<Size> {
    match (op, operands) {
        (Op::Map(_) | Op::Final | Op::Carry { .. }, _) => common(operands, known),
        (Op::Permute(order), [x]) => permuted(x, order),
        (&Op::Concat { axis }, _) => {
            let others = Vec::from_iter(operands.iter().map(|x| with(x, axis, 0.into())));
            with(&common(&others, known), axis, operands.iter().map(|x| &x[axis]).sum())
        }
        (&Op::Unfold { axis, size, stride, dilation }, [x]) => {
            [with(x, axis, window_count(&x[axis], size, stride, dilation)), vec![size.into()]].concat()
        }
        (&Op::Gather { axis }, [x, positions]) => [&x[..axis], positions, &x[axis + 1..]].concat(),
        (&Op::Update { axis }, [x, positions, rows]) => {
            common(&[with(x, axis, positions[0].clone()), rows.clone()], known);
            x.clone()
        }
        (Op::Reduce { axes, .. }, [x]) => axes.iter().fold(x.clone(), |sizes, &axis| with(&sizes, axis, 1.into())),
        (Op::MatMul, [a, b]) => {
            let rows = a.len() - 2;
            known.ask(Condition::equal(&a[rows + 1], &b[rows]));
            [common(&[a[..rows].to_vec(), b[..rows].to_vec()], known), vec![a[rows].clone(), b[rows + 1].clone()]]
                .concat()
        }
        (Op::Conv(conv), [x, filters]) => {
            known.pin(&x[1]);
            let filters = Vec::from_iter(filters.iter().map(|size| known.pin(size) as usize));
            let positions = conv.padding.iter().enumerate().map(|(axis, (before, after))| {
                window_count(
                    &(&x[2 + axis] + before + after),
                    filters[2 + axis],
                    conv.strides[axis],
                    conv.dilations[axis],
                )
            });
            [x[0].clone(), filters[0].into()].into_iter().chain(positions).collect()
        }
        (&(Op::Chunk { axis } | Op::Collect { axis }), [_, x]) => {
            known.pin(&x[axis]);
            with(x, axis, ty.shape[axis].into())
        }
        _ => Size::all(&ty.shape),
    }
}

/// The one shape of all, with a number wherever one of them has one.
fn common(shapes: &[Vec<Size>], known: &mut Assumptions) -> Vec<Size> {
    let mut common = shapes[0].clone();
    for shape in &shapes[1..] {
        for (size, other) in common.iter_mut().zip(shape).filter(|(size, other)| size != other) {
            known.ask(Condition::equal(&*size, other));
            if other.is_fixed() {
                *size = other.clone();
            }
        }
    }
    common
}

fn window_count(length: &Size, taps: usize, stride: usize, dilation: usize) -> Size {
    (length - 1 - (taps - 1) * dilation).div_floor(stride as i64) + 1
}
