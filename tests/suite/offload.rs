//! Steps that the device cannot hold at all: state on the host, tiles under backward, and activations that wait there.

use tenure::interp::Interpreter;
use tenure::layers::{BatchNorm, Conv2d, Linear, Through};
use tenure::plan::{Measure, Space, Step};
use tenure::trace::Pool;
use tenure::{
    Array, Artifact, Backward, Bytes, DType, Error, Executor, Graph, Init, Loss, Mode, Optimizer, Options, Plan,
    Program, Target, Tensor, Tracer,
};

use crate::common::*;

const MOMENTUM: Optimizer = Optimizer::Sgd { momentum: 0.9, weight_decay: 0.01 };

fn block<'t>(x: Tensor<'t>, name: &str, channels: usize) -> Tensor<'t> {
    let x = x.through(format!("{name}.conv"), Conv2d::new(channels, 3).padding(1).without_bias());
    x.through(format!("{name}.norm"), BatchNorm::new()).tanh()
}

fn unet([batch, height, width]: [usize; 3], channels: usize) -> Graph {
    let tracer = Tracer::with_mode(Mode::TRAINING);
    let fine = block(block(tracer.input("x", [batch, 1, height, width]), "in", channels), "down", channels);
    let coarse = block(fine.max_pool(&Pool::new([2, 2])), "middle", 2 * channels).resize_nearest([height, width]);
    tracer.output("y", block(tracer.concat(&[fine, coarse], 1), "up", channels).through("head", Conv2d::new(1, 1)));
    tracer.finish().unwrap()
}

/// With a table that both embeds and scores, attention, and norms. Its output is the loss of the next tokens.
fn language_model(tokens: usize, words: usize) -> Graph {
    trace(|t| {
        let ids = (t.input("x", [tokens + 1]).abs() * (words - 1) as f32).cast(DType::I64);
        let table = t.weight("table", [words, 32], Init::Uniform(0.5));
        let mut x = table.gather(0, ids.narrow(0, 0, tokens));
        let linear = |x: _, name: &str, width| Tensor::through(x, name, Linear::new(width));
        let normed = x.standardize(&[1], 1e-5);
        let [query, key, value] = ["q", "k", "v"].map(|name| linear(normed, name, 32));
        x = x + query.matmul(key.transpose(0, 1)).softmax(-1).matmul(value);
        x = x + linear(linear(x.standardize(&[1], 1e-5), "up", 96).tanh(), "down", 32);
        x.matmul(table.transpose(0, 1)).cross_entropy(ids.narrow(0, 1, tokens))
    })
}

fn within(graph: &Graph, budget: Bytes, target: &Target) -> Program {
    let program = tenure::compile(graph, &Options::default().budget(budget), target);
    let program = program.unwrap_or_else(|error| panic!("{error}"));
    assert!(program.plan().total_bytes() <= budget);
    program
}

/// The inputs of a step. With accumulation, every second updates.
fn inputs_of(graph: &Graph, step: u64) -> Vec<Array> {
    let given = |(input, random): (&tenure::ir::Named, Array)| match &*input.name {
        "learning_rate" => floats(&[], &[0.05]),
        _ if random.dtype() == DType::Bool => floats(&[], &[(step % 2) as f32]).cast(DType::Bool),
        _ => random,
    };
    graph.inputs().iter().zip(random_inputs(graph, step)).map(given).collect()
}

#[track_caller]
fn assert_trains_as(graph: &Graph, executor: &mut Executor) {
    let mut interpreter = Interpreter::new(graph, &WEIGHTS);
    for step in 0..5 {
        let inputs = inputs_of(graph, step);
        let pairs = run(executor, &inputs).into_iter().zip(interpreter.run(&inputs).unwrap());
        pairs.for_each(|(got, expected)| assert_close(&got, &expected, 2e-4));
    }
}

fn has(plan: &Plan, is_it: fn(&Measure) -> bool) -> bool {
    plan.measures.iter().any(is_it)
}

fn step_of_language_model(request: Backward) -> Graph {
    language_model(96, 1024).backward(&request.loss(Loss::Output).optimizer(MOMENTUM)).unwrap()
}

