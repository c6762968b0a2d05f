//! Moves photos through the model and into the store.

use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use crate::data::photos::{self, Found, Prepared, Unusable};
use crate::data::store::{Row, StoreWriter};
use anyhow::{Result, ensure};
use indicatif::ProgressBar;
use signal_hook::consts::TERM_SIGNALS;

use super::encoder::Loaded;

/// Large vectors are written early, so that the rows that wait take no more than this.
const MOST_WAITING_BYTES: u64 = 256 << 20;

pub struct Job {
    pub store: StoreWriter,
    pub checkpoint_every: usize,
    pub embedded: usize,
    pub skipped: usize,
    pub failed: Vec<Unusable>,
}

impl Job {
    /// The names that the store lacks, or whose photos it cannot show to be the same. The rest is counted.
    pub fn pending(&mut self, folder: &Path, found: Vec<Found>) -> Vec<String> {
        self.failed.extend(found.iter().filter_map(|photo| photo.clone().err()));
        let stored = |name: &String| self.store.origin(name).and_then(|origin| origin.fingerprint);
        let (known, mut pending): (Vec<_>, Vec<_>) = found.into_iter().flatten().partition(|it| stored(it).is_some());
        let fingerprints = photos::fingerprints(folder, &known);
        for (name, fingerprint) in known.into_iter().zip(fingerprints) {
            if fingerprint.ok() == stored(&name) {
                self.skipped += 1;
            } else {
                pending.push(name);
            }
        }
        // Neighbours mostly share a file, which is then written again only once.
        pending.sort();
        pending
    }

    /// Whatever stops it, the vectors that are done are written.
    pub fn run(
        &mut self,
        encoder: &mut Loaded,
        photos: &mut dyn Iterator<Item = (&str, Prepared)>,
        bar: &ProgressBar,
    ) -> Result<()> {
        let (is_interrupted, mut waiting) = (interruption()?, Vec::new());
        let mut work = || loop {
            ensure!(!is_interrupted.load(Ordering::Relaxed), "interrupted");
            let readable = photos.inspect(|_| bar.inc(1)).filter_map(|(name, photo)| match photo {
                Ok((fingerprint, photo)) => Some(((name, fingerprint), photo)),
                Err(error) => self.fail(name, error.cause),
            });
            let (names, batch): (Vec<_>, Vec<_>) = readable.take(encoder.rows).unzip();
            if batch.is_empty() {
                return Ok(());
            }
            for ((name, fingerprint), vector) in names.into_iter().zip(encoder.encode(&batch)?) {
                let bytes = vector.ty().device_bytes().0;
                let has_nan = vector.as_floats().is_some_and(|floats| floats.iter().any(|value| value.is_nan()));
                waiting.extend(if has_nan {
                    self.fail(name, "the model gives NaN for it")
                } else {
                    Some(Row { name: name.into(), fingerprint: Some(fingerprint), vector })
                });
                if waiting.len() >= self.checkpoint_every || waiting.len() as u64 * bytes >= MOST_WAITING_BYTES {
                    self.write(std::mem::take(&mut waiting))?;
                }
            }
        };
        let outcome = work();
        outcome.and(self.write(waiting))
    }

    fn fail<T>(&mut self, name: &str, cause: impl Into<String>) -> Option<T> {
        let kept = if self.store.origin(name).is_some() { " (the store keeps its earlier vector)" } else { "" };
        self.failed.push(Unusable { name: name.into(), cause: cause.into() + kept });
        None
    }

    fn write(&mut self, rows: Vec<Row>) -> Result<()> {
        let added = self.store.add(rows)?;
        self.embedded += added.written;
        self.skipped += added.known;
        Ok(())
    }
}

/// Set by the first Ctrl-C, or by a scheduler's SIGTERM. A second ends the process at once.
fn interruption() -> Result<Arc<AtomicBool>> {
    let flag = Arc::<AtomicBool>::default();
    for &signal in TERM_SIGNALS {
        signal_hook::flag::register_conditional_shutdown(signal, 1, flag.clone())?;
        signal_hook::flag::register(signal, flag.clone())?;
    }
    Ok(flag)
}
