//! Trains a model on a data set, with evaluations and checkpoints.

mod batches;
mod chart;
mod checkpoint;
mod evaluate;
mod folder;
mod history;
mod setup;
mod stepping;

use std::path::PathBuf;

use self::folder::{CHART, CHECKPOINT, METRICS};
pub use self::history::{Evaluation, History};
use self::setup::Setup;
use self::stepping::{Intervals, Stepping};
use super::compiled::Compiled;
use super::present_weights::{MODEL, PresentWeights};
use crate::data::dataset::Augment;
use crate::failure::{Failure, Result};
use crate::monitor::Notice;
use crate::{Backward, Batch, Bytes, Choices, Gradients, Loss, ModelSource, Optimizer, PhotoSettings, Weights};

#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Trainer {
    /// A built-in starts from seeded random weights, unless others are named.
    pub model: ModelSource,
    /// A folder of class folders, CIFAR-10's folder, or an `.npz` file.
    pub data: PathBuf,
    /// Where the [`FILES`](Self::FILES) go.
    pub folder: PathBuf,
    /// The loss is cross-entropy and the optimiser Adam, unless the request names others.
    pub gradients: Gradients,
    /// 32 by default.
    pub batch: Option<Batch>,
    /// The run ends with whichever comes first, and without either after one epoch.
    pub epochs: Option<usize>,
    pub steps: Option<usize>,
    /// Steps between evaluations; an epoch by default.
    pub eval_every: Option<usize>,
    /// Steps between checkpoints; as between evaluations by default.
    pub checkpoint_every: Option<usize>,
    /// Decides the first weights, the order, the augmentations and dropout.
    pub seed: u64,
    pub shuffles: bool,
    /// InfoNCE takes both where none is asked for.
    pub augment: Augment,
    /// Whether to continue from the checkpoint in the folder, if there is one.
    pub resumes: bool,
    pub photos: PhotoSettings,
}

#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Trained {
    /// With the steps before a resume.
    pub history: History,
    pub planned: Bytes,
}

impl Trainer {
    /// What a run writes at each checkpoint. The first holds the trained weights.
    pub const FILES: [&str; 4] = [MODEL, CHECKPOINT, METRICS, CHART];

    pub fn new(model: impl Into<ModelSource>, data: impl Into<PathBuf>, folder: impl Into<PathBuf>) -> Self {
        Self {
            model: model.into(),
            data: data.into(),
            folder: folder.into(),
            gradients: Gradients::default(),
            batch: None,
            epochs: None,
            steps: None,
            eval_every: None,
            checkpoint_every: None,
            seed: 0,
            shuffles: true,
            augment: Augment::default(),
            resumes: false,
            photos: PhotoSettings::default(),
        }
    }

    pub fn run(&self, choices: &Choices) -> Result<Trained> {
        if [self.epochs, self.steps, self.eval_every, self.checkpoint_every].contains(&Some(0)) {
            return Err(Failure::settings("the epochs, the steps and the intervals count from 1"));
        }
        let monitor = &*choices.monitor;
        let has_run = || folder::has_run(&self.folder, self.resumes, &self.model.files());
        let mut setup = Setup::new(self, has_run()?, &choices.monitor)?;
        let mut session = choices.open()?;
        setup.choose_batch(&mut session.planner)?;
        let ((batches, steps), (test, evaluations)) = (setup.training()?, setup.evaluation()?);
        let (settings, parameters) = (checkpoint::settings(&setup, &batches)?, steps[0].parameters().to_vec());

        let _lock = folder::claim(&self.folder)?;
        // Another run may have come and gone while this one was set up.
        let resumed =
            has_run()?.then(|| checkpoint::open(&self.folder.join(CHECKPOINT), &settings, &parameters, monitor));
        let (stored, history) = resumed.transpose()?.unzip();
        let weights = stored.as_ref().map_or(setup.model.weights(), |file| file as &dyn Weights);
        setup.preprocess.iter().for_each(|preprocess| monitor.notice(Notice::Photos(preprocess.settings())));
        let mut executor =
            Compiled::of_graphs(&[steps, evaluations].concat(), weights, &session.planner)?.load(&session)?;

        let (planned, history) = (executor.plan().total_bytes(), history.unwrap_or_default());
        let intervals = self.intervals(batches.per_epoch());
        monitor.notice(Notice::Info(format!(
            "planned memory: {planned}; {} of {} steps are done, at {} for each epoch",
            history.losses.len(),
            intervals.last_step,
            intervals.epoch
        )));
        let present = PresentWeights { executor: &mut executor, parameters: &parameters, weights };
        let history = Stepping::new(&setup, present, history, intervals, settings).run(&batches, test.as_ref())?;
        Ok(Trained { history, planned })
    }

    /// With the default loss and optimiser filled in.
    fn request(&self) -> Backward {
        let mut request = self.gradients.request.clone().unwrap_or_default();
        request.loss.get_or_insert(Loss::CrossEntropy);
        request.optimizer.get_or_insert(Optimizer::Adam { weight_decay: 0.0 });
        request
    }

    fn intervals(&self, epoch: usize) -> Intervals {
        let epochs = self.epochs.or(self.steps.is_none().then_some(1));
        let last_step =
            epochs.map(|epochs| epochs.saturating_mul(epoch)).into_iter().chain(self.steps).min().unwrap_or(0);
        let evaluation = self.eval_every.unwrap_or(epoch);
        Intervals { epoch, last_step, evaluation, checkpoint: self.checkpoint_every.unwrap_or(evaluation) }
    }
}
