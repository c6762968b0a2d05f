//! Training steps as plans: their state, their memory, and their sharing with evaluation.

use std::collections::HashMap;

use tenure::interp::Interpreter;
use tenure::layers::{BatchNorm, Conv2d, Linear, Through};
use tenure::plan::{Role, Space};
use tenure::{Array, Backward, Builtin, Bytes, Executor, Graph, Loss, Mode, Optimizer, Options, Plan, Target, Tracer};

use crate::common::*;

const ADAM: Optimizer = Optimizer::Adam { weight_decay: 0.0 };

fn network(mode: Mode, batch: usize) -> Graph {
    let tracer = Tracer::with_mode(mode);
    let x = tracer.input("x", [batch, 3, 5, 5]).through("conv", Conv2d::new(4, 3).stride(2).without_bias());
    let x = x.through("norm", BatchNorm::new()).tanh().flatten(1).dropout(0.25);
    tracer.output("y", x.through("fc", Linear::new(4)));
    tracer.finish().unwrap()
}

fn step(batch: usize, optimizer: Optimizer) -> Graph {
    network(Mode::TRAINING, batch).backward(&Backward::default().loss(Loss::CrossEntropy).optimizer(optimizer)).unwrap()
}

fn step_inputs(batch: usize, seed: u64) -> Vec<Array> {
    let labels = Array::from_ints([batch], (seed as i64..).take(batch).map(|label| label % 4).collect()).unwrap();
    vec![random_inputs(&network(Mode::EVALUATION, batch), seed).remove(0), labels, floats(&[], &[0.05])]
}

fn named(inputs: Vec<Array>) -> Vec<(&'static str, Array)> {
    ["x", "target", "learning_rate"].into_iter().zip(inputs).collect()
}

fn state_of(executor: &mut Executor) -> HashMap<String, Array> {
    let names = Vec::from_iter(executor.slots().iter().map(|slot| slot.name.clone()));
    names.into_iter().map(|name| (name.clone(), executor.read_state(&name).unwrap())).collect()
}

fn plan_of(graph: &Graph) -> Plan {
    tenure::compile(graph, &Options::default(), &Target::portable()).unwrap().plan().clone()
}

#[test]
fn steps_in_place_agree_with_the_interpreter() {
    let optimizers = [
        Optimizer::Sgd { momentum: 0.9, weight_decay: 0.1 },
        Optimizer::Adam { weight_decay: 0.1 },
        Optimizer::AdamW { weight_decay: 0.1 },
    ];
    for (optimizer, target) in optimizers.into_iter().zip(targets()) {
        let runs = [0, 1, 2, 3].map(|seed| step_inputs(6, seed));
        assert_agrees_on(&step(6, optimizer), &Options::default(), &target, &runs);
    }
}

#[test]
fn evaluation_and_a_short_batch_share_the_trained_weights_and_the_arena() {
    let graphs = [step(6, ADAM), step(2, ADAM), network(Mode::EVALUATION, 3)];
    let program = tenure::compile_all(&graphs, &Options::default(), device().target()).unwrap();
    let alone = tenure::compile(&graphs[0], &Options::default(), device().target()).unwrap();
    assert_eq!(program.plan().total_bytes(), alone.plan().total_bytes());

    let mut executor = Executor::load(&program, &WEIGHTS, device()).unwrap();
    executor.run(&named(step_inputs(6, 0))).unwrap();
    let (state, inputs) = (state_of(&mut executor), step_inputs(2, 1));
    let expected = Interpreter::new(&graphs[1], &state).run(&inputs).unwrap();
    assert_close(&executor.run(&named(inputs)).unwrap()["loss"], &expected[1], 1e-5);

    let (state, x) = (state_of(&mut executor), random_inputs(&graphs[2], 2));
    let expected = Interpreter::new(&graphs[2], &state).run(&x).unwrap();
    assert_close(&executor.run(&named(x)).unwrap()["y"], &expected[0], 1e-5);
    assert!(state == state_of(&mut executor));
}

