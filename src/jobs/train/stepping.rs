//! The training loop.

use serde_json::{Value, json};

use super::batches::{Batches, Feed};
use super::evaluate::evaluate;
use super::folder::{CHART, CHECKPOINT, METRICS};
use super::history::History;
use super::setup::Setup;
use super::{chart, checkpoint};
use crate::data::write_atomically;
use crate::failure::{Failure, Result};
use crate::jobs::present_weights::{MODEL, PresentWeights};
use crate::model::notes;
use crate::monitor::{Notice, Unit};
use crate::training::LOSS;
use crate::{Error, Remedy, Setting};

/// In steps.
#[derive(Clone, Copy)]
pub struct Intervals {
    pub epoch: usize,
    pub last_step: usize,
    pub evaluation: usize,
    pub checkpoint: usize,
}

pub struct Stepping<'a> {
    setup: &'a Setup<'a>,
    present: PresentWeights<'a>,
    history: History,
    intervals: Intervals,
    /// What a checkpoint keeps of the setup.
    settings: Value,
    /// The steps that were done when this run began, and the batch norms' counts at that time.
    first_step: usize,
    first_counts: Vec<(String, i64)>,
    /// The step of the last checkpoint.
    saved: usize,
}

impl<'a> Stepping<'a> {
    pub fn new(
        setup: &'a Setup<'a>,
        present: PresentWeights<'a>,
        history: History,
        intervals: Intervals,
        settings: Value,
    ) -> Self {
        let (first_step, first_counts) = (history.losses.len(), present.batch_counts());
        Self { setup, present, history, intervals, settings, first_step, first_counts, saved: first_step }
    }

    pub fn run(mut self, batches: &Batches<'_>, test: Option<&Batches<'_>>) -> Result<History> {
        let Intervals { epoch, last_step, evaluation, checkpoint } = self.intervals;
        let progress = self.setup.monitor.begin("training", Unit::Items);
        progress.set(self.first_step as u64, last_step as u64);
        batches.for_each(self.first_step..last_step, |feed| {
            let (loss, step) = (self.step(feed)?, self.history.losses.len());
            progress.describe(format!("epoch {}, loss {loss:.4}", step.div_ceil(epoch)));
            progress.set(step as u64, last_step as u64);
            let is_due = |every: usize| step % every == 0 || step == last_step;
            if is_due(evaluation) {
                self.evaluate(test, step)?;
            }
            if is_due(checkpoint) {
                self.write_files()?;
            }
            Ok(())
        })?;
        if self.first_step >= last_step {
            // The run may have been killed between its last checkpoint and the other files.
            self.write_files()?;
        }
        Ok(self.history)
    }

    fn step(&mut self, mut feed: Feed) -> Result<f32> {
        feed.extend(self.setup.gradients.rate_input());
        let outputs = self.present.executor.run(&feed).map_err(|error| self.stopped_by(error))?;
        let loss = outputs[LOSS].as_floats().ok_or_else(|| Failure::unsuitable("the loss is no float"))?[0];
        self.history.losses.push(loss);
        Ok(loss)
    }

    fn evaluate(&mut self, test: Option<&Batches<'_>>, step: usize) -> Result<()> {
        if let Some(test) = test {
            let evaluation = evaluate(self.present.executor, test, step)?;
            self.history.evaluations.push(evaluation);
            if !evaluation.loss.is_finite() {
                let warning = "the test loss is NaN or infinite; look for NaN in the test data";
                self.setup.monitor.notice(Notice::Warning(warning.into()));
            }
        }
        self.setup.monitor.notice(Notice::Info(format!("step {step}: {}", self.history)));
        Ok(())
    }

    fn write_files(&mut self) -> Result<()> {
        let (Setup { trainer, preprocess, data, .. }, history) = (self.setup, &self.history);
        let counts = self.present.advanced(&self.first_counts, history.losses.len() - self.first_step);
        checkpoint::save(&trainer.folder.join(CHECKPOINT), &mut self.present, counts.clone(), history, &self.settings)?;
        let notes =
            [(notes::PREPROCESS, json!(preprocess).to_string()), (notes::LABELS, json!(data.class_names).to_string())];
        self.present.write(&trainer.folder.join(MODEL), false, &notes, &counts)?;
        write_atomically(&trainer.folder.join(METRICS), |file| history.write_csv(file, self.intervals.epoch))?;
        write_atomically(&trainer.folder.join(CHART), |file| chart::write(file, history))?;
        self.saved = history.losses.len();
        Ok(())
    }

    fn stopped_by(&self, error: Error) -> Failure {
        let has_diverged = matches!(error, Error::Value(_) | Error::Overflow { .. });
        let mut failure = Failure::from(error).within(format!("step {}", self.history.losses.len() + 1));
        if has_diverged {
            failure =
                failure.trying([Remedy::other("looking for NaN in the data"), Remedy::Lower(Setting::LearningRate)]);
        }
        if self.saved > 0 {
            failure = failure.noting(format!("the checkpoint of step {} stays, to resume from", self.saved));
        }
        failure
    }
}
