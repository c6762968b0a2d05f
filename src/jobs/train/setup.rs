//! From the settings and the data to the batches and graphs of a run.

use std::sync::Arc;

use super::Trainer;
use super::batches::Batches;
use crate::data::Preprocess;
use crate::data::dataset::{Augment, Content, Dataset, Samples};
use crate::failure::{Failure, Result};
use crate::monitor::{Monitor, Notice};
use crate::{Dim, Gradients, Graph, Loss, Mode, Model, Network, Planner, Remedy, Setting, Shapes, WeightUse};

const DEFAULT_BATCH: usize = 32;

pub struct Setup<'a> {
    pub trainer: &'a Trainer,
    /// The trainer's, with the defaults filled in.
    pub gradients: Gradients,
    pub monitor: &'a dyn Monitor,
    pub model: Model,
    pub data: Dataset,
    pub preprocess: Option<Preprocess>,
    input_name: String,
    rows: usize,
}

impl<'a> Setup<'a> {
    pub fn new(trainer: &'a Trainer, is_resumed: bool, monitor: &'a Arc<dyn Monitor>) -> Result<Self> {
        let gradients = Gradients { request: Some(trainer.request()), ..trainer.gradients.clone() };
        let data = Dataset::open(&trainer.data)?;
        check_targets(&data, gradients.loss())?;
        let width = gradients.has_target().then(|| data.width());
        let model = trainer.model.open(WeightUse::Training { width, seed: trainer.seed }, monitor)?;
        let model = if is_resumed { model.taken_as_it_is() } else { model };
        gradients.check_suits(&model)?;
        let [input] = &model.inputs()[..] else {
            return Err(Failure::unsuitable("train needs a model with one input"));
        };
        let preprocess = match data.train.content() {
            Content::Arrays if trainer.photos.is_any_given() => {
                return Err(Failure::settings("the data is used as it is, so photo options do not apply"));
            }
            Content::Arrays => None,
            Content::Pixels(size) => Some(trainer.photos.preprocess_from(&model, Some(size))?),
            Content::Photos => Some(trainer.photos.preprocess(&model)?),
        };
        let (input_name, monitor) = (input.name.clone(), &**monitor);
        Ok(Self { trainer, gradients, monitor, input_name, model, data, preprocess, rows: DEFAULT_BATCH })
    }

    pub fn choose_batch(&mut self, planner: &mut Planner) -> Result<()> {
        let step = |rows| Ok(vec![self.gradients.append_to(self.training_graph(rows)?)?]);
        // A batch norm may need two rows.
        let bounds = (2, self.data.train.len() * self.gradients.batch_step());
        self.rows = planner.rows(self.trainer.batch, bounds, step)?.unwrap_or(DEFAULT_BATCH);
        Ok(())
    }

    /// The training batches and the graphs for them. The first graph is a full step.
    pub fn training(&self) -> Result<(Batches<'_>, Vec<Graph>)> {
        let batches = self.training_batches()?;
        let graphs = self.graphs(&batches, self.gradients.mode(self.trainer.seed))?;
        if self.gradients.loss() == Some(Loss::CrossEntropy) {
            self.check_classes(graphs[0].type_of(&graphs[0].outputs()[0]).shape.get(1).copied().unwrap_or(0))?;
        }
        Ok((batches, graphs.into_iter().map(|graph| self.gradients.append_to(graph)).collect::<Result<_>>()?))
    }

