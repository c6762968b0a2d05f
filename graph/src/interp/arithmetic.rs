//! Ops that compute. Sums are taken in `f64`, so that the oracle is more exact than what it judges.

use tenure_core::shape::strides;
use tenure_core::{Array, DType, Scalar, Type};

use super::permute;
use crate::ir::{Conv, Func, Reduction};

pub(super) fn map(func: Func, operands: &[&Array], ty: &Type) -> Result<Array, String> {
    let elements = 0..ty.elements();
    let (a, b) = (operands[0], operands[operands.len() - 1]);
    Ok(match func {
        Func::Cast(to) => a.cast(to),
        Func::Detach | Func::Slope | Func::Marked(_) => a.clone(),
        Func::Unpack => map(Func::Mul, &[&a.cast(b.dtype()), b], ty)?,
        Func::Reinterpret => Array::from_le_bytes(ty.clone(), &a.to_le_bytes()).map_err(|error| error.to_string())?,
        Func::Select | Func::Mask => {
            let pick = |index| if a.get(index) == Scalar::Int(0) { b.get(index) } else { operands[1].get(index) };
            Array::from_scalars(ty.clone(), elements.map(pick))
        }
        Func::Equal | Func::Less | Func::LessEqual => {
            let holds = |index| {
                let order = match (a.get(index), b.get(index)) {
                    (Scalar::Int(a), Scalar::Int(b)) => Some(a.cmp(&b)),
                    (a, b) => a.to_f64().partial_cmp(&b.to_f64()),
                };
                order.is_some_and(|order| order.is_eq() && func != Func::Less || order.is_lt() && func != Func::Equal)
            };
            Array::from_data(ty.clone(), elements.map(|index| i64::from(holds(index))).collect::<Vec<_>>())
        }
        _ if ty.dtype.is_float() => {
            let values = floats(a).iter().zip(floats(b)).map(|(&a, &b)| float(func, a.into(), b.into()) as f32);
            Array::from_data(ty.clone(), values.collect::<Vec<_>>())
        }
        _ => {
            let values = ints(a).iter().zip(ints(b)).map(|(&a, &b)| int(func, ty.dtype, a, b));
            Array::from_data(ty.clone(), values.collect::<Result<Vec<_>, _>>()?)
        }
    })
}

/// Functions of one operand ignore `b`.
#[inline]
fn float(func: Func, a: f64, b: f64) -> f64 {
    match func {
        Func::Neg => -a,
        Func::Abs => a.abs(),
        Func::Floor => a.floor(),
        Func::Ceil => a.ceil(),
        Func::Round => a.round_ties_even(),
        Func::Sqrt => a.sqrt(),
        Func::Exp => libm::exp(a),
        Func::Log => libm::log(a),
        Func::Sin => libm::sin(a),
        Func::Cos => libm::cos(a),
        Func::Atan => libm::atan(a),
        Func::Tanh => libm::tanh(a),
        Func::Sigmoid => 1.0 / (1.0 + libm::exp(-a)),
        Func::Erf => libm::erf(a),
        Func::Add => a + b,
        Func::Sub => a - b,
        Func::Mul => a * b,
        Func::Div => a / b,
        Func::Rem => a % b,
        Func::Pow => libm::pow(a, b),
        Func::Max | Func::Min if a.is_nan() || b.is_nan() => f64::NAN,
        Func::Max => a.max(b),
        Func::Min => a.min(b),
        _ => unreachable!("`map` handles {func:?}"),
    }
}

fn int(func: Func, dtype: DType, a: i64, b: i64) -> Result<i64, String> {
    Ok(dtype.wrap(match func {
        Func::Neg => a.wrapping_neg(),
        Func::Abs => a.wrapping_abs(),
        Func::Add => a.wrapping_add(b),
        Func::Sub => a.wrapping_sub(b),
        Func::Mul => a.wrapping_mul(b),
        Func::Div | Func::Rem if b == 0 => return Err("an integer is divided by zero".into()),
        Func::Div => a.wrapping_div(b),
        Func::Rem => a.wrapping_rem(b),
        Func::Max => a.max(b),
        Func::Min => a.min(b),
        Func::BitAnd => a & b,
        Func::BitXor => a ^ b,
        Func::Hash => (mix(mix(a as u32) ^ b as u32) >> 1).into(),
        _ => unreachable!("the verifier allows {func:?} on floats only"),
    }))
}

/// MurmurHash3's finaliser, as in `scalar.wgsl`.
fn mix(bits: u32) -> u32 {
    let bits = bits.wrapping_add(0x9e37_79b9);
    let bits = (bits ^ bits >> 16).wrapping_mul(0x85eb_ca6b);
    let bits = (bits ^ bits >> 13).wrapping_mul(0xc2b2_ae35);
    bits ^ bits >> 16
}

