use std::sync::LazyLock;

use tenure::interp::Interpreter;
use tenure::{Array, Device, DeviceClass, Executor, Graph, Options, RandomWeights, Target, Tensor, Tracer};

pub const WEIGHTS: RandomWeights = RandomWeights { seed: 1 };

pub fn device() -> &'static Device {
    static DEVICE: LazyLock<Device> = LazyLock::new(|| Device::best().unwrap_or_else(|error| panic!("{error}")));
    &DEVICE
}

/// The kernel structures for software drivers, with what the device offers and without, and those for GPUs.
pub fn targets() -> [Target; 3] {
    let software = device().target().with(|it| it.class = DeviceClass::Software);
    let plain =
        software.with(|it| (it.subgroup_size, it.has_wide_loads, it.tuning.has_array_totals) = (None, false, false));
    [software, plain, Target::portable()]
}

pub fn trace(body: impl for<'t> FnOnce(&'t Tracer) -> Tensor<'t>) -> Graph {
    let tracer = Tracer::new();
    tracer.output("y", body(&tracer));
    tracer.finish().unwrap()
}

pub fn floats(shape: &[usize], values: &[f32]) -> Array {
    Array::new(shape, values.to_vec()).unwrap()
}

/// Values between -1 and 1.
pub fn random_inputs(graph: &Graph, seed: u64) -> Vec<Array> {
    let mut random = fastrand::Rng::with_seed(seed);
    let types = graph.inputs().iter().map(|input| &graph[input.node].ty);
    let mut fill = |ty: &tenure::Type| (0..ty.elements()).map(|_| 2.0 * random.f32() - 1.0).collect();
    types.map(|ty| Array::new(&*ty.shape, fill(ty)).unwrap().cast(ty.dtype)).collect()
}

pub fn load(graph: &Graph, options: &Options, target: &Target) -> Executor {
    let program = tenure::compile(graph, options, target).unwrap_or_else(|error| panic!("{error}\n{graph}"));
    Executor::load(&program, &WEIGHTS, device()).unwrap_or_else(|error| panic!("{error}\n{graph}"))
}

/// Runs on an arena full of NaN.
pub fn run(executor: &mut Executor, inputs: &[Array]) -> Vec<Array> {
    let named = Vec::from_iter(executor.plan().inputs.iter().map(|input| input.name.clone()).zip(inputs));
    executor.poison_arena().unwrap();
    executor.run(&named).unwrap().into_iter().map(|(_, array)| array).collect()
}

/// The greatest finite size among the values.
pub fn largest(array: &Array) -> f64 {
    array.scalars().map(|value| value.to_f64().abs()).filter(|size| size.is_finite()).fold(0.0, f64::max)
}

/// Where two arrays differ by more than `tolerance` of the largest expected value.
pub fn difference(got: &Array, expected: &Array, tolerance: f64) -> Option<String> {
    if got.ty() != expected.ty() {
        return Some(format!("{} is not {}", got.ty(), expected.ty()));
    }
    let values = |array: &Array| Vec::from_iter(array.scalars().map(|value| value.to_f64()));
    let (scale, got, expected) = (largest(expected), values(got), values(expected));
    let agree = |a: f64, b: f64| a == b || a.is_nan() && b.is_nan() || (a - b).abs() <= tolerance * scale;
    let position = (0..got.len()).find(|&at| !agree(got[at], expected[at]))?;
    Some(format!("element {position} is {}, not {}", got[position], expected[position]))
}

#[track_caller]
pub fn assert_close(got: &Array, expected: &Array, tolerance: f64) {
    assert_eq!(difference(got, expected, tolerance), None);
}

/// Compares several runs, so that state and leftovers in the arena count too.
#[track_caller]
pub fn assert_agrees_on(graph: &Graph, options: &Options, target: &Target, runs: &[Vec<Array>]) {
    let (mut executor, mut interpreter) = (load(graph, options, target), Interpreter::new(graph, &WEIGHTS));
    for inputs in runs {
        let expected = interpreter.run(inputs).unwrap();
        for (output, (got, expected)) in graph.outputs().iter().zip(run(&mut executor, inputs).iter().zip(&expected)) {
            if let Some(difference) = difference(got, expected, 5e-5) {
                panic!("`{}`: {difference}\n{target:?}\n{graph}", output.name);
            }
        }
    }
}

#[track_caller]
pub fn assert_agrees(graph: &Graph) {
    let runs = [random_inputs(graph, 0), random_inputs(graph, 1)];
    targets().iter().for_each(|target| assert_agrees_on(graph, &Options::default(), target, &runs));
}

pub fn seeded(cases: u32) -> proptest::test_runner::Config {
    let config = proptest::test_runner::Config::default();
    // PROPTEST_CASES asks for a longer search.
    let cases = if std::env::var_os("PROPTEST_CASES").is_some() { config.cases } else { cases };
    let rng_seed = proptest::test_runner::RngSeed::Fixed(2);
    proptest::test_runner::Config { cases, rng_seed, failure_persistence: None, max_shrink_iters: 200, ..config }
}

#[test]
fn small_values_do_not_agree_by_being_small() {
    let [small, twice] = [1e-7, 2e-7].map(|value| floats(&[1], &[value]));
    assert!(difference(&twice, &small, 1e-3).is_some() && difference(&small, &small, 1e-3).is_none());
}

pub fn plan_for(graph: &Graph, target: &Target) -> tenure::Plan {
    tenure::compile(graph, &Options::default(), target).unwrap_or_else(|error| panic!("{error}")).plan().clone()
}

/// How many of the plan's dispatches have a shader with this text.
pub fn dispatches_with(plan: &tenure::Plan, text: &str) -> usize {
    plan.dispatches().iter().filter(|it| plan.shaders[it.0.shader].contains(text)).count()
}

#[track_caller]
pub fn assert_agrees_when_portable(graph: &Graph) {
    assert_agrees_on(
        graph,
        &Options::default(),
        &Target::portable(),
        &[random_inputs(graph, 0), random_inputs(graph, 1)],
    );
}
