//! Describing a device, planning for it elsewhere, and the estimate of time.

use std::time::Duration;

use serde_json::Value;
use tenure::layers::{Linear, Through};
use tenure::{Bytes, Graph, Options, Plan, Speed, Target};

use crate::cli::{assert_fails, command, json_of};
use crate::common::*;

const MODEL: &str = "tests/data/tiny/model.onnx --shape 2x3x4x4";
/// A card with bindings of 1 GiB, in format version 1.
const CARD: &str = "tests/data/tiny/target_v1.json";

fn plan_for(graph: &Graph, options: &Options, change: impl FnOnce(&mut Speed)) -> Plan {
    tenure::compile(graph, options, &Target::portable().with(|it| change(&mut it.speed))).unwrap().plan().clone()
}

#[test]
fn a_described_device_is_planned_for_without_it_and_runs_the_result() {
    let folder = tempfile::tempdir().unwrap();
    let [card, artifact] = ["card.json", "model.tenure"].map(|name| folder.path().join(name));
    std::fs::write(&card, command("devices --describe").output().unwrap().stdout).unwrap();
    let (described, name) = Target::from_json(&std::fs::read_to_string(&card).unwrap()).unwrap();
    assert_eq!(
        (&described.limits, &described.tuning, name),
        (&device().target().limits, &device().target().tuning, device().to_string())
    );
    assert_ne!(described.speed, device().target().speed);

    json_of(
        command(&format!("compile {MODEL} --target")).arg(&card).arg("-o").arg(&artifact).env("WGPU_BACKEND", "noop"),
    );
    assert_eq!(tenure::Artifact::open(&artifact).unwrap().plan().target, described);
    json_of(command("bench --runs 1").arg(&artifact));
    assert_eq!(json_of(command("check tests/data/gradient --target").arg(&card))["failed"], 0);
}

#[test]
fn a_file_brings_its_limits_however_a_shell_saved_it() {
    let job = "plan vgg16 --target";
    let has_pieces = |plan: &Value| plan["measures"].to_string().contains("pieces");
    let clean = json_of(&mut command(&format!("{job} {CARD}")));
    assert!(!has_pieces(&clean) && has_pieces(&json_of(&mut command(&format!("{job} portable")))));

    let (folder, text) = (tempfile::tempdir().unwrap(), std::fs::read_to_string(CARD).unwrap());
    let (card, marked) = (folder.path().join("card.json"), format!("\u{feff}{}", text.replace('\n', "\r\n")));
    for bytes in [marked.as_bytes().to_vec(), marked.encode_utf16().flat_map(u16::to_le_bytes).collect()] {
        std::fs::write(&card, bytes).unwrap();
        assert_eq!(json_of(command(job).arg(&card)), clean);
    }
}

#[test]
fn a_file_of_version_2_brings_its_matrix_units() {
    let text = std::fs::read_to_string("tests/data/tiny/target_v2.json").unwrap();
    let (card, name) = Target::from_json(&text).unwrap();
    assert_eq!(card.matrices, Some(tenure::Matrices { size: 16, largest_subgroup: 32 }));
    assert_eq!(card.to_json(&name), serde_json::from_str::<Value>(&text).unwrap());
    let refusal = Target::from_json(&text.replace("\"size\": 16", "\"size\": 12")).unwrap_err();
    assert!(refusal.to_string().contains("`matrices` must have a `size` of 8 or 16"), "{refusal}");
}

#[test]
fn a_file_that_describes_no_device_is_refused_by_its_fault() {
    let (folder, text) = (tempfile::tempdir().unwrap(), std::fs::read_to_string(CARD).unwrap());
    let card = folder.path().join("card.json");
    let edited = |pointer: &str, value: u64| {
        let mut json: Value = serde_json::from_str(&text).unwrap();
        *json.pointer_mut(pointer).unwrap() = value.into();
        json.to_string()
    };
    let cases = [
        (edited("/tenure_target", 3), "format version 3"),
        (edited("/speed/flops_per_second", 0), "nonzero"),
        (edited("/limits/offset_alignment_bytes", 0), "`offset_alignment_bytes` must be a power of two"),
        (edited("/limits/offset_alignment_bytes", 48), "`offset_alignment_bytes` must be a power of two"),
        (edited("/limits/max_bindings", 3), "`max_bindings` must be at least 4"),
        (edited("/limits/max_workgroups_per_dimension", 1), "`max_workgroups_per_dimension` must be at least 65535"),
        (edited("/limits/max_binding_bytes", 1 << 32), "`max_binding_bytes` must be at most 4294967295"),
        (text.replace("max_bindings", "max_bindigns"), "max_bindigns"),
        (text[..100].into(), "describes no device"),
        (json_of(&mut command("devices")).to_string(), "try `tenure devices --describe` to write one"),
    ];
    for (content, complaint) in cases {
        std::fs::write(&card, content).unwrap();
        assert_fails(command(&format!("plan {MODEL} --target")).arg(&card), 1, complaint);
    }
    assert_fails(&mut command(&format!("plan {MODEL} --target absent.json")), 1, "cannot read `absent.json`");
    assert_fails(&mut command(&format!("plan {MODEL} --target portabel")), 2, "portable, portable-cpu, device");
}

#[test]
fn the_estimate_adds_up_each_step_at_the_targets_speed() {
    let graph = trace(|t| t.input("x", [64, 128]).through("fc", Linear::new(32).without_bias()));
    let plan = plan_for(&graph, &Options::default(), |speed| {
        *speed = Speed {
            flops_per_second: 2 * 64 * 128 * 32,
            memory_bytes_per_second: 4 * (64 * 128 + 128 * 32 + 64 * 32) / 2,
            transfer_bytes_per_second: 4 * (64 * 128 + 64 * 32) / 4,
            dispatch_time: Duration::from_secs(8),
            transfer_time: Duration::from_secs(8),
        }
    });
    assert_eq!(plan.estimated_time().as_secs_f64().round(), 1.0 + 2.0 + 4.0 + 8.0 + 2.0 * 8.0);
}

#[test]
fn slow_transfers_make_the_search_stream_less() {
    let graph = trace(|t| (0..4).fold(t.input("x", [256, 256]), |x, layer| x.through(layer, Linear::new(256)).tanh()));
    let options = Options::default().budget(Bytes::kib(1200));
    let [slow, quick] = [1_000_000, u64::MAX].map(|rate| {
        plan_for(&graph, &options, |speed| {
            (speed.transfer_bytes_per_second, speed.transfer_time) = (rate, Duration::ZERO)
        })
    });
    assert!(slow.streamed_bytes() < quick.streamed_bytes() && slow.dispatch_count() > quick.dispatch_count());
}
