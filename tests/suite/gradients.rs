//! Every primitive's rule against finite differences, and the device's gradients against the interpreter's.

use std::collections::BTreeSet;

use fastrand::Rng;
use proptest::prelude::*;
use tenure::interp::Interpreter;
use tenure::ir::{Conv, Reduction};
use tenure::trace::Pool;
use tenure::{Array, Backward, DType, Graph, Options, Tensor, Tracer};

use crate::common::*;
use crate::generator;

/// Of two inputs of one random shape, with four axes.
type Case = for<'t> fn(Tensor<'t>, Tensor<'t>, &mut Rng) -> Tensor<'t>;

const CASES: &[(&str, Case)] = &[
    ("sum and difference", |a, b, _| -(a + b) - b),
    ("product and quotient", |a, b, _| a * b / (b + 2.0)),
    ("abs", |a, _, _| a.abs()),
    ("sqrt and log", |a, b, _| (a + 2.0).sqrt() + (b + 2.0).log()),
    ("exp, sin and cos", |a, b, _| a.exp() + a.sin() + b.cos()),
    ("atan", |a, _, _| a.atan()),
    ("tanh, sigmoid and erf", |a, b, _| a.tanh() + b.sigmoid() + b.erf()),
    ("pow", |a, b, _| (a + 2.0).pow(b) + b.pow(5.0)),
    ("remainder", |a, b, _| (a + 11.0) % (b * 0.1 + 4.5)),
    ("max and min", |a, b, _| a.maximum(b) + 2.0 * a.minimum(b)),
    ("select", |a, b, _| a.less(b).select(a * a, b)),
    ("steps", |a, b, _| (a.floor() + a.ceil() + (a * 0.4).round()) * b),
    ("cast", |a, _, _| a.cast(DType::F64).exp().cast(DType::F32)),
    ("reshape and permute", |a, _, _| a.permute([2, 0, 3, 1]).flatten(1)),
    ("broadcast", |a, b, r| a.narrow(r.isize(0..4), 0, 1) * b),
    ("slice", |a, _, r| a.slice(2, 1, a.dim(2) / 2, 2).slice(3, a.dim(3) - 1, 2, -r.isize(1..3))),
    ("pad", |a, b, r| a.pad(&[(r.usize(..3), 1), (2, r.usize(..2))], b.total() * 0.1)),
    ("concat", |a, b, r| a.tracer().concat(&[a, b, a], r.isize(0..4))),
    ("unfold", |a, _, r| a.unfold(r.isize(2..4), 2, r.usize(1..4), r.usize(1..3))),
    ("fold", |a, _, r| {
        let (stride, dilation) = (r.usize(1..4), r.usize(1..4));
        a.fold(2, (a.dim(2) - 1) * stride + (a.dim(3) - 1) * dilation + 1 + r.usize(..stride), stride, dilation)
    }),
    ("a long fold", |a, _, _| a.flatten(0).pad(&[(20, 20)], 0.0).unfold(0, 20, 1, 1)),
    ("gather at known positions", |a, _, r| a.gather(2, a.tracer().ints((0..7).map(|_| r.i64(-3..3))))),
    ("gather at many computed positions", |a, b, _| a.gather(3, (b.flatten(2).floor() * 2.0).cast(DType::I32))),
    ("gather at few computed positions", |a, b, _| {
        a.flatten(0).gather(0, b.flatten(0).narrow(0, 0, 5).floor().cast(DType::I32))
    }),
    ("cumulative", |a, _, r| a.cumulative(Reduction::Product, r.isize(0..4))),
    ("top k", |a, _, r| a.top_k(2, r.isize(2..4), r.bool()).0),
    ("scatter", |a, b, r| {
        let reduction = [None, Some(Reduction::Sum), Some(Reduction::Max)][r.usize(..3)];
        a.scatter(3, (b.floor() * 2.0).cast(DType::I32), b, reduction)
    }),
    ("sum", |a, _, r| a.sum(&[r.isize(0..4), r.isize(0..4)], r.bool())),
    ("product", |a, _, r| (a * 0.5 + 1.0).reduce(Reduction::Product, &[r.isize(0..4)], false)),
    ("extremes", |a, b, r| a.max_over(&[r.isize(0..3), 3], true) + b.min_over(&[3], true)),
    ("max pooling", |a, _, r| a.max_pool(&Pool { ceil_mode: r.bool(), ..Pool::new([3, 2]).stride(2).padding(1) })),
    ("matmul", |a, b, _| a.matmul(b.transpose(2, 3)).matmul(b.narrow(0, 0, 1))),
    ("conv", conv),
    ("batch norm", |a, b, _| {
        let row = |position| b.narrow(0, 0, 1).narrow(2, 0, 1).narrow(3, position, 1).flatten(0);
        a.batch_norm_training([row(0), row(1)], 1e-5).0
    }),
    ("losses", |a, b, _| a.mse(b) + a.cross_entropy(a.tracer().iota(1).broadcast_to([a.dim(0), a.dim(2), a.dim(3)]))),
    ("info-nce", |a, b, _| a.tracer().concat(&[a, b], 0).info_nce(0.5)),
    ("a gradient through a convolution", |a, b, r| {
        let gradients = a.tracer().gradients(conv(a, b, r).tanh(), &[a, b]);
        gradients[0] + gradients[1]
    }),
    ("a gradient through pooling", |a, b, _| {
        a.tracer().gradients((a * b).avg_pool(&Pool::new([2, 2]).stride(1), true).exp(), &[a])[0]
    }),
];

