//! The file that a run resumes from. `docs/training.md` has its format.

use std::collections::HashSet;
use std::path::Path;

use serde_json::{Value, json};
use tenure_core::shape::join;
use twox_hash::XxHash64;

use super::batches::Batches;
use super::history::{Evaluation, History};
use super::setup::Setup;
use crate::failure::{Failure, Result};
use crate::ir::{Kind, Parameter};
use crate::jobs::present_weights::{COUNT, PresentWeights};
use crate::monitor::{Monitor, Notice, Unit};
use crate::{Array, Checkpoint, Loss, Network, Optimizer, Remedy, Setting, Words};

const VERSION: &str = "2";
/// The settings that version 1 lacks.
const SINCE_VERSION_2: [&str; 3] = ["network", "outputs", "data fingerprint"];
const VERSION_KEY: &str = "tenure_checkpoint";
const LOSSES: &str = "history.losses";

/// All that must stay the same for a resumed run to continue this one: whatever decides the steps, except the learning
/// rate and their number. Its keys and spellings are part of the format.
pub fn settings(setup: &Setup<'_>, batches: &Batches<'_>) -> Result<Value> {
    let _task = setup.monitor.begin("reading the data", Unit::Nothing);
    let (samples, request) = (batches.samples, setup.gradients.request.clone().unwrap_or_default());
    let ends = [samples.input(0, batches.preprocess)?, samples.input(samples.len() - 1, batches.preprocess)?];
    let values = ends.iter().chain([&samples.targets]).flat_map(|array| array.scalars());
    let checksum = values.fold(0u32, |sum, value| sum.wrapping_mul(31).wrapping_add((value.to_f64() as f32).to_bits()));
    let network = match &setup.model.network {
        Network::Onnx(model) => format!("ONNX {:016x}", XxHash64::oneshot(0, &model.structure())),
        _ => setup.model.name.clone(),
    };
    Ok(json!({
        "network": network,
        "outputs": setup.model.outputs,
        "samples": samples.len(),
        "data checksum": format!("{checksum:08x}"),
        "data fingerprint": format!("{:016x}", samples.fingerprint()?),
        "input": ends[0].ty().to_string(),
        "preprocessing": batches.preprocess.map(|preprocess| preprocess.settings().worded(&StoredWords)),
        "batch": batches.size,
        "seed": batches.seed,
        "shuffle": batches.shuffles,
        "crop": batches.augment.crop,
        "flip": batches.augment.flip,
        "batch statistics": setup.gradients.mode(0).batch_statistics,
        "wrt": request.wrt,
        "loss": request.loss.map(stored_loss),
        "optimizer": request.optimizer.map(stored_optimizer),
    }))
}

/// How the format spells the settings for photos.
struct StoredWords;

impl Words for StoredWords {
    fn name(&self, setting: &Setting) -> String {
        let name = match setting {
            Setting::Resize => "resize",
            Setting::Crop => "crop",
            Setting::Interpolation => "interpolation",
            Setting::Mean => "mean",
            Setting::Std => "std",
            other => unreachable!("{other:?} is no setting for photos"),
        };
        format!("--{name}")
    }

    fn separator(&self) -> &'static str {
        " "
    }
}

fn stored_loss(loss: Loss) -> String {
    match loss {
        Loss::CrossEntropy => "cross-entropy".into(),
        Loss::Mse => "mse".into(),
        Loss::InfoNce { temperature } => format!("info-nce {temperature}"),
        other => format!("{other:?}"),
    }
}

fn stored_optimizer(optimizer: Optimizer) -> String {
    match optimizer {
        Optimizer::Sgd { momentum, weight_decay } => format!("sgd {}", join([momentum, weight_decay], " ")),
        Optimizer::Adam { weight_decay } => format!("adam {weight_decay}"),
        Optimizer::AdamW { weight_decay } => format!("adamw {weight_decay}"),
        other => format!("{other:?}"),
    }
}

pub fn save(
    path: &Path,
    present: &mut PresentWeights<'_>,
    mut extras: Vec<(String, Array)>,
    history: &History,
    settings: &Value,
) -> Result<()> {
    let evaluations = Value::from_iter(history.evaluations.iter().map(|it| json!([it.step, it.loss, it.accuracy])));
    let notes =
        [(VERSION_KEY, VERSION.into()), ("settings", settings.to_string()), ("evaluations", evaluations.to_string())];
    extras.push((LOSSES.into(), Array::new([history.losses.len()], history.losses.clone())?));
    present.write(path, true, &notes, &extras)
}

