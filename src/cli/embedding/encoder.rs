//! A model as a function from photos to one vector each.

use crate::interp::concat;
use crate::{Array, Dim, Executor, Graph, Mode, Rows, Shapes, Type};
use anyhow::{Result, bail, ensure};

use crate::cli::budget::{Batch, Goal};
use crate::cli::compiled::Compiled;
use crate::cli::device::Session;
use crate::cli::fingerprint::fingerprint;
use crate::cli::model::{Model, Network};
use crate::cli::report::Usage;

const DEFAULT_BATCH: usize = 32;

pub struct Encoder<'a> {
    model: &'a Model,
    input: String,
    photo: [usize; 2],
    pub output: String,
    /// Of one photo's vector.
    pub shape: Vec<usize>,
    pub fingerprint: String,
    /// Why it must take one photo at a time, if it must.
    coupling: Option<String>,
}

pub struct Loaded {
    pub executor: Executor,
    pub rows: usize,
    input: String,
    /// Whether a short batch must be filled up. Rows are proved independent, so that changes no vector.
    is_padded: bool,
}

impl<'a> Encoder<'a> {
    pub fn new(model: &'a Model, photo: [usize; 2]) -> Result<Self> {
        let [input] = &model.inputs()[..] else { bail!("embed needs a model with one input") };
        let shapes = Shapes::default().input(&input.name, [1, 3, photo[0], photo[1]]);
        if let [_, _, Dim::Fixed(height), Dim::Fixed(width)] = input.dims[..] {
            ensure!(
                photo == [height, width],
                "the model takes photos of {height}x{width}; give --crop {height}x{width} or --resize {height}x{width}"
            );
        }
        let (graph, outputs, coupling): (_, Vec<(String, Type)>, _) = match &model.network {
            Network::Artifact(artifact) => {
                let (plan, input) = (artifact.plan(), &artifact.plan()[artifact.plan().inputs[0].tensor].ty);
                shapes.resolve(&model.inputs())?;
                let coupling =
                    if let Rows::Fixed { reason } = &artifact.manifest().rows { Some(reason.clone()) } else { None };
                ensure!(
                    coupling.is_none() || input.shape[0] == 1,
                    "the artifact mixes its rows; compile it with --batch 1"
                );
                (
                    None,
                    plan.outputs.iter().map(|port| (port.name.clone(), plan[port.tensor].ty.clone())).collect(),
                    coupling,
                )
            }
            _ => {
                let graph = model.graph_in(Mode::EVALUATION, &shapes)?;
                let outputs = graph.outputs().iter().map(|it| (it.name.clone(), graph[it.node].ty.clone())).collect();
                let pair = model.graph_for_any_batch(&Shapes::default().input(&input.name, [2, 3, photo[0], photo[1]]));
                let coupling = pair.and_then(|pair| Ok(pair.with_batch(1)?)).err().map(|error| format!("{error:#}"));
                (Some(graph), outputs, coupling)
            }
        };
        let [(output, ty)] = &outputs[..] else {
            let names = crate::shape::join(outputs.iter().map(|output| &output.0), ", ");
            bail!(Usage(format!(
                "a store holds one layer, but there are the outputs {names}; choose one with --output"
            )));
        };
        ensure!(
            ty.dtype.is_float() && ty.elements() > 0,
            "`{output}` is {ty}, but a store holds floats; give another --output"
        );
        let has_rows = coupling.is_none() || ty.shape.first() == Some(&1);
        let (shape, fingerprint) = (ty.shape[usize::from(has_rows)..].to_vec(), fingerprint(model, graph.as_ref())?);
        Ok(Self { model, input: input.name.clone(), photo, output: output.clone(), shape, fingerprint, coupling })
    }

    /// For `count` photos in all.
    pub fn load(&self, session: &mut Session, batch: Option<Batch>, count: usize) -> Result<Loaded> {
        let rows = self.rows(&mut session.goal, batch, count)?.min(count);
        let compiled = match &self.model.network {
            Network::Artifact(artifact) => Compiled::of_artifact(artifact, &session.goal)?,
            _ => Compiled::of_graphs(&self.graphs(rows)?, &self.model.weights, &session.goal)?,
        };
        let is_padded = matches!(compiled, Compiled::Now { .. });
        Ok(Loaded { executor: compiled.load(session)?, rows, input: self.input.clone(), is_padded })
    }

    fn rows(&self, goal: &mut Goal, batch: Option<Batch>, count: usize) -> Result<usize> {
        if let Some(reason) = &self.coupling {
            let message =
                format!("a photo's vector could depend on the others in its batch ({reason}); give --batch 1");
            ensure!(batch.is_none_or(|batch| batch == Batch::Rows(1)), message);
            eprintln!("note: photos run one at a time, since {reason}");
            return Ok(1);
        }
        Ok(goal.rows(batch, (1, count), |rows| self.graphs(rows))?.unwrap_or(DEFAULT_BATCH))
    }

    fn graphs(&self, rows: usize) -> Result<Vec<Graph>> {
        let shapes = Shapes::default().input(&self.input, [rows, 3, self.photo[0], self.photo[1]]);
        let graph = self.model.graph_in(Mode::EVALUATION, &shapes)?;
        if rows > 1 {
            graph.with_batch(1)?;
        }
        Ok(vec![graph])
    }
}

impl Loaded {
    /// One vector for each of at most [`rows`](Self::rows) photos.
    pub fn encode(&mut self, photos: &[Array]) -> Result<Vec<Array>> {
        let rows = if self.is_padded { self.rows } else { photos.len() };
        let batch = concat(&Vec::from_iter(photos.iter().cycle().take(rows)), 0);
        let outputs = self.executor.run(&[(&self.input, batch)])?;
        let floats = outputs.iter().find_map(|output| output.1.as_floats()).unwrap_or_default();
        let vectors = floats.chunks(floats.len() / rows).take(photos.len());
        vectors.map(|vector| Ok(Array::new([vector.len()], vector.to_vec())?)).collect()
    }
}
