//! The command line, as scripts use it.

use std::process::Command;

use serde_json::{Value, json};
use tenure::data::npy;
use tenure::interp::Interpreter;
use tenure::{Array, Builtin, DType, RandomWeights};

use crate::common::{assert_close, random_inputs};

const CASES: &str = "tests/data/forward";

pub fn command(arguments: &str) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_tenure"));
    command.args(arguments.split_whitespace()).env("HF_HUB_OFFLINE", "1");
    command
}

#[track_caller]
pub fn json_of(command: &mut Command) -> Value {
    let output = command.arg("--json").output().unwrap();
    assert!(
        output.status.success(),
        "{}{}",
        String::from_utf8_lossy(&output.stdout),
        String::from_utf8_lossy(&output.stderr)
    );
    serde_json::from_slice(&output.stdout).unwrap()
}

#[track_caller]
pub fn assert_fails(command: &mut Command, status: i32, complaint: &str) {
    let output = command.output().unwrap();
    let message = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.code() == Some(status) && message.contains(complaint), "{}: {message}", output.status);
}

#[test]
fn check_passes_the_forward_cases_on_both_targets() {
    for target in ["device", "portable"] {
        let report = json_of(&mut command(&format!("check {CASES} --target {target}")));
        assert_eq!((&report["passed"], &report["failed"]), (&json!(18), &json!(0)));
        assert!(report["cases"].as_array().unwrap().iter().all(|case| case["dispatches"].as_u64() > Some(0)));
    }
}

#[test]
fn check_fails_a_wrong_answer() {
    let (folder, source) = (tempfile::tempdir().unwrap(), std::path::Path::new(CASES).join("clip_empty_optional"));
    std::fs::create_dir(folder.path().join("test_data_set_0")).unwrap();
    std::fs::copy(source.join("model.onnx"), folder.path().join("model.onnx")).unwrap();
    for name in ["input_0.pb", "output_0.pb"] {
        std::fs::copy(source.join("test_data_set_0/input_0.pb"), folder.path().join("test_data_set_0").join(name))
            .unwrap();
    }
    let output = command("check").arg(folder.path()).output().unwrap();
    assert_eq!(output.status.code(), Some(1));
    assert!(String::from_utf8_lossy(&output.stdout).contains("elements differ"));
}

#[test]
fn run_writes_an_inner_layer_for_a_float64_file() {
    let folder = tempfile::tempdir().unwrap();
    let graph = Builtin::named("inception-regressor").unwrap().graph([2, 3, 40, 48], 1).unwrap();
    let graph = graph.select_outputs(&["branches.3"]).unwrap();
    let inputs = random_inputs(&graph, 0);
    npy::write(folder.path().join("a=b.npy"), &inputs[0].cast(DType::F64)).unwrap();
    let report = json_of(command("run inception-regressor a=b.npy --output branches.3 -o out").current_dir(&folder));
    assert_eq!(report["outputs"], json!({ "branches.3": [2, 32, 40, 48] }));
    let expected = Interpreter::new(&graph, &RandomWeights::default()).run(&inputs).unwrap();
    assert_close(&npy::read(folder.path().join("out/branches.3.npy")).unwrap(), &expected[0], 1e-5);
}

#[test]
fn photos_give_the_same_rows_in_any_grouping_and_upright() {
    let rows = |batch: usize| {
        let folder = tempfile::tempdir().unwrap();
        let photos = "photos/cat.jpg photos/coffee.jpg tests/data/photos/sideways.jpg";
        let arguments = format!("run inception-regressor {photos} --output branches.3.0 --batch {batch} -o");
        json_of(command(&arguments).arg(folder.path()));
        npy::read(folder.path().join("branches.3.0.npy")).unwrap()
    };
    let alone = rows(1);
    assert_close(&rows(2), &alone, 1e-6);
    let photos = Vec::from_iter(alone.as_floats().unwrap().chunks(3 * 40 * 48));
    let distance = |a: &[f32], b: &[f32]| a.iter().zip(b).map(|(a, b)| (a - b).abs()).sum::<f32>() / a.len() as f32;
    assert!(distance(photos[0], photos[2]) < 0.05 && distance(photos[0], photos[1]) > 0.5);
}

