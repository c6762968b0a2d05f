//! Compiling to a file, and running from it.

use std::collections::BTreeSet;
use std::path::Path;

use naga::TypeInner;
use naga::back::{hlsl, msl, spv};
use naga::valid::{Capabilities, ValidationFlags, Validator};
use serde_json::json;
use tenure::data::npy;
use tenure::interp::Interpreter;
use tenure::{Artifact, ArtifactError, Backward, Device, Executor, Options, OwnWeights, Shapes, Target, onnx};

use crate::cli::{assert_fails, command, json_of};
use crate::common::*;

const MODEL: &str = "tests/data/tiny/model.onnx";
/// `tenure compile tests/data/tiny/model.onnx --shape 2x3x4x4`, in format version 1.
const VERSION_1: &[u8] = include_bytes!("../data/tiny/artifact_v1.tenure");
/// The same with `--budget 2200B`, which chunks and streams, in format version 2.
const VERSION_2: &[u8] = include_bytes!("../data/tiny/artifact_v2.tenure");
/// The same as version 1 with `--precision f16`, which has overflow flags, in format version 3.
const VERSION_3: &[u8] = include_bytes!("../data/tiny/artifact_v3.tenure");
/// The same with `--shape 8x3x4x4 --precision f16 --budget 3400B --tune --target portable`, in format version 4.
const VERSION_4: &[u8] = include_bytes!("../data/tiny/artifact_v4.tenure");
/// [`training_step`] for the portable target, whose updates share dispatches, in format version 6.
const VERSION_6: &[u8] = include_bytes!("../data/tiny/artifact_v6.tenure");
/// The same in its least budget, where the state is on the host, in format version 7.
const VERSION_7: &[u8] = include_bytes!("../data/tiny/artifact_v7.tenure");

fn reference(shape: [usize; 4]) -> (tenure::Array, tenure::Array) {
    let graph = onnx::Model::open(MODEL).unwrap().import(&Shapes::default().input("input", shape), &[]).unwrap();
    let mut inputs = random_inputs(&graph, 0);
    let expected = Interpreter::new(&graph, &OwnWeights).run(&inputs).unwrap().remove(0);
    (inputs.remove(0), expected)
}

fn compile(model: &Path, options: &str, out: &Path) -> Vec<u8> {
    json_of(command(&format!("compile {options} -o")).args([out, model]).env("WGPU_BACKEND", "noop"));
    std::fs::read(out).unwrap()
}

#[test]
fn compiling_needs_no_device_is_reproducible_and_outlives_the_model() {
    let folder = tempfile::tempdir().unwrap();
    let [model, artifact, x] = ["model.onnx", "model.tenure", "x.npy"].map(|name| folder.path().join(name));
    std::fs::copy(MODEL, &model).unwrap();
    let options = "--batch 4 --dim height=5,9 --dim width=6";
    assert!(compile(&model, options, &artifact) == compile(&model, options, &artifact));
    std::fs::remove_file(model).unwrap();

    let planned = json_of(command("plan").arg(&artifact))["total_bytes"].clone();
    for shape in [[1, 3, 5, 6], [4, 3, 9, 6], [11, 3, 5, 6]] {
        let (input, expected) = reference(shape);
        npy::write(&x, &input).unwrap();
        assert_eq!(
            json_of(command("run").args([&artifact, &x]).arg("-o").arg(folder.path()))["planned_bytes"],
            planned
        );
        assert_close(&npy::read(folder.path().join("output.npy")).unwrap(), &expected, 1e-5);
    }
    assert_eq!(json_of(command("inspect").arg(&artifact))["inputs"][0]["shape"], json!(["batch", 3, "height", 6]));
    assert_eq!(json_of(command("bench --batch 7 --dim height=5 --runs 1").arg(&artifact))["planned_bytes"], planned);
    npy::write(&x, &reference([2, 3, 7, 6]).0).unwrap();
    assert_fails(command("run").args([&artifact, &x]), 1, "there are plans for Nx3x5x6, Nx3x9x6");
    assert_fails(command("plan --backward").arg(&artifact), 2, "compiled already");
}