#[test]
fn one_image_trains_in_tiles_through_its_norms() {
    let graph = unet([1, 64, 24], 8).backward(&Backward::default().loss(Loss::Mse).optimizer(MOMENTUM)).unwrap();
    let program = within(&graph, Bytes::kib(140), device().target());
    let plan = program.plan();
    assert!(
        has(plan, |it| matches!(it, Measure::Sweeps { .. })) && has(plan, |it| matches!(it, Measure::Spilling { .. }))
    );
    assert!(plan.arena_tensors().all(|tensor| tensor.ty.elements() < 8 * 64 * 24));
    assert_trains_as(&graph, &mut Executor::load(&program, &WEIGHTS, device()).unwrap());
}

#[test]
fn a_language_model_trains_with_its_state_on_the_host_and_never_has_its_logits_whole() {
    let mut clipped = Backward::default();
    (clipped.clip_norm, clipped.accumulation) = (Some(0.5), Some(2));
    for (request, target) in [(Backward::default(), &Target::portable()), (clipped, device().target())] {
        let graph = step_of_language_model(request);
        let program = within(&graph, Bytes::kib(256), target);
        let plan = program.plan();
        assert!(
            plan.bytes_in(Space::HostState) > Bytes::kib(256) && plan.host_bytes() >= plan.bytes_in(Space::HostState)
        );
        assert!(plan.arena_tensors().all(|tensor| tensor.ty.elements() <= 96 * 1024 / 8));
        assert_trains_as(&graph, &mut Executor::load(&program, &WEIGHTS, device()).unwrap());
    }
}

#[test]
fn a_failed_step_changes_nothing_on_the_host() {
    let graph = step_of_language_model(Backward::default());
    let program = within(&graph, Bytes::kib(256), device().target());
    let mut executor = Executor::load(&program, &WEIGHTS, device()).unwrap();
    let state = |executor: &mut Executor| {
        Vec::from_iter(
            program.manifest().slots.iter().map(|slot| executor.read_state(&slot.name).unwrap().to_le_bytes()),
        )
    };
    let first = state(&mut executor);
    run(&mut executor, &inputs_of(&graph, 0));
    let second = state(&mut executor);
    let mut beyond = vec![0.5; 97];
    beyond[96] = 2.0;
    let failure = executor.run(&[("x", floats(&[97], &beyond)), ("learning_rate", floats(&[], &[0.05]))]).unwrap_err();
    assert!(failure.to_string().contains("label") && first != second && state(&mut executor) == second, "{failure}");
}

#[test]
fn a_later_plan_and_an_artifact_share_the_state_on_the_host() {
    let request = Backward::default().loss(Loss::Output).optimizer(MOMENTUM);
    let [long, short] = [96, 48].map(|tokens| language_model(tokens, 1024).backward(&request).unwrap());
    let mut program = within(&long, Bytes::kib(256), device().target());
    let sizes = |plan: &Plan| [plan.total_bytes(), plan.bytes_in(Space::HostState), plan.bytes_in(Space::Host)];
    let before = sizes(program.plan());
    program.extend(&short).unwrap();
    assert_eq!(sizes(program.plan()), before);
    let mut bytes = Vec::new();
    Artifact::write(&mut bytes, &program, &WEIGHTS, &[]).unwrap();
    let mut executor = Executor::new(&Artifact::from_bytes(bytes).unwrap(), device()).unwrap();
    let roomy = tenure::compile_all(&[long.clone(), short.clone()], &Options::default(), device().target()).unwrap();
    let mut roomy = Executor::load(&roomy, &WEIGHTS, device()).unwrap();
    for (step, graph) in (0..).zip([&short, &long, &short, &long]) {
        let inputs = inputs_of(graph, step);
        assert_close(&run(&mut executor, &inputs)[0], &run(&mut roomy, &inputs)[0], 1e-5);
    }
}

