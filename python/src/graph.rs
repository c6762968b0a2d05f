//! Finished graphs, and those that are imported from an ONNX file.

use std::collections::HashMap;
use std::path::PathBuf;

use pyo3::prelude::*;
use tenure::ir::{Batching, Kind, Parameter};
use tenure::onnx;
use tenure::training::{self, Average, Group, Settings, TracedGroup};
use tenure::{Backward, Dim, Failure, Init, InputSpec, Loss, Remedy, Shapes, Type};

use crate::array::{self, Returned};
use crate::error::raised;
use crate::sizes::Ends;

#[pyclass(frozen)]
pub struct Graph(pub tenure::Graph);

/// An element type and a shape.
type NamedType = (String, Vec<usize>);

#[derive(FromPyObject)]
enum AnyRule<'py> {
    Written(PyRef<'py, Rule>),
    Traced(PyRef<'py, Graph>),
}

#[pymethods]
impl Graph {
    /// A training step for the first output. Each group has the name of its settings, its rule and its weights, and each
    /// average its name, the name and type of what it follows, and the name of its share.
    fn trained(
        &self,
        groups: Vec<(String, AnyRule<'_>, Vec<String>)>,
        clip_norm: Option<f32>,
        accumulation: Option<usize>,
        averages: Vec<(String, String, NamedType, String)>,
    ) -> PyResult<Self> {
        let mut request = Backward::default().loss(Loss::Output);
        for (settings, rule, weights) in groups {
            request = match rule {
                AnyRule::Written(rule) => request.group(Group { settings, rule: rule.0, weights }),
                AnyRule::Traced(it) => {
                    request.traced_group(TracedGroup { settings, update: it.0.clone().into(), weights })
                }
            };
        }
        for (name, of, (dtype, shape), share) in averages {
            let of = Parameter::new(of, Type::new(array::dtype(&dtype)?, shape), Init::Uniform(0.0), Kind::Buffer);
            request.averages.push(Average { name, of, share });
        }
        (request.clip_norm, request.accumulation) = (clip_norm, accumulation);
        self.0.clone().backward(&request).map(Self).map_err(raised)
    }

    fn pullback(&self, seeds: Vec<(String, String)>, wrt: Vec<String>) -> PyResult<Self> {
        self.0.clone().pullback(&seeds, &wrt).map(Self).map_err(raised)
    }

    fn with_changing(&self, names: Vec<String>) -> Self {
        Self(self.0.clone().with_changing(&names))
    }

    /// Its slots then keep the values that the caller writes.
    fn without_changes(&self) -> Self {
        Self(tenure::Graph { commits: Vec::new(), ..self.0.clone() })
    }

    fn outputs(&self) -> Vec<&str> {
        self.0.outputs().iter().map(|output| &*output.name).collect()
    }

    /// The names of the parameters that a run changes.
    fn changed(&self) -> Vec<&str> {
        self.0.changed_parameters().map(|parameter| &*parameter.name).collect()
    }

    fn computes_the_same_as(&self, other: &Self) -> bool {
        self.0.computes_the_same_as(&other.0)
    }

    fn tied_to_its_batch(&self, reason: &str) -> Self {
        Self(self.0.clone().tied_to_its_batch(reason))
    }

    fn for_batches_up_to(&self, in_parts: usize, whole: usize) -> PyResult<Self> {
        self.0.clone().for_batches_up_to(in_parts, whole).map(Self).map_err(raised)
    }

    /// Whether a batch above its greatest runs in parts.
    fn has_independent_rows(&self) -> bool {
        matches!(self.0.batching, Batching::Proved(_))
    }

    fn ranges(&self) -> Vec<Ends> {
        self.0.ranges().dims.iter().map(|range| (range.name.clone(), range.least, range.greatest)).collect()
    }

    /// Whether it runs where these inputs have these shapes, whole or in parts.
    fn takes(&self, mut shapes: HashMap<String, Vec<usize>>) -> bool {
        let graph = &self.0;
        if let (Batching::Proved(names), Some(first)) = (&graph.batching, graph.inputs().first()) {
            let most = graph.ranges().greatest(&graph[first.node].sizes()[0]) as usize;
            let batch = shapes.get(&first.name).and_then(|shape| shape.first().copied());
            for (_, shape) in shapes.iter_mut().filter(|(name, _)| names.contains(name)) {
                match shape.first_mut().filter(|rows| Some(**rows) == batch) {
                    Some(rows) => *rows = most.min(*rows),
                    None => return false,
                }
            }
        }
        let given = |input: &tenure::ir::Named| {
            let own = graph.type_of(input);
            Type::new(own.dtype, shapes.remove(&input.name).unwrap_or_else(|| own.shape.clone()))
        };
        graph.dims_of(&Vec::from_iter(&Vec::from_iter(graph.inputs().iter().map(given)))).is_some()
    }
}

/// Says how an input differs from the type that it must have, if it does, and what else to try.
#[pyfunction]
#[pyo3(signature = (name, expected, found, remedy=None))]
pub fn check_input(name: &str, expected: NamedType, found: NamedType, remedy: Option<String>) -> PyResult<()> {
    let [expected, found] = [expected, found].map(|(dtype, shape)| array::dtype(&dtype).map(|it| Type::new(it, shape)));
    InputSpec::fixed(name, &expected?)
        .check(&found?)
        .map_err(|error| raised(Failure::from(error).trying(remedy.map(Remedy::Other))))
}

#[pyclass(frozen, eq)]
#[derive(PartialEq)]
pub struct Rule(training::Rule);

#[pymethods]
impl Rule {
    #[staticmethod]
    fn sgd(has_momentum: bool, is_nesterov: bool) -> Self {
        Self(training::Rule::Sgd { has_momentum, is_nesterov })
    }

    #[staticmethod]
    fn adam(is_decoupled: bool, is_amsgrad: bool) -> Self {
        Self(training::Rule::Adam { is_decoupled, is_amsgrad })
    }

    fn settings<'py>(
        &self,
        py: Python<'py>,
        learning_rate: f64,
        weight_decay: f64,
        betas: [f64; 2],
        epsilon: f64,
        step: u64,
    ) -> Returned<'py> {
        array::to_python(py, &Settings { learning_rate, weight_decay, betas, epsilon, step }.to_array(self.0))
    }
}

