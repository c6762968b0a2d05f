//! Random models that are traced once for a range of sizes, against the interpreter on a trace for each size alone.

use fastrand::Rng;
use proptest::prelude::*;
use tenure::interp::Interpreter;
use tenure::ir::Reduction;
use tenure::layers::{Conv2d, Linear, Through};
use tenure::trace::Pool;
use tenure::{
    Backward, Bytes, CompileError, Executor, Graph, Mode, Options, Precision, Program, Size, Tensor, Tracer, Unloaded,
};

use crate::common::*;

/// From `[batch, channels, height, width]` to another such tensor. What it does depends on `random` alone.
fn layer<'t>(x: Tensor<'t>, random: &mut Rng) -> Tensor<'t> {
    let (tracer, channels) = (x.tracer(), x.dim(1));
    let [batch, height, width] = [0, 2, 3].map(|axis| x.size(axis));
    let (axis, small) = (*random.choice(&[0, 2, 3]).unwrap(), random.usize(1..=3));
    let tokens = || x.flatten(2).transpose(1, 2);
    match random.u8(..20) {
        0 | 1 => x.through("conv", Conv2d::new(4 * small, 3).padding(1).stride(random.usize(1..=2))).tanh(),
        2 => x.through("depthwise", Conv2d::new(channels, 3).padding(1).groups(channels)),
        3 => x.max_pool(&Pool { ceil_mode: random.bool(), ..Pool::new([3, 3]).stride(2).padding(1) }),
        4 => x.avg_pool(&Pool::new([3, 3]).stride(small).padding(1), random.bool()),
        5 => x.standardize(&[axis, 1], 0.1),
        6 => x.softmax(axis) + x.mean(&[0, 2, 3], true),
        7 => {
            let queries = tokens().through("query", Linear::new(channels));
            queries.matmul(tokens().transpose(1, 2)).softmax(-1).matmul(tokens()).transpose(1, 2).reshape(x.sizes())
        }
        8 => tracer.concat(&[x.sin(), x.narrow(axis, 0, 1), x], axis),
        9 => x.slice(axis, x.size(axis) - 1, x.size(axis).div_ceil(small as i64), -(small as isize)),
        10 => x.pad(&[(small, 0), (1, 2)], 0.5),
        11 => x.pad_by(&[(width.div_floor(2), height), (0.into(), batch)], -1.0),
        12 => x.reshape(vec![width, channels.into(), batch, height]),
        13 => x.reshape(vec![batch, channels.into(), height * width, 1.into()]).cumulative(Reduction::Sum, 2) * 0.2,
        14 => x.transpose(axis, 3) * x.transpose(axis, 3).coordinates(axis).cast(x.dtype()).cos(),
        15 => x.adaptive_avg_pool(&[small, 2]),
        16 => x.dropout(0.3),
        17 => x.gather_elements(axis, (x.coordinates(axis) / 2.0).broadcast_to(x.sizes())),
        18 => x - x.max_over(&[axis], true) * 0.5,
        _ => x.resize_nearest(vec![height * 2, width]),
    }
}

fn model(seed: u64, dims: impl FnOnce(&Tracer) -> [Size; 3]) -> Graph {
    let (mut random, tracer) = (Rng::with_seed(seed), Tracer::with_mode(Mode::TRAINING));
    let [batch, height, width] = dims(&tracer);
    let mut x = tracer.input("x", vec![batch, random.usize(1..=4).into(), height, width]);
    x = x.through("first", Conv2d::new(random.usize(2..=4), 1));
    for number in 0..random.usize(1..=4) {
        x = tracer.scope(&number.to_string(), || layer(x, &mut random));
    }
    tracer.output("y", x.sin());
    let graph = tracer.finish().unwrap();
    if random.bool() { graph.backward(&Backward::default().wrt(["x", "first"])).unwrap() } else { graph }
}

fn compiled(graph: &Graph, random: &mut Rng) -> (Program, f64) {
    let target = random.choice(targets()).unwrap();
    let within = |options: Options| tenure::compile(graph, &options, &target);
    match random.u8(..5) {
        0 | 1 => {
            let Err(CompileError::OverBudget(over)) = within(Options::default().budget(Bytes(1))) else { panic!() };
            let least = over.smallest.total_bytes().0;
            (within(Options::default().budget(Bytes(least + random.u64(..least / 2)))).unwrap(), 1e-4)
        }
        2 if graph.outputs().len() == 1 => (within(Options::default().precision(Precision::F16)).unwrap(), 3e-2),
        _ => (within(Options::default()).unwrap(), 1e-4),
    }
}

proptest! {
    #![proptest_config(seeded(24))]

    #[test]
    fn one_plan_computes_what_a_graph_for_each_size_does(seed: u64) {
        let mut random = Rng::with_seed(!seed);
        let ends = [random.usize(2..=5), random.usize(2..=12), random.usize(2..=9)];
        let graph = model(seed, |tracer| [0, 1, 2].map(|at| tracer.dim(["batch", "height", "width"][at], 1..=ends[at])));
        prop_assert!(graph.ranges().contains(&[1; 3]), "a layer has narrowed the ranges to {}", graph.ranges());
        let (program, tolerance) = compiled(&graph, &mut random);
        let mut unloaded = Unloaded::from(device());
 for sizes in [ends, [1; 3], ends.map(|end| random.usize(1..=end)), ends.map(|end| random.usize(1..=end))] {
            let fixed = model(seed, |_| sizes.map(Size::from));
            let inputs = random_inputs(&fixed, seed);
            let expected = Interpreter::new(&fixed, &WEIGHTS).run(&inputs).unwrap();
            // Loaded again, so that dropout draws as in a first run.
 let mut executor = Executor::load_again(&unloaded, &program, &WEIGHTS).unwrap();
 let got = run(&mut executor, &inputs);
 unloaded = executor.unload();
            let scale = expected.iter().map(largest).fold(0.1, f64::max);
            for (got, expected) in got.iter().zip(&expected) {
                let difference = difference(got, expected, tolerance * scale / largest(expected).max(1e-30));
                let is_noise = largest(got).max(largest(expected)) < 1e-6;
                prop_assert!(difference.is_none() || is_noise, "{difference:?} at {sizes:?}\n{graph}");
            }
        }
    }
}
