//! The folder that a run writes to.

use std::fs::{File, TryLockError};
use std::path::{Path, PathBuf};

use super::{chart, history};
use crate::data::prepare_folder;
use crate::failure::{Cause, Failure, Result};
use crate::jobs::present_weights::MODEL;
use crate::jobs::results::{ResultKind, check_replaceable, has_note};
use crate::model::notes;
use crate::{Remedy, Setting};

pub const CHECKPOINT: &str = "checkpoint.safetensors";

pub const METRICS: &str = "metrics.csv";
pub const CHART: &str = "loss.svg";

/// The files beside the checkpoint.
const RESULTS: [(&str, ResultKind); 3] = [
    (MODEL, result(|path, _| has_note(path, notes::LABELS))),
    (METRICS, result(|_, start| String::from_utf8_lossy(start).lines().next() == Some(history::COLUMNS))),
    (CHART, result(|_, start| start.starts_with(chart::OPENING.as_bytes()))),
];

const fn result(is_one: fn(&Path, &[u8]) -> bool) -> ResultKind {
    ResultKind { description: "result of `tenure train`", is_one }
}

fn occupied(problem: String, remedy: Option<Remedy>) -> Failure {
    Failure::new(Cause::Occupied, problem).trying(remedy).trying([Remedy::Change(Setting::Destination)])
}

/// Whether there is a run to continue. Whatever else a run would replace is refused.
pub fn has_run(folder: &Path, may_resume: bool, sources: &[PathBuf]) -> Result<bool> {
    let checkpoint = folder.join(CHECKPOINT);
    let has_checkpoint = checkpoint.exists();
    if has_checkpoint && !may_resume {
        let resume = Remedy::Give(Setting::Resume).to("continue its run");
        return Err(occupied(format!("`{}` exists", checkpoint.display()), Some(resume)));
    }
    for (name, kind) in RESULTS {
        let path = folder.join(name);
        if !has_checkpoint && path.exists() {
            return Err(occupied(format!("`{}` exists, and would be replaced", path.display()), None));
        }
        check_replaceable(&path, kind, sources)?;
    }
    Ok(has_checkpoint)
}

/// Makes the folder, and keeps other runs out of it until the result is dropped or the process dies.
pub fn claim(folder: &Path) -> Result<File> {
    let path = folder.join(".lock");
    if !folder.is_dir() {
        prepare_folder(folder)?;
    }
    let lock = File::options().create(true).append(true).open(&path);
    let lock = lock.map_err(|error| Failure::from(error).within(format!("cannot write `{}`", path.display())))?;
    // A file system without locks must not keep anyone from training.
    if let Err(TryLockError::WouldBlock) = lock.try_lock() {
        let waiting = Remedy::other("waiting for it");
        return Err(occupied(format!("another run is writing to `{}`", folder.display()), Some(waiting)));
    }
    prepare_folder(folder)?;
    Ok(lock)
}