fn conv<'t>(a: Tensor<'t>, b: Tensor<'t>, random: &mut Rng) -> Tensor<'t> {
    let groups = if random.bool() { a.dim(1) } else { 1 };
    let filters = b.narrow(2, 0, random.usize(1..4)).narrow(3, 0, random.usize(1..3));
    let filters = filters.reshape([b.dim(0) * groups, a.dim(1) / groups, filters.dim(2), filters.dim(3)]);
    let padding = vec![(random.usize(..4), random.usize(..3)), (random.usize(..2), random.usize(..4))];
    a.conv(
        filters * 0.5,
        Conv {
            strides: vec![random.usize(1..4), random.usize(1..4)],
            dilations: vec![1, random.usize(1..3)],
            padding,
            groups,
        },
    )
}

/// The case, weighted at random so that each element of its result counts differently.
fn graph_of(case: Case, seed: u64) -> Graph {
    let mut random = Rng::with_seed(seed);
    let shape = [random.usize(1..3), random.usize(1..4), random.usize(3..6), random.usize(3..6)];
    trace(|t| {
        let y = case(t.input("a", shape), t.input("b", shape), &mut random);
        y * t.constant(Array::new(y.shape(), (0..y.ty().elements()).map(|_| random.f32() + 0.2).collect()).unwrap())
    })
}

/// Values in (-1, 1) that keep their distance from each other and from zero, where functions have kinks.
fn spaced_inputs(shape: &[usize], seed: u64) -> (Vec<Vec<f32>>, f32) {
    let count: usize = shape.iter().product();
    let mut values = Vec::from_iter((0..2 * count).map(|rank| (rank as f32 + 0.5) / count as f32 - 1.0));
    Rng::with_seed(seed).shuffle(&mut values);
    (values.chunks(count).map(Vec::from).collect(), (0.4 / count as f32).min(4e-3))
}

#[test]
fn every_rule_agrees_with_finite_differences_and_runs_on_the_device() {
    let mut covered = BTreeSet::new();
    for (number, &(name, case)) in CASES.iter().enumerate() {
        for seed in (0..if name == "conv" { 24 } else { 4 }).map(|round| 100 * number as u64 + round) {
            let forward = graph_of(case, seed);
            covered.extend(
                forward.nodes().map(|(_, node)| node.op.to_string().split(['(', '[', ' ']).next().unwrap().to_owned()),
            );
            let shape = &forward[forward.inputs()[0].node].ty.shape;
            let (values, step) = spaced_inputs(shape, seed);
            let arrays = |values: &[Vec<f32>]| Vec::from_iter(values.iter().map(|values| floats(shape, values)));
            let backward = forward.clone().backward(&Backward::default().wrt(["a", "b"])).unwrap();
            let gradients = Interpreter::new(&backward, &WEIGHTS).run(&arrays(&values)).unwrap();
            for input in 0..2 {
                let total_at = |element: usize, shift: f32| {
                    let mut values = values.clone();
                    values[input][element] += shift;
                    let y = Interpreter::new(&forward, &WEIGHTS).run(&arrays(&values)).unwrap().remove(0);
                    y.scalars().map(|value| value.to_f64()).sum::<f64>()
                };
                let slope = |element| (total_at(element, step) - total_at(element, -step)) as f32 / (2.0 * step);
                let expected = floats(shape, &Vec::from_iter((0..values[input].len()).map(slope)));
                assert_eq!(
                    difference(&gradients[1 + input], &expected, 3e-3),
                    None,
                    "{name}, seed {seed}, input {input}"
                );
            }
            if seed % 2 == 0 {
                assert_agrees_on(&backward, &Options::default(), &targets()[seed as usize / 2 % 3], &[arrays(&values)]);
            }
        }
    }
    let primitives = "abs add broadcast cast ceil concat conv cos div erf exp floor fold gather log matmul max min mul neg \
        pad permute pow reduce_max reduce_min reduce_product reduce_sum rem reshape round select sigmoid sin slice sqrt sub tanh unfold";
    assert_eq!(Vec::from_iter(primitives.split(' ').filter(|&op| !covered.contains(op))), [""; 0]);
}

fn gradient_at(x: Array, function: impl for<'t> FnOnce(Tensor<'t>) -> Tensor<'t>) -> Vec<f32> {
    let graph = trace(|t| function(t.input("x", x.shape()))).backward(&Backward::default().wrt(["x"])).unwrap();
    run(&mut load(&graph, &Options::default(), device().target()), &[x])[1].as_floats().unwrap().into()
}

