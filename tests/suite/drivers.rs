//! What real GPUs do and software drivers do not, brought about by editing the shaders of an artifact.

use tenure::{Array, Artifact, DType, Executor, Graph, Init, Options, Precision, Target};

use crate::common::*;

/// Each is within what WGSL allows, and errs towards zero.
const FAULTS: &str = "
fn short_quotient(a: f32, b: f32) -> f32 { return a * short(select(1.0 / b, 0.0, abs(b) > 8.6e37), 1u); }
fn short_sqrt(x: f32) -> f32 { return short(sqrt(x), 2u); }
fn short_pow(x: f32, y: f32) -> f32 { return exp2(short(y * log2(x), 1u)); }
fn short(x: f32, units: u32) -> f32 { return select(bitcast<f32>(bitcast<u32>(x) - units), x, x == 0.0); }
fn truncating_pack(x: vec2<f32>) -> u32 { return pack2x16float(bitcast<vec2<f32>>(bitcast<vec2<u32>>(x) & vec2(0xffffe000u))); }
";

/// Runs with the first text replaced by the second in every shader.
fn run_edited(graph: &Graph, options: &Options, [sound, faulty]: [&str; 2], inputs: &[Array]) -> Vec<f32> {
    let mut bytes = Vec::new();
    Artifact::write(&mut bytes, &tenure::compile(graph, options, &Target::portable()).unwrap(), &WEIGHTS, &[]).unwrap();
    let (start, rest) = bytes[..bytes.len() - 4].split_at(20);
    let (header, weights) = rest.split_at(u64::from_le_bytes(start[12..].try_into().unwrap()) as usize);
    let mut header: serde_json::Value = serde_json::from_slice(header).unwrap();
    assert!(header.to_string().contains(sound), "no shader has {sound}");
    for shader in header["manifest"]["plans"][0]["shaders"].as_array_mut().unwrap() {
        *shader = (shader.as_str().unwrap().replace(sound, faulty) + FAULTS).into();
    }
    let header = header.to_string();
    let mut edited = [&start[..12], &(header.len() as u64).to_le_bytes(), header.as_bytes(), weights].concat();
    edited.extend(crc32fast::hash(&edited).to_le_bytes());
    let mut executor = Executor::new(&Artifact::from_bytes(edited).unwrap(), device()).unwrap();
    run(&mut executor, inputs)[0].as_floats().unwrap().to_vec()
}

fn columns(pairs: &[(f32, f32)]) -> [Array; 2] {
    let (first, second): (Vec<_>, Vec<_>) = pairs.iter().copied().unzip();
    [first, second].map(|values| floats(&[pairs.len()], &values))
}

#[test]
fn a_quotient_is_rounded_rightly_where_the_device_multiplies_by_a_reciprocal() {
    let mut random = fastrand::Rng::with_seed(0);
    let mut number = || f32::from_bits(random.u32(90 << 23..165 << 23) | random.u32(..2) << 31);
    let mut pairs = Vec::from_iter((0..20_000).map(|_| (number(), number())));
    pairs.extend((-100..100).flat_map(|quotient| (1..100).map(move |by| ((quotient * by) as f32, by as f32))));
    pairs.extend([(3e38, 3e38), (3e38, 1e38), (3e38, 3.0)]);
    let graph = trace(|t| t.input("a", [pairs.len()]) / t.input("b", [pairs.len()]));
    for faulty in ["a / (b * scale)", "short_quotient(a, b * scale)"] {
        let got = run_edited(&graph, &Options::default(), ["a / (b * scale)", faulty], &columns(&pairs));
        got.iter().zip(&pairs).for_each(|(&got, (a, b))| assert_eq!(got, a / b, "{a} / {b}"));
    }
}

#[test]
fn whole_roots_and_powers_are_whole_where_the_device_falls_short() {
    let roots = Vec::from_iter((0..4096).map(|root| root as f32));
    let squares = floats(&[4096], &Vec::from_iter(roots.iter().map(|root| root * root)));
    let graph = trace(|t| t.input("x", [4096]).sqrt());
    assert_eq!(run_edited(&graph, &Options::default(), ["= sqrt(", "= short_sqrt("], &[squares]), roots);

    let mut cases = vec![(169.0, 0.5, 13.0), (169.0, 1.5, 2197.0), (3.0, 15.0, 14_348_907.0), (10.0, -3.0, 0.001)];
    cases.extend((-120..=127).map(|exponent| (2.0, exponent as f32, 2f32.powi(exponent))));
    cases.extend((2..64).map(|root| (root as f32).powi(4)).map(|power| (power, 0.25, power.sqrt().sqrt())));
    cases.extend((2..8).map(|root| (root * root * root) as f32).map(|cube| (cube, 1.0 / 3.0, cube.cbrt().round())));
    let operands = columns(&Vec::from_iter(cases.iter().map(|case| (case.0, case.1))));
    let graph = trace(|t| t.input("a", [cases.len()]).pow(t.input("b", [cases.len()])));
    for faulty in ["= pow(", "= short_pow("] {
        let got = run_edited(&graph, &Options::default(), ["= pow(", faulty], &operands);
        got.iter().zip(&cases).for_each(|(&got, (a, b, expected))| assert_eq!(got, *expected, "{a} ^ {b}"));
    }
}

#[test]
fn halves_are_rounded_to_the_nearest_where_the_device_truncates() {
    let graph = trace(|t| {
        let stored = t.input("x", [4096, 1]).matmul(t.weight("first", [1, 4], Init::Fill(1.0)));
        stored.matmul(t.weight("second", [4, 1], Init::Fill(0.25)))
    });
    let mut random = fastrand::Rng::with_seed(0);
    let values =
        Vec::from_iter((0..4096).map(|_| f32::from_bits(random.u32(100 << 23..142 << 23) | random.u32(..2) << 31)));
    let (x, options) = (floats(&[4096, 1], &values), Options::default().precision(Precision::F16));
    let expected = x.cast(DType::F16).cast(DType::F32);
    let got = run_edited(&graph, &options, ["pack2x16float(finite", "truncating_pack(finite"], &[x]);
    assert_eq!(got, expected.as_floats().unwrap());
}

/// Fast math folds what it can see. So each number that is not finite must come from a value that it cannot know.
#[test]
fn no_compiler_can_see_an_infinity_or_compare_a_number_with_itself() {
    let graph = trace(|t| {
        let x = t.input("x", [4]);
        let tests = [x.equal(f32::INFINITY), x.greater(f32::NEG_INFINITY), x.equal(x)];
        t.concat(&tests.map(|test| test.cast(DType::F32)), 0)
    });
    let program = tenure::compile(&graph, &Options::default(), &Target::portable()).unwrap();
    assert!(program.plan().shaders.iter().any(|wgsl| wgsl.contains("!is_nan(")));
    let x = [floats(&[4], &[f32::INFINITY, f32::NEG_INFINITY, f32::NAN, 1.0])];
    let with = |source| run_edited(&graph, &Options::default(), ["unknown_zero = id.z", source], &x);
    assert_eq!(with("unknown_zero = id.z"), [1.0, 0.0, 0.0, 0.0, 1.0, 0.0, 0.0, 1.0, 1.0, 1.0, 0.0, 1.0]);
    // With another value there, both infinities become NaN, which shows that they depend on it.
    assert_eq!(with("unknown_zero = id.z + 1u")[..8], [0.0; 8]);
}