#[test]
fn a_range_takes_one_plan() {
    let folder = tempfile::tempdir().unwrap();
    let [artifact, x] = ["model.tenure", "x.npy"].map(|name| folder.path().join(name));
    let bytes = compile(Path::new(MODEL), "--batch 3 --dim height=4..20 --dim width=5,6", &artifact);
    assert_eq!(Artifact::from_bytes(bytes).unwrap().manifest().plans.len(), 2);
    for (shape, model) in [([1, 3, 4, 6], &*artifact), ([7, 3, 20, 5], &artifact), ([2, 3, 11, 5], Path::new(MODEL))] {
        let (input, expected) = reference(shape);
        npy::write(&x, &input).unwrap();
        json_of(command("run --dim height=4..20").args([model, &x]).arg("-o").arg(folder.path()));
        assert_close(&npy::read(folder.path().join("output.npy")).unwrap(), &expected, 1e-5);
    }
    npy::write(&x, &reference([2, 3, 21, 6]).0).unwrap();
    let refusal = "axis 2 of the input `input` is 21, outside the range of `height`, 4 to 20";
    assert_fails(command("run").args([&artifact, &x]), 1, refusal);
    assert_fails(command("run --dim height=4..20").args([Path::new(MODEL), &x]), 1, refusal);
    assert_fails(&mut command("plan resnet18 --dim height=9..4"), 2, "the least comes first: 4..9");
    let planned =
        |options: &str| json_of(&mut command(&format!("plan {options}")))["lower_bound_bytes"].as_f64().unwrap();
    for model in ["resnet18", "vgg16", "inception-regressor", "fpn-p3"] {
        let (fixed, range) =
            (planned(&format!("{model} --dim height=96")), planned(&format!("{model} --dim height=1..96")));
        assert!(range <= 1.25 * fixed, "{model} takes {range}, and {fixed} for its greatest size");
    }
}

#[test]
fn an_artifact_keeps_its_photo_settings() {
    let folder = tempfile::tempdir().unwrap();
    let (artifact, settings) = (folder.path().join("model.tenure"), "--resize 12 --crop 8 --mean 0.5 --std 0.2");
    compile(Path::new(MODEL), &format!("{settings} --emit-wgsl {}", folder.path().display()), &artifact);
    assert!(std::fs::read_to_string(folder.path().join("0-0.wgsl")).unwrap().contains("@compute"));
    let direct = json_of(&mut command(&format!("run {MODEL} photos/cat.jpg {settings} --target portable")));
    assert_eq!(json_of(command("run").arg(&artifact).arg("photos/cat.jpg"))["predictions"], direct["predictions"]);
}

fn training_step() -> tenure::Graph {
    let graph = onnx::Model::open(MODEL).unwrap().import(&Shapes::default().input("input", [2, 3, 4, 4]), &[]).unwrap();
    let optimizer = tenure::Optimizer::Sgd { momentum: 0.9, weight_decay: 0.0 };
    graph.backward(&tenure::Backward::default().loss(tenure::Loss::Mse).optimizer(optimizer)).unwrap()
}

fn assert_trains_as_its_graph_does(artifact: &Artifact) {
    let graph = training_step();
    let (mut executor, mut interpreter) =
        (Executor::new(artifact, device()).unwrap(), Interpreter::new(&graph, &OwnWeights));
    for seed in 0..3 {
        let inputs = [&random_inputs(&graph, seed)[..2], &[floats(&[], &[0.1])]].concat();
        let ruinous = [("input", &inputs[0]), ("target", &inputs[1]), ("learning_rate", &floats(&[], &[f32::NAN]))];
        assert!(executor.run(&ruinous).unwrap_err().to_string().contains("`learning_rate` is NaN"));
        assert_close(&run(&mut executor, &inputs)[0], &interpreter.run(&inputs).unwrap()[0], 1e-5);
    }
}

#[test]
fn a_stored_training_step_trains_as_its_graph_does() {
    let [joined, offloaded] = [VERSION_6, VERSION_7].map(|it| Artifact::from_bytes(it).unwrap());
    assert!(joined.plan().dispatches().iter().any(|(dispatch, _)| !dispatch.others.is_empty()));
    assert!(offloaded.plan().bytes_in(tenure::plan::Space::HostState).0 > 0);
    [joined, offloaded].iter().for_each(assert_trains_as_its_graph_does);
}

#[test]
fn the_command_writes_a_training_step() {
    let folder = tempfile::tempdir().unwrap();
    let options = "--shape 2x3x4x4 --loss mse --optimizer sgd --momentum 0.9";
    let artifact = Artifact::from_bytes(compile(Path::new(MODEL), options, &folder.path().join("step.tenure")));
    assert_trains_as_its_graph_does(&artifact.unwrap());
    let with_rate = format!("compile {MODEL} {options} --lr 0.1 -o");
    assert_fails(command(&with_rate).arg(folder.path().join("step.tenure")), 2, "the input `learning_rate`");
}

#[test]
fn a_file_of_each_version_runs_on_a_device_with_the_default_limits() {
    let instance = tenure::wgpu::Instance::new(tenure::wgpu::InstanceDescriptor::new_without_display_handle_from_env());
    let adapter = pollster::block_on(instance.request_adapter(&Default::default())).unwrap();
    let (device, queue) = pollster::block_on(adapter.request_device(&Default::default())).unwrap();
    let (device, (input, expected)) = (Device::from_wgpu(device, queue), reference([3, 3, 4, 4]));
    for (bytes, tolerance) in [(VERSION_1, 1e-5), (VERSION_2, 1e-5), (VERSION_3, 2e-3), (VERSION_4, 2e-3)] {
        let mut executor = Executor::new(&Artifact::from_bytes(bytes).unwrap(), &device).unwrap();
        assert_close(&executor.run(&[("input", &input)]).unwrap()["output"], &expected, tolerance);
    }
}

