//! Moves photos through the model and into the store.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use crate::Array;
use crate::data::FileError;
use crate::data::photos::Unusable;
use crate::data::store::StoreWriter;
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
    /// Whatever stops it, the vectors that are done are written.
    pub fn run(
        &mut self,
        encoder: &mut Loaded,
        photos: &mut dyn Iterator<Item = (&str, Result<Array, FileError>)>,
        bar: &ProgressBar,
    ) -> Result<()> {
        let (is_interrupted, mut waiting) = (interruption()?, Vec::new());
        let mut work = || loop {
            ensure!(!is_interrupted.load(Ordering::Relaxed), "interrupted");
            let readable = photos.inspect(|_| bar.inc(1)).filter_map(|(name, photo)| match photo {
                Ok(photo) => Some((name, photo)),
                Err(error) => self.fail(name, error.cause),
            });
            let (names, batch): (Vec<_>, Vec<_>) = readable.take(encoder.rows).unzip();
            if batch.is_empty() {
                return Ok(());
            }
            for (name, vector) in names.into_iter().zip(encoder.encode(&batch)?) {
                let bytes = vector.ty().device_bytes().0;
                let has_nan = vector.as_floats().is_some_and(|floats| floats.iter().any(|value| value.is_nan()));
                waiting.extend(if has_nan {
                    self.fail(name, "the model gives NaN for it")
                } else {
                    Some((name.into(), vector))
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
        self.failed.push(Unusable { name: name.into(), cause: cause.into() });
        None
    }

    fn write(&mut self, rows: Vec<(String, Array)>) -> Result<()> {
        let (count, added) = (rows.len(), self.store.add(rows)?);
        self.embedded += added;
        self.skipped += count - added;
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
