//! What each measure achieves, and what a user is told when none is enough.

use serde_json::Value;
use tenure::layers::{BatchNorm, Conv2d, Linear, Through};
use tenure::plan::{Measure, Space, Step};
use tenure::trace::Pool;
use tenure::{Artifact, Backward, Bytes, Executor, Graph, Init, Loss, Mode, Optimizer, Options, Plan, Target, Tracer};

use crate::cli::{assert_fails, command, json_of};
use crate::common::*;

const SGD: &str = "--loss cross-entropy --optimizer sgd --momentum 0.9";
const MIB: u64 = 1 << 20;

fn number(plan: &Value, key: &str) -> u64 {
    plan[key].as_u64().unwrap()
}

fn plan_within(graph: &Graph, budget: Bytes) -> Plan {
    let program = tenure::compile(graph, &Options::default().budget(budget), &Target::portable());
    program.unwrap_or_else(|error| panic!("{error}")).plan().clone()
}

/// Checks the answers of the plan that takes this share of the memory, and gives that plan.
fn agreeing_plan(graph: &Graph, share: f64) -> Plan {
    let plain = plan_within(graph, Bytes::gib(1));
    let budget = Bytes(((plain.total_bytes() - plain.staging_bytes()).0 as f64 * share) as u64);
    let runs = [0, 1].map(|seed| random_inputs(graph, seed));
    assert_agrees_on(graph, &Options::default().budget(budget), &Target::portable(), &runs);
    plan_within(graph, budget)
}

fn encoder(mode: Mode, shape: [usize; 4]) -> Graph {
    let tracer = Tracer::with_mode(mode);
    let mut x = tracer.input("x", shape);
    for number in 0..3 {
        x = x.through(format!("conv{number}"), Conv2d::new(16, 3).padding(1).without_bias());
        x = x.through(format!("norm{number}"), BatchNorm::new()).tanh();
    }
    tracer.output("y", x.mean(&[2, 3], false).dropout(0.2).through("fc", Linear::new(6)));
    tracer.finish().unwrap()
}

#[test]
fn the_documented_jobs_fit_their_budgets() {
    let jobs = [
        ("vgg16 --batch 16".into(), 128, 0.0),
        ("resnet101 --batch 32".into(), 192, 0.0),
        ("inception-regressor --batch 256".into(), 32, 0.0),
        ("inception-regressor --batch 100003".into(), 32, 0.0),
        ("resnet50 --shape 1x3x1536x1536".into(), 192, 0.25),
        (format!("resnet50 --batch 32 {SGD}"), 1800, 0.0),
        (format!("resnet50 --batch 184 {SGD}"), 4352, 0.1),
        (format!("resnet50 --batch 184 {SGD}"), 3072, 0.35),
        (format!("resnet50 --batch 184 {SGD}"), 1755, 0.5),
        (format!("vgg16 --batch 176 {SGD}"), 2048, 0.0),
        ("fpn-p3 --batch 40 --loss info-nce --freeze-norm".into(), 512, 0.35),
    ];
    for (job, budget, most_extra) in jobs {
        let plan = json_of(&mut command(&format!("plan {job} --budget {budget}MiB")));
        let (again, flops) = (number(&plan, "recomputed_flops") as f64, number(&plan, "flops") as f64);
        assert!(number(&plan, "total_bytes") <= budget * MIB && again <= most_extra * (flops - again), "{job}");
    }
}

#[test]
fn a_generous_budget_changes_nothing() {
    let job = format!("plan resnet18 --shape 8x3x32x32 {SGD}");
    let plain = json_of(&mut command(&job));
    assert_eq!(json_of(&mut command(&format!("{job} --budget {}", plain["total_bytes"]))), plain);
}

#[test]
fn a_refusal_names_the_smallest_budget_and_the_layer_in_the_way() {
    let job = format!("plan resnet18 --shape 64x3x64x64 {SGD}");
    let output = command(&format!("{job} --budget 1MB --json")).output().unwrap();
    let refused: Value = serde_json::from_slice(&output.stdout).unwrap();
    assert_eq!((output.status.code(), refused["fits"].as_bool()), (Some(1), Some(false)));
    let message = refused["error"].as_str().unwrap();
    assert!(
        message.contains("`bn1` normalises over the whole batch of 64") && message.contains("--freeze-norm"),
        "{message}"
    );

    let advised = message.split("try --budget ").nth(1).unwrap().split(',').next().unwrap();
    for budget in [advised, &refused["min_budget_bytes"].to_string()] {
        json_of(&mut command(&format!("{job} --budget {budget}")));
    }
    assert_fails(&mut command("plan resnet18 --budget lots"), 2, "512MiB");
    assert_fails(&mut command("plan resnet18 --batch max"), 2, "needs a budget\n  try --budget");
}

