//! Plans for a range of sizes.

use tenure::interp::Interpreter;
use tenure::ir::Init;
use tenure::layers::{Conv2d, Linear, Through};
use tenure::plan::{Measure, Step};
use tenure::{
    Array, Backward, Bytes, Condition, DType, Dim, Executor, Graph, InputSpec, Loss, Optimizer, Options, Precision,
    Shapes, Size, Tensor, TraceError, Tracer,
};

use crate::common::*;

fn inputs_at(graph: &Graph, dims: &[usize]) -> Vec<Array> {
    random_inputs(&graph.at_sizes(dims).unwrap(), 3)
}

/// One executor runs these values of the dimensions in turn, as the interpreter does.
fn assert_agrees_at(graph: &Graph, options: &Options, points: &[&[usize]]) {
    let runs = Vec::from_iter(points.iter().map(|dims| inputs_at(graph, dims)));
    targets().iter().for_each(|target| assert_agrees_on(graph, options, target, &runs));
}

fn tokens(tracer: &Tracer, batch: usize, seq: usize, width: usize) -> Tensor<'_> {
    tracer.input("x", vec![tracer.dim("batch", 1..=batch), tracer.dim("seq", 1..=seq), width.into()])
}

fn attention(x: Tensor<'_>) -> Tensor<'_> {
    let scores = x.through("query", Linear::new(x.dim(-1))).matmul(x.transpose(1, 2));
    scores.softmax(-1).matmul(x).standardize(&[-1], 1e-3)
}

fn refusal(executor: &mut Executor, inputs: &[(&str, &[usize])]) -> String {
    let zeros = |shape: &[usize]| Array::new(shape, vec![0.0; shape.iter().product()]).unwrap();
    executor.run(&Vec::from_iter(inputs.iter().map(|&(name, shape)| (name, zeros(shape))))).unwrap_err().to_string()
}

/// Of all dispatches, at these values of the dimensions.
fn workgroups(executor: &Executor, dims: &[usize]) -> u32 {
    executor.plan().dispatches().iter().map(|(dispatch, _)| dispatch.workgroups_at(dims).iter().product::<u32>()).sum()
}

#[test]
fn attention_in_blocks_serves_every_length_and_skips_the_padding() {
    let graph = trace(|t| attention(tokens(t, 3, 200, 8)));
    assert_agrees_at(&graph, &Options::default(), &[&[3, 200], &[1, 1], &[2, 64], &[3, 65], &[1, 131]]);
    let executor = load(&graph, &Options::default(), device().target());
    assert!(workgroups(&executor, &[3, 25]) * 4 < workgroups(&executor, &[3, 200]));
}

#[test]
fn long_sums_count_only_what_is_present() {
    for (batch, seq) in [(3, 2048), (5, 1001), (70, 64), (2, 4099)] {
        let graph = trace(|t| tokens(t, batch, seq, 8).through("fc", Linear::new(8)).tanh().mean(&[0, 1], false));
        let graph = graph.backward(&Backward::default()).unwrap();
        assert_agrees_at(&graph, &Options::default(), &[&[batch, seq], &[1, 1], &[2, seq - 1], &[batch - 1, 37]]);
    }
}

#[test]
fn training_steps_of_any_size_update_the_same_weights() {
    let graph = trace(|t| attention(tokens(t, 4, 9, 4)));
    let graph = graph
        .backward(&Backward::default().loss(Loss::Mse).optimizer(Optimizer::Sgd { momentum: 0.0, weight_decay: 0.0 }))
        .unwrap();
    assert_agrees_at(&graph, &Options::default(), &[&[4, 9], &[1, 1], &[3, 5], &[2, 9], &[4, 2]]);
}

#[test]
fn random_numbers_take_no_more_kernels_than_for_a_fixed_size() {
    fn noisy(x: Tensor<'_>) -> Tensor<'_> {
        (x * x.tracer().uniform(x.sizes(), 1)).mean(&[2], true) + x.tracer().uniform(x.sizes(), 1)
    }
    let graphs = [trace(|t| noisy(tokens(t, 3, 20, 8))), trace(|t| noisy(t.input("x", [3, 20, 8])))];
    assert_agrees_at(&graphs[0], &Options::default(), &[&[3, 20], &[1, 1], &[2, 7]]);
    let [varying, fixed] = graphs.map(|it| load(&it, &Options::default(), device().target()).plan().dispatches().len());
    assert_eq!(varying, fixed);
}

#[test]
fn a_short_batch_runs_fewer_chunks() {
    let graph = trace(|t| {
        let x = t.input("x", vec![t.dim("batch", 1..=16), 3.into(), t.dim("height", 4..=24), 24.into()]);
        x.through("wide", Conv2d::new(32, 3)).relu().through("narrow", Conv2d::new(4, 1)).mean(&[2, 3], false)
    });
    let options = Options::default().budget(Bytes::kib(200));
    assert_agrees_at(&graph, &options, &[&[16, 24], &[1, 4], &[7, 13]]);
    let executor = load(&graph, &options, device().target());
    let Some(&Measure::Chunks { rows, .. }) = executor.plan().measures.first() else { panic!("it runs whole") };
    let count = executor
        .plan()
        .steps
        .iter()
        .find_map(|step| if let Step::Repeat { present, .. } = step { present.clone() } else { None });
    assert_eq!(
        [1, 7, 16].map(|batch| count.as_ref().unwrap().length_at(&[batch, 24])),
        [1, 7, 16].map(|it: usize| it.div_ceil(rows))
    );
}

#[test]
fn padding_overflows_no_half() {
    let graph = trace(|t| {
        let inverse = 1.0 / (t.input("x", vec![8.into(), t.dim("seq", 1..=8)]).abs() + 1e-6);
        inverse.transpose(0, 1).through("fc", Linear::new(8))
    });
    let mut executor = load(&graph, &Options::default().precision(Precision::F16), device().target());
    assert!(executor.run(&[("x", floats(&[8, 5], &[0.0; 40]))]).unwrap_err().to_string().contains("f16"));
    let ones = [floats(&[8, 5], &[1.0; 40])];
    assert_close(&run(&mut executor, &ones)[0], &Interpreter::new(&graph, &WEIGHTS).run(&ones).unwrap()[0], 1e-2);
}

#[test]
fn rows_that_are_padded_to_a_fixed_count_keep_their_values_in_chunks_of_halves() {
    let graph = trace(|t| {
        let x = t.input("x", vec![t.dim("batch", 1..=16), 64.into()]);
        let all = x.pad_axis(0, 0, Size::from(16) - x.size(0)) + t.input("table", [16, 64]);
        all.through("wide", Linear::new(2048)).tanh().sum(&[1], false)
    });
    let options = Options::default().precision(Precision::F16);
    let Err(tenure::CompileError::OverBudget(over)) =
        tenure::compile(&graph, &options.clone().budget(Bytes(1)), device().target())
    else {
        panic!()
    };
    let mut executor = load(&graph, &options.budget(over.smallest.total_bytes()), device().target());
    assert!(executor.plan().measures.iter().any(|measure| matches!(measure, Measure::Chunks { .. })));
    let inputs = inputs_at(&graph, &[3]);
    assert_close(&run(&mut executor, &inputs)[0], &Interpreter::new(&graph, &WEIGHTS).run(&inputs).unwrap()[0], 1e-2);
}

#[test]
fn a_size_outside_the_range_is_refused_by_name() {
    let graph = trace(|t| {
        let x = tokens(t, 4, 16, 2);
        let pairs = x.reshape(vec![x.size(0), x.size(1).div_floor(2), 4.into()]);
        pairs.sum(&[1, 2], false) + t.input("mask", vec![x.size(0), x.size(1)]).sum(&[1], false)
    });
    let mut executor = load(&graph, &Options::default(), device().target());
    let mut refused = |x: &[usize], mask: &[usize]| refusal(&mut executor, &[("x", x), ("mask", mask)]);
    assert!(
        refused(&[2, 18, 2], &[2, 18])
            .starts_with("axis 1 of the input `x` is 18, outside the range of `seq`, 2 to 16")
    );
    assert!(refused(&[2, 5, 2], &[2, 5]).starts_with("`seq` is 5, but the model needs"));
    assert!(refused(&[2, 4, 2], &[2, 6]).ends_with("it takes f32[batch x seq], and `batch` is 2 and `seq` is 4 here"));
    assert!(refused(&[2, 4], &[2, 4]).starts_with("the input `x` must be f32[batch x seq x 2], but it is f32[2x4]"));
}

fn branching(model: impl for<'t> Fn(Tensor<'t>) -> Tensor<'t>) -> Result<Vec<Graph>, TraceError> {
    let specs = [InputSpec {
        name: "x".into(),
        dtype: DType::F32,
        dims: vec![Dim::Named { name: "seq".into(), default: None }],
    }];
    tenure::branches(&specs, &Shapes::default().range("seq", 1..=100), |shapes| {
        let tracer = Tracer::new();
        let x = tracer.input("x", tracer.sizes_for(&specs, shapes)?.remove(0));
        tracer.output("y", tracer.scope("model", || model(x)));
        tracer.finish()
    })
}

#[test]
fn each_branch_gets_a_plan_and_is_never_taken_for_the_other() {
    let graphs = branching(|x| {
        let is_long = x.tracer().ask(Condition::at_most(10, x.size(0)));
        x.unfold(0, 3, 1, 1).sum(&[1], false) * if is_long { 1.0 } else { -1.0 }
    });
    let program = tenure::compile_all(&graphs.unwrap(), &Options::default(), device().target()).unwrap();
    let mut executor = Executor::load(&program, &WEIGHTS, device()).unwrap();
    assert_eq!(executor.manifest().plans.len(), 2);
    for (length, sum) in [(3, -3.0), (9, -3.0), (10, 3.0), (100, 3.0)] {
        let got = executor.run(&[("x", floats(&[length], &vec![1.0; length]))]).unwrap();
        assert_eq!(got["y"], floats(&[length - 2], &vec![sum; length - 2]));
    }
    for length in [2, 101] {
        assert!(refusal(&mut executor, &[("x", &[length])]).contains("outside the range of `seq`, 3 to 100"));
    }
}

#[test]
fn a_model_that_needs_each_size_as_a_number_is_refused_quickly() {
    let message = branching(|x| x * x.dim(0) as f32).unwrap_err().to_string();
    assert!(message.starts_with("the model takes other steps for other sizes of `seq`, first in `model`"), "{message}");
}

#[test]
fn a_dimension_needs_a_range_and_an_input() {
    let compiled = |dim: fn(&Tracer) -> Size| {
        let tracer = Tracer::new();
        tracer.output("y", tracer.weight("w", [1], Init::Fill(1.0)).broadcast_to(vec![dim(&tracer)]));
        let graph = tracer.finish().map_err(|error| error.to_string())?;
        tenure::compile(&graph, &Options::default(), device().target()).map(drop).map_err(|error| error.to_string())
    };
    assert!(compiled(|t| t.dim("n", 0..=4)).unwrap_err().contains("`n=0..4` is no range of sizes"));
    assert!(compiled(|t| t.dim("n", 1..=4)).unwrap_err().contains("a run cannot tell `n`"));
}

#[test]
fn the_checker_refuses_a_range_that_the_plan_has_no_room_for() {
    let plan = load(&trace(|t| attention(tokens(t, 2, 8, 4))), &Options::default(), device().target()).plan().clone();
    let fault = |change: fn(&mut tenure::Plan)| {
        let mut changed = plan.clone();
        change(&mut changed);
        changed.check().unwrap_err().0
    };
    assert_eq!(fault(|plan| plan.ranges.dims[1].greatest = 9), "`x` may outgrow its tensor");
    assert_eq!(fault(|plan| plan.outputs[0].present.as_mut().unwrap()[0] = Size::dim(2)), "`y` may outgrow its tensor");
    assert_eq!(fault(|plan| plan.inputs[0].present = None), "no input gives `batch`");
    let outgrown = fault(|plan| {
        let Step::Dispatch(dispatch) = &mut plan.steps[0] else { unreachable!() };
        dispatch.present.as_mut().unwrap().workgroups = Size::dim(1) * 1000;
    });
    assert!(outgrown.ends_with("may outgrow its grid"));
}
