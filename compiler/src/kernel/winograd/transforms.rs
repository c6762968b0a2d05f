//! The three transforms, as matrices.

use std::array::from_fn;

use tenure_core::{Array, DType, Type};

use super::{PRODUCTS, SPAN, TILE};
use crate::kernel::derivation::Panels;

/// The points are 0, plus and minus these two, and infinity. Their powers are exact, and stay near 1.
const A: f32 = 0.75;
const B: f32 = 1.5;

/// For each point, the coefficients of the polynomial that is zero at all the others.
pub(super) fn input_matrix() -> [[f32; SPAN]; SPAN] {
    let (product, sum) = (A * A * B * B, A * A + B * B);
    let at = |point: f32, other: f32| [0.0, -point * other * other, -other * other, point, 1.0, 0.0];
    [[product, 0.0, -sum, 0.0, 1.0, 0.0], at(A, B), at(-A, B), at(B, A), at(-B, A), [0.0, product, 0.0, -sum, 0.0, 1.0]]
}

/// For each point, its powers over the value that the polynomial above has there.
fn filter_matrix() -> [[f64; 3]; SPAN] {
    let (a, b) = (f64::from(A), f64::from(B));
    let at = |point: f64, other: f64| {
        [1.0, point, point * point].map(|power| power / (2.0 * point * point * (point * point - other * other)))
    };
    [[1.0 / (a * a * b * b), 0.0, 0.0], at(a, b), at(-a, b), at(b, a), at(-b, a), [0.0, 0.0, 1.0]]
}

/// For each result, that power of each point.
pub(super) fn result_matrix() -> [[f32; SPAN]; TILE] {
    from_fn(|power| {
        let of = |point: f32| (0..power).fold(1.0, |product, _| product * point);
        [of(0.0), of(A), of(-A), of(B), of(-B), f32::from(power == TILE - 1)]
    })
}

/// From `[column, depth, 3, 3]` to the panels of the 36 products.
pub(in crate::kernel) fn transformed_filters(filters: &Array, panels: &Panels) -> Array {
    let (matrix, shape) = (filter_matrix(), panels.shape());
    let (filters, per_product) =
        (filters.as_floats().expect("filters are floats"), shape[1..].iter().product::<usize>());
    let times = |row: &[f64; 3], values: [f64; 3]| row[0] * values[0] + row[1] * values[1] + row[2] * values[2];
    let mut transformed = vec![0.0; PRODUCTS * per_product];
    for place in 0..per_product {
        let (panel, k) = (place / panels.width / panels.depth, place / panels.width % panels.depth);
        let column = panel * panels.width + place % panels.width;
        let Some(filter) = filters.get(9 * (column * panels.depth + k)..).and_then(<[_]>::first_chunk::<9>) else {
            continue;
        };
        for (down, row) in matrix.iter().enumerate() {
            let half = from_fn(|x| times(row, from_fn(|y| filter[3 * y + x].into())));
            for (across, row) in matrix.iter().enumerate() {
                transformed[(down * SPAN + across) * per_product + place] = times(row, half) as f32;
            }
        }
    }
    Array::from_data(Type::new(DType::F32, shape), transformed)
}
