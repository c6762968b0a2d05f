//! The file that a run resumes from. `docs/training.md` has its format.

use std::collections::HashSet;
use std::path::Path;

use crate::ir::{Kind, Parameter};
use crate::{Array, Checkpoint};
use anyhow::{Context, Result, bail, ensure};
use serde_json::{Value, json};

use super::history::{Evaluation, History};
use super::state::{COUNT, State};

const VERSION: &str = "2";
/// The settings that version 1 lacks.
const SINCE_VERSION_2: [&str; 3] = ["network", "outputs", "data fingerprint"];
const VERSION_KEY: &str = "tenure_checkpoint";
const LOSSES: &str = "history.losses";

/// `settings` are all that must stay the same for a resumed run to continue this one.
pub fn save(
    path: &Path,
    state: &mut State<'_>,
    mut extras: Vec<(String, Array)>,
    history: &History,
    settings: &Value,
) -> Result<()> {
    let evaluations = Value::from_iter(history.evaluations.iter().map(|it| json!([it.step, it.loss, it.accuracy])));
    let notes =
        [(VERSION_KEY, VERSION.into()), ("settings", settings.to_string()), ("evaluations", evaluations.to_string())];
    extras.push((LOSSES.into(), Array::new([history.losses.len()], history.losses.clone())?));
    state.write(path, true, &notes, &extras)
}

pub fn open(path: &Path, settings: &Value, parameters: &[Parameter]) -> Result<(Checkpoint, History)> {
    let open = || {
        let checkpoint = Checkpoint::open(path)?;
        let unknown: &[&str] = match checkpoint.note(VERSION_KEY) {
            Some(VERSION) => &[],
            Some("1") => {
                eprintln!("note: a checkpoint of version 1 knows its data only by the targets and by two samples");
                &SINCE_VERSION_2
            }
            Some(other) => {
                bail!("it has format version {other}, and this Tenure reads up to {VERSION}; upgrade Tenure")
            }
            None => bail!("it is no training checkpoint; to start from its weights, give it as --weights"),
        };
        let note = |key: &str| checkpoint.note(key).with_context(|| format!("it lacks its {key}"));
        let stored: Value = serde_json::from_str(note("settings")?)?;
        let mut known = settings.as_object().into_iter().flatten().filter(|(key, _)| !unknown.contains(&key.as_str()));
        if let Some((key, now)) = known.find(|(key, now)| stored[key] != **now) {
            bail!("it was made with {key} {}, and this run has {now}; give the same, or another -o", stored[key]);
        }
        check_tensors(&checkpoint, parameters)?;
        let evaluations: Vec<(usize, Option<f64>, Option<f64>)> = serde_json::from_str(note("evaluations")?)?;
        let evaluation =
            |(step, loss, accuracy): (_, Option<f64>, _)| Evaluation { step, loss: loss.unwrap_or(f64::NAN), accuracy };
        let losses = checkpoint.read(LOSSES)?.as_floats().context("its losses are no floats")?.to_vec();
        Ok((checkpoint, History { losses, evaluations: evaluations.into_iter().map(evaluation).collect() }))
    };
    open().with_context(|| format!("cannot resume from `{}`", path.display()))
}

/// An optimiser's state follows from the settings, and version 1 left an ONNX file's scalars in that file.
fn check_tensors(checkpoint: &Checkpoint, parameters: &[Parameter]) -> Result<()> {
    for Parameter { name, ty, .. } in
        parameters.iter().filter(|it| it.kind != Kind::Training && !it.ty.shape.is_empty())
    {
        ensure!(checkpoint.shape(name) == Some(&ty.shape), "it has no `{name}` of {ty}; is this the same model?");
    }
    let known = HashSet::<&str>::from_iter(parameters.iter().map(|parameter| &*parameter.name).chain([LOSSES]));
    let is_left_over = |name: &&str| !known.contains(name) && !name.starts_with("optimizer.") && !name.ends_with(COUNT);
    match checkpoint.names().find(is_left_over) {
        Some(name) => bail!("this model has no place for its `{name}`; give the same model, or another -o"),
        None => Ok(()),
    }
}
