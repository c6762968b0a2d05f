use std::path::PathBuf;

use crate::data::write_atomically;
use crate::training::LOSS;
use crate::{Error, Weights};
use anyhow::{Context, Result, anyhow};
use serde_json::json;

use crate::cli::backward::{BackwardArgs, LossKind, OptimizerKind};
use crate::cli::budget::{Batch, batch};
use crate::cli::compiled::Compiled;
use crate::cli::device::DeviceArgs;
use crate::cli::images::ImageArgs;
use crate::cli::model::{LABELS_NOTE, ModelArgs, PREPROCESS_NOTE};
use crate::cli::report::Report;
use crate::cli::shapes::size;
use crate::cli::terminal;
use crate::cli::training::evaluate::evaluate;
use crate::cli::training::folder::{self, CHART, CHECKPOINT, METRICS, MODEL};
use crate::cli::training::history::{Evaluation, History};
use crate::cli::training::setup::Setup;
use crate::cli::training::state::State;
use crate::cli::training::{chart, checkpoint};

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum Augmentation {
    Crop,
    Flip,
}

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    pub model: ModelArgs,
    /// A folder of class folders (or with train/ and val/ of those), CIFAR-10's folder, or an .npz with x and y
    #[arg(long, value_name = "PATH")]
    pub data: PathBuf,
    /// Where the model, the checkpoint and the metrics go
    #[arg(short = 'o', long, value_name = "DIR")]
    out: PathBuf,
    /// `max` for the largest that --budget holds whole [default: 32]
    #[arg(long, value_name = "N|max", value_parser = batch)]
    pub batch: Option<Batch>,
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
    pub seed: u64,
    /// Take the samples in their own order
    #[arg(long)]
    pub no_shuffle: bool,
    /// Random changes to each image [default: none, and both for info-nce]
    #[arg(long, value_delimiter = ',')]
    pub augment: Vec<Augmentation>,
    /// Continue from the checkpoint in DIR, if there is one
    #[arg(long)]
    resume: bool,
    #[command(flatten)]
    pub backward: BackwardArgs,
    #[command(flatten)]
    device: DeviceArgs,
    #[command(flatten)]
    pub images: ImageArgs,
}

