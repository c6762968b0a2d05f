//! A command replaces a file only where that is an earlier result of the same kind, and never one that it reads.

use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use crate::Checkpoint;
use crate::data::npy;
use anyhow::{Context, Result, ensure};

use crate::cli::model::LABELS_NOTE;
use crate::cli::report::Usage;
use crate::cli::training::{chart, history};
use crate::cli::view::page;

/// The note by which `run` knows its own safetensors files.
pub const RUN_NOTE: &str = "tenure_run";
/// How much of a file's start tells whose it is.
const TELLING_BYTES: u64 = 1 << 16;

#[derive(Clone, Copy)]
pub enum Kind {
    Artifact,
    Shader,
    Page,
    Output,
    /// Gradients, or the weights after one step.
    RunTensors,
    TrainedModel,
    Metrics,
    Chart,
}

impl Kind {
    fn description(self) -> &'static str {
        match self {
            Self::Artifact => "artifact",
            Self::Shader => "shader that Tenure wrote",
            Self::Page => "page that `tenure plan` wrote",
            Self::Output | Self::RunTensors => "result of `tenure run`",
            Self::TrainedModel | Self::Metrics | Self::Chart => "result of `tenure train`",
        }
    }

    fn is_kind_of(self, path: &Path, start: &[u8]) -> bool {
        let has_note = |key| Checkpoint::open(path).is_ok_and(|file| file.note(key).is_some());
        let holds = |mark: &str| String::from_utf8_lossy(start).contains(mark);
        match self {
            Self::Artifact => start.starts_with(crate::Artifact::MAGIC),
            Self::Shader => holds("fn workgroup_number("),
            Self::Page => holds(page::MARK),
            Self::Output => npy::is_own(start),
            Self::RunTensors => has_note(RUN_NOTE),
            Self::TrainedModel => has_note(LABELS_NOTE),
            Self::Metrics => String::from_utf8_lossy(start).lines().next() == Some(history::COLUMNS),
            Self::Chart => start.starts_with(chart::OPENING.as_bytes()),
        }
    }
}

/// Refuses to go on if writing `path` would lose something. `sources` are the files that the command reads.
pub fn check_replaceable(path: &Path, kind: Kind, sources: &[PathBuf]) -> Result<()> {
    let (Ok(file), shown) = (path.metadata(), path.display()) else { return Ok(()) };
    let real = path.canonicalize()?;
    let is_read = sources.iter().flat_map(std::fs::canonicalize).any(|source| source == real);
    ensure!(!is_read, Usage(format!("`{shown}` is read here, and would be replaced; write somewhere else")));
    ensure!(file.is_file(), "`{shown}` is no plain file, so it cannot be replaced; write somewhere else");
    let mut start = Vec::new();
    let read = File::open(path).and_then(|file| file.take(TELLING_BYTES).read_to_end(&mut start));
    read.with_context(|| format!("cannot read `{shown}`, which would be replaced"))?;
    ensure!(
        start.is_empty() || kind.is_kind_of(path, &start),
        "`{shown}` would be replaced, and is no {}; move or delete it, or write somewhere else",
        kind.description()
    );
    Ok(())
}
