//! Moves photos through the model and into the store.

use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering};

use super::Embedded;
use super::encoder::Loaded;
use crate::Array;
use crate::data::photos::{self, Found, Prepared, Unusable};
use crate::data::store::{Row, StoreWriter};
use crate::failure::{Cause, Failure, Result};
use crate::monitor::{Monitor, Notice, Unit};

/// Large vectors are written early, so that the rows that wait take no more than this.
const MOST_WAITING_BYTES: u64 = 256 << 20;

type Photos<'a, 'name> = &'a mut dyn Iterator<Item = (&'name str, Prepared)>;

pub struct Filling {
    pub store: StoreWriter,
    pub checkpoint_every: usize,
    pub done: Embedded,
}

impl Filling {
    /// The names that the store lacks, or whose photos it cannot show to be the same. The rest is counted.
    pub fn pending(&mut self, folder: &Path, found: Vec<Found>, monitor: &dyn Monitor) -> Vec<String> {
        let _task = monitor.begin("comparing the photos with the store", Unit::Nothing);
        self.done.failed.extend(found.iter().filter_map(|photo| photo.clone().err()));
        let stored = |name: &String| self.store.origin(name).and_then(|origin| origin.fingerprint);
        let (known, mut pending): (Vec<_>, Vec<_>) = found.into_iter().flatten().partition(|it| stored(it).is_some());
        if let count @ 1.. = pending.iter().filter(|name| self.store.origin(name).is_some()).count() {
            let note =
                format!("a store of version 1 cannot tell whether a photo has changed, so {count} run once more");
            monitor.notice(Notice::Note(note));
        }
        let fingerprints = photos::fingerprints(folder, &known);
        for (name, fingerprint) in known.into_iter().zip(fingerprints) {
            if fingerprint.ok() == stored(&name) {
                self.done.skipped += 1;
            } else {
                pending.push(name);
            }
        }
        // Neighbours mostly share a file, which is then written again only once.
        pending.sort();
        pending
    }

    /// Whatever stops it, the vectors that are done are written.
    pub fn take(&mut self, photos: Photos<'_, '_>, encoder: &mut Loaded, stop: &AtomicBool) -> Result<()> {
        let mut waiting = Vec::new();
        let outcome = self.encode_all(photos, encoder, stop, &mut waiting);
        outcome.and(self.write(waiting))
    }

    fn encode_all(
        &mut self,
        photos: Photos<'_, '_>,
        encoder: &mut Loaded,
        stop: &AtomicBool,
        waiting: &mut Vec<Row>,
    ) -> Result<()> {
        while !stop.load(Ordering::Relaxed) {
            let readable = photos.filter_map(|(name, photo)| match photo {
                Ok((fingerprint, photo)) => Some(((name, fingerprint), photo)),
                Err(error) => self.fail(name, error.cause),
            });
            let (names, batch): (Vec<_>, Vec<_>) = readable.take(encoder.rows).unzip();
            if batch.is_empty() {
                return Ok(());
            }
            for ((name, fingerprint), vector) in names.into_iter().zip(encoder.encode(&batch)?) {
                let bytes = vector.ty().device_bytes().0;
                waiting.extend(self.row(name, fingerprint, vector));
                if waiting.len() >= self.checkpoint_every || waiting.len() as u64 * bytes >= MOST_WAITING_BYTES {
                    self.write(std::mem::take(waiting))?;
                }
            }
        }
        Err(Failure::new(Cause::Interrupted, "interrupted"))
    }

    fn row(&mut self, name: &str, fingerprint: u64, vector: Array) -> Option<Row> {
        if vector.as_floats().is_some_and(|floats| floats.iter().any(|value| value.is_nan())) {
            return self.fail(name, "the model gives NaN for it");
        }
        Some(Row { name: name.into(), fingerprint: Some(fingerprint), vector })
    }

    fn fail<T>(&mut self, name: &str, cause: impl Into<String>) -> Option<T> {
        let kept = if self.store.origin(name).is_some() { " (the store keeps its earlier vector)" } else { "" };
        self.done.failed.push(Unusable { name: name.into(), cause: cause.into() + kept });
        None
    }

    fn write(&mut self, rows: Vec<Row>) -> Result<()> {
        let added = self.store.add(rows)?;
        self.done.embedded += added.written;
        self.done.skipped += added.known;
        Ok(())
    }
}