#[test]
fn ties_and_zeros_get_pytorchs_gradients() {
    assert_eq!(gradient_at(floats(&[3], &[-1.0, 0.0, 1.0]), |x| x.relu() + x.abs() * 4.0), [-4.0, 0.0, 5.0]);
    assert!((gradient_at(floats(&[1], &[0.0]), |x| x.softplus())[0] - 0.5).abs() < 1e-5);
    assert_eq!(
        gradient_at(floats(&[2, 2], &[0.0, 1.0, 1.0, 1.0]), |x| x.max_pool(&Pool::new([2, 2]))),
        [0.0, 1.0, 0.0, 0.0]
    );
    let tied = || floats(&[3], &[2.0, 1.0, 2.0]);
    assert_eq!(gradient_at(tied(), |x| x.max_over(&[0], false)), [0.5, 0.0, 0.5]);
    assert_eq!(gradient_at(tied(), |x| x.reduce(Reduction::Max, &[0], false)), [1.0, 0.0, 0.0]);
    assert_eq!(gradient_at(tied(), |x| x.minimum(x.full_like(2.0))), [0.5, 1.0, 0.5]);
    assert_eq!(gradient_at(tied(), |x| x.maximum(x * x - 2.0)), [2.5, 1.0, 2.5]);
    let rows = floats(&[2, 3], &[2.0, 0.0, 4.0, 0.0, 0.0, 5.0]);
    assert_eq!(gradient_at(rows, |x| x.reduce(Reduction::Product, &[1], false)), [0.0, 8.0, 0.0, 0.0, 0.0, 0.0]);
    assert_eq!(gradient_at(floats(&[1], &[3.0]), |x| x * x.detach()), [3.0]);
}

#[test]
fn a_repeat_has_the_derivatives_of_its_body_written_out() {
    fn step<'t>([state, matrix, rows, count]: [Tensor<'t>; 4]) -> Tensor<'t> {
        (state.matmul(matrix) + rows * count.cast(DType::F32)).tanh() * matrix
    }
    let derivatives = |is_repeated: bool| {
        let graph = trace(|t| {
            let x = t.input("x", [6, 2]);
            let (matrix, first) = (x.narrow(0, 1, 2).sin(), x.narrow(0, 0, 2));
            let [last, all] = if is_repeated {
                let results = t.repeat(3, |body| {
                    let state = body.carry(first);
                    let next = step([state, matrix, body.chunk(x, 0), body.iteration()]);
                    body.update(state, next);
                    body.collect(next + state, 1);
                });
                [results[0], results[1]]
            } else {
                let (mut state, mut all) = (first, Vec::new());
                for count in 0..3 {
                    let next = step([state, matrix, x.narrow(0, 2 * count, 2), t.int(count)]);
                    all.push(next + std::mem::replace(&mut state, next));
                }
                [state, t.concat(&all, 1)]
            };
            let slopes = t.gradients(last.total() + all.cumulative(Reduction::Sum, 1).sin().total(), &[x])[0];
            t.stack(&[slopes, t.gradients(slopes * slopes, &[x])[0]], 0)
        });
        let inputs = random_inputs(&graph, 0);
        run(&mut load(&graph, &Options::default(), device().target()), &inputs).remove(0)
    };
    assert_close(&derivatives(true), &derivatives(false), 1e-5);
}

#[test]
fn a_repeat_within_a_repeat_has_no_gradient() {
    let graph = trace(|t| {
        let (x, weight) = (t.input("x", [4]), t.weight("w", [4], tenure::Init::Fill(2.0)));
        t.repeat(3, |outer| {
            let power = outer.carry(x);
            let next = t.repeat(2, |inner| {
                let power = inner.carry(power);
                inner.update(power, power * weight);
            });
            outer.update(power, next[0]);
        })[0]
    });
    assert!(graph.backward(&Backward::default()).unwrap_err().to_string().contains("write one of them out"));
}

proptest! {
    #![proptest_config(seeded(40))]

    #[test]
    fn gradients_of_random_graphs_agree_with_the_interpreter(
        recipe in prop::collection::vec(any::<u64>(), 1..7),
        shape in any::<u64>(),
        target in 0..3usize,
    ) {
        let tracer = Tracer::new();
        let tensors = generator::tensors(tracer.input("x", generator::input_shape(shape)), &recipe);
        tracer.output("y", tensors[tensors.len() - 1].sin());
        let graph = tracer.finish().unwrap();
        let names = Vec::from_iter(graph.parameters().iter().map(|it| it.name.clone()).chain(["x".into()]));
        let graph = graph.backward(&Backward::default().wrt(names)).unwrap();
        assert_agrees_on(&graph, &Options::default(), &targets()[target], &[random_inputs(&graph, shape)]);
    }
}
