//! Stores one vector for each photo of a folder. A rerun goes on where the last one stopped.

mod encoder;
mod filling;
mod moves;
mod shard;

use std::path::{Path, PathBuf};
use std::time::Instant;

use self::encoder::Encoder;
use self::filling::Filling;
use self::moves::Source;
pub use self::shard::Shard;
use crate::data::Preprocess;
use crate::data::photos::{self, Found, Unusable};
use crate::data::store::{Recipe, StoreWriter};
use crate::failure::{Failure, Result};
use crate::monitor::{Monitor, Notice, Unit};
use crate::{Batch, Bytes, Choices, Model, ModelSource, PhotoSettings, Session, WeightUse};

#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Embedding {
    /// A built-in gives its pooled features, unless other outputs are named.
    pub model: ModelSource,
    pub folder: PathBuf,
    /// The feature store, a folder of Parquet files.
    pub store: PathBuf,
    /// 32 by default.
    pub batch: Option<Batch>,
    /// How many photos go into one file, which is the most that a killed job loses.
    pub checkpoint_every: usize,
    pub shard: Option<Shard>,
    /// A file that names the photos to take, one on each line.
    pub list: Option<PathBuf>,
    pub photos: PhotoSettings,
}

#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Embedded {
    pub embedded: usize,
    /// Done earlier, or by another job.
    pub skipped: usize,
    pub failed: Vec<Unusable>,
    /// The layer that the store holds, and the shape of one vector.
    pub output: String,
    pub shape: Vec<usize>,
    pub photos_per_second: f64,
    /// Zero where nothing was left to do.
    pub planned: Bytes,
}

/// Why a job stopped and, if it had begun, what it has stored.
#[derive(Debug, thiserror::Error)]
#[error("{failure}")]
pub struct Unfinished {
    pub failure: Failure,
    pub done: Option<Box<Embedded>>,
}

impl From<Failure> for Unfinished {
    fn from(failure: Failure) -> Self {
        Self { failure, done: None }
    }
}

impl Embedding {
    pub fn new(model: impl Into<ModelSource>, folder: impl Into<PathBuf>, store: impl Into<PathBuf>) -> Self {
        let (model, folder, store, photos) = (model.into(), folder.into(), store.into(), PhotoSettings::default());
        Self { model, folder, store, batch: None, checkpoint_every: 2500, shard: None, list: None, photos }
    }

    pub fn run(&self, choices: &Choices) -> Result<Embedded, Unfinished> {
        let open = || Ok(self.model.open(WeightUse::PretrainedByDefault, &choices.monitor)?.with_features_by_default());
        self.run_with(open, choices)
    }

    /// With the model that `open` gives once the photos are found, in place of the job's own.
    pub fn run_with(&self, open: impl FnOnce() -> Result<Model>, choices: &Choices) -> Result<Embedded, Unfinished> {
        let monitor = &*choices.monitor;
        let (found, model) = (self.find_photos(monitor)?, open()?);
        let preprocess = self.photos.preprocess(&model)?;
        monitor.notice(Notice::Photos(preprocess.settings()));
        let encoder = Encoder::new(&model, preprocess.checked_size().map_err(Failure::unsuitable)?)?;
        let mut session = choices.open()?;
        let folder = self.folder.canonicalize().map_err(Failure::from)?;
        let store = self.open_store(&model, &encoder, &folder, &preprocess)?;

        let done = Embedded { output: encoder.output.clone(), shape: encoder.shape.clone(), ..Embedded::default() };
        let mut filling = Filling { store, checkpoint_every: self.checkpoint_every, done };
        let (source, names) =
            (Source { folder: &folder, preprocess: &preprocess }, filling.pending(&folder, found, monitor));
        let outcome =
            if names.is_empty() { Ok(()) } else { self.fill(&mut filling, &names, &encoder, &source, &mut session)? };
        let outcome = outcome.and_then(|()| source.note_moves(&mut filling.store));

        let mut done = filling.done;
        done.failed.sort();
        let Err(failure) = outcome else { return Ok(done) };
        let kept = format!(
            "{} new photos are in `{}`; run the same command again to go on",
            done.embedded,
            self.store.display()
        );
        Err(Unfinished { failure: failure.noting(kept), done: Some(done.into()) })
    }

    fn find_photos(&self, monitor: &dyn Monitor) -> Result<Vec<Found>> {
        let _task = monitor.begin("looking for photos", Unit::Nothing);
        let mut found = match &self.list {
            Some(list) => photos::in_list(&self.folder, list)?,
            None => photos::in_folder(&self.folder)?,
        };
        if !found.iter().any(Result::is_ok) {
            let source = self.list.as_ref().unwrap_or(&self.folder).display();
            let failure = Failure::unsuitable(format!("`{source}` has no photo (JPEG, PNG, WebP or BMP)"));
            return Err(match found.iter().find_map(|photo| photo.as_ref().err()) {
                Some(first) => failure.noting(format!("{}: {}", first.name.escape_debug(), first.cause)),
                None => failure,
            });
        }
        if let Some(shard) = self.shard {
            found.retain(|photo| shard.has(photo.as_ref().unwrap_or_else(|unusable| &unusable.name)));
        }
        Ok(found)
    }

    fn open_store(
        &self,
        model: &Model,
        encoder: &Encoder<'_>,
        folder: &Path,
        preprocess: &Preprocess,
    ) -> Result<StoreWriter> {
        let recipe = Recipe {
            model: model.name.clone(),
            folder: folder.display().to_string(),
            weights: encoder.fingerprint.clone(),
            output: encoder.output.clone(),
            shape: encoder.shape.clone(),
            // By way of text, so that its numbers equal those that are read from a store.
            preprocess: serde_json::from_str(&serde_json::to_string(preprocess)?)?,
        };
        Ok(StoreWriter::open(&self.store, recipe)?)
    }

    /// The outer error comes before any photo has run, and the inner one may come after some.
    fn fill(
        &self,
        filling: &mut Filling,
        names: &[String],
        encoder: &Encoder<'_>,
        source: &Source<'_>,
        session: &mut Session,
    ) -> Result<Result<()>> {
        let mut loaded = encoder.load(session, self.batch, names.len())?;
        let (monitor, planned) = (&*session.planner.monitor, loaded.executor.plan().total_bytes());
        monitor.notice(Notice::Info(format!("planned memory: {planned}")));
        source.claim(names, &mut filling.store, &mut loaded)?;

        let (stop, progress, start) = (monitor.stop_flag()?, monitor.begin("embedding", Unit::Photos), Instant::now());
        let outcome = source.preprocess.load_each(&self.folder, names, 2 * loaded.rows, |photos| {
            let mut counted =
                (1..).zip(photos).inspect(|&(done, _)| progress.set(done, names.len() as u64)).map(|(_, photo)| photo);
            filling.take(&mut counted, &mut loaded, &stop)
        });
        filling.done.planned = planned;
        filling.done.photos_per_second = filling.done.embedded as f64 / start.elapsed().as_secs_f64();
        Ok(outcome)
    }
}
