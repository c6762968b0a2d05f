//! Generating text. `tests/pytorch/language_models.py` wrote the model, and transformers' reply beside it.

use std::io::Write;
use std::path::Path;
use std::process::Stdio;

use serde_json::{Value, json};
use tenure::jobs::{Ending, Sampling};
use tenure::{Choices, Generator};

use crate::cli::{assert_fails, command, json_of};
use crate::common::device;

pub const MODEL: &str = "tests/data/tiny/language";
/// `tenure compile tests/data/tiny/language --context 64`, in format version 8.
const VERSION_8: &str = "tests/data/tiny/artifact_v8.tenure";

pub fn expected() -> Value {
    serde_json::from_str(include_str!("../data/tiny/language/expected.json")).unwrap()
}

#[test]
fn the_library_streams_transformers_reply_from_a_folder_and_from_a_stored_artifact() {
    for model in [MODEL, VERSION_8] {
        let mut generator = Generator::open(model, Choices::default().open_on(device().clone()).unwrap()).unwrap();
        let mut sampling = Sampling::default();
        sampling.max_tokens = Some(24);
        for is_again in [false, true] {
            let mut shown = String::new();
            let reply = generator.generate(&"Hello".into(), &sampling, |piece| shown += piece).unwrap();
            assert_eq!((json!(reply.tokens), json!(shown)), (expected()["tokens"].clone(), expected()["text"].clone()));
            let cached = if is_again { reply.prompt_tokens - 1 } else { 0 };
            assert_eq!((reply.ending, reply.cached_tokens), (Some(Ending::MaxTokens), cached));
        }
    }
}

#[test]
fn an_artifact_holds_all_that_a_reply_needs_and_takes_what_was_planned() {
    let folder = tempfile::tempdir().unwrap();
    let (artifact, options) = (folder.path().join("model.tenure"), "--context 100 --precision f16");
    json_of(command(&format!("compile {MODEL} {options} -o")).arg(&artifact).env("WGPU_BACKEND", "noop"));
    std::fs::copy(Path::new(MODEL).join("config.json"), folder.path().join("config.json")).unwrap();
    let planned = json_of(command(&format!("plan {options}")).arg(folder.path()));
    assert_eq!(planned["cache_bytes"], 2 * 2 * 100 * 16 * 2);

    let reply = json_of(command("generate").arg(&artifact).args(["Hello", "--max-tokens", "8"]));
    assert_eq!(reply["tokens"].as_array().unwrap()[..], expected()["tokens"].as_array().unwrap()[..8]);
    assert_eq!(reply["planned_bytes"], planned["total_bytes"]);
    assert!(reply["tokens_per_s"].as_f64() > Some(0.0) && reply["prompt_tokens_per_s"].as_f64() > Some(0.0));
    assert_eq!(
        json_of(command("bench --runs 1 --dim tokens=7").arg(&artifact))["planned_bytes"],
        planned["total_bytes"]
    );
    assert_fails(command("generate --context 50").arg(&artifact).arg("Hello"), 2, "compiled for a context of 100");
}

#[test]
fn stdout_has_the_text_alone_and_a_prompt_may_come_from_stdin() {
    let mut generate = command(&format!("generate {MODEL} - --max-tokens 24 --temperature 0"));
    let mut child = generate.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap();
    child.stdin.take().unwrap().write_all(b"Hello").unwrap();
    let printed = String::from_utf8(child.wait_with_output().unwrap().stdout).unwrap();
    assert_eq!(printed, format!("{}\n", expected()["text"].as_str().unwrap()));
}

#[test]
fn what_cannot_be_done_is_refused_with_its_cause() {
    let cases = [
        (format!("generate {MODEL} Hello --raw --context 5"), 2, "the prompt has 6 tokens, and the context holds 5"),
        (format!("generate {MODEL} Hello --temperature -1"), 2, "the temperature is -1"),
        (format!("plan {MODEL} --batch 2"), 2, "takes no batch"),
        (format!("plan {MODEL} --budget 100KiB"), 1, "a smaller --context"),
        (format!("run {MODEL} photos/cat.jpg"), 2, "language model"),
        ("plan resnet18 --context 5".into(), 2, "only a language model has a context"),
        ("generate resnet18 Hello".into(), 1, "is no language model"),
        ("generate tests/data/tiny/artifact_v7.tenure Hello".into(), 1, "is no language model"),
        ("generate hf:owner/repo Hello".into(), 1, "HF_HUB_OFFLINE"),
    ];
    cases.iter().for_each(|(arguments, status, complaint)| assert_fails(&mut command(arguments), *status, complaint));
}

#[test]
fn on_any_gpu_each_further_layer_takes_seven_dispatches_for_a_token() {
    let folder = tempfile::tempdir().unwrap();
    let dispatches = |layers: usize, precision: &str| {
        let config = json!({
            "model_type": "llama", "vocab_size": 5000, "hidden_size": 256, "intermediate_size": 512,
            "num_hidden_layers": layers, "num_attention_heads": 4, "num_key_value_heads": 2,
        });
        std::fs::write(folder.path().join("config.json"), config.to_string()).unwrap();
        json_of(command(&format!("plan --precision {precision}")).arg(folder.path()))["dispatches"].as_u64().unwrap()
    };
    ["f32", "q4"].iter().for_each(|precision| assert_eq!(dispatches(3, precision) - dispatches(2, precision), 7));
}
