//! Products in half precision on a GPU's matrix units. A device without any runs the same jobs on the other kernels.

use naga::valid::{Capabilities, ValidationFlags, Validator};
use tenure::interp::Interpreter;
use tenure::layers::{BatchNorm, Conv2d, Linear, Through};
use tenure::{
    Array, Backward, DeviceClass, Executor, Graph, Loss, Matrices, Mode, Optimizer, Options, Plan, Precision, Target,
    Tile, Tracer,
};

use crate::common::*;

fn halves() -> Options {
    Options::default().precision(Precision::F16)
}

fn uses(plan: &Plan) -> usize {
    dispatches_with(plan, "coopMultiplyAdd")
}

/// With this tile for all products, which are too small to get one for the units by themselves.
fn with_tile(target: &Target, graph: &Graph, [threads_down, threads_across]: [usize; 2]) -> Target {
    let target = target.with(|it| it.class = DeviceClass::Gpu);
    let tile = Tile::Workgroup { threads_down, threads_across, rows: 8, quads: 2 };
    let tiles = plan_for(graph, &target).dispatches().iter().filter_map(|it| Some((it.0.product?, tile))).collect();
    target.with(|it| it.tuning.tiles = tiles)
}

#[track_caller]
fn assert_near(graph: &Graph, tile: [usize; 2], inputs: &[Array], least_uses: usize) {
    let mut executor = load(graph, &halves(), &with_tile(device().target(), graph, tile));
    assert_eq!(uses(executor.plan()) >= least_uses, device().target().matrices.is_some());
    let expected = Interpreter::new(graph, &WEIGHTS).run(inputs).unwrap();
    run(&mut executor, inputs).iter().zip(&expected).for_each(|(got, expected)| assert_close(got, expected, 3e-3));
}

fn network() -> Graph {
    trace(|t| {
        let x = t.input("x", [1, 3, 11, 10]).through("stem", Conv2d::new(12, 1)).tanh();
        x.through("a", Conv2d::new(76, 3).padding(1)).tanh().through("b", Conv2d::new(20, 1))
    })
}

#[test]
fn halves_are_multiplied_as_they_are() {
    for tile in [[8, 8], [16, 16]] {
        assert_near(&network(), tile, &random_inputs(&network(), 0), 2);
    }
}

#[test]
fn gradients_far_outside_the_range_of_halves_keep_their_digits() {
    let graph = trace(|t| t.input("x", [100, 12]).through("fc", Linear::new(72)) * t.input("slope", [100, 72]));
    let graph = graph.backward(&Backward::default().wrt(["x", "fc"])).unwrap();
    // The last rows and columns are the largest, so each sum's scale changes on the way.
    for size in [1e-20, 1e20] {
        let mut inputs = random_inputs(&graph, 0);
        let growing = |(at, value): (usize, &f32)| value * size * 1.2f32.powi((at / 72 + at % 72) as i32);
        inputs[1] = floats(&[100, 72], &Vec::from_iter(inputs[1].as_floats().unwrap().iter().enumerate().map(growing)));
        assert_near(&graph, [8, 16], &inputs, 2);
    }
}

#[test]
fn a_training_step_keeps_its_weights_in_f32() {
    let sgd = Optimizer::Sgd { momentum: 0.0, weight_decay: 0.0 };
    let graph = network().backward(&Backward::default().loss(Loss::Mse).optimizer(sgd)).unwrap();
    let inputs = [&random_inputs(&graph, 0)[..2], &[floats(&[], &[1e-2])]].concat();
    let change = |options: Options| {
        let mut executor = load(&graph, &options, &with_tile(device().target(), &graph, [8, 8]));
        let before = executor.read_state("a.weight").unwrap();
        run(&mut executor, &inputs);
        let after = executor.read_state("a.weight").unwrap();
        let steps = after.as_floats().unwrap().iter().zip(before.as_floats().unwrap()).map(|(a, b)| a - b);
        (floats(after.shape(), &Vec::from_iter(steps)), uses(executor.plan()))
    };
    let [(got, in_halves), (expected, in_full)] = [halves(), Options::default()].map(change);
    assert_eq!((in_halves >= 4, in_full), (device().target().matrices.is_some(), 0));
    assert_close(&got, &expected, 5e-3);
}

#[test]
fn the_units_of_every_vendor_get_valid_shaders_which_other_devices_refuse() {
    let tracer = Tracer::with_mode(Mode::TRAINING);
    let x =
        tracer.input("x", [32, 64, 56, 56]).through("a", Conv2d::new(128, 1)).through("norm", BatchNorm::new()).relu();
    tracer.output("y", x.through("b", Conv2d::new(64, 3)).through("last", BatchNorm::new()));
    let graph = tracer.finish().unwrap().backward(&Backward::default()).unwrap();
    for (size, largest_subgroup) in [(16, 32), (16, 64), (8, 64), (16, 16)] {
        let target = Target::portable().with(|it| it.matrices = Some(Matrices { size, largest_subgroup }));
        let program = tenure::compile(&graph, &halves(), &target).unwrap();
        assert!(uses(program.plan()) >= 4 && plan_for(&graph, &target).needs().matrices.is_none());
        for wgsl in &program.plan().shaders {
            let module = naga::front::wgsl::parse_str(wgsl).unwrap();
            let info = Validator::new(ValidationFlags::all(), Capabilities::all()).validate(&module).unwrap();
            let options = naga::back::spv::Options { lang_version: (1, 6), ..Default::default() };
            assert!(!naga::back::spv::write_vec(&module, &info, &options, None).unwrap().is_empty());
        }
        if device().target().matrices != target.matrices {
            let refusal = Executor::load(&program, &WEIGHTS, device()).err().unwrap().to_string();
            assert!(refusal.contains(&format!("{size}x{size} matrices")), "{refusal}");
        }
    }
}
