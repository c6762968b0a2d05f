//! Kernels that write several tensors: products that sum their own columns, and hosts of elementwise kernels.

use tenure::interp::Interpreter;
use tenure::layers::{BatchNorm, Conv2d, Linear, Through};
use tenure::{Array, Backward, Bytes, Graph, Loss, Mode, Optimizer, Options, Size, Target, Tensor, Tracer};

use crate::common::*;

fn in_training(body: impl for<'t> FnOnce(&'t Tracer) -> Tensor<'t>) -> Graph {
    let tracer = Tracer::with_mode(Mode::TRAINING);
    tracer.output("y", body(&tracer));
    tracer.finish().unwrap()
}

/// Its rows fill no whole number of tiles.
fn residual_network() -> Graph {
    residual_network_for(|_| 5.into())
}

fn residual_network_for(batch: fn(&Tracer) -> Size) -> Graph {
    in_training(|t| {
        let unit = |x: Tensor<'_>, name: &str, kernel| {
            let x = t.tensor(x.id).through(name, Conv2d::new(12, kernel).half_padding().without_bias());
            x.through(format!("{name}_norm"), BatchNorm::new())
        };
        let x = unit(t.input("x", vec![batch(t), 3.into(), 21.into(), 23.into()]), "stem", 3).tanh();
        let x = (unit(unit(x, "a", 1).tanh(), "b", 3) + x).tanh();
        x.through("head", Conv2d::new(4, 1))
    })
}

fn step(optimizer: Optimizer) -> Graph {
    residual_network().backward(&Backward::default().loss(Loss::Mse).optimizer(optimizer)).unwrap()
}

fn steps_of(graph: &Graph) -> Vec<Vec<Array>> {
    let with_rate = |seed| [&random_inputs(graph, seed)[..2], &[floats(&[], &[0.01])]].concat();
    (0..3).map(with_rate).collect()
}

#[test]
fn products_take_the_statistics_of_a_batch_norm_in_both_directions() {
    let graph = residual_network().backward(&Backward::default().loss(Loss::Mse)).unwrap();
    let plan = plan_for(&graph, &Target::portable());
    assert_eq!(dispatches_with(&plan, "fn early_term"), 3);
    assert!(dispatches_with(&plan, "let terms = finish") >= 6);
    assert_agrees_when_portable(&graph);
}

#[test]
fn they_do_so_for_a_batch_that_varies() {
    let graph = residual_network_for(|t| t.dim("batch", 1..=5)).backward(&Backward::default().loss(Loss::Mse)).unwrap();
    let plan = plan_for(&graph, &Target::portable());
    assert!(dispatches_with(&plan, "fn early_term") == 3 && dispatches_with(&plan, "let terms = finish") >= 6);
    let runs = [5, 1, 3].map(|batch| random_inputs(&graph.at_sizes(&[batch]).unwrap(), 0));
    assert_agrees_on(&graph, &Options::default(), &Target::portable(), &runs);
}

#[test]
fn a_variance_keeps_its_digits_beside_a_large_mean() {
    let graph = in_training(|t| {
        let x = t.input("x", [9, 4, 13, 11]).through("conv", Conv2d::new(8, 1)) + 300.0;
        let centred = x - x.mean(&[0, 2, 3], true);
        (centred * centred).mean(&[0, 2, 3], false)
    });
    assert_eq!(dispatches_with(&plan_for(&graph, &Target::portable()), "fn early_term"), 1);
    assert_agrees_when_portable(&graph);
}

#[test]
fn a_product_sums_the_gradient_of_a_bias() {
    let graph = trace(|t| t.input("x", [3, 50, 8]).through("a", Linear::new(12)).tanh().through("b", Linear::new(4)));
    let graph = graph.backward(&Backward::default().loss(Loss::Mse)).unwrap();
    assert!(dispatches_with(&plan_for(&graph, &Target::portable()), "let terms = finish") > 0);
    assert_agrees_when_portable(&graph);
}

#[test]
fn sums_that_only_look_like_those_of_a_tile() {
    let of_product = |terms: for<'t> fn(Tensor<'t>) -> Tensor<'t>| {
        trace(|t| {
            let y = t.input("x", [90, 8]).through("fc", Linear::new(8));
            t.output("product", y);
            terms(y).reshape([3, 32, 8]).sum(&[1], true)
        })
    };
    assert_agrees_when_portable(&of_product(|y| y.pad(&[(0, 6), (0, 0)], 1.0)));
    assert_agrees_when_portable(&of_product(|y| y.slice(0, 89, 90, -1).pad_axis(0, 0, 6)));
    assert_agrees_when_portable(&of_product(|y| y.pad_axis(0, 6, 0)));
}

/// The value that each slot has after these steps, by the interpreter.
fn state_after(graph: &Graph, steps: &[Vec<Array>]) -> Vec<(String, Array)> {
    let tracer = Tracer::resume(graph.clone());
    for commit in &graph.commits {
        tracer.output(&graph.parameter_at(commit.slot).unwrap().name, tracer.tensor(commit.value));
    }
    let telling = tracer.finish().unwrap();
    let mut interpreter = Interpreter::new(&telling, &WEIGHTS);
    let outputs = Vec::from_iter(steps.iter().map(|inputs| interpreter.run(inputs).unwrap())).pop().unwrap();
    telling.outputs().iter().map(|output| output.name.clone()).zip(outputs).skip(graph.outputs().len()).collect()
}

#[test]
fn updates_share_dispatches_and_leave_the_interpreters_state() {
    for optimizer in [Optimizer::Sgd { momentum: 0.9, weight_decay: 0.1 }, Optimizer::AdamW { weight_decay: 0.1 }] {
        let graph = step(optimizer);
        let expected = state_after(&graph, &steps_of(&graph));
        for target in [targets()[0].clone(), Target::portable(), Target::portable().with(|it| it.max_bindings = 5)] {
            let mut executor = load(&graph, &Options::default(), &target);
            assert!(executor.plan().dispatches().iter().any(|it| it.0.others.iter().any(|it| it.overwrites.is_some())));
            steps_of(&graph).iter().for_each(|inputs| _ = run(&mut executor, inputs));
            for (name, value) in &expected {
                assert_eq!(difference(&executor.read_state(name).unwrap(), value, 1e-3), None, "{name}");
            }
        }
    }
}

#[test]
fn a_product_that_is_computed_again_leaves_its_statistics_alone() {
    let graph = step(Optimizer::Sgd { momentum: 0.9, weight_decay: 0.0 });
    let plain = plan_for(&graph, &Target::portable());
    let within = |percent: u64| {
        Options::default().budget(Bytes((plain.total_bytes() - plain.staging_bytes()).0 * percent / 100))
    };
    let plan_at = |percent| tenure::compile(&graph, &within(percent), &Target::portable()).unwrap().plan().clone();
    let mut plans = (1..100).rev().step_by(2).map(|percent| (percent, plan_at(percent)));
    let (percent, plan) = plans.find(|(_, plan)| plan.recomputed_flops > 0).unwrap();
    assert_eq!(dispatches_with(&plan, "fn early_term"), 3);
    assert_agrees_on(&graph, &within(percent), &Target::portable(), &steps_of(&graph));
}

#[test]
fn results_are_the_same_bits_from_run_to_run() {
    let graph = residual_network().backward(&Backward::default()).unwrap();
    let (mut executor, inputs) = (load(&graph, &Options::default(), &Target::portable()), random_inputs(&graph, 0));
    assert_eq!(run(&mut executor, &inputs), run(&mut executor, &inputs));
}
