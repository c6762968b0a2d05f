//! Plans and weights that reach a running executor.

use std::collections::HashMap;

use tenure::interp::Interpreter;
use tenure::ir::Parameter;
use tenure::layers::{BatchNorm, Conv2d, Linear, Through};
use tenure::{Array, Bytes, CompileError, Error, Executor, Graph, Init, Loadable, Options};

use crate::common::*;

/// Each length has constants of its own.
fn encoder(batch: usize, length: usize) -> Graph {
    trace(|t| {
        let positions = t.weight("positions", [600, 32], Init::Uniform(1.0)).narrow(0, 0, length);
        let x = t.input("x", [batch, length, 8]).through("in", Linear::new(32)) + positions;
        x.matmul(x.transpose(1, 2)).softmax(-1).matmul(x).through("out", Linear::new(5))
    })
}

#[test]
fn other_shapes_run_in_the_same_memory() {
    for options in [Options::default(), Options::default().budget(Bytes::kib(96))] {
        let mut program = tenure::compile(&encoder(4, 60), &options, device().target()).unwrap();
        program.leave_room(None);
        let (mut executor, total) =
            (Executor::load(&program, &WEIGHTS, device()).unwrap(), program.plan().total_bytes());
        let graphs = [encoder(4, 59), encoder(1, 7), encoder(40, 60)];
        for graph in &graphs {
            program.extend(graph).unwrap();
            executor.catch_up(&program, &WEIGHTS).unwrap();
        }
        for graph in graphs.iter().chain([&encoder(4, 60)]) {
            let inputs = random_inputs(graph, 0);
            assert_close(
                &run(&mut executor, &inputs)[0],
                &Interpreter::new(graph, &WEIGHTS).run(&inputs).unwrap()[0],
                5e-5,
            );
        }
        assert!(executor.manifest().plans.iter().all(|plan| plan.total_bytes() == total));
        assert!(options.budget.is_none_or(|budget| total <= budget));
    }
}

#[test]
fn shapes_that_cannot_fit_are_refused_and_change_nothing() {
    let mut program = tenure::compile(&encoder(1, 4), &Options::default(), device().target()).unwrap();
    assert!(matches!(program.extend(&encoder(1, 600)), Err(CompileError::NoRoom { .. })));
    assert_eq!(program.manifest().plans.len(), 1);
}

#[test]
fn a_run_stops_between_its_parts_and_the_next_is_right() {
    let (mut executor, graph) =
        (load(&encoder(1, 6), &Options::default().any_batch(), device().target()), encoder(3, 6));
    let inputs = random_inputs(&graph, 0);
    assert!(matches!(executor.run_while(&[("x", &inputs[0])], |_| true, || false), Err(Error::Stopped)));
    assert_close(&run(&mut executor, &inputs)[0], &Interpreter::new(&graph, &WEIGHTS).run(&inputs).unwrap()[0], 5e-5);
}

#[test]
fn streamed_weights_are_stored_once_for_all_batches() {
    let graph = |rows: usize| trace(|t| t.input("x", [rows, 256]).through("fc", Linear::new(512)));
    let mut program =
        tenure::compile(&graph(4), &Options::default().budget(Bytes::kib(200)), device().target()).unwrap();
    let before = program.resident_tensors().len();
    program.extend(&graph(7)).unwrap();
    assert!(program.plan().streamed_bytes().0 > 0 && program.resident_tensors().len() == before);
    let inputs = random_inputs(&graph(7), 0);
    let got = run(&mut Executor::load(&program, &WEIGHTS, device()).unwrap(), &inputs);
    assert_close(&got[0], &Interpreter::new(&graph(7), &WEIGHTS).run(&inputs).unwrap()[0], 5e-5);
}

#[test]
fn weights_that_change_are_folded_and_sent_again() {
    let graph = trace(|t| {
        let x = t.input("x", [2, 3, 8, 8]).through("conv", Conv2d::new(8, 3)).through("norm", BatchNorm::new());
        x.flatten(1).through("fc", Linear::new(200))
    });
    let values = |parameter: &Parameter| (parameter.name.clone(), parameter.load(&WEIGHTS).unwrap());
    for options in [Options::default(), Options::default().budget(Bytes::kib(120))] {
        let mut weights = HashMap::<_, _>::from_iter(graph.parameters().iter().map(values));
        let program = tenure::compile(&graph, &options, device().target()).unwrap();
        let mut executor = Executor::load(&program, &weights, device()).unwrap();
        for name in ["norm.running_var", "fc.weight"] {
            let doubled = weights[name].as_floats().unwrap().iter().map(|value| 2.0 * value).collect();
            weights.insert(name.into(), Array::new(weights[name].shape(), doubled).unwrap());
            executor.update(&program, &weights, &[name]).unwrap();
            let inputs = random_inputs(&graph, 0);
            let expected = Interpreter::new(&graph, &weights).run(&inputs).unwrap();
            assert_close(&run(&mut executor, &inputs)[0], &expected[0], 5e-5);
        }
    }
}

#[test]
fn a_later_plan_returns_a_constant_of_its_own() {
    let graph = |rows: usize| {
        let tracer = tenure::Tracer::new();
        tracer.output("y", tracer.input("x", [rows, 100]).exp());
        tracer.output("grid", tracer.iota(100 * rows).cast(tenure::DType::F32).sqrt());
        tracer.finish().unwrap()
    };
    let mut program = tenure::compile(&graph(4), &Options::default(), device().target()).unwrap();
    program.extend(&graph(3)).unwrap();
    let got = run(&mut Executor::load(&program, &WEIGHTS, device()).unwrap(), &random_inputs(&graph(3), 0));
    assert_close(&got[1], &floats(&[300], &Vec::from_iter((0..300).map(|it| (it as f32).sqrt()))), 1e-6);
}
