//! The type and region of an op's result, or why its operands do not suit it.

use tenure_core::limits::{MAX_COMPUTED_ELEMENTS, MAX_ELEMENTS, MAX_STEPS};
use tenure_core::shape::{elements_within, join, permuted, with};
use tenure_core::{DType, Type};

use super::{Conv, FoldTerms, Func, Graph, NodeId, Op, RegionId};

/// The type where the dimensions have the values `dims`.
pub(crate) fn result_type(graph: &Graph, op: &Op, inputs: &[NodeId], dims: &[usize]) -> Result<Type, String> {
    match op {
        Op::Sized(sized) => match sized.sizes().into_iter().find(|size| size.at(dims) < 0) {
            Some(size) => Err(format!("a size or a position is {}, which is below 0", size.at(dims))),
            None => fixed_type(graph, &sized.at(dims), inputs),
        },
        _ => fixed_type(graph, op, inputs),
    }
}

fn fixed_type(graph: &Graph, op: &Op, inputs: &[NodeId]) -> Result<Type, String> {
    let types: Vec<&Type> = inputs.iter().map(|&id| &graph[id].ty).collect();
    let ty = typed(graph, op, inputs, &types).ok_or_else(|| format!("{op} cannot take {}", join(&types, " and ")))?;
    // What is known may become an array on the host.
    let is_array = inputs.iter().all(|&id| graph[id].is_known) && !matches!(op, Op::Broadcast(_));
    let has_long_axis = ty.shape.iter().any(|&size| size > MAX_ELEMENTS);
    let computed = usize::try_from(MAX_COMPUTED_ELEMENTS).unwrap_or(usize::MAX);
    let limit = if is_array || has_long_axis { MAX_ELEMENTS } else { computed };
    elements_within(&ty.shape, limit)
        .ok_or_else(|| format!("{ty} is above the limit of {limit} elements; use a smaller batch or input"))?;
    if let (&Op::Fold { axis, stride, dilation, .. }, [x]) = (op, &types[..])
        && FoldTerms::new(x.shape[axis], x.shape[ty.shape.len()], stride, dilation).count > MAX_STEPS
    {
        return Err(format!("overlapping windows are above the limit of {MAX_STEPS}; use a larger stride"));
    }
    Ok(ty)
}

