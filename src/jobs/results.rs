//! A job replaces a file only where that is an earlier result of the same kind, and never one that it reads.

use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use crate::Checkpoint;
use crate::failure::{Cause, Failure, Result};

/// How much of a file's start tells whose it is.
const TELLING_BYTES: u64 = 1 << 16;

#[derive(Clone, Copy)]
pub struct ResultKind {
    pub description: &'static str,
    /// From the file's path and its first bytes.
    pub is_one: fn(&Path, &[u8]) -> bool,
}

pub fn holds(start: &[u8], mark: &str) -> bool {
    String::from_utf8_lossy(start).contains(mark)
}

/// Of a safetensors file.
pub fn has_note(path: &Path, key: &str) -> bool {
    Checkpoint::open(path).is_ok_and(|file| file.note(key).is_some())
}

/// Refuses to go on if writing `path` would lose something. `sources` are the files that the job reads.
pub fn check_replaceable(path: &Path, kind: ResultKind, sources: &[PathBuf]) -> Result<()> {
    let (Ok(file), shown) = (path.metadata(), path.display()) else { return Ok(()) };
    let real = path.canonicalize()?;
    if sources.iter().flat_map(std::fs::canonicalize).any(|source| source == real) {
        return Err(Failure::settings(format!("`{shown}` is read here, and would be replaced; write somewhere else")));
    }
    let occupied = |problem: String| Err(Failure::new(Cause::Occupied, problem));
    if !file.is_file() {
        return occupied(format!("`{shown}` is no plain file, so it cannot be replaced; write somewhere else"));
    }
    let mut start = Vec::new();
    let read = File::open(path).and_then(|file| file.take(TELLING_BYTES).read_to_end(&mut start));
    read.map_err(|error| Failure::from(error).within(format!("cannot read `{shown}`, which would be replaced")))?;
    if start.is_empty() || (kind.is_one)(path, &start) {
        return Ok(());
    }
    occupied(format!(
        "`{shown}` would be replaced, and is no {}; move or delete it, or write somewhere else",
        kind.description
    ))
}