#[test]
fn the_largest_batch_fits_whole_and_the_next_does_not() {
    let (request, budget) = (Backward::default().loss(Loss::CrossEntropy), Bytes::mib(3));
    let graph = |rows| encoder(Mode::EVALUATION, [rows, 3, 16, 16]).backward(&request).unwrap();
    let graphs = |rows| Ok::<_, tenure::CompileError>(vec![graph(rows)]);
    let rows =
        tenure::largest_batch(graphs, (1, 10_000), &Options::default().budget(budget), &Target::portable()).unwrap();
    let whole =
        |rows| tenure::compile(&graph(rows), &Options::default().budget(budget).whole_batch(), &Target::portable());
    assert!(whole(rows).unwrap().plan().recomputed_flops == 0 && whole(rows + 1).is_err());

    let plan = json_of(&mut command("plan inception-regressor --batch max --budget 100MiB"));
    assert!((98 * MIB..=100 * MIB).contains(&number(&plan, "total_bytes")) && number(&plan, "batch") > 40);
}

#[test]
fn chunks_accumulate_a_step_with_the_same_dropout() {
    let request = Backward::default().loss(Loss::Mse).optimizer(Optimizer::Sgd { momentum: 0.9, weight_decay: 0.1 });
    let mode = Mode { batch_statistics: false, ..Mode::TRAINING };
    let plan = agreeing_plan(&encoder(mode, [23, 3, 12, 12]).backward(&request).unwrap(), 0.3);
    assert!(matches!(plan.measures[..], [Measure::Chunks { batch: 23, rows: 2.. }, ..]) && plan.recomputed_flops == 0);
}

#[test]
fn a_loss_that_couples_the_rows_takes_two_passes() {
    let request = Backward::default().loss(Loss::InfoNce { temperature: 0.1 });
    let plan = agreeing_plan(&encoder(Mode::EVALUATION, [22, 3, 12, 12]).backward(&request).unwrap(), 0.2);
    assert!(plan.measures.contains(&Measure::TwoPasses { coupling: "loss".into() }), "{:?}", plan.measures);
}

#[test]
fn batch_statistics_are_recomputed_around_and_never_chunked() {
    let request = Backward::default().loss(Loss::Mse);
    let plan = agreeing_plan(&encoder(Mode::TRAINING, [16, 3, 12, 12]).backward(&request).unwrap(), 0.8);
    assert!(matches!(plan.measures[..], [Measure::Recomputation { .. }, ..]), "{:?}", plan.measures);
}

#[test]
fn one_large_image_is_tiled_through_resizes_and_moves_in_bands() {
    let graph = trace(|t| {
        let fine = t.input("x", [1, 3, 96, 20]).through("in", Conv2d::new(16, 5).padding(2)).relu();
        let coarse =
            fine.max_pool(&Pool::new([3, 3]).stride(2).padding(1)).through("mid", Conv2d::new(16, 3).padding(1));
        (fine + coarse.resize_nearest([96, 20])).through("out", Conv2d::new(8, 3).dilation(2).padding(2))
    });
    let plan = agreeing_plan(&graph, 0.4);
    assert!(
        matches!(plan.measures[..], [Measure::Tiles { .. }, ..]) && plan.recomputed_flops > 0,
        "{:?}",
        plan.measures
    );
    assert!(plan.arena_tensors().all(|tensor| !tensor.ty.shape.contains(&96)));
}

#[test]
fn masks_replace_the_activations_of_frozen_layers() {
    let graph = trace(|t| {
        let x = (0..6).fold(t.input("x", [1, 32, 12, 12]), |x, number| x.through(number, Conv2d::new(32, 1)).relu());
        x.max_pool(&Pool::new([2, 2])).total()
    });
    let plan = agreeing_plan(&graph.backward(&Backward::default().wrt(["x"])).unwrap(), 0.75);
    assert!(matches!(plan.measures[..], [Measure::Masks { count: 6.. }, ..]), "{:?}", plan.measures);
}

