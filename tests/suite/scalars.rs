//! Scalar functions on the device, at the values where drivers are coarse or undefined.

use tenure::{Array, DType, Options, Tensor, Tracer, Type};

use crate::common::*;

fn all_of<const N: usize>(ty: &Type, body: impl for<'t> Fn(Tensor<'t>) -> [Tensor<'t>; N]) -> tenure::Graph {
    let tracer = Tracer::new();
    let results = body(tracer.typed_input("x", ty.clone()));
    results.into_iter().enumerate().for_each(|(number, result)| tracer.output(&number.to_string(), result));
    tracer.finish().unwrap()
}

#[test]
fn infinities_and_nan_come_out_as_in_pytorch() {
    let x = floats(&[8], &[f32::NAN, f32::INFINITY, f32::NEG_INFINITY, 0.0, -100.0, 100.0, -2.0, 0.01]);
    let graph = all_of(x.ty(), |x| {
        let fifth = x.clamp(-2.0, 2.0).pow(5.0);
        [
            x.relu(),
            x.tanh(),
            x.sigmoid(),
            x.erf(),
            x.log(),
            x.softplus(),
            x.sin(),
            x.cos(),
            x.sqrt(),
            x.atan(),
            x.is_finite(),
            x / 0.0,
            x / -0.0,
            fifth,
            x.max_over(&[0], false),
        ]
    });
    assert_agrees_on(&graph, &Options::default(), device().target(), &[vec![x]]);
}

#[test]
fn the_arctangent_keeps_the_digits_of_f32() {
    let values = Vec::from_iter((-2000..2000).map(|step| (step as f32 / 400.0).sinh()));
    let mut executor = load(&trace(|t| t.input("x", [4000]).atan()), &Options::default(), device().target());
    let expected = Vec::from_iter(values.iter().map(|value| value.atan()));
    assert_close(&run(&mut executor, &[floats(&[4000], &values)])[0], &floats(&[4000], &expected), 2e-7);
}

#[test]
fn the_logarithm_is_within_one_unit_in_its_last_place() {
    let mut random = fastrand::Rng::with_seed(0);
    let mut values = Vec::from_iter((0..20_000).map(|_| f32::from_bits(random.u32(1 << 23..255 << 23))));
    values.extend((-2000..2000).flat_map(|step| [1.0 + step as f32 * 1e-7, 1.0 + step as f32 * 4e-4]));
    let graph = trace(|t| t.input("x", [values.len()]).log());
    let got = run(&mut load(&graph, &Options::default(), device().target()), &[floats(&[values.len()], &values)]);
    for (got, value) in got[0].as_floats().unwrap().iter().zip(values) {
        assert!(got.to_bits().abs_diff((f64::from(value).ln() as f32).to_bits()) <= 1, "{value} gives {got}");
    }
}

#[test]
fn sine_and_cosine_hold_for_angles_of_every_size() {
    let mut random = fastrand::Rng::with_seed(0);
    let mut angles = Vec::from_iter((0..20_000).map(|_| f32::from_bits(random.u32(100 << 23..255 << 23))));
    angles.extend((-2000..2000).map(|step| step as f32 / 100.0));
    let x = floats(&[angles.len()], &angles);
    let graph = all_of(x.ty(), |x| [x.sin(), (-x).cos()]);
    let results = run(&mut load(&graph, &Options::default(), device().target()), &[x]);
    for (result, function) in results.iter().zip([f64::sin, f64::cos]) {
        for (&got, &angle) in result.as_floats().unwrap().iter().zip(&angles) {
            assert!((f64::from(got) - function(angle.into())).abs() < 2e-7, "{angle} gives {got}");
        }
    }
}

#[test]
fn a_remainder_is_exact_at_every_distance_between_its_operands() {
    let mut random = fastrand::Rng::with_seed(0);
    // A device may flush a result below 2^-126 to zero.
    let mut number = || f32::from_bits(random.u32(24 << 23..255 << 23) | random.u32(..2) << 31);
    let mut pairs = Vec::from_iter((0..20_000).map(|_| (number(), number())));
    pairs.extend((0..200).map(|tenths| (tenths as f32 * 0.1, 0.1)));
    let edges = [0.0, -0.0, 3.0, -5e7, f32::MAX, f32::INFINITY, f32::NAN];
    pairs.extend(edges.iter().flat_map(|&a| edges.map(|b| (a, b))));
    let ((a, b), shape): ((Vec<_>, Vec<_>), _) = (pairs.iter().copied().unzip(), [pairs.len()]);
    let graph = trace(|t| t.input("a", shape) % t.input("b", shape));
    let got = run(&mut load(&graph, &Options::default(), device().target()), &[floats(&shape, &a), floats(&shape, &b)]);
    for (&got, (a, b)) in got[0].as_floats().unwrap().iter().zip(pairs) {
        assert!(got == a % b || got.is_nan() && (a % b).is_nan(), "{a} % {b} is not {got}");
    }
}

#[test]
fn narrow_types_wrap_and_round_as_on_the_host() {
    let x = Array::from_ints([6], vec![-128, -7, 0, 7, 100, 127]).unwrap().cast(DType::I8);
    let graph = all_of(x.ty(), |x| {
        let third = x.cast(DType::F32) / 3.0;
        [
            x + x,
            x * x,
            x / 2.0,
            x % 4.0,
            x.cast(DType::U8),
            x.less(0.0),
            third.cast(DType::F16),
            third.cast(DType::BF16),
        ]
    });
    assert_agrees_on(&graph, &Options::default(), device().target(), &[vec![x]]);
}
