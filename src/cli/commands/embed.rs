use std::path::PathBuf;

use serde_json::{Value, json};

use crate::cli::device::DeviceArgs;
use crate::cli::images::ImageArgs;
use crate::cli::model::ModelArgs;
use crate::cli::report::{Failed, Outcome, Report};
use crate::cli::shapes::batch;
use crate::jobs::{Embedded, Shard, Unfinished};
use crate::{Batch, Embedding};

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

pub fn execute(args: Args) -> Outcome {
    let mut job = Embedding::new(args.model, args.folder, args.out);
    (job.batch, job.checkpoint_every, job.shard) = (args.batch, args.checkpoint_every, args.shard);
    (job.list, job.photos) = (args.files, args.images.into());
    let with_counts = |Unfinished { failure, done }| Failed {
        json: done.map_or(json!({}), |it| counts(&it)).into(),
        ..failure.into()
    };
    let done = job.run(&args.device.choices()).map_err(with_counts)?;

    let Embedded { embedded, skipped, failed, photos_per_second: rate, output, shape, .. } = &done;
    let mut lines = Vec::from_iter(failed.iter().map(|it| format!("failed: {}: {}", it.name.escape_debug(), it.cause)));
    lines.push(format!("{embedded} embedded ({rate:.1} a second), {skipped} done earlier, {} failed", failed.len()));
    lines.push(format!("{} holds `{output}`, of shape {shape:?}", job.store.display()));
    Ok(Report::new(lines, counts(&done)))
}

fn counts(done: &Embedded) -> Value {
    json!({
        "embedded": done.embedded,
        "skipped": done.skipped,
        "failed": Value::from_iter(done.failed.iter().map(|it| json!({ "name": it.name, "error": it.cause }))),
        "output": done.output,
        "shape": done.shape,
        "images_per_second": done.photos_per_second,
        "planned_bytes": done.planned.0,
    })
}
