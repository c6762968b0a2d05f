//! What an executor accepts, and how it refuses the rest.

use tenure::{Array, DType, Device, Error, Executor, Init, Options, Target, Type, wgpu};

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
    let target = Target::portable().with(|it| it.subgroup_size = Some(2));
    let program = tenure::compile(&trace(|t| t.input("x", [4]).exp()), &Options::default(), &target).unwrap();
    let error = Executor::load(&program, &WEIGHTS, device()).err().unwrap();
    assert!(matches!(error, Error::MissingFeature { .. }));
    assert!(
        error
            .to_string()
            .ends_with("lacks subgroups of exactly 2\n  try compiling for this device, or target portable")
    );
}

#[test]
fn a_plan_with_wide_loads_is_refused_by_a_device_without_them() {
    let target = Target::portable().with(|it| it.has_wide_loads = true);
    let program = tenure::compile(&trace(|t| t.input("x", [4]).exp()), &Options::default(), &target).unwrap();
    assert!(program.plan().shaders[0].contains("u64"));
    let error = Executor::load(&program, &WEIGHTS, &device_with(wgpu::Limits::default())).err().unwrap();
    assert!(error.to_string().contains("lacks a software driver's 64-bit loads\n  try compiling"), "{error}");
}

fn device_with(required_limits: wgpu::Limits) -> Device {
    let instance = wgpu::Instance::new(wgpu::InstanceDescriptor::new_without_display_handle_from_env());
    let adapter = pollster::block_on(instance.request_adapter(&Default::default())).unwrap();
    let descriptor = wgpu::DeviceDescriptor { required_limits, ..Default::default() };
    let (device, queue) = pollster::block_on(adapter.request_device(&descriptor)).unwrap();
    Device::from_wgpu(device, queue)
}

#[test]
fn a_device_below_the_default_limits_is_served_or_says_what_it_lacks() {
    let graph = trace(|t| (0..7).map(|n| t.input(&format!("x{n}"), [4])).reduce(|a, b| a + b).unwrap());
    let compiled = |device: &Device| tenure::compile(&graph, &Options::default(), device.target());

    let device =
        device_with(wgpu::Limits { max_buffers_and_acceleration_structures_per_shader_stage: 5, ..Default::default() });
    let mut executor = Executor::load(&compiled(&device).unwrap(), &WEIGHTS, &device).unwrap();
    assert_eq!(run(&mut executor, &vec![floats(&[4], &[1.0; 4]); 7]), [floats(&[4], &[7.0; 4])]);
    let error = executor.profile(&Vec::from_iter((0..7).map(|n| (format!("x{n}"), floats(&[4], &[1.0; 4])))));
    assert!(matches!(error, Err(Error::MissingFeature { lacking, .. }) if lacking == "timestamp queries"));

    let device = device_with(wgpu::Limits::downlevel_defaults());
    let error = Executor::load(&compiled(&device).unwrap(), &WEIGHTS, &device).err().unwrap();
    assert!(error.to_string().contains("lacks workgroups of 256 invocations and 16 KiB"), "{error}");

    let error = compiled(&device_with(wgpu::Limits::downlevel_webgl2_defaults())).err().unwrap();
    assert!(error.to_string().contains("its limits allow no kernel"), "{error}");
}

#[test]
fn every_call_on_a_lost_device_is_an_error() {
    let device = Device::best().unwrap();
    let graph = trace(|t| {
        let (x, total) = (t.input("x", [4]), t.state("total", [4], Init::Fill(0.0)));
        t.commit(total, total + x);
        x.exp()
    });
    let program = tenure::compile(&graph, &Options::default(), device.target()).unwrap();
    let (mut executor, inputs) =
        (Executor::load(&program, &WEIGHTS, &device).unwrap(), [("x", floats(&[4], &[0.0; 4]))]);
    executor.run(&inputs).unwrap();
    device.wgpu().destroy();
    for error in [
        executor.run(&inputs).err(),
        executor.run(&inputs).err(),
        executor.read_state("total").err(),
        Executor::load(&program, &WEIGHTS, &device).err(),
    ] {
        assert!(matches!(error, Some(Error::DeviceLost(_))), "{error:?}");
    }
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
