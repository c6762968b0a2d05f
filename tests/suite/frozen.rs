//! Frozen weights in fewer bits than `f32`: packed with scales, or in the model's own type and straight from its file.

use std::collections::HashMap;

use tenure::interp::Interpreter;
use tenure::layers::{Conv2d, Linear, Through};
use tenure::plan::Space;
use tenure::{
    Array, Artifact, Backward, Bytes, Checkpoint, DType, Encoding, Executor, Graph, Init, Loadable, Loss, Optimizer,
    Options, Precision, Target, Type, Weights,
};
use tenure_core::{Kind, Parameter, Wanted};

use crate::common::*;

const WIDTH: usize = 96;
const PACKED: [(Precision, i32); 2] = [(Precision::Q8, 8), (Precision::Q4, 4)];

/// Frozen layers of this type, each with a trained pair of thin ones beside it.
fn adapted(dtype: DType) -> Graph {
    let graph = trace(|t| {
        let frozen = |name: String, rows| {
            let ty = Type::new(dtype, [rows, WIDTH]);
            t.parameter(tenure::ir::Op::Weight, Parameter::new(name, ty, Init::Uniform(0.2), Kind::Trainable))
                .cast(DType::F32)
        };
        let table = frozen("table".into(), 301);
        let x = table.gather(0, (t.input("x", [12]).abs() * 300.0).cast(DType::I32));
        let x = (0..3).fold(x, |x, layer| {
            let low = x.through(format!("{layer}.a"), Linear::new(4)).through(format!("{layer}.b"), Linear::new(WIDTH));
            (x.matmul(frozen(format!("{layer}.base"), WIDTH).transpose(0, 1)) + low).tanh()
        });
        x.matmul(table.transpose(0, 1))
    });
    let adapters = (0..3).flat_map(|layer| [format!("{layer}.a"), format!("{layer}.b")]);
    graph
        .backward(
            &Backward::default()
                .wrt(adapters)
                .loss(Loss::Mse)
                .optimizer(Optimizer::Sgd { momentum: 0.0, weight_decay: 0.0 }),
        )
        .unwrap()
}

/// As docs/large-models.md defines it, for each weight that is large enough.
fn rounded_weights(graph: &Graph, bits: i32) -> HashMap<String, Array> {
    let lowest = -2f32.powi(bits - 1);
    let round = |group: &[f32]| {
        let extreme = group.iter().fold(0f32, |most, &it| if it.abs() > most.abs() { it } else { most });
        let steps = if bits == 4 { [0, -4, -8, -12, -16, 4, 8, 12] } else { [0, -1, -2, -3, -4, -5, -6, -7] };
        let with_step = |step: i8| {
            let scale = DType::BF16.round(extreme / (lowest * (1.0 + f32::from(step) / 128.0)));
            Vec::from_iter(group.iter().map(|it| (it / scale).round_ties_even().clamp(lowest, -lowest - 1.0) * scale))
        };
        let error = |rounded: &Vec<f32>| -> f64 {
            group.iter().zip(rounded).map(|(exact, it)| f64::from(exact - it).powi(2) * f64::from(exact.abs())).sum()
        };
        steps.map(with_step).into_iter().min_by(|a, b| error(a).total_cmp(&error(b))).unwrap()
    };
    let value = |parameter: &Parameter| {
        let array = parameter.load(&WEIGHTS).unwrap();
        let rounded = || Vec::from_iter(array.as_floats().unwrap().chunks(32).flat_map(round));
        (parameter.name.clone(), if parameter.ty.elements() < 1024 { array } else { floats(array.shape(), &rounded()) })
    };
    graph.parameters().iter().map(value).collect()
}

#[track_caller]
fn assert_runs_as(graph: &Graph, weights: &dyn Weights, executor: &mut Executor) {
    let mut interpreter = Interpreter::new(graph, weights);
    for inputs in [0, 1, 2].map(|seed| random_inputs(graph, seed)) {
        assert_close(&run(executor, &inputs)[0], &interpreter.run(&inputs).unwrap()[0], 1e-4);
    }
}

#[test]
fn adapters_train_on_packed_weights_that_are_stored_once_resident_or_streamed() {
    let graph = adapted(DType::F32);
    for ((precision, bits), target) in PACKED.into_iter().zip([Target::portable(), device().target().clone()]) {
        let packed_bytes = (301 + 3 * WIDTH) * WIDTH * (2 * bits as usize + 1) / 16;
        let options = Options::default().precision(precision);
        let mut resident = load(&graph, &options, &target);
        let stored = resident.plan().bytes_in(Space::Weights).0 as usize;
        assert!((packed_bytes..packed_bytes + 4096).contains(&stored), "{stored} for {packed_bytes}");
        let mut streamed = load(&graph, &options.budget(Bytes::kib(60)), &target);
        assert!(streamed.plan().streamed_bytes().0 > 0);
        let weights = rounded_weights(&graph, bits);
        [&mut resident, &mut streamed].into_iter().for_each(|executor| assert_runs_as(&graph, &weights, executor));
    }
}

