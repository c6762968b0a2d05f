//! Fourier transforms as products with their basis, and the tables that go with them.

use std::f64::consts::TAU;

use tenure_core::{Array, DType, Type};
use tenure_graph::Tensor;

use super::Operator;
use crate::node::{Node, Result, position, size};

pub(super) const OPERATORS: &[(&str, Operator)] = &[
    ("BlackmanWindow", |node| window(node, [0.42, 0.5, 0.08])),
    ("DFT", dft),
    ("HammingWindow", |node| window(node, [25.0 / 46.0, 21.0 / 46.0, 0.0])),
    ("HannWindow", |node| window(node, [0.5, 0.5, 0.0])),
    ("MelWeightMatrix", mel_weights),
    ("STFT", stft),
];

fn length(node: &Node<'_>, input: usize) -> Result<Option<usize>> {
    node.known_number(input)?.map(|length| size(length as i64)).transpose()
}

fn table<'t>(
    node: &Node<'t>,
    [rows, columns]: [usize; 2],
    element: impl Fn(usize, usize) -> f64,
) -> Result<Tensor<'t>> {
    node.tracer.reserve_table(&[rows, columns])?;
    let values = Vec::from_iter((0..rows * columns).map(|at| element(at / columns, at % columns) as f32));
    Ok(node.tracer.constant(Array::from_data(Type::new(DType::F32, [rows, columns]), values)))
}

fn window<'t>(node: &Node<'t>, [constant, first, second]: [f64; 3]) -> Result<Tensor<'t>> {
    let count = length(node, 0)?.ok_or("the size is missing")?;
    let period = count as f64 - f64::from(!node.flag("periodic", true)?);
    let value = |_, at: usize| {
        constant - first * libm::cos(TAU * at as f64 / period) + second * libm::cos(2.0 * TAU * at as f64 / period)
    };
    Ok(table(node, [1, count], value)?.flatten(0).cast(node.dtype("output_datatype", DType::F32)?))
}

fn mel_weights<'t>(node: &Node<'t>) -> Result<Tensor<'t>> {
    let numbers = (0..5)
        .map(|input| node.known_number(input)?.ok_or("it needs five numbers".into()))
        .collect::<Result<Vec<_>>>()?;
    let (bands, points, rate) = (size(numbers[0] as i64)?, size(numbers[1] as i64)?, numbers[2]);
    let [low, high] = [numbers[3], numbers[4]].map(|hertz| libm::log1p(hertz / 700.0));
    let edge = |number: usize| {
        ((points + 1) as f64 * 700.0 * libm::expm1(low + (high - low) * number as f64 / (bands + 2) as f64) / rate)
            .floor()
    };
    let weight = |bin: usize, band: usize| match (bin as f64, [band, band + 1, band + 2].map(edge)) {
        (bin, [_, peak, _]) if bin == peak => 1.0,
        (bin, [start, peak, end]) => {
            (if bin < peak { (bin - start) / (peak - start) } else { (end - bin) / (end - peak) }).max(0.0)
        }
    };
    Ok(table(node, [points / 2 + 1, bands], weight)?.cast(node.dtype("output_datatype", DType::F32)?))
}

/// Of `[..., point, 1 or 2]`, over `points` points, with zeros for those that are missing.
fn transform<'t>(
    node: &Node<'t>,
    x: Tensor<'t>,
    points: usize,
    is_inverse: bool,
    is_one_sided: bool,
) -> Result<Tensor<'t>> {
    let (half, parts, gives_real) = (points / 2 + 1, x.dim(-1), is_inverse && is_one_sided);
    if !(1..=2).contains(&parts) || points == 0 {
        return Err(format!("{} holds no real or complex signal", x.ty()).into());
    }
    let taken = x.dim(-2).min(if gives_real { half } else { points });
    let (results, result_parts) =
        (if is_one_sided && !is_inverse { half } else { points }, if gives_real { 1 } else { 2 });
    let element = |row: usize, column: usize| {
        let (from, to) = (row / parts, column / result_parts);
        // A quarter turn takes the imaginary part's place, and one back gives the result's.
        let turns = (from * to % points) as f64 / points as f64 * if is_inverse { 1.0 } else { -1.0 };
        let cosine = libm::cos(TAU * (turns + ((row % parts) as f64 - (column % result_parts) as f64) / 4.0));
        let twins = if gives_real && from > 0 && 2 * from != points { 2.0 } else { 1.0 };
        if is_inverse { twins * cosine / points as f64 } else { cosine }
    };
    let basis = table(node, [taken * parts, results * result_parts], element)?.cast(x.dtype());
    let leading = x.shape()[..x.rank().saturating_sub(2)].to_vec();
    Ok(x.narrow(-2, 0, taken).flatten(-2).matmul(basis).reshape([leading, vec![results, result_parts]].concat()))
}

fn dft<'t>(node: &Node<'t>) -> Result<Tensor<'t>> {
    let (x, is_inverse, is_one_sided) = (node.input(0)?, node.flag("inverse", false)?, node.flag("onesided", false)?);
    let axis = if node.opset < 20 { node.int("axis", 1)? } else { node.known_number(2)?.unwrap_or(-2.0) as i64 };
    let axis = position(axis, x.rank())? as isize;
    let own = if is_inverse && is_one_sided { 2 * x.dim(axis).saturating_sub(1) } else { x.dim(axis) };
    Ok(transform(node, x.transpose(axis, -2), length(node, 1)?.unwrap_or(own), is_inverse, is_one_sided)?
        .transpose(axis, -2))
}

fn stft<'t>(node: &Node<'t>) -> Result<Tensor<'t>> {
    // PyTorch's exporters leave out the last axis of a real signal.
    let signal = node.input(0).map(|signal| if signal.rank() == 2 { signal.unsqueeze(2) } else { signal })?;
    let points = node.optional(2).map(|window| window.dim(0)).or(length(node, 3)?).unwrap_or(signal.dim(1));
    let frames = signal.unfold(1, points, length(node, 1)?.ok_or("the step is missing")?, 1);
    let frames = node.optional(2).map_or(frames, |window| frames * window).transpose(2, 3);
    transform(node, frames, points, false, node.flag("onesided", true)?)
}
