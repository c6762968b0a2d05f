//! Operations that only pick elements of arrays.

use crate::shape::{permuted, strides, with};
use crate::{Array, Data, Type};

/// Elements of an array at `offset + index . strides`, not yet copied.
pub struct Strided {
    source: Array,
    offset: isize,
    shape: Vec<usize>,
    strides: Vec<isize>,
}

impl Strided {
    pub fn of(x: &Array) -> Self {
        Self { source: x.clone(), offset: 0, shape: x.shape().into(), strides: signed_strides(x) }
    }

    pub fn rank(&self) -> usize {
        self.shape.len()
    }

    pub fn permute(self, order: &[usize]) -> Self {
        Self { shape: permuted(&self.shape, order), strides: permuted(&self.strides, order), ..self }
    }

    pub fn slice(self, starts: &[usize], steps: &[isize], shape: &[usize]) -> Self {
        let skipped: isize = starts.iter().zip(&self.strides).map(|(&start, stride)| start as isize * stride).sum();
        let strides = self.strides.iter().zip(steps).map(|(stride, step)| stride * step).collect();
        Self { offset: self.offset + skipped, shape: shape.into(), strides, ..self }
    }

    /// Turns `axis` into blocks of `length`, which divides it.
    pub fn split(mut self, axis: usize, length: usize) -> Self {
        self.shape.splice(axis..=axis, [self.shape[axis] / length, length]);
        self.strides.insert(axis, self.strides[axis] * length as isize);
        self
    }

    pub fn into_array(self) -> Array {
        let is_whole = self.shape == self.source.shape() && self.strides == signed_strides(&self.source);
        if is_whole { self.source } else { view(&self.source, self.offset, &self.shape, &self.strides) }
    }
}

/// Axis `i` of the result is axis `order[i]` of `x`.
///
/// # Panics
/// If `order` is no permutation of the axes.
pub fn permute(x: &Array, order: &[usize]) -> Array {
    Strided::of(x).permute(order).into_array()
}

/// Joins arrays along `axis`.
///
/// # Panics
/// If there is none, or they differ in type or along another axis.
pub fn concat(parts: &[&Array], axis: usize) -> Array {
    fn interleave<T: Copy>(parts: Option<Vec<&[T]>>, blocks: usize) -> Vec<T> {
        let parts = parts.expect("the parts have one type");
        let mut joined = Vec::with_capacity(parts.iter().map(|part| part.len()).sum());
        for block in 0..blocks {
            for part in &parts {
                let length = part.len() / blocks;
                joined.extend_from_slice(&part[block * length..][..length]);
            }
        }
        joined
    }
    let others = with(parts[0].shape(), axis, 0);
    assert!(parts.iter().all(|part| with(part.shape(), axis, 0) == others), "the parts differ along another axis");
    let ty = Type::new(parts[0].dtype(), with(&others, axis, parts.iter().map(|part| part.shape()[axis]).sum()));
    let blocks = others[..axis].iter().product();
    match parts[0].data() {
        Data::Float(_) => Array::from_data(ty, interleave(parts.iter().map(|part| part.as_floats()).collect(), blocks)),
        Data::Int(_) => Array::from_data(ty, interleave(parts.iter().map(|part| part.as_ints()).collect(), blocks)),
    }
}

pub fn broadcast(x: &Array, shape: &[usize]) -> Array {
    let strides =
        signed_strides(x).into_iter().zip(x.shape()).map(|(stride, &size)| if size == 1 { 0 } else { stride });
    view(x, 0, shape, &strides.collect::<Vec<_>>())
}

pub fn slice(x: &Array, starts: &[usize], steps: &[isize], shape: &[usize]) -> Array {
    Strided::of(x).slice(starts, steps, shape).into_array()
}

pub fn chunk(x: &Array, axis: usize, iteration: usize, shape: &[usize]) -> Array {
    let strides = signed_strides(x);
    view(x, (iteration * shape[axis]) as isize * strides[axis], shape, &strides)
}

pub fn unfold(x: &Array, axis: usize, stride: usize, dilation: usize, shape: &[usize]) -> Array {
    let mut strides = signed_strides(x);
    strides.push(strides[axis] * dilation as isize);
    strides[axis] *= stride as isize;
    view(x, 0, shape, &strides)
}

