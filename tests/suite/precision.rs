//! Storage in half precision.

use std::collections::HashMap;

use tenure::interp::Interpreter;
use tenure::layers::{Conv2d, Linear, Through};
use tenure::plan::Space;
use tenure::trace::Pool;
use tenure::{Artifact, Backward, Builtin, Bytes, Executor, Graph, Init, Optimizer, Options, Precision, Target};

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
            assert!(executor.plan().arena_tensors().any(|tensor| tensor.encoding == tenure::Encoding::F16));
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

fn widened_and_narrowed() -> Graph {
    trace(|t| {
        let x = t.input("x", [4, 1]);
        let x = t.layer("calm", || x.matmul(t.weight("weight", [1, 4], Init::Fill(1.0 / 64.0))));
        let x = t.layer("loud", || x.matmul(t.weight("weight", [4, 4], Init::Fill(16.0))));
        t.layer("last", || x.matmul(t.weight("weight", [4, 1], Init::Fill(0.25))))
    })
}

#[test]
fn a_weight_or_an_activation_beyond_the_range_is_refused_by_name() {
    for target in targets() {
        let program = tenure::compile(&widened_and_narrowed(), &halves(), &target).unwrap();
        let mut executor = Executor::load(&program, &WEIGHTS, device()).unwrap();
        for (beyond, layer) in [(7e4, "loud"), (-7e4, "loud"), (1e9, "calm")] {
            let error = executor.run(&[("x", floats(&[4, 1], &[1.0, beyond, 1.0, 1.0]))]).unwrap_err().to_string();
            assert!(error.starts_with(&format!("`{layer}` gives a value above 65,504")), "{error}");
        }
        // An infinity that was one before is no overflow, and a failed run leaves no flag behind.
        let x = floats(&[4, 1], &[65504.0, f32::INFINITY, f32::NEG_INFINITY, 0.5]);
        assert_eq!(run(&mut executor, std::slice::from_ref(&x)), [x]);

        let weights = HashMap::from([("calm.weight".to_owned(), floats(&[1, 4], &[1.0, 7e4, 1.0, 1.0]))]);
        let error = Executor::load(&program, &weights, device()).err().unwrap().to_string();
        assert!(error.contains("`calm.weight`: the value 70000 does not fit f16\n  try precision f32"), "{error}");
    }
}

#[test]
fn a_step_that_overflows_changes_no_weight() {
    let sgd = Optimizer::Sgd { momentum: 0.0, weight_decay: 0.0 };
    let graph = widened_and_narrowed().backward(&Backward::default().optimizer(sgd)).unwrap();
    let mut executor = load(&graph, &halves(), device().target());
    let before = executor.read_state("last.weight").unwrap();
    let error = executor.run(&[("x", floats(&[4, 1], &[7e4; 4])), ("learning_rate", floats(&[], &[0.1]))]).unwrap_err();
    assert!(error.to_string().starts_with("`loud`"), "{error}");
    assert_eq!(executor.read_state("last.weight").unwrap(), before);
}

#[test]
fn a_sum_of_a_few_long_parts_is_no_overflow() {
    for rows in [1000, 5000] {
        let graph = trace(|t| {
            let large = t.input("x", [rows, 16]).through("fc", Linear::new(32)) + 100.0;
            large / large.sum(&[0], true)
        });
        let inputs = random_inputs(&graph, 0);
        let expected = Interpreter::new(&graph, &WEIGHTS).run(&inputs).unwrap();
        for target in targets() {
            assert_close(&run(&mut load(&graph, &halves(), &target), &inputs)[0], &expected[0], 2e-3);
        }
    }
}

#[test]
fn a_mask_of_the_lowest_float_is_no_overflow() {
    let graph = trace(|t| {
        let x = t.input("x", [8, 8]).through("in", Linear::new(8));
        let mask = t.input("mask", [8, 8]) * t.input("on", [1, 8]);
        (0..2).fold(x, |x, _| (x.matmul(x.transpose(0, 1)) + mask).softmax(-1).matmul(x))
    });
    let mut inputs = random_inputs(&graph, 0);
    inputs[1] = floats(&[8, 8], &Vec::from_iter((0..64).map(|at| if at % 8 > 4 || at < 8 { f32::MIN } else { 0.0 })));
    inputs[2] = floats(&[1, 8], &[1.0; 8]);
    let expected = Interpreter::new(&graph, &WEIGHTS).run(&inputs).unwrap();
    for target in targets() {
        assert_close(&run(&mut load(&graph, &halves(), &target), &inputs)[0], &expected[0], 2e-3);
    }
}
