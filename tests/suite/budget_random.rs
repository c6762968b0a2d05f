//! Random graphs under random budgets and tiny limits, against the interpreter on the graph as it was traced.

use std::collections::HashSet;
use std::mem::discriminant;
use std::sync::Mutex;

use fastrand::Rng;
use proptest::prelude::*;
use proptest::test_runner::{Config, TestRunner};
use tenure::interp::Interpreter;
use tenure::layers::{BatchNorm, Conv2d, Through};
use tenure::{Backward, Bytes, CompileError, Executor, Graph, Loss, Mode, Optimizer, Options, Plan, Program, Tracer};

use crate::common::*;
use crate::generator;

/// A convolution or two in front make tensors that are worth chunking, tiling and recomputing.
fn graph(recipe: &[u64], random: &mut Rng) -> Graph {
    let tracer = Tracer::with_mode(Mode { batch_statistics: random.u8(..4) == 0, dropout_seed: Some(1) });
    let batch = *random.choice(&[1, 1, 2, 4, 5, 6, 7]).unwrap();
    let shape = [batch, random.usize(1..=4), random.usize(2..=40 / batch), random.usize(2..=9)];
    let mut x = tracer.input("x", shape);
    let layers = random.usize(..4);
    for layer in 0..layers {
        let conv = Conv2d::new(random.usize(2..=12), 3).padding(1).stride(1 + usize::from(layer == 2));
        x = x.through(format!("conv{layer}"), conv.without_bias()).relu();
        if x.ty().elements() > 4 * x.dim(1) {
            x = x.through(format!("norm{layer}"), BatchNorm::new()).tanh().dropout(0.25 * f32::from(layer == 1));
        }
    }
    let tensors = generator::tensors(x, recipe);
    let last = tensors[tensors.len() - 1];
    tracer.output("last", last);
    if random.u8(..4) == 0 {
        tracer.output("other", tensors[random.usize(..tensors.len())]);
    }
    let loss = match last.shape()[..] {
        [rows, ..] if rows % 2 == 0 && random.bool() => Loss::InfoNce { temperature: 0.5 },
        _ => Loss::Mse,
    };
    let graph = tracer.finish().unwrap();
    let names = graph.parameters().iter().map(|parameter| parameter.name.as_str()).filter(|name| !name.contains('_'));
    let mut step = Backward::default().loss(loss).optimizer(Optimizer::Sgd { momentum: 0.5, weight_decay: 0.0 });
    (step.clip_norm, step.accumulation) = (random.bool().then_some(0.5), (random.u8(..4) == 0).then_some(2));
    let request = match random.u8(..6) {
        0 | 1 => return graph,
        2 => Backward::default().wrt(["x"]),
        3 => Backward::default().loss(loss).wrt(names.filter(|name| !name.starts_with("random")).chain(["x"])),
        _ if layers == 0 => Backward::default().loss(loss).wrt(["x"]),
        _ => step,
    };
    graph.clone().backward(&request).unwrap_or_else(|error| panic!("{error}\n{graph}"))
}

/// Under tiny limits, a budget between the smallest plan's size and the plain one's, or both.
fn constrained(graph: &Graph, random: &mut Rng) -> Program {
    let mut target = targets()[random.usize(..3)].clone();
    let (has_limits, has_budget) =
        *random.choice(&[(true, false), (false, true), (false, true), (true, true)]).unwrap();
    if has_limits {
        let computed = graph.nodes().map(|(_, node)| node).filter(|node| matches!(node.op, tenure::ir::Op::Map(_)));
        let largest = computed.map(|node| node.ty.device_bytes().0).max().unwrap_or(0);
        let max_binding = Bytes((largest / random.u64(2..6)).max(2048));
        let max_buffer = max_binding * random.u64(2..20);
        target = target.with(|it| {
            (it.max_binding, it.max_buffer, it.max_bindings) = (max_binding, max_buffer, random.usize(5..=8))
        });
    }
    let compile = |options: Options| tenure::compile(graph, &options, &target);
    let plain = compile(Options::default()).unwrap_or_else(|error| panic!("{error}\n{target:?}\n{graph}"));
    let smallest = match compile(Options::default().budget(Bytes(0))) {
        _ if !has_budget => return plain,
        Err(CompileError::OverBudget(over)) => over.smallest.total_bytes().0,
        other => panic!("{:?}\n{target:?}\n{graph}", other.err()),
    };
    let spare = plain.plan().total_bytes().0.saturating_sub(smallest + plain.plan().staging_bytes().0);
    let budget = Bytes(smallest + (spare as f64 * random.f64().powi(2)) as u64);
    let program = compile(Options::default().budget(budget)).unwrap_or_else(|error| panic!("{error}\n{graph}"));
    assert!(program.plan().total_bytes() <= budget);
    program
}