#[test]
fn filters_and_single_rows_are_unpacked_too() {
    let graph = trace(|t| {
        let x = t.input("x", [1, 32, 5, 5]).through("conv", Conv2d::new(18, 3).padding(1)).tanh();
        x.narrow(1, 0, 16).narrow(2, 0, 2).narrow(3, 0, 2).flatten(1).through("fc", Linear::new(33))
    });
    for ((precision, bits), target) in PACKED.into_iter().flat_map(|it| targets().map(|target| (it, target))) {
        let mut executor = load(&graph, &Options::default().precision(precision), &target);
        assert_runs_as(&graph, &rounded_weights(&graph, bits), &mut executor);
    }
}

#[test]
fn a_group_of_zeros_stays_zero_and_a_nan_is_not_hidden() {
    let graph = trace(|t| t.input("x", [1, 32]).matmul(t.weight("w", [32, 32], Init::Fill(0.0)).transpose(0, 1)));
    let mut values = vec![0.0; 1024];
    (values[32], values[64]) = (f32::NAN, 1e-30);
    let weights = HashMap::from([("w".to_string(), floats(&[32, 32], &values))]);
    let program = tenure::compile(&graph, &Options::default().precision(Precision::Q4), device().target()).unwrap();
    let got = run(&mut Executor::load(&program, &weights, device()).unwrap(), &[floats(&[1, 32], &[1.0; 32])]);
    let got = got[0].as_floats().unwrap();
    assert!(got[0] == 0.0 && got[1].is_nan() && (got[2] / 1e-30 - 1.0).abs() < 0.01, "{got:?}");
}

#[test]
fn weights_are_streamed_from_their_file_in_their_own_type() {
    for (dtype, encoding) in [(DType::BF16, Encoding::BF16), (DType::F16, Encoding::F16), (DType::F32, Encoding::F32)] {
        let (graph, mut file) = (adapted(dtype), tempfile::NamedTempFile::new().unwrap());
        let types = Vec::from_iter(graph.parameters().iter().map(|it| (it.name.clone(), it.ty.clone())));
        let value =
            |name: &str| Ok(graph.parameters().iter().find(|it| it.name == name).unwrap().load(&WEIGHTS).unwrap());
        Checkpoint::write(&mut file, &[], &types, value).unwrap();
        let checkpoint = Checkpoint::open(file.path()).unwrap();

        let options = Options::default().budget(Bytes::kib(48));
        let program = tenure::compile(&graph, &options, device().target()).unwrap_or_else(|error| panic!("{error}"));
        let plan = program.plan();
        let streamed = plan.tensors.iter().filter(|it| plan.buffers[it.location.buffer].space == Space::Streamed);
        assert!(streamed.filter(|it| it.ty.elements() > 300).all(|it| it.encoding == encoding));
        let [lent, copied] =
            [&checkpoint as &dyn Weights, &WEIGHTS].map(|it| program.bytes_to_copy(it, Wanted::FromPlan(0)));
        assert!(lent < Bytes(256) && copied > Bytes::kib(80), "{lent}, {copied}");
        assert_runs_as(&graph, &WEIGHTS, &mut Executor::load(&program, &checkpoint, device()).unwrap());

        let mut bytes = Vec::new();
        Artifact::write(&mut bytes, &program, &checkpoint, &[]).unwrap();
        assert_runs_as(&graph, &WEIGHTS, &mut Executor::new(&Artifact::from_bytes(bytes).unwrap(), device()).unwrap());
    }
}

#[test]
fn resident_weights_keep_their_own_16_bits() {
    for target in targets() {
        let [narrow, wide] =
            [DType::BF16, DType::F32].map(|it| plan_for(&adapted(it), &target).bytes_in(Space::Weights));
        assert!(narrow.0 * 19 < wide.0 * 10, "{narrow}, {wide}");
        let graph = adapted(DType::BF16);
        assert_runs_as(&graph, &WEIGHTS, &mut load(&graph, &Options::default(), &target));
    }
}

#[test]
fn a_buffer_is_never_rounded() {
    let graph = trace(|t| {
        let table = Parameter::new("cosines", Type::new(DType::F32, [64, 32]), Init::Uniform(1.0), Kind::Buffer);
        t.parameter(tenure::ir::Op::Weight, table).gather(0, (t.input("x", [5]).abs() * 63.0).cast(DType::I32))
    });
    assert_runs_as(
        &graph,
        &WEIGHTS,
        &mut load(&graph, &Options::default().precision(Precision::Q4), device().target()),
    );
}
