//! Other batches than the one that a model was made for.

use proptest::prelude::*;
use tenure::interp::Interpreter;
use tenure::layers::{Conv2d, Linear, Through};
use tenure::plan::Space;
use tenure::{Array, Builtin, DType, Executor, Graph, Init, Options, Target, Tensor, Tracer, Type};

use crate::common::*;
use crate::generator;

/// Tokens with a learned first one, through attention with the heads folded into the batch.
fn attention(batch: usize) -> Graph {
    trace(|t| {
        let ids = t.typed_input("ids", Type::new(DType::I32, [batch, 5]));
        let tokens = t.weight("table", [3, 8], Init::Uniform(1.0)).gather(0, ids) * t.input("gain", [batch, 1, 1]);
        let first = t.weight("first", [1, 1, 8], Init::Uniform(1.0)).broadcast_to([batch, 1, 8]);
        let heads = t
            .concat(&[first, tokens], 1)
            .through("in", Linear::new(8))
            .transpose(0, 1)
            .reshape([6, batch * 2, 4])
            .transpose(0, 1);
        heads.matmul(heads.transpose(1, 2)).softmax(-1).matmul(heads).reshape([batch, 48]) + 1.0
    })
}

fn attention_inputs(batch: usize) -> Vec<Array> {
    let ids = Array::from_ints([batch, 5], (0..5 * batch as i64).map(|at| at * at % 3).collect()).unwrap();
    vec![ids.cast(DType::I32), random_inputs(&attention(batch), 0).remove(1)]
}

#[test]
fn any_batch_runs_in_parts_of_one_plan() {
    let mut executor = load(&attention(6), &Options::default().any_batch(), device().target());
    for batch in [1, 3, 6, 7, 17] {
        let inputs = attention_inputs(batch);
        let expected = Interpreter::new(&attention(batch), &WEIGHTS).run(&inputs).unwrap();
        assert_close(&run(&mut executor, &inputs)[0], &expected[0], 5e-5);
        let parts = executor.parts_for(&[("ids", &inputs[0]), ("gain", &inputs[1])]).unwrap();
        assert_eq!((parts.len(), parts.iter().map(|(_, dims)| dims[0]).sum::<usize>()), (batch.div_ceil(6), batch));
        let flops: u64 = parts.iter().flat_map(|(plan, dims)| plan.work_at(dims)).map(|(flops, _)| flops).sum();
        assert_eq!(flops, attention(batch).flops());
    }
    let uneven = executor.run(&[("ids", attention_inputs(3).remove(0)), ("gain", attention_inputs(2).remove(1))]);
    assert!(uneven.unwrap_err().to_string().starts_with("the input `gain` must be f32[3x1x1], but it is f32[2x1x1]"));
}

#[test]
fn rows_that_interact_are_never_split() {
    let mixers: [for<'t> fn(Tensor<'t>) -> Tensor<'t>; 6] = [
        |x| x - x.mean(&[0], true),
        |x| x.softmax(0),
        |x| x.matmul(x.transpose(0, 1)).matmul(x),
        |x| x.gather(0, x.tracer().ints(vec![0; x.dim(0)])),
        |x| x.slice(0, x.dim(0) - 1, x.dim(0), -1),
        |x| x + x.tracer().iota(x.dim(0)).cast(DType::F32).unsqueeze(1),
    ];
    for (number, mixer) in mixers.into_iter().enumerate() {
        let graph = |batch: usize| trace(|t| t.layer("mix", || mixer(t.input("x", [batch, 3]))));
        let mut executor = load(&graph(4), &Options::default().any_batch(), device().target());
        let message = executor.run(&[("x", floats(&[8, 3], &[0.0; 24]))]).unwrap_err().to_string();
        assert!(message.contains("it cannot run in parts: mix: ") && message.contains("mixes the rows"), "{message}");
        // One row cannot show its own position, but it does show a sum over the batch.
        assert_eq!(graph(1).with_batch(2).is_err(), number < 4, "{number}");
    }
}

