//! The tracer that a module's operators are lowered with.

use pyo3::prelude::*;
use tenure::ir::{Kind, NodeId, Parameter};
use tenure::onnx::{self, Attribute};
use tenure::{Condition, Init, Size, Tensor, Type};

use crate::array::{self, Given, Returned};
use crate::error::raised;
use crate::graph::Graph;
use crate::sizes::{self, AnySize, Ends};

/// A tensor's number, element type and shape.
type Traced = (usize, String, Vec<AnySize>);

#[derive(FromPyObject)]
enum Setting {
    Int(i64),
    Float(f32),
    Text(String),
    Ints(Vec<i64>),
    Texts(Vec<String>),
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
        Ok((tensor.id.0, tensor.dtype().to_string(), tensor.sizes().into_iter().map(AnySize::from).collect()))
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

    fn dim(&self, ends: Ends, example: usize) -> PyResult<AnySize> {
        let size = self.0.dim_at(sizes::range(ends), example);
        self.status().map(|()| size.into())
    }

    fn is_zero(&self, size: AnySize) -> bool {
        self.0.ask(Condition::equal(size, 0))
    }

    fn is_negative(&self, size: AnySize) -> bool {
        self.0.ask(Condition::at_most(size, -1))
    }

    /// Nothing that the graph computes may depend on it.
    fn example(&self, size: AnySize) -> i64 {
        self.0.example(&size.into())
    }

    fn pin(&self, size: AnySize) -> i64 {
        self.0.pin_signed(&size.into())
    }

    /// By a divisor above 0.
    fn divide(&self, size: AnySize, divisor: AnySize) -> AnySize {
        self.0.divide(&size.into(), &divisor.into()).into()
    }

    fn least(&self, left: AnySize, right: AnySize) -> AnySize {
        self.0.least(left, right).into()
    }

    fn sizes(&self, values: Vec<AnySize>) -> PyResult<Traced> {
        self.checked(self.0.sizes(&sizes::all(values)))
    }

    fn iota(&self, length: AnySize) -> PyResult<Traced> {
        self.checked(self.0.iota(Size::from(length)))
    }

    fn input(&self, name: &str, dtype: &str, shape: Vec<AnySize>) -> PyResult<Traced> {
        self.checked(self.0.input_of(name, array::dtype(dtype)?, sizes::all(shape)))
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
            Setting::Texts(values) => (name, Attribute::Texts(values)),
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

    fn marked(&self, x: usize) -> PyResult<Traced> {
        self.checked(self.tensor(x).marked())
    }

    fn give_gradients(&self, results: Vec<[usize; 2]>, operands: Vec<[usize; 2]>) {
        let [results, operands] =
            [results, operands].map(|pairs| Vec::from_iter(pairs.into_iter().map(|pair| pair.map(|x| self.tensor(x)))));
        self.0.give_gradients(&results, &operands);
    }

    /// Each seed is a result and its gradient.
    fn gradients(&self, seeds: Vec<[usize; 2]>, wrt: Vec<usize>) -> PyResult<Vec<Traced>> {
        let seeds =
            Vec::from_iter(seeds.into_iter().map(|[y, gradient]| (self.tensor(y), Some(self.tensor(gradient)))));
        let gradients = self.0.gradients_from(&seeds, &Vec::from_iter(wrt.into_iter().map(|x| self.tensor(x))));
        gradients.into_iter().map(|gradient| self.checked(gradient)).collect()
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

    fn resize_nearest(&self, x: usize, shape: Vec<AnySize>) -> PyResult<Traced> {
        self.checked(self.tensor(x).resize_nearest(sizes::all(shape)))
    }

    fn unfold(&self, x: usize, axis: isize, size: usize, stride: usize) -> PyResult<Traced> {
        self.checked(self.tensor(x).unfold(axis, size, stride, 1))
    }

    fn index_copy(&self, x: usize, axis: isize, indices: usize, rows: usize) -> PyResult<Traced> {
        self.checked(self.tensor(x).index_copy(axis, self.tensor(indices), self.tensor(rows)))
    }

    /// Its numbers depend on the slot `random.runs` alone.
    fn uniform(&self, shape: Vec<AnySize>) -> PyResult<Traced> {
        self.checked(self.0.uniform(sizes::all(shape), 0))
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
