//! A model as a function from photos to one vector each.

use tenure_core::movement::concat;
use tenure_core::shape::join;

use crate::failure::{Failure, Result};
use crate::jobs::compiled::Compiled;
use crate::monitor::Notice;
use crate::{
    Array, Artifact, Batch, Dim, Executor, Explain, Graph, InputSpec, Mode, Model, Network, Planner, Remedy, Rows,
    Session, Setting, Shapes, Type,
};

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
        let [input] = &model.inputs()[..] else {
            return Err(Failure::unsuitable("embed needs a model with one input"));
        };
        check_size(input, photo)?;
        let for_rows = |rows| Shapes::default().input(&input.name, [rows, 3, photo[0], photo[1]]);
        let Probe { graph, outputs, coupling } = match &model.network {
            Network::Artifact(artifact) => {
                for_rows(1).resolve(&model.inputs())?;
                Probe::of_artifact(artifact)?
            }
            _ => Probe::of_model(model, for_rows)?,
        };
        let (output, ty) = only_output(outputs)?;
        let has_rows = coupling.is_none() || ty.shape.first() == Some(&1);
        let (shape, fingerprint) = (ty.shape[usize::from(has_rows)..].to_vec(), model.fingerprint(graph.as_ref())?);
        Ok(Self { model, input: input.name.clone(), photo, output, shape, fingerprint, coupling })
    }

    /// For `count` photos in all.
    pub fn load(&self, session: &mut Session, batch: Option<Batch>, count: usize) -> Result<Loaded> {
        let rows = self.rows(&mut session.planner, batch, count)?.min(count);
        let compiled = match &self.model.network {
            Network::Artifact(artifact) => Compiled::of_artifact(artifact, &session.planner)?,
            _ => Compiled::of_graphs(&self.graphs(rows)?, &self.model.weights, &session.planner)?,
        };
        let is_padded = matches!(compiled, Compiled::Now { .. });
        Ok(Loaded { executor: compiled.load(session)?, rows, input: self.input.clone(), is_padded })
    }

    fn rows(&self, planner: &mut Planner, batch: Option<Batch>, count: usize) -> Result<usize> {
        if let Some(reason) = &self.coupling {
            if batch.is_some_and(|batch| batch != Batch::Fixed(1)) {
                let problem = format!("a photo's vector could depend on the others in its batch ({reason})");
                return Err(Failure::unsuitable(problem).trying([Remedy::set(Setting::Batch, 1)]));
            }
            planner.monitor.notice(Notice::Note(format!("photos run one at a time, since {reason}")));
            return Ok(1);
        }
        Ok(planner.rows(batch, (1, count), |rows| self.graphs(rows))?.unwrap_or(DEFAULT_BATCH))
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

/// What a model gives for one photo, and whether it keeps the photos of a batch apart.
struct Probe {
    /// None for an artifact.
    graph: Option<Graph>,
    outputs: Vec<(String, Type)>,
    coupling: Option<String>,
}

impl Probe {
    fn of_artifact(artifact: &Artifact) -> Result<Self> {
        let plan = artifact.plan();
        let coupling = match &artifact.manifest().rows {
            Rows::Independent { .. } => None,
            Rows::Fixed { reason } if plan[plan.inputs[0].tensor].ty.shape[0] == 1 => Some(reason.clone()),
            Rows::Fixed { .. } => {
                let remedy = Remedy::set(Setting::Batch, 1).recompiled();
                return Err(Failure::unsuitable("the artifact mixes its rows").trying([remedy]));
            }
        };
        let outputs = plan.outputs.iter().map(|port| (port.name.clone(), plan[port.tensor].ty.clone())).collect();
        Ok(Self { graph: None, outputs, coupling })
    }

    fn of_model(model: &Model, for_rows: impl Fn(usize) -> Shapes) -> Result<Self> {
        let graph = model.graph_in(Mode::EVALUATION, &for_rows(1))?;
        let outputs = graph.outputs().iter().map(|it| (it.name.clone(), graph.type_of(it).clone())).collect();
        let proof = model.graph_for_any_batch(&for_rows(2)).and_then(|pair| Ok(pair.with_batch(1)?));
        Ok(Self { graph: Some(graph), outputs, coupling: proof.err().map(|failure| failure.diagnosis().problem) })
    }
}

fn check_size(input: &InputSpec, photo: [usize; 2]) -> Result<()> {
    match input.dims[..] {
        [_, _, Dim::Fixed(height), Dim::Fixed(width)] if photo != [height, width] => {
            let size = format!("{height}x{width}");
            let remedies = [Setting::Crop, Setting::Resize].map(|setting| Remedy::set(setting, &size));
            Err(Failure::unsuitable(format!("the model takes photos of {size}")).trying(remedies))
        }
        _ => Ok(()),
    }
}

fn only_output(mut outputs: Vec<(String, Type)>) -> Result<(String, Type)> {
    if outputs.len() != 1 {
        let names = join(outputs.iter().map(|output| &output.0), ", ");
        let problem = format!("a store holds one layer, but there are the outputs {names}");
        return Err(Failure::settings(problem).trying([Remedy::Give(Setting::Output).to("choose one")]));
    }
    let (output, ty) = outputs.remove(0);
    if !ty.dtype.is_float() || ty.elements() == 0 {
        let problem = format!("`{output}` is {ty}, but a store holds floats");
        return Err(Failure::unsuitable(problem).trying([Remedy::Change(Setting::Output)]));
    }
    Ok((output, ty))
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
