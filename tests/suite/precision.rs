//! Storage in half precision.

use std::collections::HashMap;

use tenure::interp::Interpreter;
use tenure::layers::{Conv2d, Linear, Through};
use tenure::plan::Space;
use tenure::trace::Pool;
use tenure::{Artifact, Backward, Builtin, Bytes, Executor, Graph, Init, Options, Precision, Target};

use crate::common::*;

fn halves() -> Options {
    Options::default().precision(Precision::F16)
}

fn network() -> Graph {
    trace(|t| {
        let x = t.input("x", [3, 3, 18, 14]).through("stem", Conv2d::new(32, 3).padding(1)).relu();
        let x = (x.through("depthwise", Conv2d::new(32, 3).padding(1).groups(32)) + x).relu();
        let x = t.concat(&[x.through("odd", Conv2d::new(7, 1)), x], 1).through("wide", Conv2d::new(64, 3)).silu();
        x.max_pool(&Pool::new([2, 2])).flatten(1).through("fc", Linear::new(12))
    })
}

#[test]
fn results_and_gradients_are_near_those_of_f32_with_any_budget() {
    let with_gradients = network().backward(&Backward::default()).unwrap();
    let jobs = [(network(), halves()), (network(), halves().budget(Bytes::kib(150))), (with_gradients, halves())];
    for (graph, options) in &jobs {
        let inputs = random_inputs(graph, 0);
        let expected = Interpreter::new(graph, &WEIGHTS).run(&inputs).unwrap();
        for target in targets() {
            let mut executor = load(graph, options, &target);
            assert!(executor.plan().arena_tensors().any(|tensor| tensor.is_half));
            assert_eq!(executor.plan().streamed_bytes().0 > 0, options.budget.is_some());
            let got = run(&mut executor, &inputs);
            assert_close(&got[0], &expected[0], 2e-3);
            // A rounding may give a window another maximum, or a ReLU another side.
            got.iter().zip(&expected).for_each(|(got, expected)| assert_close(got, expected, 0.1));
        }
    }
}

#[test]
fn resnet50_takes_half_the_weights_and_arena() {
    let graph = Builtin::named("resnet50").unwrap().graph([1, 3, 224, 224], 1000).unwrap();
    let [full, half] =
        [Options::default(), halves()].map(|it| tenure::compile(&graph, &it, &Target::portable()).unwrap());
    for space in [Space::Weights, Space::Arena] {
        let share = half.plan().bytes_in(space).0 as f64 / full.plan().bytes_in(space).0 as f64;
        assert!(share < 0.505, "{space:?}: {share}");
    }
}

#[test]
fn an_artifact_keeps_its_halves() {
    let (graph, mut bytes) = (network(), Vec::new());
    let program = tenure::compile(&graph, &halves(), &Target::portable()).unwrap();
    Artifact::write(&mut bytes, &program, &WEIGHTS, &[]).unwrap();
    let mut stored = Executor::new(&Artifact::from_bytes(bytes).unwrap(), device()).unwrap();
    let inputs = random_inputs(&graph, 0);
    assert_eq!(run(&mut stored, &inputs), run(&mut load(&graph, &halves(), &Target::portable()), &inputs));
}

#[test]
fn a_weight_beyond_the_range_is_refused_and_an_activation_becomes_infinite() {
    let graph = trace(|t| {
        let x = t.input("x", [4, 1]).matmul(t.weight("first", [1, 4], Init::Fill(1.0)));
        x.matmul(t.weight("second", [4, 1], Init::Fill(0.25)))
    });
    let program = tenure::compile(&graph, &halves(), device().target()).unwrap();
    let got =
        run(&mut Executor::load(&program, &WEIGHTS, device()).unwrap(), &[floats(&[4, 1], &[65504.0, 7e4, -1e9, 0.5])]);
    assert_eq!(got[0].as_floats().unwrap(), [65504.0, f32::INFINITY, f32::NEG_INFINITY, 0.5]);
    let weights = HashMap::from([("first".to_owned(), floats(&[1, 4], &[1.0, 7e4, 1.0, 1.0]))]);
    let error = Executor::load(&program, &weights, device()).err().unwrap().to_string();
    assert!(error.contains("`first`: the value 70000 does not fit f16; use --precision f32"), "{error}");
}