#[test]
fn all_batches_share_one_copy_of_the_weights() {
    let graph = trace(|t| {
        t.input("x", [64, 3, 16, 16]).through("conv", Conv2d::new(96, 3)).flatten(1).through("fc", Linear::new(200))
    });
    for target in targets() {
        let weights =
            |options: Options| tenure::compile(&graph, &options, &target).unwrap().plan().bytes_in(Space::Weights);
        assert_eq!(weights(Options::default().any_batch()), weights(Options::default()));
    }
}

#[test]
fn every_builtin_has_independent_rows_and_a_small_batch_does_its_share() {
    for builtin in &tenure::BUILTINS {
        let graph = |batch| builtin.graph([batch, 3, builtin.image[0], builtin.image[1]], 10).unwrap();
        let flops =
            |graph: &Graph| tenure::compile(graph, &Options::default(), &Target::portable()).unwrap().plan().flops();
        assert_eq!(
            flops(&graph(1).with_batch(3).unwrap()),
            3 * flops(&graph(4).with_batch(1).unwrap()),
            "{}",
            builtin.name
        );
    }
}

fn resident_mib() -> f64 {
    let statistics = std::fs::read_to_string("/proc/self/statm").unwrap();
    statistics.split(' ').nth(1).unwrap().parse::<f64>().unwrap() / 256.0
}

#[test]
#[ignore = "takes minutes, and must be the only test of its process; .ci/full runs it"]
fn two_thousand_calls_of_random_batches_take_no_memory() {
    let graph = Builtin::named("inception-regressor").unwrap().graph([64, 3, 40, 48], 1).unwrap();
    let program = tenure::compile(&graph, &Options::default().any_batch(), device().target()).unwrap();
    let mut executor = Executor::load(&program, &WEIGHTS, device()).unwrap();
    let (x, mut random) = (random_inputs(&graph, 0).remove(0), fastrand::Rng::with_seed(0));
    let mut call = |batch| executor.run(&[("input", x.rows(0..batch).unwrap())]).unwrap()["output"].clone();
    let (all, _) = (call(64), call(63));
    let allocated = || {
        device().wgpu().generate_allocator_report().map(|it| (it.total_reserved_bytes, it.allocations.len())).unwrap()
    };
    let (on_device, mut on_host) = (allocated(), Vec::new());
    for _ in 0..2000 {
        let batch = random.usize(1..=64);
        assert_close(&call(batch), &all.rows(0..batch).unwrap(), 1e-5);
        assert_eq!(allocated(), on_device);
        on_host.push(resident_mib());
    }
    let most = on_host.iter().copied().fold(0.0, f64::max);
    println!("host memory: {:.1} MiB after one call, {most:.1} at most, {:.1} at the end", on_host[0], on_host[1999]);
    assert!(most < on_host[0] + 8.0);
}

proptest! {
    #![proptest_config(seeded(600))]

    /// Where the proof holds, each row's result is the same whatever the other rows are, and however many.
    #[test]
    fn a_proof_of_independence_is_never_wrong(recipe in prop::collection::vec(any::<u64>(), 1..6), seed in any::<u64>()) {
        let (tracer, shape) = (Tracer::new(), [&[3], &generator::input_shape(seed)[1..]].concat());
        tracer.output("y", *generator::tensors(tracer.input("x", shape), &recipe).last().unwrap());
        let graph = tracer.finish().unwrap();
        if let Ok(single) = graph.with_batch(1) {
            let x = random_inputs(&graph, seed);
            let whole = Interpreter::new(&graph, &WEIGHTS).run(&x).unwrap().remove(0);
            for row in 0..3 {
                let alone = Interpreter::new(&single, &WEIGHTS).run(&[x[0].row(row).unwrap()]).unwrap().remove(0);
                prop_assert_eq!(difference(&alone, &whole.row(row).unwrap(), 1e-6), None);
            }
        }
    }
}