#[test]
fn plans_share_frozen_weights() {
    let graphs = [2, 3].map(|batch| network(Mode::EVALUATION, batch));
    let weights = |graphs: &[Graph]| {
        tenure::compile_all(
            graphs,
            &Options::default(),
            &Target::portable().with(|it| it.class = tenure::DeviceClass::Software),
        )
        .unwrap()
        .plan()
        .bytes_in(Space::Weights)
    };
    assert_eq!(weights(&graphs), weights(&graphs[..1]));
}

#[test]
fn a_step_that_fails_changes_no_state() {
    let mut executor = load(&step(2, ADAM), &Options::default(), device().target());
    executor.run(&named(step_inputs(2, 0))).unwrap();
    let before = state_of(&mut executor);
    for (position, bad, complaint) in [
        (1, Array::from_ints([2], vec![0, 4]).unwrap(), "loss: a label is not one of the classes from 0 to 3"),
        (1, Array::from_ints([2], vec![-1, 0]).unwrap(), "loss: a label is not one of the classes from 0 to 3"),
        (0, floats(&[2, 3, 5, 5], &[f32::NAN; 150]), "the loss is NaN or infinite"),
    ] {
        let mut inputs = step_inputs(2, 1);
        inputs[position] = bad;
        assert_eq!(executor.run(&named(inputs)).unwrap_err().to_string(), complaint);
        assert!(before == state_of(&mut executor));
    }
}

#[test]
fn dropout_keeps_its_share_and_draws_anew() {
    let tracer = Tracer::with_mode(Mode::TRAINING);
    let x = tracer.input("x", [100, 100]);
    tracer.output("first", x.dropout(0.2));
    tracer.output("second", x.dropout(0.2));
    let mut executor = load(&tracer.finish().unwrap(), &Options::default(), device().target());
    let masks = [(); 2].map(|()| run(&mut executor, &[floats(&[100, 100], &[0.8; 10_000])])).concat();
    let masks = Vec::from_iter(masks.iter().map(|mask| mask.as_floats().unwrap()));
    for (number, mask) in masks.iter().enumerate() {
        assert!((mask.iter().sum::<f32>() - 8000.0).abs() < 160.0);
        for other in &masks[..number] {
            assert!((mask.iter().zip(*other).map(|(a, b)| a * b).sum::<f32>() - 6400.0).abs() < 200.0);
        }
    }
}

fn resnet(name: &str, mode: Mode, shape: [usize; 4], classes: usize) -> Graph {
    Builtin::named(name).unwrap().graph_in(mode, shape, classes).unwrap()
}

#[test]
fn a_frozen_backbone_costs_no_gradient_memory() {
    let graph = resnet("resnet18", Mode::EVALUATION, [8, 3, 224, 224], 10);
    let (inference, head) =
        (plan_of(&graph), plan_of(&graph.backward(&Backward::default().loss(Loss::CrossEntropy).wrt(["fc"])).unwrap()));
    assert_eq!(inference.bytes_of(Role::Gradient) + inference.bytes_of(Role::Saved), Bytes(0));
    assert!(head.bytes_of(Role::Gradient) + head.bytes_of(Role::Saved) < Bytes::kib(64));
    assert!(head.bytes_in(Space::Arena) < inference.bytes_in(Space::Arena) + Bytes::kib(1));
}

#[test]
fn training_plans_stay_within_their_limits() {
    let total = |name, shape, classes, optimizer| {
        let request = Backward::default().loss(Loss::CrossEntropy).optimizer(optimizer);
        plan_of(&resnet(name, Mode::TRAINING, shape, classes).backward(&request).unwrap()).total_bytes()
    };
    assert!(total("resnet18", [32, 3, 32, 32], 10, ADAM) <= Bytes::mib(155));
    assert!(
        total("resnet50", [32, 3, 224, 224], 1000, Optimizer::Sgd { momentum: 0.9, weight_decay: 0.0 })
            < Bytes::mib(2842)
    );
}

#[test]
fn each_gradient_is_freed_before_the_next_is_made() {
    let graph = trace(|t| (0..8).fold(t.input("x", [2, 512]), |x, layer| x.through(layer, Linear::new(512)).tanh()));
    let plan = plan_of(&graph.backward(&Backward::default().optimizer(Optimizer::Adam { weight_decay: 0.1 })).unwrap());
    assert!(plan.bytes_in(Space::Arena) < Bytes::kib(1100), "{}", plan.bytes_in(Space::Arena));
}
