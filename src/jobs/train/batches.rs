//! The inputs of each step. They depend only on the seed and the step's number, so a resumed run sees the same.

use tenure_core::movement::concat;

use crate::Array;
use crate::data::Preprocess;
use crate::data::dataset::{Augment, Samples};
use crate::failure::{Failure, Result};
use crate::training::TARGET;

/// The inputs of one step.
pub type Feed = Vec<(String, Array)>;

#[derive(Clone, Copy)]
pub struct Batches<'a> {
    pub samples: &'a Samples,
    pub preprocess: Option<&'a Preprocess>,
    pub input_name: &'a str,
    /// Samples in a full batch, and in an epoch.
    pub size: usize,
    pub used: usize,
    /// Whether a batch holds each sample twice, in its two halves, and no target.
    pub is_paired: bool,
    pub shuffles: bool,
    pub augment: Augment,
    pub seed: u64,
}

impl Batches<'_> {
    pub fn per_epoch(&self) -> usize {
        self.used.div_ceil(self.size)
    }

    /// The first axes of the batches: a full one's and the last one's.
    pub fn row_counts(&self) -> Vec<usize> {
        let sizes = [if self.used >= self.size { self.size } else { 0 }, self.used % self.size];
        sizes.into_iter().filter(|&size| size > 0).map(|size| size << usize::from(self.is_paired)).collect()
    }

    /// The batches of these steps, each prepared on another thread while `consume` has the one before.
    pub fn for_each(&self, steps: std::ops::Range<usize>, mut consume: impl FnMut(Feed) -> Result<()>) -> Result<()> {
        std::thread::scope(|scope| {
            let (sender, receiver) = std::sync::mpsc::sync_channel(1);
            scope.spawn(move || {
                let mut order = Vec::new();
                for step in steps {
                    let (epoch, start) = (step / self.per_epoch(), step % self.per_epoch() * self.size);
                    if start == 0 || order.is_empty() {
                        order = self.order(epoch);
                    }
                    if sender.send(self.batch(&order[start..self.used.min(start + self.size)], step)).is_err() {
                        return;
                    }
                }
            });
            receiver.into_iter().try_for_each(|batch| consume(batch?))
        })
    }

    fn order(&self, epoch: usize) -> Vec<usize> {
        let mut order = Vec::from_iter(0..self.samples.len());
        if self.shuffles {
            self.random(0, epoch).shuffle(&mut order);
        }
        order
    }

    fn batch(&self, positions: &[usize], step: usize) -> Result<Feed> {
        let mut random = self.random(1, step);
        let inputs = positions.iter().map(|&position| self.samples.input(position, self.preprocess));
        let inputs = inputs.collect::<Result<Vec<_>, _>>()?;
        let views = inputs.iter().cycle().take(inputs.len() << usize::from(self.is_paired));
        let views = views.map(|input| self.augmented(input, random.u64(..))).collect::<Result<Vec<_>>>()?;
        let mut batch = vec![(self.input_name.to_owned(), concat(&Vec::from_iter(&views), 0))];
        if !self.is_paired {
            let targets = Vec::from_iter(positions.iter().filter_map(|&position| self.samples.targets.row(position)));
            batch.push((TARGET.into(), concat(&Vec::from_iter(&targets), 0)));
        }
        Ok(batch)
    }

    fn augmented(&self, input: &Array, seed: u64) -> Result<Array> {
        if self.augment == Augment::default() {
            return Ok(input.clone());
        }
        let black = |channel: usize| self.preprocess.map_or(0.0, |it| -it.mean[channel] / it.std[channel]);
        self.augment.apply(input, black, seed).ok_or_else(|| {
            Failure::unsuitable(format!("augmenting, which info-nce does too, needs images, not {}", input.ty()))
        })
    }

    fn random(&self, purpose: u64, number: usize) -> fastrand::Rng {
        let mix = |seed: u64, part: u64| fastrand::Rng::with_seed(seed).u64(..) ^ part;
        fastrand::Rng::with_seed([purpose, number as u64, 0].into_iter().fold(self.seed, mix))
    }
}