#[test]
fn a_cut_altered_or_newer_file_is_refused() {
    let refusal = |bytes: Vec<u8>| Artifact::from_bytes(bytes).err().unwrap();
    for position in (12..VERSION_1.len()).step_by(97).chain([VERSION_1.len() - 1]) {
        assert!(matches!(refusal(VERSION_1[..position].into()), ArtifactError::Damaged));
        let mut altered = VERSION_1.to_vec();
        altered[position] ^= 1;
        assert!(matches!(refusal(altered), ArtifactError::Damaged));
    }
    assert!(refusal([&VERSION_1[..8], &[99], &VERSION_1[9..]].concat()).to_string().contains("format version 99"));
    assert!(matches!(refusal(Vec::new()), ArtifactError::Foreign(_)));
}

#[test]
fn a_broken_plan_under_a_right_checksum_is_refused() {
    let mut bytes = VERSION_1[..VERSION_1.len() - 4].to_vec();
    let reads = bytes.windows(10).position(|text| text == br#""reads":[0"#).unwrap();
    bytes[reads + 9] = b'9';
    bytes.extend(crc32fast::hash(&bytes).to_le_bytes());
    assert!(Artifact::from_bytes(bytes).err().unwrap().to_string().contains("invalid plan"));
}

#[test]
fn every_kernel_translates_to_spirv_msl_and_hlsl_and_nests_no_local_arrays() {
    let cases =
        ["forward", "gradient"].into_iter().flat_map(|kind| Path::new("tests/data").join(kind).read_dir().unwrap());
    let mut graphs = Vec::from_iter(cases.filter_map(|case| {
        let model = onnx::Model::open(case.unwrap().path().join("model.onnx")).unwrap();
        let graph = model.import(&Shapes::default(), &[]).ok()?;
        let inputs = graph.inputs().iter().filter(|input| graph.type_of(input).dtype.is_float());
        let names = inputs.map(|it| &it.name).chain(graph.parameters().iter().map(|it| &it.name));
        let request = Backward::default().wrt(names);
        Some(if request.wrt.is_empty() { graph } else { graph.backward(&request).unwrap() })
    }));
    assert!(graphs.len() >= 20);
    graphs.push(trace(|t| (t.uniform([8], 0).sin() % 0.3).cast(tenure::DType::F16).cast(tenure::DType::BF16)));
    let varying = trace(|t| {
        let x = t.input("x", vec![t.dim("batch", 1..=3), t.dim("seq", 1..=40), 8.into()]);
        x.matmul(x.transpose(1, 2)).softmax(-1).mean(&[0, 1], false)
    });
    graphs.push(varying.backward(&Backward::default().wrt(["x"])).unwrap());
    let software =
        Target::portable().with(|it| (it.class, it.subgroup_size) = (tenure::DeviceClass::Software, Some(8)));
    for (graph, target) in graphs.iter().flat_map(|graph| [(graph, Target::portable()), (graph, software.clone())]) {
        let halves = Options::default().precision(tenure::Precision::F16);
        let programs = [Options::default(), halves].map(|it| tenure::compile(graph, &it, &target).unwrap());
        for wgsl in BTreeSet::from_iter(programs.iter().flat_map(|program| &program.plan().shaders)) {
            let module = naga::front::wgsl::parse_str(wgsl).unwrap();
            // One of NVIDIA's drivers reads zeros from a local array of arrays under a computed index.
            let is_flat = |ty: naga::Handle<naga::Type>| match module.types[ty].inner {
                TypeInner::Array { base, .. } => {
                    matches!(module.types[base].inner, TypeInner::Scalar(_) | TypeInner::Vector { .. })
                }
                _ => true,
            };
            let shared = module.global_variables.iter().filter(|(_, it)| it.space == naga::AddressSpace::WorkGroup);
            let inner = |&ty: &naga::Handle<naga::Type>| match module.types[ty].inner {
                TypeInner::Array { base, .. } => Some(base),
                _ => None,
            };
            let shared = BTreeSet::from_iter(shared.flat_map(|(_, it)| std::iter::successors(Some(it.ty), inner)));
            assert!(module.types.iter().all(|(ty, _)| is_flat(ty) || shared.contains(&ty)));
            let info = Validator::new(ValidationFlags::all(), Capabilities::all()).validate(&module).unwrap();
            assert!(
                !spv::write_vec(&module, &info, &spv::Options { lang_version: (1, 3), ..Default::default() }, None)
                    .unwrap()
                    .is_empty()
            );
            let metal = msl::Options { lang_version: (2, 2), ..Default::default() };
            let (_, translated) = msl::write_string(&module, &info, &metal, &Default::default()).unwrap();
            assert!(translated.entry_point_names[0].is_ok());
            let (mut text, options, pipeline) =
                (String::new(), hlsl::Options::default(), hlsl::PipelineOptions::default());
            let reflection = hlsl::Writer::new(&mut text, &options, &pipeline).write(&module, &info, None).unwrap();
            assert!(reflection.entry_point_names[0].is_ok());
        }
    }
}
