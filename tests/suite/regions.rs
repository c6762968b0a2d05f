//! State slots and repeat regions.

use tenure::layers::{Conv2d, Through};
use tenure::{DType, Init, Options, Target, Tracer};

use crate::common::*;

#[test]
fn a_slot_keeps_its_value_from_run_to_run() {
    let graph = trace(|t| {
        let total = t.state("total", [2], Init::Fill(10.0));
        t.commit(total, total + t.input("x", [2]));
        total
    });
    let mut executor = load(&graph, &Options::default(), device().target());
    let seen = [(); 3].map(|()| run(&mut executor, &[floats(&[2], &[1.0, 2.0])]).remove(0));
    assert_eq!(seen, [[10.0, 10.0], [11.0, 12.0], [12.0, 14.0]].map(|values| floats(&[2], &values)));
}

#[test]
fn commits_read_the_old_values_of_all_slots() {
    let tracer = Tracer::new();
    let [a, b, c] = ["a", "b", "c"].map(|name| tracer.state(name, [4, 4], Init::Uniform(1.0)));
    tracer.commit(a, b);
    tracer.commit(b, a + tracer.input("x", [4, 4]));
    tracer.commit(c, c.transpose(0, 1).matmul(a).tanh());
    tracer.output("y", a.matmul(b) + c);
    let graph = tracer.finish().unwrap();
    let runs = [0, 1, 2, 3].map(|seed| random_inputs(&graph, seed));
    targets().iter().for_each(|target| assert_agrees_on(&graph, &Options::default(), target, &runs));
}

fn chunked(batch: usize) -> tenure::Graph {
    let tracer = Tracer::new();
    let x = tracer.input("x", [batch, 3, 6, 6]);
    let results = tracer.repeat(batch / 2, |body| {
        let total = body.carry(x.narrow(0, 0, 1).mean(&[0, 1, 2, 3], false));
        let features = body.chunk(x, 0).through("conv", Conv2d::new(16, 3)).relu().mean(&[2, 3], false);
        body.update(total, total + features.sum(&[0, 1], false) * body.iteration().cast(DType::F32));
        body.collect(features, 0);
    });
    tracer.output("total", results[0]);
    tracer.output("features", results[1]);
    tracer.finish().unwrap()
}

#[test]
fn a_repeat_slices_accumulates_and_collects() {
    assert_agrees(&chunked(6));
}

#[test]
fn a_plan_does_not_grow_with_the_count() {
    let steps = |batch| {
        let program = tenure::compile(&chunked(batch), &Options::default(), &Target::portable()).unwrap();
        (program.plan().dispatches().len(), program.plan().tensors.len())
    };
    assert_eq!(steps(4), steps(4000));
}

#[test]
fn repeats_nest() {
    assert_agrees(&trace(|t| {
        let (x, matrix) = (t.input("x", [6, 8]), t.weight("matrix", [8, 8], Init::Uniform(0.5)));
        t.repeat(3, |outer| {
            let rows = outer.chunk(x, 0);
            let inner = t.repeat(4, |inner| {
                let hidden = inner.carry(rows);
                inner.update(hidden, (hidden.matmul(matrix) + rows).tanh());
            });
            outer.collect(inner[0], 0);
        })[0]
    }));
}

#[test]
fn repeats_nest_only_to_their_limit() {
    fn nested(x: tenure::Tensor<'_>, depth: usize) -> tenure::Tensor<'_> {
        x.tracer().repeat(2, |body| {
            let carried = body.carry(x);
            body.update(carried, if depth > 1 { nested(carried, depth - 1) } else { carried + 1.0 });
        })[0]
    }
    assert_agrees(&trace(|t| nested(t.input("x", [4]), 8)));
    let tracer = tenure::Tracer::new();
    tracer.output("y", nested(tracer.input("x", [4]), 9));
    assert!(tracer.finish().unwrap_err().to_string().contains("above the limit of 8"));
}
