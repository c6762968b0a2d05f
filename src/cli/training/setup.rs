//! From the options and the data to the batches and graphs of a run.

use crate::data::Preprocess;
use crate::data::dataset::{Augment, Content, Dataset, Samples};
use crate::{Graph, Loss, Mode, Optimizer, Shapes};
use anyhow::{Result, bail, ensure};
use serde_json::{Value, json};
use twox_hash::XxHash64;

use super::batches::Batches;
use crate::cli::backward::LossKind;
use crate::cli::budget::Goal;
use crate::cli::commands::train::{Args, Augmentation};
use crate::cli::model::{Model, Network};
use crate::cli::report::Usage;
use crate::cli::terminal;
use crate::cli::weights::WeightUse;

const DEFAULT_BATCH: usize = 32;

pub struct Setup<'a> {
    args: &'a Args,
    pub model: Model,
    pub data: Dataset,
    pub preprocess: Option<Preprocess>,
    input_name: String,
    rows: usize,
}

impl<'a> Setup<'a> {
    pub fn new(args: &'a Args, is_resumed: bool) -> Result<Self> {
        let data = Dataset::open(&args.data)?;
        let has_labels = !data.train.targets.dtype().is_float();
        match args.backward.loss {
            Some(LossKind::CrossEntropy) if !has_labels => {
                bail!(
                    "cross-entropy needs integer labels, but the targets are floats; convert them, or give --loss mse"
                )
            }
            Some(LossKind::Mse) if has_labels => bail!("mse needs float targets, but the data has class labels"),
            _ => {}
        }
        let width = args.backward.has_target().then(|| data.width());
        let model = args.model.open(WeightUse::Training { width, seed: args.seed })?;
        let model = if is_resumed { model.taken_as_it_is() } else { model };
        args.backward.check_suits(&model)?;
        let [input] = &model.inputs()[..] else { bail!("train needs a model with one input") };
        let preprocess = match data.train.content() {
            Content::Arrays if args.images.is_any_given() => {
                bail!(Usage("the data is used as it is, so photo options do not apply".into()))
            }
            Content::Arrays => None,
            Content::Pixels(size) => Some(args.images.preprocess_from(&model, Some(size))?),
            Content::Photos => Some(args.images.preprocess(&model)?),
        };
        Ok(Self { args, input_name: input.name.clone(), model, data, preprocess, rows: DEFAULT_BATCH })
    }

    pub fn choose_batch(&mut self, goal: &mut Goal) -> Result<()> {
        let (backward, samples) = (&self.args.backward, &self.data.train);
        let step = |rows| Ok(vec![backward.append_to(self.graph(samples, backward.mode(self.args.seed), rows)?)?]);
        // A batch norm may need two rows.
        let bounds = (2, samples.len() * backward.batch_step());
        self.rows = goal.rows(self.args.batch, bounds, step)?.unwrap_or(DEFAULT_BATCH);
        Ok(())
    }

    /// The training batches and the graphs for them. The first graph is a full step.
    pub fn training(&self) -> Result<(Batches<'_>, Vec<Graph>)> {
        let (args, is_paired) = (self.args, !self.args.backward.has_target());
        let rows = self.rows;
        ensure!(
            !is_paired || rows.is_multiple_of(2),
            Usage("info-nce needs an even --batch: two views of each image".into())
        );
        let asked = |kind| args.augment.contains(&kind) || is_paired && args.augment.is_empty();
        let mut batches = Batches {
            size: rows >> usize::from(is_paired),
            is_paired,
            shuffles: !args.no_shuffle,
            augment: Augment { crop: asked(Augmentation::Crop), flip: asked(Augmentation::Flip) },
            ..self.in_order(&self.data.train)
        };
        let mode = args.backward.mode(args.seed);
        let graph = |rows| self.graph(&self.data.train, mode, rows);
        if batches.row_counts().get(1) == Some(&1) && graph(batches.size).is_ok() && graph(1).is_err() {
            eprintln!("note: each epoch leaves out its last sample, since the model cannot train on a batch of one");
            batches.used -= 1;
        }
        let graphs = batches.row_counts().into_iter().map(graph).collect::<Result<Vec<_>>>()?;
        if args.backward.loss == Some(LossKind::CrossEntropy) {
            self.check_classes(graphs[0][graphs[0].outputs()[0].node].ty.shape.get(1).copied().unwrap_or(0))?;
        }
        Ok((batches, graphs.into_iter().map(|graph| args.backward.append_to(graph)).collect::<Result<_>>()?))
    }