#[pyclass(frozen)]
pub struct Onnx(onnx::Model);

#[pymethods]
impl Onnx {
    #[new]
    fn new(py: Python<'_>, path: PathBuf) -> PyResult<Self> {
        py.detach(|| onnx::Model::open(path)).map(Self).map_err(raised)
    }

    /// Each input's name and element type, and the names of its axes.
    fn inputs(&self) -> Vec<(String, String, Vec<Option<String>>)> {
        let name = |dim: &Dim| matches!(dim, Dim::Named { .. }).then(|| dim.to_string());
        self.0
            .inputs()
            .iter()
            .map(|it| (it.name.clone(), it.dtype.to_string(), it.dims.iter().map(name).collect()))
            .collect()
    }

    fn outputs(&self) -> Vec<&str> {
        self.0.outputs().collect()
    }

    /// The inputs' shapes, for these sizes of the named axes.
    fn shapes(&self, dims: Vec<(String, usize)>) -> PyResult<Vec<Vec<usize>>> {
        let shapes = dims.iter().fold(Shapes::default(), |shapes, (name, size)| shapes.dim(name, *size));
        Ok(shapes.resolve(self.0.inputs()).map_err(raised)?.into_iter().map(|ty| ty.shape).collect())
    }

    /// With `for_any_batch`, None unless its rows are independent.
    fn trace(
        &self,
        py: Python<'_>,
        shapes: Vec<(String, Vec<usize>)>,
        ranges: Vec<Ends>,
        outputs: Vec<String>,
        for_any_batch: bool,
    ) -> PyResult<Option<Graph>> {
        let shapes = shapes.into_iter().fold(Shapes::default(), |all, (name, shape)| all.input(&name, shape));
        let shapes = ranges.into_iter().fold(shapes, |all, (name, least, greatest)| all.range(&name, least..=greatest));
        let outputs = Vec::from_iter(outputs.iter().map(String::as_str));
        let graph = py.detach(|| match for_any_batch {
            true => {
                self.0.import_for_any_batch(&shapes, &outputs).map(|graph| graph.with_any_batch().ok().map(|it| it.0))
            }
            false => self.0.import(&shapes, &outputs).map(Some),
        });
        Ok(graph.map_err(raised)?.map(Graph))
    }
}