#[test]
fn a_recurrent_layer_reads_its_weights_from_the_host() {
    let graph = trace(|t| {
        let x = (0..6).fold(t.input("x", [8, 64]), |x, layer| x.through(layer, Linear::new(64)).tanh());
        let weight = t.weight("again", [64, 64], Init::Uniform(0.1));
        t.repeat(8, |body| {
            let hidden = body.carry(x.narrow(0, 0, 1));
            let next = (hidden.matmul(weight) + body.chunk(x, 0)).tanh();
            body.update(hidden, next);
            body.collect(next, 0);
        })[1]
    });
    let graph = graph.backward(&Backward::default().loss(Loss::Mse).optimizer(MOMENTUM)).unwrap();
    let program = within(&graph, Bytes::kib(64), device().target());
    assert!(has(program.plan(), |it| matches!(it, Measure::HostState { .. })));
    assert_trains_as(&graph, &mut Executor::load(&program, &WEIGHTS, device()).unwrap());
}

#[test]
fn the_checker_rejects_a_slot_that_never_comes_home_and_a_tensor_that_never_left() {
    let program = within(&step_of_language_model(Backward::default()), Bytes::kib(256), &Target::portable());
    for space in [Space::HostState, Space::Host] {
        let mut plan = program.plan().clone();
        let is_port = |id| plan.outputs.iter().any(|port| port.tensor == id);
        let goes_there =
            |step: &Step| matches!(step, Step::Transfer(it) if plan.space_of(it.to) == space && !is_port(it.to));
        let download = plan.steps.iter().position(goes_there).unwrap();
        plan.steps.remove(download);
        plan.tensors.iter_mut().for_each(|tensor| tensor.span = tenure::plan::Span::at(0));
        let error = plan.check().unwrap_err().to_string();
        assert!(error.contains("a handover reads") || error.contains("a transfer reads"), "{error}");
    }
}

#[test]
fn a_job_that_the_host_cannot_hold_is_refused_when_it_starts() {
    let graph = step_of_language_model(Backward::default());
    let mut manifest = within(&graph, Bytes::kib(256), &Target::portable()).manifest().clone();
    let buffers = manifest.plans[0].buffers.iter_mut();
    buffers.filter(|it| it.space == Space::HostState).for_each(|it| it.bytes = Bytes::gib(1 << 20));
    let error = Executor::load(&Hollow(manifest), &WEIGHTS, device()).err().unwrap();
    assert!(matches!(error, Error::OutOfHostMemory(_)) && error.to_string().contains("the host has no room"));
}

/// It fails where a weight is read.
struct Hollow(tenure::Manifest);

impl tenure::Loadable for Hollow {
    fn manifest(&self) -> &tenure::Manifest {
        &self.0
    }

    fn resident_tensors(&self) -> Vec<&tenure::plan::PlacedTensor> {
        Vec::new()
    }

    fn residents<'a>(&'a self, _: &'a dyn tenure::Weights, _: tenure_core::Wanted<'_>) -> tenure_core::Residents<'a> {
        Box::new([()].into_iter().map(|()| panic!("a weight is read")))
    }

    fn bytes_to_copy(&self, _: &dyn tenure::Weights, _: tenure_core::Wanted<'_>) -> Bytes {
        Bytes(0)
    }
}

/// Pieces begin at other batches for each size, and so do windows of more than 2^31 elements.
#[test]
fn memory_grows_no_faster_than_the_batch() {
    let mut random = fastrand::Rng::with_seed(3);
    for _ in 0..3 {
        let (height, width, channels) =
            (32 * random.usize(20..=32), 32 * random.usize(20..=32), 8 * random.usize(3..=4));
        let arena = |batch: usize| {
            let step = unet([batch, height, width], channels).backward(&Backward::default().loss(Loss::Mse)).unwrap();
            plan_for(&step, &Target::portable()).lower_bound.0 as f64 / batch as f64
        };
        let (one, batch) = (arena(1), random.usize(4..=7));
        for batch in [2, batch, batch + 1] {
            let share = arena(batch) / one;
            assert!(share <= 1.1, "a row of {batch} takes {share} of one alone at {channels}x{height}x{width}");
        }
    }
}