fn typed(graph: &Graph, op: &Op, inputs: &[NodeId], types: &[&Type]) -> Option<Type> {
    let like = |x: &Type, shape: Vec<usize>| Type::new(x.dtype, shape);
    match (op, types) {
        (Op::Input { ty, .. }, []) => Some(ty.clone()),
        (Op::Weight(index) | Op::State(index), []) => Some(graph.parameters.get(*index)?.ty.clone()),
        (Op::Constant(array), []) => Some(array.ty().clone()),
        (&Op::Iota(length), []) => Some(Type::new(DType::I32, [length])),
        (Op::Size(_), []) => Some(Type::new(DType::I32, [])),
        (&Op::Below { length, .. }, []) => Some(Type::new(DType::Bool, [length])),
        (&Op::Fold { axis, length, stride, dilation }, [x]) if x.dtype.is_float() => {
            let (&size, rest) = x.shape.split_last()?;
            (window_count(length, size, stride, dilation)? == *rest.get(axis)?)
                .then(|| like(x, with(rest, axis, length)))
        }
        (Op::Map(func), [first, rest @ ..]) if rest.iter().all(|x| x.shape == first.shape) => {
            Some(Type::new(mapped(*func, &types.iter().map(|x| x.dtype).collect::<Vec<_>>())?, &*first.shape))
        }
        (Op::Reshape(shape), [x]) => {
            (elements_within(shape, usize::MAX)? == x.elements()).then(|| like(x, shape.clone()))
        }
        (Op::Permute(order), [x]) => {
            let is_permutation = order.len() == x.shape.len() && (0..order.len()).all(|axis| order.contains(&axis));
            is_permutation.then(|| like(x, permuted(&x.shape, order)))
        }
        (Op::Broadcast(shape), [x]) if shape.len() == x.shape.len() => {
            x.shape.iter().zip(shape).all(|(&from, &to)| from == 1 || from == to).then(|| like(x, shape.clone()))
        }
        (Op::Slice { starts, steps, shape }, [x]) if [starts.len(), steps.len(), shape.len()] == [x.shape.len(); 3] => {
            let is_inside = |axis: usize| {
                let last = starts[axis] as i128 + (shape[axis] as i128 - 1) * steps[axis] as i128;
                shape[axis] == 0 || starts[axis] < x.shape[axis] && (0..x.shape[axis] as i128).contains(&last)
            };
            (0..shape.len()).all(is_inside).then(|| like(x, shape.clone()))
        }
        (Op::Pad { before, after }, [x, fill]) if [before.len(), after.len()] == [x.shape.len(); 2] => {
            let size = |axis: usize| x.shape[axis].saturating_add(before[axis]).saturating_add(after[axis]);
            (**fill == Type::new(x.dtype, [])).then(|| like(x, (0..before.len()).map(size).collect()))
        }
        (&Op::Concat { axis }, [first, ..]) if types.iter().all(|x| axis < x.shape.len()) => {
            let others = |x: &Type| like(x, with(&x.shape, axis, 0));
            let size = types.iter().map(|x| x.shape[axis]).sum();
            types.iter().all(|x| others(x) == others(first)).then(|| like(first, with(&first.shape, axis, size)))
        }
        (&Op::Unfold { axis, size, stride, dilation }, [x]) => {
            let positions = window_count(*x.shape.get(axis)?, size, stride, dilation)?;
            Some(like(x, [with(&x.shape, axis, positions), vec![size]].concat()))
        }
        (&Op::Gather { axis }, [x, positions]) if !positions.dtype.is_float() && positions.dtype != DType::Bool => {
            let has_choice = *x.shape.get(axis)? > 0 || positions.elements() == 0;
            has_choice.then(|| like(x, [&x.shape[..axis], &positions.shape, &x.shape[axis + 1..]].concat()))
        }
        (&Op::Update { axis }, [x, positions, rows]) if positions.dtype == DType::I32 && axis < x.shape.len() => {
            let &[count] = &positions.shape[..] else { return None };
            (**rows == like(x, with(&x.shape, axis, count))).then(|| (*x).clone())
        }
        (Op::Scales { .. }, [x]) if x.dtype == DType::F32 && x.shape.len() == 2 => {
            Some(Type::new(DType::BF16, [x.shape[0], 1]))
        }
        (Op::Codes { .. }, [x, scales]) if x.dtype == DType::F32 && x.shape.len() == 2 => {
            (**scales == Type::new(DType::BF16, [x.shape[0], 1])).then(|| Type::new(DType::I8, &*x.shape))
        }
        (Op::Reduce { kind, axes }, [x])
            if axes.is_sorted_by(|a, b| a < b) && axes.iter().all(|&a| a < x.shape.len()) =>
        {
            mapped(kind.func(), &[x.dtype; 2])?;
            Some(like(x, axes.iter().fold(x.shape.clone(), |shape, &axis| with(&shape, axis, 1))))
        }
        (Op::MatMul, [a, b]) if a.dtype == b.dtype && a.dtype.is_float() => match (&a.shape[..], &b.shape[..]) {
            ([batch @ .., m, k], [other @ .., depth, n]) if batch == other && k == depth => {
                Some(like(a, [batch, &[*m, *n]].concat()))
            }
            _ => None,
        },
        (Op::Conv(conv), [x, w]) if x.dtype == w.dtype && x.dtype.is_float() => {
            Some(like(x, convolved(conv, &x.shape, &w.shape)?))
        }
        (Op::Carry { region, .. }, [first]) => graph.regions.get(region.0).map(|_| (*first).clone()),
        (Op::Final, [carry, next]) if carry == next => {
            matches!(graph[inputs[0]].op, Op::Carry { .. }).then(|| (*carry).clone())
        }
        (&Op::Chunk { axis }, [_, x]) => {
            let (size, count) = (*x.shape.get(axis)?, iterations(graph, inputs[0])?);
            (size % count == 0).then(|| like(x, with(&x.shape, axis, size / count)))
        }
        (&Op::Collect { axis }, [_, x]) => {
            Some(like(x, with(&x.shape, axis, x.shape.get(axis)?.saturating_mul(iterations(graph, inputs[0])?))))
        }
        _ => None,
    }
}