    fn training_batches(&self) -> Result<Batches<'_>> {
        let (shuffles, augment, is_paired) = (self.trainer.shuffles, self.trainer.augment, self.gradients.is_paired());
        if is_paired && !self.rows.is_multiple_of(2) {
            let remedy = Remedy::set(Setting::Batch, self.rows + 1);
            return Err(Failure::settings("info-nce needs an even batch: two views of each image").trying([remedy]));
        }
        let augment =
            if is_paired && augment == Augment::default() { Augment { crop: true, flip: true } } else { augment };
        let size = self.rows / self.gradients.batch_step();
        let mut batches = Batches { size, is_paired, shuffles, augment, ..self.in_order(&self.data.train) };
        let ends_in_one_row = batches.row_counts().get(1) == Some(&1);
        if ends_in_one_row && self.training_graph(size).is_ok() && self.training_graph(1).is_err() {
            let note = "each epoch leaves out its last sample, since the model cannot train on a batch of one";
            self.monitor.notice(Notice::Note(note.into()));
            batches.used -= 1;
        }
        Ok(batches)
    }

    fn training_graph(&self, rows: usize) -> Result<Graph> {
        self.model.graph_in(self.gradients.mode(self.trainer.seed), &self.shapes(&self.data.train, rows)?)
    }

    /// The test batches and the graphs for them, if there is anything to evaluate.
    pub fn evaluation(&self) -> Result<(Option<Batches<'_>>, Vec<Graph>)> {
        let Some(samples) = self.data.test.as_ref().filter(|_| self.gradients.has_target()) else {
            return Ok((None, Vec::new()));
        };
        let batches = self.in_order(samples);
        Ok((Some(batches), self.graphs(&batches, Mode::EVALUATION)?))
    }

    fn in_order<'s>(&'s self, samples: &'s Samples) -> Batches<'s> {
        Batches {
            samples,
            preprocess: self.preprocess.as_ref(),
            input_name: &self.input_name,
            size: self.rows,
            used: samples.len(),
            is_paired: false,
            shuffles: false,
            augment: Augment::default(),
            seed: self.trainer.seed,
        }
    }

    /// One graph for a full batch and for a shorter last one, unless the model takes other steps for that.
    fn graphs(&self, batches: &Batches<'_>, mode: Mode) -> Result<Vec<Graph>> {
        let graph = |rows: usize| self.model.graph_in(mode, &self.shapes(batches.samples, rows)?);
        let counts = batches.row_counts();
        if let [full, short] = counts[..] {
            let name = match self.model.inputs().swap_remove(0).dims.first() {
                Some(Dim::Named { name, .. }) => name.clone(),
                _ => "batch".into(),
            };
            let both = self.model.graph_in(mode, &self.shapes(batches.samples, full)?.range(&name, short..=full))?;
            if both.ranges().contains(&[short]) {
                return Ok(vec![both]);
            }
        }
        counts.into_iter().map(graph).collect()
    }

    fn shapes(&self, samples: &Samples, rows: usize) -> Result<Shapes> {
        let mut shape = samples.input(0, self.preprocess.as_ref())?.shape().to_vec();
        shape[0] = rows;
        Ok(Shapes::default().input(&self.input_name, shape))
    }

    fn check_classes(&self, classes: usize) -> Result<()> {
        self.data.check_labels(classes)?;
        // Where only the labels say how many classes there are, a gap is likelier a mistake than a rare class.
        let is_guessed = matches!(self.model.network, Network::Builtin(_)) && self.model.weights.are_classes_guessed;
        match self.data.empty_class().filter(|_| is_guessed) {
            Some(class) => {
                let problem =
                    format!("class {class} has no training sample, although the labels go up to {}", classes - 1);
                let remedies =
                    [Remedy::other("numbering them from 0 without gaps"), Remedy::set(Setting::Classes, classes)];
                Err(Failure::unsuitable(problem).trying(remedies))
            }
            None => Ok(()),
        }
    }
}

fn check_targets(data: &Dataset, loss: Option<Loss>) -> Result<()> {
    let has_labels = !data.train.targets.dtype().is_float();
    match loss {
        Some(Loss::CrossEntropy) if !has_labels => {
            Err(Failure::unsuitable("cross-entropy needs integer labels, but the targets are floats")
                .trying([Remedy::other("converting them"), Remedy::set(Setting::Loss, "mse")]))
        }
        Some(Loss::Mse) if has_labels => {
            Err(Failure::unsuitable("mse needs float targets, but the data has class labels")
                .trying([Remedy::set(Setting::Loss, "cross-entropy")]))
        }
        Some(Loss::CrossEntropy | Loss::Mse | Loss::InfoNce { .. }) => Ok(()),
        _ => Err(Failure::settings("a loss of the model's own needs a loop of your own, around `Executor::run`")),
    }
}
