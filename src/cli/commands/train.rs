use std::path::PathBuf;

use serde_json::json;

use crate::cli::backward::{BackwardArgs, OptimizerKind};
use crate::cli::device::DeviceArgs;
use crate::cli::images::ImageArgs;
use crate::cli::model::ModelArgs;
use crate::cli::report::{Outcome, Report};
use crate::cli::shapes::{batch, size};
use crate::data::dataset::Augment;
use crate::jobs::Trained;
use crate::{Batch, Trainer};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    model: ModelArgs,
    /// A folder of class folders (or with train/ and val/ of those), CIFAR-10's folder, or an .npz with x and y
    #[arg(long, value_name = "PATH")]
    data: PathBuf,
    /// Where the model, the checkpoint and the metrics go
    #[arg(short = 'o', long, value_name = "DIR")]
    out: PathBuf,
    /// `max` for the largest that --budget holds whole [default: 32]
    #[arg(long, value_name = "N|max", value_parser = batch)]
    batch: Option<Batch>,
    /// [default: 1, or as many as --steps needs]
    #[arg(long, value_name = "N", value_parser = size)]
    epochs: Option<usize>,
    /// Stop after this many steps in all
    #[arg(long, value_name = "N", value_parser = size)]
    steps: Option<usize>,
    /// Steps between evaluations [default: an epoch]
    #[arg(long, value_name = "N", value_parser = size)]
    eval_every: Option<usize>,
    /// Steps between checkpoints [default: as between evaluations]
    #[arg(long, value_name = "N", value_parser = size)]
    checkpoint_every: Option<usize>,
    /// Decides the first weights, the order, the augmentations and dropout
    #[arg(long, default_value = "0")]
    seed: u64,
    /// Take the samples in their own order
    #[arg(long)]
    no_shuffle: bool,
    /// Random changes to each image [default: none, and both for info-nce]
    #[arg(long, value_delimiter = ',')]
    augment: Vec<Augmentation>,
    /// Continue from the checkpoint in DIR, if there is one
    #[arg(long)]
    resume: bool,
    #[command(flatten)]
    backward: BackwardArgs,
    #[command(flatten)]
    device: DeviceArgs,
    #[command(flatten)]
    images: ImageArgs,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Augmentation {
    Crop,
    Flip,
}

pub fn execute(mut args: Args) -> Outcome {
    args.backward.optimizer.get_or_insert(OptimizerKind::Adam);
    let [crop, flip] = [Augmentation::Crop, Augmentation::Flip].map(|kind| args.augment.contains(&kind));
    let mut job = Trainer::new(args.model, args.data, args.out);
    (job.gradients, job.batch, job.photos) = (args.backward.gradients()?, args.batch, args.images.into());
    (job.epochs, job.steps, job.resumes) = (args.epochs, args.steps, args.resume);
    (job.eval_every, job.checkpoint_every) = (args.eval_every, args.checkpoint_every);
    (job.seed, job.shuffles, job.augment) = (args.seed, !args.no_shuffle, Augment { crop, flip });
    let Trained { history, planned, .. } = job.run(&args.device.choices())?;

    let [model, checkpoint, metrics, chart] = Trainer::FILES;
    let lines = vec![
        format!("{} steps: {history}", history.losses.len()),
        format!("wrote {}, with {checkpoint}, {metrics} and {chart}", job.folder.join(model).display()),
        format!("planned memory: {planned}"),
    ];
    let json = json!({
        "losses": history.losses,
        "accuracy": history.evaluations.last().and_then(|it| it.accuracy),
        "test_loss": history.evaluations.last().map(|it| it.loss),
        "planned_bytes": planned.0,
    });
    Ok(Report::new(lines, json))
}