#[test]
fn a_slot_in_pieces_is_trained_and_read_back_whole() {
    let request = Backward::default().loss(Loss::Mse).optimizer(Optimizer::Adam { weight_decay: 0.0 });
    let graph = trace(|t| t.input("x", [5, 40]).through("fc", Linear::new(30))).backward(&request).unwrap();
    let trained = |max_binding| {
        let mut executor =
            load(&graph, &Options::default(), &Target::portable().with(|it| it.max_binding = max_binding));
        (0..3).for_each(|seed| _ = run(&mut executor, &random_inputs(&graph, seed)));
        executor.read_state("fc.weight").unwrap()
    };
    assert_close(&trained(Bytes(1024)), &trained(Bytes::mib(1)), 1e-4);
}

#[test]
fn a_table_above_the_binding_limit_is_gathered_from() {
    let graph = trace(|t| {
        let rows = (t.input("x", [7]).abs() * 299.0).cast(tenure::DType::I32);
        t.weight("table", [300, 16], Init::Uniform(1.0)).gather(0, rows).tanh()
    });
    let target = Target::portable().with(|it| it.max_binding = Bytes::kib(8));
    for graph in [graph.clone(), graph.backward(&Backward::default()).unwrap()] {
        assert_agrees_on(&graph, &Options::default(), &target, &[random_inputs(&graph, 0)]);
    }
}

#[test]
fn a_streamed_table_is_gathered_from_two_pieces_at_a_time() {
    let graph = trace(|t| {
        let rows = (t.input("x", [3]).abs() * 4095.0).cast(tenure::DType::I32);
        t.weight("table", [4096, 16], Init::Uniform(1.0)).gather(0, rows).tanh()
    });
    let (options, target) = (Options::default().budget(Bytes::kib(128)), Target::portable());
    assert_agrees_on(&graph, &options, &target, &[random_inputs(&graph, 0)]);
    let plan = plan_within(&graph, Bytes::kib(128));
    assert!(plan.bytes_in(Space::Arena) < Bytes::kib(3 * 16), "{plan}");
}

#[test]
fn an_artifact_keeps_its_budget_for_any_batch() {
    let (graph, budget) = (encoder(Mode::EVALUATION, [8, 3, 12, 12]), Bytes::kib(40));
    let program = tenure::compile(&graph, &Options::default().any_batch().budget(budget), &Target::portable()).unwrap();
    assert!(program.plan().total_bytes() <= budget && program.plan().bytes_in(Space::Streamed).0 > 0);
    let mut bytes = Vec::new();
    Artifact::write(&mut bytes, &program, &WEIGHTS, &[]).unwrap();
    let larger = encoder(Mode::EVALUATION, [11, 3, 12, 12]);
    let inputs = random_inputs(&larger, 0);
    let expected = tenure::interp::Interpreter::new(&larger, &WEIGHTS).run(&inputs).unwrap();
    let mut executor = Executor::new(&Artifact::from_bytes(bytes).unwrap(), device()).unwrap();
    assert_close(&run(&mut executor, &inputs)[0], &expected[0], 1e-5);
}

#[test]
fn the_checker_rejects_a_wrong_transfer() {
    let plan = plan_within(&trace(|t| t.input("x", [64, 256]).exp()), Bytes::kib(16));
    let rejection = |position: usize, damage: fn(&mut tenure::plan::Transfer)| {
        let mut plan = plan.clone();
        let bodies = plan
            .steps
            .iter_mut()
            .filter_map(|step| if let Step::Repeat { body, .. } = step { Some(body) } else { None });
        let mut transfers =
            bodies.flatten().filter_map(|step| if let Step::Transfer(it) = step { Some(it) } else { None });
        damage(transfers.nth(position).unwrap());
        plan.check().unwrap_err().to_string()
    };
    assert!(rejection(0, |upload| upload.window.starts[0] += 1).contains("outside the host's tensor"));
    assert!(rejection(1, |download| download.window.advance = None).contains("twice"));
    assert!(rejection(0, |upload| upload.to = upload.from).contains("between the host and the device"));
}

#[test]
fn an_input_in_pieces_is_read_through_a_reshape_that_no_box_follows() {
    let graph = trace(|t| t.input("x", [2240]).reshape([7, 320]).narrow(1, 0, 40).exp());
    let target = Target::portable().with(|it| it.max_binding = Bytes::kib(2));
    assert_agrees_on(&graph, &Options::default(), &target, &[random_inputs(&graph, 0)]);
}
