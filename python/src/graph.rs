//! Graphs: traced from Python, or imported from an ONNX file.

use std::path::PathBuf;

use pyo3::prelude::*;
use tenure::ir::{Kind, NodeId, Parameter};
use tenure::onnx::{self, Attribute};
use tenure::training::{self, Group, Settings};
use tenure::{Backward, Dim, Failure, Init, InputSpec, Loss, Remedy, Shapes, Tensor, Type};

use crate::array::{self, Given, Returned};
use crate::error::raised;

/// A tensor's number, element type and shape.
type Traced = (usize, String, Vec<usize>);

#[derive(FromPyObject)]
enum Setting {
    Int(i64),
    Float(f32),
    Text(String),
    Ints(Vec<i64>),
}

#[pyclass(unsendable)]
#[derive(Default)]
pub struct Tracer(tenure::Tracer);

impl Tracer {
    fn tensor(&self, number: usize) -> Tensor<'_> {
        self.0.tensor(NodeId(number))
    }

    /// Python says where the mistake was made.
    fn status(&self) -> PyResult<()> {
        self.0.status().map_err(|error| raised(tenure::TraceError { layer: String::new(), ..error }))
    }

    fn checked(&self, tensor: Tensor<'_>) -> PyResult<Traced> {
        self.status()?;
        Ok((tensor.id.0, tensor.dtype().to_string(), tensor.shape()))
    }
}

#[pymethods]
impl Tracer {
    #[new]
    fn new() -> Self {
        Self::default()
    }

    #[pyo3(signature = (layer, origin=None))]
    fn enter(&self, layer: &str, origin: Option<String>) {
        self.0.set_origin(origin);
        self.0.enter(layer.into());
    }

    fn input(&self, name: &str, dtype: &str, shape: Vec<usize>) -> PyResult<Traced> {
        self.checked(self.0.typed_input(name, Type::new(array::dtype(dtype)?, shape)))
    }

    fn parameter(
        &self,
        name: &str,
        dtype: &str,
        shape: Vec<usize>,
        is_buffer: bool,
        is_slot: bool,
    ) -> PyResult<Traced> {
        let (ty, kind) =
            (Type::new(array::dtype(dtype)?, shape), if is_buffer { Kind::Buffer } else { Kind::Trainable });
        // With this, a parameter that is not among the weights is an error.
        self.checked(self.0.declare(Parameter::new(name, ty, Init::Uniform(0.0), kind), is_slot))
    }

    fn constant(&self, values: Given<'_>) -> PyResult<Traced> {
        self.checked(self.0.constant(array::from_python(values)?))
    }

    /// The first `count` results of an ONNX operator.
    fn apply(
        &self,
        operator: &str,
        inputs: Vec<Option<usize>>,
        settings: Vec<(String, Setting)>,
        count: usize,
    ) -> PyResult<Vec<Traced>> {
        let attribute = |(name, setting)| match setting {
            Setting::Int(value) => (name, Attribute::Int(value)),
            Setting::Float(value) => (name, Attribute::Float(value)),
            Setting::Text(value) => (name, Attribute::Text(value)),
            Setting::Ints(values) => (name, Attribute::Ints(values)),
        };
        let inputs = Vec::from_iter(inputs.into_iter().map(|input| input.map(|number| self.tensor(number))));
        let results = onnx::apply(&self.0, operator, &inputs, settings.into_iter().map(attribute).collect(), count);
        results.into_iter().map(|result| self.checked(result)).collect()
    }

    fn cast(&self, x: usize, dtype: &str) -> PyResult<Traced> {
        self.checked(self.tensor(x).cast(array::dtype(dtype)?))
    }

    fn detach(&self, x: usize) -> PyResult<Traced> {
        self.checked(self.tensor(x).detach())
    }

    fn with_slopes(&self, value: usize, slopes: Vec<(usize, usize)>) -> PyResult<Traced> {
        let slopes = Vec::from_iter(slopes.into_iter().map(|(x, slope)| (self.tensor(x), self.tensor(slope))));
        self.checked(self.tensor(value).with_slopes(&slopes))
    }

    fn require(&self, condition: usize, message: &str) -> PyResult<()> {
        self.0.require(self.tensor(condition), message);
        self.status()
    }

    /// The elements, if they are the same in every run.
    fn known<'py>(&self, py: Python<'py>, x: usize) -> Option<Returned<'py>> {
        self.tensor(x).value().map(|value| array::to_python(py, &value))
    }

    fn adaptive_avg_pool(&self, x: usize, sizes: Vec<usize>) -> PyResult<Traced> {
        self.checked(self.tensor(x).adaptive_avg_pool(&sizes))
    }

    fn unfold(&self, x: usize, axis: isize, size: usize, stride: usize) -> PyResult<Traced> {
        self.checked(self.tensor(x).unfold(axis, size, stride, 1))
    }

    /// Its numbers depend on the slot `random.runs` alone.
    fn uniform(&self, shape: Vec<usize>) -> PyResult<Traced> {
        self.checked(self.0.uniform(shape, 0))
    }

    fn output(&self, name: &str, value: usize) {
        self.0.output(name, self.tensor(value));
    }

    fn commit(&self, slot: usize, value: usize) {
        self.0.commit(self.tensor(slot), self.tensor(value));
    }

    fn finish(&mut self) -> PyResult<Graph> {
        std::mem::take(&mut self.0).finish().map(Graph).map_err(raised)
    }
}

#[pyclass(frozen)]
pub struct Graph(pub tenure::Graph);

#[pymethods]
impl Graph {
    /// A training step for the first output. Each group has the name of its settings, its rule and its weights.
    fn trained(&self, groups: Vec<(String, PyRef<'_, Rule>, Vec<String>)>) -> PyResult<Self> {
        let group = |(settings, rule, weights): (_, PyRef<'_, Rule>, _)| Group { settings, rule: rule.0, weights };
        let request = groups.into_iter().map(group).fold(Backward::default().loss(Loss::Output), Backward::group);
        self.0.clone().backward(&request).map(Self).map_err(raised)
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

    fn compared_across_batches(&self, two: &Self, three: &Self) -> Self {
        Self(self.0.clone().compared_across_batches(|batch| Some(if batch == 2 { two } else { three }.0.clone())))
    }
}

/// Says how an input differs from the type that it must have, if it does, and what else to try.
#[pyfunction]
#[pyo3(signature = (name, expected, found, remedy=None))]
pub fn check_input(
    name: &str,
    expected: (String, Vec<usize>),
    found: (String, Vec<usize>),
    remedy: Option<String>,
) -> PyResult<()> {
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

    fn trace(&self, py: Python<'_>, shapes: Vec<(String, Vec<usize>)>, outputs: Vec<String>) -> PyResult<Graph> {
        let shapes = shapes.into_iter().fold(Shapes::default(), |all, (name, shape)| all.input(&name, shape));
        py.detach(|| self.0.import(&shapes, &Vec::from_iter(outputs.iter().map(String::as_str))))
            .map(Graph)
            .map_err(raised)
    }
}
