//! Small valid files, each damaged in a few places. `fuzz/` searches further with the same readers.

use std::path::{Path, PathBuf};

use fastrand::Rng;
use tenure::{Array, Artifact, Bytes, Executor, Init, Loss, Optimizer, Options, Target};
use tenure_fuzz::mutate::{self, Mutation};
use tenure_fuzz::read;

use crate::common::*;

/// How many of `count` mutations `is_taken` takes. Each that panics is saved, and all are named at the end.
fn taken(files: &[Vec<u8>], mutation: Mutation, count: u64, is_taken: impl Fn(&[u8]) -> bool + Sync) -> usize {
    let (mut taken, mut panicked) = (0, Vec::new());
    for seed in 0..count {
        let mut random = Rng::with_seed(seed);
        let file = files[seed as usize % files.len()].clone();
        let bytes = (0..random.usize(1..=3)).fold(file, |bytes, _| mutation(&bytes, &mut random));
        match std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| is_taken(&bytes))) {
            Ok(is_taken) => taken += usize::from(is_taken),
            Err(_) => {
                panicked.push(Path::new(env!("CARGO_TARGET_TMPDIR")).join(format!("mutation-{count}-{seed}")));
                std::fs::write(panicked.last().unwrap(), bytes).unwrap();
            }
        }
    }
    assert_eq!(panicked, Vec::<PathBuf>::new());
    taken
}

fn tiny(name: &str) -> Vec<u8> {
    std::fs::read(Path::new("tests/data/tiny").join(name)).unwrap()
}

#[test]
fn of_models_compile_or_are_refused() {
    let cases = ["forward", "gradient"].map(|kind| Path::new("tests/data").join(kind).read_dir().unwrap());
    let mut paths = Vec::from_iter(cases.into_iter().flatten().map(|case| case.unwrap().path().join("model.onnx")));
    paths.sort();
    let mut models = Vec::from_iter(paths.iter().map(|path| std::fs::read(path).unwrap()));
    models.retain(|bytes| bytes.len() < 8000);
    let compiled = taken(&models, mutate::protobuf, 7000, |bytes| read::onnx(bytes).is_some());
    assert!((700..3500).contains(&compiled), "{compiled}");
}

fn written(graph: &tenure::Graph, options: &Options) -> Vec<u8> {
    let (program, mut file) = (tenure::compile(graph, options, &Target::portable()).unwrap(), Vec::new());
    Artifact::write(&mut file, &program, &WEIGHTS, &[]).unwrap();
    file
}

/// Whether it runs. A changed shader or count may rightly run for ever, so those are only loaded.
fn runs(artifact: &Artifact, shaders: &[String]) -> bool {
    let is_short = |plan: &tenure::Plan| {
        let repeats: u64 = plan.flat_steps().iter().map(|step| step.1.min(1000)).sum();
        repeats < 1000 && plan.total_bytes() < Bytes::mib(8) && plan.shaders.iter().all(|it| shaders.contains(it))
    };
    let is_run = artifact.manifest().plans.iter().all(is_short);
    let Some(Ok(mut executor)) = is_run.then(|| Executor::new(artifact, device())) else { return false };
    let plan = artifact.plan();
    let inputs = Vec::from_iter(plan.inputs.iter().map(|port| {
        let ty = &plan[port.tensor].ty;
        (&port.name, Array::new(&*ty.shape, vec![1.0; ty.elements()]).unwrap().cast(ty.dtype))
    }));
    artifact.manifest().slots.iter().for_each(|slot| _ = executor.read_state(&slot.name));
    let fewer = Vec::from_iter(inputs.iter().map(|(name, array)| (name, array.rows(0..3).unwrap_or(array.clone()))));
    executor.run(&inputs).is_ok() | executor.run(&fewer).is_ok()
}

#[test]
fn of_artifacts_run_or_are_refused() {
    let scaled = |rows| trace(|t| t.input("x", [rows, 64]) * t.weight("w", [64], Init::Uniform(1.0)));
    let sgd = Optimizer::Sgd { momentum: 0.9, weight_decay: 0.0 };
    let artifacts = [
        written(&scaled(4), &Options::default().any_batch()),
        written(&scaled(64), &Options::default().budget(Bytes::kib(4))),
        written(
            &scaled(4).backward(&tenure::Backward::default().loss(Loss::Mse).optimizer(sgd)).unwrap(),
            &Options::default(),
        ),
    ];
    let plans = artifacts.iter().flat_map(|bytes| read::artifact(bytes).unwrap().manifest().plans.clone());
    let shaders = Vec::from_iter(plans.flat_map(|plan| plan.shaders));
    let run =
        taken(&artifacts, mutate::artifact, 3000, |bytes| read::artifact(bytes).is_some_and(|it| runs(&it, &shaders)));
    assert!((150..1500).contains(&run), "{run}");
}

#[test]
fn of_tensor_and_data_files_are_read_or_refused() {
    let tensor = std::fs::read("tests/data/forward/odd_channels/test_data_set_0/output_0.pb").unwrap();
    let npy = tempfile::NamedTempFile::new().unwrap().into_temp_path();
    tenure::data::npy::write(&npy, &floats(&[2, 3], &[0.5; 6])).unwrap();
    let files = [tiny("checkpoint_v1.safetensors"), tensor, std::fs::read(npy).unwrap()];
    assert!((1..1500).contains(&taken(&files, mutate::raw, 1500, read::tensor_files)));
    assert!((1..500).contains(&taken(&[tiny("data.npz")], mutate::raw, 500, read::data_files)));
}