pub fn open(
    path: &Path,
    settings: &Value,
    parameters: &[Parameter],
    monitor: &dyn Monitor,
) -> Result<(Checkpoint, History)> {
    let open = || {
        let checkpoint = Checkpoint::open(path)?;
        check_settings(&checkpoint, settings, unknown_settings(&checkpoint, monitor)?)?;
        check_tensors(&checkpoint, parameters)?;
        history(&checkpoint).map(|history| (checkpoint, history))
    };
    open().map_err(|failure| failure.within(format!("cannot resume from `{}`", path.display())))
}

/// The settings that its version does not store.
fn unknown_settings(checkpoint: &Checkpoint, monitor: &dyn Monitor) -> Result<&'static [&'static str]> {
    match checkpoint.note(VERSION_KEY) {
        Some(VERSION) => Ok(&[]),
        Some("1") => {
            let note = "a checkpoint of version 1 knows its data only by the targets and by two samples";
            monitor.notice(Notice::Note(note.into()));
            Ok(&SINCE_VERSION_2)
        }
        Some(other) => Err(Failure::unsuitable(format!(
            "it has format version {other}, and this Tenure reads up to {VERSION}; upgrade Tenure"
        ))),
        None => Err(Failure::unsuitable("it is no training checkpoint")
            .trying([Remedy::Give(Setting::Weights).to("start from it")])),
    }
}

fn check_settings(checkpoint: &Checkpoint, settings: &Value, unknown: &[&str]) -> Result<()> {
    let stored: Value = serde_json::from_str(note(checkpoint, "settings")?)?;
    let mut known = settings.as_object().into_iter().flatten().filter(|(key, _)| !unknown.contains(&key.as_str()));
    match known.find(|(key, now)| stored[key] != **now) {
        Some((key, now)) => Err(of_another_run(
            format!("it was made with {key} {}, and this run has {now}", stored[key]),
            "that run's settings",
        )),
        None => Ok(()),
    }
}

fn history(checkpoint: &Checkpoint) -> Result<History> {
    let rows: Vec<(usize, Option<f64>, Option<f64>)> = serde_json::from_str(note(checkpoint, "evaluations")?)?;
    let evaluation =
        |(step, loss, accuracy): (_, Option<f64>, _)| Evaluation { step, loss: loss.unwrap_or(f64::NAN), accuracy };
    let losses = checkpoint.read(LOSSES)?;
    let losses = losses.as_floats().ok_or_else(|| Failure::unsuitable("its losses are no floats"))?.to_vec();
    Ok(History { losses, evaluations: rows.into_iter().map(evaluation).collect() })
}

fn note<'a>(checkpoint: &'a Checkpoint, key: &str) -> Result<&'a str> {
    checkpoint.note(key).ok_or_else(|| Failure::unsuitable(format!("it lacks its {key}")))
}

fn of_another_run(problem: String, same: &str) -> Failure {
    Failure::unsuitable(problem).trying([Remedy::other(same), Remedy::Change(Setting::Destination)])
}

/// An optimiser's state follows from the settings, and version 1 left an ONNX file's scalars in that file.
fn check_tensors(checkpoint: &Checkpoint, parameters: &[Parameter]) -> Result<()> {
    for Parameter { name, ty, .. } in
        parameters.iter().filter(|it| it.kind != Kind::Training && !it.ty.shape.is_empty())
    {
        if checkpoint.shape(name) != Some(&ty.shape) {
            return Err(of_another_run(format!("it has no `{name}` of {ty}"), "the same model"));
        }
    }
    let known = HashSet::<&str>::from_iter(parameters.iter().map(|parameter| &*parameter.name).chain([LOSSES]));
    let is_left_over = |name: &&str| !known.contains(name) && !name.starts_with("optimizer.") && !name.ends_with(COUNT);
    match checkpoint.names().find(is_left_over) {
        Some(name) => Err(of_another_run(format!("this model has no place for its `{name}`"), "the same model")),
        None => Ok(()),
    }
}