pub fn execute(mut args: Args) -> Result<Report> {
    args.backward.loss.get_or_insert(LossKind::CrossEntropy);
    args.backward.optimizer.get_or_insert(OptimizerKind::Adam);
    args.backward.request()?;
    let checkpoint_path = args.out.join(CHECKPOINT);
    let is_resumed = folder::has_run(&args.out, args.resume, &args.model.sources())?;

    let mut setup = Setup::new(&args, is_resumed)?;
    let mut session = args.device.open()?;
    setup.choose_batch(&mut session.goal)?;
    let ((batches, steps), (test, evaluations)) = (setup.training()?, setup.evaluation()?);
    let (settings, parameters) = (setup.settings(&batches)?, steps[0].parameters().to_vec());
    let _lock = folder::claim(&args.out)?;
    // Another run may have come and gone while this one was set up.
    let is_resumed = folder::has_run(&args.out, args.resume, &args.model.sources())?;
    let resumed = is_resumed.then(|| checkpoint::open(&checkpoint_path, &settings, &parameters)).transpose()?;
    let (stored, mut history) = resumed.map_or((None, History::default()), |(file, history)| (Some(file), history));
    let weights = stored.as_ref().map_or(&setup.model.weights as &dyn Weights, |file| file);
    setup.preprocess.iter().for_each(|preprocess| eprintln!("photos: {preprocess}"));

    let mut executor = Compiled::of_graphs(&[steps, evaluations].concat(), weights, &session.goal)?.load(&session)?;
    let planned = executor.plan().total_bytes();
    let (first, per_epoch) = (history.losses.len(), batches.per_epoch());
    let by_epochs = args.epochs.or(args.steps.is_none().then_some(1)).map(|epochs| epochs * per_epoch);
    let last = by_epochs.into_iter().chain(args.steps).min().unwrap_or(0);
    eprintln!("planned memory: {planned}; {first} of {last} steps are done, at {per_epoch} for each epoch");

    let mut state = State { executor: &mut executor, parameters: &parameters, weights };
    let first_counts = state.batch_counts();
    let eval_every = args.eval_every.unwrap_or(per_epoch);
    let notes = [
        (PREPROCESS_NOTE, json!(setup.preprocess).to_string()),
        (LABELS_NOTE, json!(setup.data.class_names).to_string()),
    ];
    let publish = |state: &mut State<'_>, history: &History| -> Result<()> {
        let counts = state.advanced(&first_counts, history.losses.len() - first);
        checkpoint::save(&checkpoint_path, state, counts.clone(), history, &settings)?;
        state.write(&args.out.join(MODEL), false, &notes, &counts)?;
        write_atomically(&args.out.join(METRICS), |file| history.write_csv(file, per_epoch))?;
        Ok(write_atomically(&args.out.join(CHART), |file| chart::write(file, history))?)
    };

    let bar = terminal::counter("training", last).with_position(first as u64);
    let mut saved = first;
    batches.for_each(first..last, |mut batch| {
        let step = history.losses.len() + 1;
        batch.extend(args.backward.learning_rate());
        let outputs = state.executor.run(&batch).map_err(|error| stopped(error, step, saved))?;
        let loss = outputs[LOSS].as_floats().context("the loss is no float")?[0];
        history.losses.push(loss);
        bar.set_message(format!("epoch {}, loss {loss:.4}", step.div_ceil(per_epoch)));
        bar.inc(1);
        let is_due = |every: usize| step % every == 0 || step == last;
        if is_due(eval_every) {
            let evaluation = test.as_ref().map(|test| evaluate(state.executor, test, step)).transpose()?;
            history.evaluations.extend(evaluation);
            if evaluation.is_some_and(|it| !it.loss.is_finite()) {
                bar.suspend(|| eprintln!("warning: the test loss is NaN or infinite; look for NaN in the test data"));
            }
            bar.suspend(|| eprintln!("step {step}: loss {loss:.4}{}", described(evaluation.as_ref())));
        }
        if is_due(args.checkpoint_every.unwrap_or(eval_every)) {
            publish(&mut state, &history)?;
            saved = step;
        }
        Ok(())
    })?;
    if first >= last {
        // The run may have been killed between its last checkpoint and the other files.
        publish(&mut state, &history)?;
    }

    let (evaluation, loss) = (history.evaluations.last(), history.losses.last().copied().unwrap_or(f32::NAN));
    let lines = vec![
        format!("{} steps: loss {loss:.4}{}", history.losses.len(), described(evaluation)),
        format!("wrote {}, with {CHECKPOINT}, {METRICS} and {CHART}", args.out.join(MODEL).display()),
        format!("planned memory: {planned}"),
    ];
    let json = json!({
        "losses": history.losses,
        "accuracy": evaluation.and_then(|it| it.accuracy),
        "test_loss": evaluation.map(|it| it.loss),
        "planned_bytes": planned.0,
    });
    Ok(Report::new(lines, json))
}

fn described(evaluation: Option<&Evaluation>) -> String {
    let accuracy = evaluation.and_then(|it| it.accuracy).map(|share| format!(", accuracy {:.1}%", 100.0 * share));
    evaluation.map(|it| format!(", test loss {:.4}{}", it.loss, accuracy.unwrap_or_default())).unwrap_or_default()
}

fn stopped(error: Error, step: usize, saved: usize) -> anyhow::Error {
    let advice =
        if matches!(error, Error::Value(_)) { "\n  look for NaN in the data, or try a smaller --lr" } else { "" };
    let kept =
        if saved > 0 { format!("\n  the checkpoint of step {saved} stays, for --resume") } else { String::new() };
    anyhow!("step {step}: {error}{advice}{kept}")
}