pub fn pad(x: &Array, fill: &Array, before: &[usize], after: &[usize]) -> Array {
    (0..before.len()).filter(|&axis| before[axis] + after[axis] > 0).fold(x.clone(), |x, axis| {
        let border = |size| view(fill, 0, &with(x.shape(), axis, size), &vec![0; before.len()]);
        concat(&[&border(before[axis]), &x, &border(after[axis])], axis)
    })
}

pub fn update(x: &Array, positions: &Array, rows: &Array, axis: usize) -> Result<Array, String> {
    let length = x.shape()[axis];
    let mut sources = Vec::from_iter(0..length as i64);
    for (source, &position) in (length as i64..).zip(positions.as_ints().unwrap_or_default()) {
        sources.get_mut(position as usize).into_iter().for_each(|own| *own = source);
    }
    gather(&concat(&[x, rows], axis), &Array::from_data(Type::new(positions.dtype(), [length]), sources), axis, x.ty())
}

pub fn gather(x: &Array, positions: &Array, axis: usize, ty: &Type) -> Result<Array, String> {
    let positions = positions.as_ints().unwrap_or_default();
    let (size, inner) = (x.shape()[axis], strides(x.shape())[axis]);
    if let Some(position) = positions.iter().find(|position| !(0..size as i64).contains(position)) {
        return Err(format!("index {position} is outside an axis of size {size}"));
    }
    let element = |index: usize| {
        let row = index / inner;
        x.get((row / positions.len() * size + positions[row % positions.len()] as usize) * inner + index % inner)
    };
    Ok(Array::from_scalars(ty.clone(), (0..ty.elements()).map(element)))
}

fn signed_strides(x: &Array) -> Vec<isize> {
    strides(x.shape()).into_iter().map(|stride| stride as isize).collect()
}

/// Copies the elements at `offset + index . strides`, for every index of `shape`.
fn view(x: &Array, offset: isize, shape: &[usize], strides: &[isize]) -> Array {
    /// `target` starts at the element for `offset`, and its rows are `width` apart. The last axis is a band of them.
    fn copy<T: Copy>(source: &[T], offset: isize, axes: &[(usize, isize)], target: &mut [T], width: usize) {
        match *axes {
            [] => target[0] = source[offset as usize],
            [(size, stride)] => {
                (0..).zip(&mut target[..size]).for_each(|(i, place)| *place = source[(offset + i * stride) as usize]);
            }
            [(size, stride), ref rest @ ..] => {
                let step = rest[..rest.len() - 1].iter().map(|axis| axis.0).product::<usize>() * width;
                (0..size)
                    .for_each(|i| copy(source, offset + i as isize * stride, rest, &mut target[i * step..], width));
            }
        }
    }
    fn collect<T: Copy + Default>(source: &[T], offset: isize, axes: &[(usize, isize)]) -> Vec<T> {
        let mut target = vec![T::default(); axes.iter().map(|axis| axis.0).product()];
        let (&(width, stride), outer) = axes.split_last().unwrap_or((&(1, 0), &[]));
        // A transposition goes band by band, so that each line of the source is used up while it is in the cache.
        let band = if stride.unsigned_abs() >= BAND { BAND } else { width.max(1) };
        for start in (0..width.min(target.len())).step_by(band) {
            let axes = [outer, &[(band.min(width - start), stride)]].concat();
            copy(source, offset + start as isize * stride, &axes, &mut target[start..], width);
        }
        target
    }
    const BAND: usize = 32;
    // Merging axes that continue each other makes the inner loop long.
    let mut axes: Vec<(usize, isize)> = Vec::new();
    for (&size, &stride) in shape.iter().zip(strides).filter(|&(&size, _)| size != 1) {
        match axes.last_mut() {
            Some(outer) if outer.1 == stride * size as isize => *outer = (outer.0 * size, stride),
            _ => axes.push((size, stride)),
        }
    }
    let ty = Type::new(x.dtype(), shape);
    match x.data() {
        Data::Float(values) => Array::from_data(ty, collect(values, offset, &axes)),
        Data::Int(values) => Array::from_data(ty, collect(values, offset, &axes)),
    }
}
