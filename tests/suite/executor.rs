//! What an executor accepts, and how it refuses the rest.

use tenure::{Array, DType, Device, Error, Executor, Init, Options, Target, Type};

use crate::common::*;

fn doubler() -> Executor {
    load(&trace(|t| t.input("image", [1, 3, 2, 4]) * 2.0), &Options::default(), device().target())
}

fn counting(shape: &[usize]) -> Array {
    Array::from_ints(shape, (0..).take(shape.iter().product()).collect()).unwrap()
}

#[test]
fn any_float_type_converts() {
    let expected = Array::new([1, 3, 2, 4], (0..24).map(|value| 2.0 * value as f32).collect()).unwrap();
    for dtype in [DType::F16, DType::BF16, DType::F32, DType::F64] {
        assert_eq!(doubler().run(&[("image", counting(&[1, 3, 2, 4]).cast(dtype))]).unwrap()["y"], expected);
    }
}

#[test]
fn a_wrong_input_is_named_with_what_was_expected_and_what_came() {
    let mut executor = doubler();
    for (shape, dtype, found, advice) in [
        (&[1, 2, 4, 3][..], DType::F32, "f32[1x2x4x3]", "channels-last"),
        (&[3, 2, 4], DType::F32, "f32[3x2x4]", "batch axis"),
        (&[2, 3, 2, 4], DType::F64, "f64[2x3x2x4]", "batch is fixed"),
        (&[1, 3, 2, 4], DType::U8, "u8[1x3x2x4]", "convert it to f32"),
    ] {
        let message = executor.run(&[("image", counting(shape).cast(dtype))]).unwrap_err().to_string();
        assert!(
            message.starts_with(&format!("the input `image` must be f32[1x3x2x4], but it is {found}")),
            "{message}"
        );
        assert!(message.contains(advice), "{message}");
    }
    let good = counting(&[1, 3, 2, 4]).cast(DType::F32);
    let mut refusal = |inputs: &[(&str, &Array)]| executor.run(inputs).unwrap_err().to_string();
    assert_eq!(refusal(&[]), "the input `image` (f32[1x3x2x4]) was not given");
    assert_eq!(refusal(&[("img", &good)]), "the model has no input named `img`; it has `image`");
    assert_eq!(refusal(&[("image", &good), ("image", &good)]), "the input `image` was given twice");
    assert!(executor.run(&[("image", &good)]).is_ok());
}

#[test]
fn an_index_is_never_wrapped_or_clamped() {
    let graph = trace(|t| {
        let table = t.constant(floats(&[3], &[10.0, 20.0, 30.0]));
        t.layer("embed", || table.gather(0, t.typed_input("ids", Type::new(DType::I64, [2]))))
    });
    let mut executor = load(&graph, &Options::default(), device().target());
    let mut look_up = |ids: [i64; 2]| executor.run(&[("ids", Array::from_ints([2], ids.into()).unwrap())]);
    assert_eq!(look_up([-1, 1]).unwrap()["y"], floats(&[2], &[30.0, 20.0]));
    assert_eq!(look_up([0, 3]).unwrap_err().to_string(), "embed: an index is outside an axis of size 3");
    assert!(look_up([0, 1 << 32]).unwrap_err().to_string().contains("4294967296 does not fit"));
}

#[test]
fn empty_constant_and_passed_through_outputs() {
    let tracer = tenure::Tracer::new();
    let x = tracer.input("x", [2, 3]);
    tracer.output("same", x);
    tracer.output("empty", tracer.input("nothing", [0, 3]).exp());
    tracer.output("known", tracer.weight("w", [5], Init::Uniform(1.0)) * 2.0);
    assert_agrees(&tracer.finish().unwrap());
}

#[test]
fn a_plan_for_other_subgroups_is_refused() {
    let target = Target { subgroup_size: Some(2), ..Target::portable() };
    let program = tenure::compile(&trace(|t| t.input("x", [4]).exp()), &Options::default(), &target).unwrap();
    assert!(matches!(Executor::load(&program, &WEIGHTS, device()), Err(Error::MissingFeature { .. })));
}

#[test]
fn a_lost_device_is_an_error() {
    let (device, graph) = (Device::best().unwrap(), trace(|t| t.input("x", [4]).exp()));
    let program = tenure::compile(&graph, &Options::default(), device.target()).unwrap();
    let mut executor = Executor::load(&program, &WEIGHTS, &device).unwrap();
    device.wgpu().destroy();
    let result = executor.run(&[("x", floats(&[4], &[0.0; 4]))]);
    assert!(matches!(result, Err(Error::DeviceLost(_))), "{result:?}");
}

#[test]
fn executors_run_side_by_side_on_other_threads() {
    let workers = [1.0, 2.0, 3.0].map(|value| {
        let (mut executor, input) = (doubler(), floats(&[1, 3, 2, 4], &[value; 24]));
        let is_right =
            move |_| run(&mut executor, std::slice::from_ref(&input))[0].as_floats() == Some(&[2.0 * value; 24]);
        std::thread::spawn(move || (0..30).all(is_right))
    });
    assert!(workers.into_iter().all(|worker| worker.join().unwrap()));
}