    /// The test batches and the graphs for them, if there is anything to evaluate.
    pub fn evaluation(&self) -> Result<(Option<Batches<'_>>, Vec<Graph>)> {
        let Some(samples) = self.data.test.as_ref().filter(|_| self.args.backward.has_target()) else {
            return Ok((None, Vec::new()));
        };
        let batches = self.in_order(samples);
        let graphs = batches.row_counts().into_iter().map(|rows| self.graph(samples, Mode::EVALUATION, rows));
        Ok((Some(batches), graphs.collect::<Result<_>>()?))
    }

    /// All that decides the steps, except the learning rate and their number. A checkpoint stores it, so its keys and
    /// spellings are part of that format.
    pub fn settings(&self, batches: &Batches<'_>) -> Result<Value> {
        let request = self.args.backward.request()?.unwrap_or_default();
        let (samples, last) = (batches.samples, batches.samples.len() - 1);
        let ends = [samples.input(0, batches.preprocess)?, samples.input(last, batches.preprocess)?];
        let values = ends.iter().chain([&samples.targets]).flat_map(|array| array.scalars());
        let checksum =
            values.fold(0u32, |sum, value| sum.wrapping_mul(31).wrapping_add((value.to_f64() as f32).to_bits()));
        let numbers = |values: &[f32]| crate::shape::join(values, " ");
        let network = match &self.model.network {
            Network::Onnx(model) => format!("ONNX {:016x}", XxHash64::oneshot(0, &model.structure())),
            _ => self.model.name.clone(),
        };
        let _spinner = terminal::spinner("reading the data");
        Ok(json!({
            "network": network,
            "outputs": self.model.outputs,
            "samples": batches.samples.len(),
            "data checksum": format!("{checksum:08x}"),
            "data fingerprint": format!("{:016x}", samples.fingerprint()?),
            "input": ends[0].ty().to_string(),
            "preprocessing": self.preprocess.as_ref().map(Preprocess::to_string),
            "batch": batches.size,
            "seed": batches.seed,
            "shuffle": batches.shuffles,
            "crop": batches.augment.crop,
            "flip": batches.augment.flip,
            "batch statistics": self.args.backward.mode(0).batch_statistics,
            "wrt": request.wrt,
            "loss": request.loss.map(|loss| match loss {
                Loss::CrossEntropy => "cross-entropy".into(),
                Loss::Mse => "mse".into(),
                Loss::Output => "output".into(),
                Loss::InfoNce { temperature } => format!("info-nce {temperature}"),
                other => format!("{other:?}"),
            }),
            "optimizer": request.optimizer.map(|optimizer| match optimizer {
                Optimizer::Sgd { momentum, weight_decay } => format!("sgd {}", numbers(&[momentum, weight_decay])),
                Optimizer::Adam { weight_decay } => format!("adam {weight_decay}"),
                Optimizer::AdamW { weight_decay } => format!("adamw {weight_decay}"),
                other => format!("{other:?}"),
            }),
        }))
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
            seed: self.args.seed,
        }
    }

    fn graph(&self, samples: &Samples, mode: Mode, rows: usize) -> Result<Graph> {
        let mut shape = samples.input(0, self.preprocess.as_ref())?.shape().to_vec();
        shape[0] = rows;
        self.model.graph_in(mode, &Shapes::default().input(&self.input_name, shape))
    }

    fn check_classes(&self, classes: usize) -> Result<()> {
        self.data.check_labels(classes)?;
        // Where only the labels say how many classes there are, a gap is likelier a mistake than a rare class.
        let is_guessed = matches!(self.model.network, Network::Builtin(_)) && self.model.weights.are_classes_guessed;
        match self.data.empty_class().filter(|_| is_guessed) {
            Some(class) => bail!(
                "class {class} has no training sample, although the labels go up to {}; \
                 number them from 0 without gaps, or give --classes {classes}",
                classes - 1
            ),
            None => Ok(()),
        }
    }
}