pub(super) fn fold(x: &Array, axis: usize, stride: usize, dilation: usize, ty: &Type) -> Array {
    let (windows, length, inner) = (x.shape()[axis], ty.shape[axis], strides(&ty.shape)[axis]);
    let mut sums = vec![0.0; ty.elements()];
    for (position, window) in floats(x).chunks(x.shape()[ty.shape.len()]).enumerate() {
        let start = position / inner / windows * length + position / inner % windows * stride;
        for (tap, &value) in window.iter().enumerate() {
            sums[(start + tap * dilation) * inner + position % inner] += f64::from(value);
        }
    }
    Array::from_data(ty.clone(), Vec::from_iter(sums.into_iter().map(|sum| sum as f32)))
}

pub(super) fn reduce(kind: Reduction, x: &Array, axes: &[usize], ty: &Type) -> Result<Array, String> {
    let kept = (0..x.shape().len()).filter(|axis| !axes.contains(axis));
    let rows = permute(x, &kept.chain(axes.iter().copied()).collect::<Vec<_>>());
    let length = axes.iter().map(|&axis| x.shape()[axis]).product();
    Ok(if ty.dtype.is_float() {
        let total = |row: &[f32]| row[1..].iter().fold(row[0].into(), |a, &b| float(kind.func(), a, b.into())) as f32;
        Array::from_data(ty.clone(), floats(&rows).chunks(length).map(total).collect::<Vec<_>>())
    } else {
        let total = |row: &[i64]| row[1..].iter().try_fold(row[0], |a, &b| int(kind.func(), ty.dtype, a, b));
        Array::from_data(ty.clone(), ints(&rows).chunks(length).map(total).collect::<Result<Vec<_>, _>>()?)
    })
}

pub(super) fn matmul(a: &Array, b: &Array, ty: &Type) -> Array {
    let rank = ty.shape.len();
    let (rows, columns, depth) = (ty.shape[rank - 2], ty.shape[rank - 1], a.shape()[rank - 1]);
    let mut result = Vec::with_capacity(ty.elements());
    for (row, factors) in floats(a).chunks(depth).enumerate() {
        let mut sums = vec![0.0; columns];
        for (&factor, line) in factors.iter().zip(floats(b)[row / rows * depth * columns..].chunks(columns)) {
            sums.iter_mut().zip(line).for_each(|(sum, &value)| *sum += f64::from(factor) * f64::from(value));
        }
        result.extend(sums.into_iter().map(|sum| sum as f32));
    }
    Array::from_data(ty.clone(), result)
}

pub(super) fn conv(conv: &Conv, x: &Array, w: &Array, ty: &Type) -> Array {
    let (image, window, positions) = (&x.shape()[2..], &w.shape()[2..], &ty.shape[2..]);
    let [pixels, taps, places] = [image, window, positions].map(|shape| shape.iter().product::<usize>());
    let [image_strides, window_strides, position_strides] = [image, window, positions].map(strides);
    let pixel_under = |tap: usize, place: usize| {
        (0..image.len()).try_fold(0, |pixel, axis| {
            let padded = place / position_strides[axis] % positions[axis] * conv.strides[axis]
                + tap / window_strides[axis] % window[axis] * conv.dilations[axis];
            let coordinate = padded.checked_sub(conv.padding[axis].0).filter(|&at| at < image[axis])?;
            Some(pixel + coordinate * image_strides[axis])
        })
    };
    let sources: Vec<Vec<_>> =
        (0..taps).map(|tap| (0..places).map(|place| pixel_under(tap, place)).collect()).collect();
    let (outputs, per_group) = (w.shape()[0], w.shape()[1]);
    let mut result = Vec::with_capacity(ty.elements());
    for sample in floats(x).chunks(x.shape()[1] * pixels) {
        for (output, filter) in floats(w).chunks(per_group * taps).enumerate() {
            let group = &sample[output / (outputs / conv.groups) * per_group * pixels..];
            let mut sums = vec![0.0; places];
            for (plane, weights) in group.chunks(pixels).zip(filter.chunks(taps)) {
                for (&weight, sources) in weights.iter().zip(&sources) {
                    for (sum, source) in sums.iter_mut().zip(sources) {
                        *sum += f64::from(weight) * f64::from(source.map_or(0.0, |pixel| plane[pixel]));
                    }
                }
            }
            result.extend(sums.into_iter().map(|sum| sum as f32));
        }
    }
    Array::from_data(ty.clone(), result)
}

pub(super) fn floats(x: &Array) -> &[f32] {
    x.as_floats().expect("the operand's type was inferred")
}

fn ints(x: &Array) -> &[i64] {
    x.as_ints().expect("the operand's type was inferred")
}