fn mapped(func: Func, operands: &[DType]) -> Option<DType> {
    use Func::*;
    match (func, operands) {
        (Cast(to), [_]) => Some(to),
        (Detach | Marked(_), &[x]) | (Hash, &[x @ DType::I32, DType::I32]) => Some(x),
        (BitAnd | BitXor, &[a, b]) if a == b && !a.is_float() && a != DType::Bool => Some(a),
        (Reinterpret, [DType::F32]) => Some(DType::I32),
        (Reinterpret, [DType::I32]) => Some(DType::F32),
        (Neg | Abs, &[x]) if x != DType::Bool => Some(x),
        (Floor | Ceil | Round | Sqrt | Exp | Log | Sin | Cos | Atan | Tanh | Sigmoid | Erf, &[x]) if x.is_float() => {
            Some(x)
        }
        (Add | Sub | Mul | Div | Rem, &[a, b]) if a == b && a != DType::Bool => Some(a),
        (Slope, &[value, x, slope]) if value.is_float() && [x, slope] == [value; 2] => Some(value),
        (Unpack, &[stored, scale]) if scale.is_float() && (stored == scale || stored == DType::I8) => Some(scale),
        (Pow, &[a, b]) if a == b && a.is_float() => Some(a),
        (Max | Min, &[a, b]) | (Select | Mask, &[DType::Bool, a, b]) if a == b => Some(a),
        (Equal | Less | LessEqual, [a, b]) if a == b => Some(DType::Bool),
        _ => None,
    }
}

fn convolved(conv: &Conv, x: &[usize], w: &[usize]) -> Option<Vec<usize>> {
    let ([batch, channels, image @ ..], [outputs, per_group, window @ ..]) = (x, w) else { return None };
    let ranks = [window.len(), conv.strides.len(), conv.dilations.len(), conv.padding.len()];
    if ranks != [image.len(); 4] || per_group.checked_mul(conv.groups)? != *channels {
        return None;
    }
    outputs.checked_rem(conv.groups).filter(|&rest| rest == 0)?;
    let positions = (0..image.len()).map(|axis| {
        let padded = image[axis].checked_add(conv.padding[axis].0)?.checked_add(conv.padding[axis].1)?;
        window_count(padded, window[axis], conv.strides[axis], conv.dilations[axis])
    });
    [Some(*batch), Some(*outputs)].into_iter().chain(positions).collect()
}

fn window_count(length: usize, size: usize, stride: usize, dilation: usize) -> Option<usize> {
    if dilation == 0 || [length, stride, dilation].iter().any(|&value| value > MAX_ELEMENTS) {
        return None;
    }
    let reach = size.checked_sub(1)?.checked_mul(dilation)?;
    Some(length.checked_sub(1)?.checked_sub(reach)?.checked_div(stride)? + 1)
}

fn iterations(graph: &Graph, counter: NodeId) -> Option<usize> {
    match graph[counter].op {
        Op::Carry { region, position: 0 } => Some(graph.regions[region.0].count).filter(|&count| count > 0),
        _ => None,
    }
}

pub(crate) fn result_region(graph: &Graph, op: &Op, inputs: &[NodeId]) -> Result<Option<RegionId>, String> {
    let regions = || inputs.iter().map(|&id| graph[id].region);
    let parent = |region: RegionId| graph.regions[region.0].parent;
    let (reads_in, result) = match op {
        Op::Carry { region, .. } => (parent(*region), Some(*region)),
        Op::Final | Op::Collect { .. } => (graph[inputs[0]].region, graph[inputs[0]].region.and_then(parent)),
        // A region is numbered after those around it, so the innermost has the largest id.
        _ => (regions().max().flatten(), regions().max().flatten()),
    };
    let is_visible = regions().flatten().all(|region| graph.enclosing(reads_in).any(|around| around == region));
    if is_visible { Ok(result) } else { Err("a tensor of a repeat's body is used outside that body".into()) }
}

pub(crate) fn is_known(graph: &Graph, op: &Op, inputs: &[NodeId]) -> bool {
    !matches!(op, Op::Input { .. } | Op::State(_) | Op::Carry { .. } | Op::Map(Func::Detach | Func::Marked(_)))
        && *op != Op::Map(Func::Unpack)
        && !matches!(op, Op::Sized(_) | Op::Size(_) | Op::Below { .. })
        && inputs.iter().all(|&id| graph[id].is_known)
}