#[test]
fn plan_needs_no_device_and_its_parts_add_up() {
    let plan = json_of(command("plan resnet18 --batch 4 --weights hf:timm/anything").env("WGPU_BACKEND", "noop"));
    let bytes = |key: &str| plan[key].as_u64().unwrap();
    assert_eq!((&plan["fits"], bytes("batch"), bytes("gradient_bytes")), (&json!(true), 4, 0));
    assert_eq!(bytes("total_bytes"), bytes("weight_bytes") + bytes("arena_bytes") + bytes("staging_bytes"));
    // torchvision lists 1.814 billion multiply-adds for one image.
    assert_eq!(bytes("flops") / 8_000_000, 1814);
    let end = |tensor: &Value| tensor["offset"].as_u64().unwrap() + tensor["bytes"].as_u64().unwrap();
    assert_eq!(plan["tensors"].as_array().unwrap().iter().map(end).max(), Some(bytes("arena_bytes")));
}

#[test]
fn inspect_lists_dimensions_and_layers() {
    let report = json_of(&mut command("inspect resnet18"));
    assert_eq!(report["inputs"][0]["shape"], json!(["batch", 3, "height", "width"]));
    assert!(report["layers"].as_array().unwrap().contains(&json!("layer4.1.conv2")));
    assert_eq!(json_of(&mut command(&format!("inspect {CASES}/shape_chain/model.onnx")))["unsupported"], json!([]));
}

#[test]
fn bench_reports_the_plan_of_the_same_device_and_each_kernel() {
    let model = "inception-regressor --output branches.0 --target portable";
    let (bench, plan) =
        (json_of(&mut command(&format!("bench {model} --runs 2"))), json_of(&mut command(&format!("plan {model}"))));
    assert_eq!(bench["planned_bytes"], plan["total_bytes"]);
    assert!(bench["median_ms"].is_f64() && bench["first_result_s"].is_f64());
    let profile = json_of(&mut command(&format!("bench {model} --runs 1 --profile")));
    assert_eq!(profile["kernels"][0]["layer"], "branches.0.0");
}

#[test]
fn without_an_adapter_the_package_is_named() {
    assert!(json_of(&mut command("devices"))["devices"][0]["max_binding_bytes"].as_u64() >= Some(128 << 20));
    for arguments in ["devices", "bench resnet18"] {
        assert_fails(command(arguments).env("WGPU_BACKEND", "noop"), 1, "mesa-vulkan-drivers libvulkan1");
    }
}

#[test]
fn mistakes_get_their_cause_and_status() {
    let folder = tempfile::tempdir().unwrap();
    let channels_last = folder.path().join("x.npy");
    npy::write(&channels_last, &Array::new([1, 40, 48, 3], vec![0.0; 5760]).unwrap()).unwrap();
    let expected =
        "`input` must be f32[batch x 3 x height x width], but it is f32[1x40x48x3]\n  it looks channels-last";
    assert_fails(command("run inception-regressor").arg(&channels_last), 1, expected);
    for (arguments, status, complaint) in [
        ("run resnet19 photos/cat.jpg", 1, "neither a file nor one of resnet18"),
        ("run inception-regressor", 1, "was not given"),
        ("run inception-regressor tests/data/photos/cut_short.jpg", 1, "cut short"),
        ("run inception-regressor Cargo.toml", 1, "no JPEG, PNG"),
        ("run tests/data/forward/odd_channels/model.onnx photos/cat.jpg", 2, "--preprocess"),
        ("plan Cargo.toml", 1, "no ONNX model"),
        ("plan resnet18 --output layer9", 1, "no layer named `layer9`"),
        ("plan resnet18 --dim seq=3", 1, "no dimension named `seq`"),
        ("plan resnet18 --batch 0", 2, "no whole number from 1"),
        ("plan resnet18 --batch 2000000000", 1, "above the limit"),
        ("plan vgg16 --shape 1x3x8x8", 1, "vgg16 cannot take an input of this size: features.23"),
        ("bench resnet18 --device nonesuch", 1, "no adapter matches"),
    ] {
        assert_fails(&mut command(arguments), status, complaint);
    }
}

#[cfg(unix)]
#[test]
fn bash_completes_commands_and_options() {
    let script = json_of(&mut command("completions bash"))["script"].as_str().unwrap().to_owned();
    for (words, expected) in [("tenure emb", "embed\n"), ("tenure plan --bud", "--budget\n")] {
        let ask = format!(
            r#"COMP_WORDS=({words}); COMP_CWORD=$((${{#COMP_WORDS[@]}} - 1)); _tenure tenure "${{COMP_WORDS[COMP_CWORD]}}""#
        );
        let output = Command::new("bash").arg("-c").arg(format!("{script}\n{ask}; echo $COMPREPLY")).output().unwrap();
        assert_eq!(String::from_utf8_lossy(&output.stdout), expected);
    }
}
