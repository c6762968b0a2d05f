//! The folder that a run writes to.

use std::fs::{File, TryLockError};
use std::path::{Path, PathBuf};

use crate::data::prepare_folder;
use anyhow::{Context, Result, bail, ensure};

use crate::cli::results::{Kind, check_replaceable};

pub const CHECKPOINT: &str = "checkpoint.safetensors";
pub const MODEL: &str = "model.safetensors";
pub const METRICS: &str = "metrics.csv";
pub const CHART: &str = "loss.svg";

/// Whether there is a run to continue. Whatever else a run would replace is refused.
pub fn has_run(folder: &Path, may_resume: bool, sources: &[PathBuf]) -> Result<bool> {
    let checkpoint = folder.join(CHECKPOINT);
    let has_checkpoint = checkpoint.exists();
    ensure!(
        may_resume || !has_checkpoint,
        "`{}` exists; continue its run with --resume, or give another -o",
        checkpoint.display()
    );
    for (name, kind) in [(MODEL, Kind::TrainedModel), (METRICS, Kind::Metrics), (CHART, Kind::Chart)] {
        let path = folder.join(name);
        ensure!(
            has_checkpoint || !path.exists(),
            "`{}` exists, and would be replaced; give another -o",
            path.display()
        );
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
    let lock = lock.with_context(|| format!("cannot write `{}`", path.display()))?;
    // A file system without locks must not keep anyone from training.
    if let Err(TryLockError::WouldBlock) = lock.try_lock() {
        bail!("another run is writing to `{}`; wait for it, or give another -o", folder.display());
    }
    prepare_folder(folder)?;
    Ok(lock)
}
