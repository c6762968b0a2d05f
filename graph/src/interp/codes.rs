//! Rounds groups of weights to codes of a few bits, with one scale for each group.

use tenure_core::{Array, DType, Type};

use super::arithmetic::floats;

/// The first of a group's scales gives its element of the greatest size the lowest code, which has no opposite. The
/// others give it these shares of that code.
fn shares(bits: u32) -> [f32; 8] {
    let steps = if bits == 4 { [0, -4, -8, -12, -16, 4, 8, 12] } else { [0, -1, -2, -3, -4, -5, -6, -7] };
    steps.map(|step: i8| 1.0 + f32::from(step) / 128.0)
}

pub(super) fn scales(groups: &Array, bits: u32, ty: &Type) -> Array {
    let lowest = lowest_code(bits);
    let best = |group: &[f32]| {
        let extreme = group.iter().fold(0f32, |most, &it| if it.abs() > most.abs() || it.is_nan() { it } else { most });
        let scales = shares(bits).map(|share| DType::BF16.round(extreme / (lowest * share)));
        let (inverses, mut errors) = (scales.map(f32::recip), [0.0; 8]);
        // In units of the extreme, so that no power of a small weight vanishes. The larger a weight, the more it counts.
        let (unit, steps) = (extreme.abs().recip(), scales.map(|scale| scale / extreme));
        for &weight in group {
            for at in 0..errors.len() {
                let exact = weight * inverses[at];
                let error = (code(exact, lowest) - exact) * steps[at];
                errors[at] += error * error * (weight.abs() * unit);
            }
        }
        scales[(1..errors.len()).fold(0, |best, at| if errors[at] < errors[best] { at } else { best })]
    };
    Array::from_data(ty.clone(), Vec::from_iter(floats(groups).chunks(groups.shape()[1]).map(best)))
}

pub(super) fn codes(groups: &Array, scales: &Array, bits: u32, ty: &Type) -> Array {
    let (lowest, mut codes) = (lowest_code(bits), Vec::with_capacity(ty.elements()));
    for (group, scale) in floats(groups).chunks(groups.shape()[1]).zip(floats(scales)) {
        codes.extend(group.iter().map(|weight| code(weight / scale, lowest) as i64));
    }
    Array::from_data(ty.clone(), codes)
}

fn lowest_code(bits: u32) -> f32 {
    -((1 << (bits - 1)) as f32)
}

/// The nearest, and of two the even one.
fn code(exact: f32, lowest: f32) -> f32 {
    /// A sum of this size has no digit after the point. Unlike `round`, that takes no call on any processor.
    const WHOLE: f32 = 12_582_912.0;
    exact.max(lowest).min(-lowest - 1.0) + WHOLE - WHOLE
}
