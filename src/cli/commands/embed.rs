use std::path::PathBuf;
use std::time::Instant;

use crate::data::photos::{self, Found};
use crate::data::store::{Recipe, StoreWriter};
use anyhow::{Result, bail};
use serde_json::{Value, json};

use crate::cli::budget::{Batch, batch};
use crate::cli::device::DeviceArgs;
use crate::cli::embedding::encoder::Encoder;
use crate::cli::embedding::job::Job;
use crate::cli::embedding::moves::Source;
use crate::cli::embedding::shard::Shard;
use crate::cli::images::ImageArgs;
use crate::cli::model::ModelArgs;
use crate::cli::report::{Detailed, Report};
use crate::cli::terminal;
use crate::cli::weights::WeightUse;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    model: ModelArgs,
    /// The photos, which may lie in folders of their own
    folder: PathBuf,
    /// The feature store, a folder of Parquet files
    #[arg(short = 'o', long, value_name = "DIR")]
    out: PathBuf,
    /// How many photos run at once; `max` for the largest batch that --budget holds whole [default: 32]
    #[arg(long, value_name = "N|max", value_parser = batch)]
    batch: Option<Batch>,
    /// Write a file after this many photos, which is the most that a killed job loses
    #[arg(long, value_name = "N", default_value = "2500", value_parser = crate::cli::shapes::size)]
    checkpoint_every: usize,
    /// Take only share I of N; count from 0 or from 1
    #[arg(long, value_name = "I/N", value_parser = Shard::parse)]
    shard: Option<Shard>,
    /// Take only the photos that this file names, one on each line
    #[arg(long, value_name = "LIST")]
    files: Option<PathBuf>,
    #[command(flatten)]
    device: DeviceArgs,
    #[command(flatten)]
    images: ImageArgs,
}

pub fn execute(args: Args) -> Result<Report> {
    let found = photos_of(&args)?;
    let model = args.model.open(WeightUse::PretrainedByDefault)?.with_features_by_default();
    let preprocess = args.images.preprocess(&model)?;
    eprintln!("photos: {preprocess}");
    let encoder = Encoder::new(&model, preprocess.checked_size().map_err(anyhow::Error::msg)?)?;
    let mut session = args.device.open()?;
    let folder = args.folder.canonicalize()?;
    let recipe = Recipe {
        model: model.name.clone(),
        folder: folder.display().to_string(),
        weights: encoder.fingerprint.clone(),
        output: encoder.output.clone(),
        shape: encoder.shape.clone(),
        preprocess: serde_json::from_str(&serde_json::to_string(&preprocess)?)?,
    };
    let store = StoreWriter::open(&args.out, recipe)?;

    let mut job = Job { store, checkpoint_every: args.checkpoint_every, embedded: 0, skipped: 0, failed: Vec::new() };
    let spinner = terminal::spinner("comparing the photos with the store");
    let names = job.pending(&folder, found);
    drop(spinner);
    let unchecked = names.iter().filter(|name| job.store.origin(name).is_some_and(|it| it.fingerprint.is_none()));
    if let count @ 1.. = unchecked.count() {
        eprintln!("note: a store of version 1 cannot tell whether a photo has changed, so {count} run once more");
    }
    let source = Source { folder: &folder, preprocess: &preprocess };
    let (mut outcome, mut rate, mut planned) = (Ok(()), 0.0, 0);
    if !names.is_empty() {
        let mut loaded = encoder.load(&mut session, args.batch, names.len())?;
        eprintln!("planned memory: {}", loaded.executor.plan().total_bytes());
        source.claim(&names, &mut job.store, &mut loaded)?;
        let (bar, start) = (terminal::photo_counter(names.len()), Instant::now());
        outcome =
            preprocess.load_each(&args.folder, &names, 2 * loaded.rows, |photos| job.run(&mut loaded, photos, &bar));
        (rate, planned) = (job.embedded as f64 / start.elapsed().as_secs_f64(), loaded.executor.plan().total_bytes().0);
    }
    let outcome = outcome.and_then(|()| source.note_moves(&mut job.store));

    job.failed.sort();
    let Job { embedded, skipped, failed, .. } = &job;
    let json = json!({
        "embedded": embedded,
        "skipped": skipped,
        "failed": Value::from_iter(failed.iter().map(|it| json!({ "name": it.name, "error": it.cause }))),
        "output": encoder.output,
        "shape": encoder.shape,
        "images_per_second": rate,
        "planned_bytes": planned,
    });
    if let Err(error) = outcome {
        let kept =
            format!("{embedded} new photos are in `{}`; run the same command again to go on", args.out.display());
        return Err(Detailed { message: format!("{error:#}\n  {kept}"), json }.into());
    }
    let mut lines = Vec::from_iter(failed.iter().map(|it| format!("failed: {}: {}", it.name.escape_debug(), it.cause)));
    lines.push(format!("{embedded} embedded ({rate:.1} a second), {skipped} done earlier, {} failed", failed.len()));
    lines.push(format!("{} holds `{}`, of shape {:?}", args.out.display(), encoder.output, encoder.shape));
    Ok(Report::new(lines, json))
}

fn photos_of(args: &Args) -> Result<Vec<Found>> {
    let _spinner = terminal::spinner("looking for photos");
    let mut found = match &args.files {
        Some(list) => photos::in_list(&args.folder, list)?,
        None => photos::in_folder(&args.folder)?,
    };
    let source = args.files.as_ref().unwrap_or(&args.folder).display();
    if !found.iter().any(Result::is_ok) {
        let first = found.iter().find_map(|photo| photo.as_ref().err());
        let hint = first.map(|it| format!("\n  {}: {}", it.name.escape_debug(), it.cause)).unwrap_or_default();
        bail!("`{source}` has no photo (JPEG, PNG, WebP or BMP){hint}");
    }
    found.retain(|photo| {
        args.shard.is_none_or(|shard| shard.has(photo.as_ref().unwrap_or_else(|unusable| &unusable.name)))
    });
    Ok(found)
}