/// Checks two runs of each case, so that state counts, and that the cases took every measure between them.
/// A case with more than `most_shaders` is left out.
fn check(
    cases: u32,
    most_shaders: usize,
    results: impl Fn(&Program, &[Vec<tenure::Array>]) -> Vec<Vec<tenure::Array>>,
) {
    let taken = Mutex::new(HashSet::new());
    let strategy = (prop::collection::vec(any::<u64>(), 0..7), any::<u64>());
    let outcome = TestRunner::new(Config { max_shrink_iters: 20, ..seeded(cases) }).run(&strategy, |(recipe, seed)| {
        let mut random = Rng::with_seed(seed);
        let graph = graph(&recipe, &mut random);
        let program = constrained(&graph, &mut random);
        prop_assume!(program.plan().shaders.len() <= most_shaders);
        let (runs, measures) = ([0, 1].map(|seed| random_inputs(&graph, seed)), &program.plan().measures);
        taken.lock().unwrap().extend(measures.iter().map(discriminant));
        let mut interpreter = Interpreter::new(&graph, &WEIGHTS);
        let Ok(expected) = runs.iter().map(|inputs| interpreter.run(inputs)).collect::<Result<Vec<_>, _>>() else {
            return Err(TestCaseError::reject("the step diverged"));
        };
        // A gradient that cancels, as that of a softmax's sum does, is rounding error on both sides.
        let rounding = f64::from(f32::EPSILON) * expected.iter().flatten().map(largest).fold(0.0, f64::max);
        for (got, expected) in results(&program, &runs).iter().flatten().zip(expected.iter().flatten()) {
            let cancels = got.scalars().chain(expected.scalars()).all(|value| value.to_f64().abs() < rounding);
            let difference = difference(got, expected, 1e-3);
            prop_assert!(cancels || difference.is_none(), "{difference:?}\n{measures:?}\n{graph}\n{}", program.graph());
        }
        Ok(())
    });
    outcome.unwrap_or_else(|error| panic!("{error}"));
    assert_eq!(taken.into_inner().unwrap().len(), 10, "the cases do not take every measure");
}

/// The timeline against the tensors' places, and the layers' figures against the plan's.
fn assert_counts_each_byte_once(plan: &Plan) {
    for (step, event) in plan.timeline().events.iter().enumerate() {
        let live = plan.arena_tensors().filter(|it| (it.span.first..=it.span.last).contains(&step));
        let places = HashSet::<_>::from_iter(live.map(|it| (it.location.buffer, it.location.offset, it.bytes.0)));
        assert_eq!(event.live_bytes.0, places.iter().map(|it| it.2).sum::<u64>());
    }
    let json = tenure::view::json::summary(plan);
    let top = Vec::from_iter(json["layers"].as_array().unwrap().iter().filter(|it| it["parent"].is_null()));
    let sum = |key: &str| top.iter().map(|it| it[key].as_u64().unwrap()).sum::<u64>();
    assert_eq!(sum("peak_bytes"), plan.lower_bound.0);
    for key in ["dispatches", "flops", "transferred_bytes", "optimizer_bytes"] {
        assert_eq!(json[key], sum(key), "{key}");
    }
}

#[test]
fn a_rewritten_graph_computes_the_same() {
    check(250, usize::MAX, |program, runs| {
        assert_counts_each_byte_once(program.plan());
        let mut interpreter = Interpreter::new(program.graph(), &WEIGHTS);
        runs.iter().map(|inputs| interpreter.run(inputs).unwrap()).collect()
    });
}

#[test]
fn a_constrained_plan_computes_the_same_on_the_device() {
    // A software driver takes long to compile them, and a longer search has the time.
    let most_shaders = if std::env::var_os("PROPTEST_CASES").is_some() { 400 } else { 60 };
    check(40, most_shaders, |program, runs| {
        let mut executor = Executor::load(program, &WEIGHTS, device()).unwrap();
        runs.iter().map(|inputs| run(&mut executor, inputs)).collect()
    });
}
