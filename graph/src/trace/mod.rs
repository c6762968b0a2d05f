//! Writing a model in Rust. Operations on [`Tensor`]s add nodes to a graph, with PyTorch's names and broadcasting.
//!
//! No operation returns a `Result`: the first mistake is kept, with the layer it was made in, and
//! [`Tracer::finish`] reports it.
//!
//! ```
//! use tenure_graph::Tracer;
//! use tenure_graph::ir::Init;
//!
//! let tracer = Tracer::new();
//! let x = tracer.input("x", [8, 16]);
//! let y = tracer.layer("dense", || x.matmul(tracer.weight("weight", [16, 4], Init::Uniform(0.25))).relu());
//! tracer.output("y", y.softmax(-1));
//! let graph = tracer.finish()?;
//! assert_eq!(graph.parameters()[0].name, "dense.weight");
//! # Ok::<(), tenure_graph::TraceError>(())
//! ```

mod adjoint;
mod builder;
mod cache;
mod elementwise;
mod indexing;
mod loss;
mod movement;
mod nn;
mod random;
mod repeat;
mod size_values;
mod sizes;
mod sorting;

use std::cell::{Cell, Ref, RefCell};
use std::sync::Arc;

use tenure_core::{Diagnosis, Explain, InputError, Remedy};

use self::builder::Builder;

pub use elementwise::Operand;
pub use nn::Pool;
pub use repeat::Body;

use tenure_core::limits::MAX_TABLES;
use tenure_core::shape::{elements_within, join};
use tenure_core::{Array, Assumptions, DType, Init, Kind, Parameter, Scalar, Size, Type};

use crate::ir::{Commit, Graph, Named, Node, NodeId, Op, Present, RegionId, Shape, Sized};

#[derive(Debug, thiserror::Error)]
#[error("{}", self.diagnosis())]
pub struct TraceError {
    pub layer: String,
    pub cause: String,
    pub remedies: Vec<Remedy>,
}

impl TraceError {
    /// One that belongs to no layer.
    pub fn of_graph(cause: impl Into<Diagnosis>) -> Self {
        let Diagnosis { problem, remedies } = cause.into();
        Self { layer: String::new(), cause: problem, remedies }
    }
}

impl From<InputError> for TraceError {
    fn from(error: InputError) -> Self {
        Self::of_graph(error.diagnosis())
    }
}

impl Explain for TraceError {
    fn diagnosis(&self) -> Diagnosis {
        let diagnosis = Diagnosis::new(&self.cause).trying(self.remedies.clone());
        if self.layer.is_empty() { diagnosis } else { diagnosis.within(&self.layer) }
    }
}

/// How layers that differ between training and evaluation are traced.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Mode {
    /// Batch norm takes its statistics from the batch, and updates the stored ones.
    pub batch_statistics: bool,
    /// Dropout drops, with masks that depend on this seed.
    pub dropout_seed: Option<u64>,
}

impl Mode {
    pub const EVALUATION: Self = Self { batch_statistics: false, dropout_seed: None };
    pub const TRAINING: Self = Self { batch_statistics: true, dropout_seed: Some(0) };
}

pub struct Tracer {
    mode: Mode,
    /// The slot that counts the runs, once a random tensor needs it, and how many have been drawn.
    draws: Cell<Option<(NodeId, i64)>>,
    /// The elements of the tables that operators have built.
    tabled: Cell<usize>,
    builder: RefCell<Builder>,
    /// Apart from the graph, since a pass may ask about a size while it reads that.
    assumptions: RefCell<Assumptions>,
    pinned_in: RefCell<Option<String>>,
    error: RefCell<Option<TraceError>>,
    /// Where the user's program does what is being traced, for the message of a check that fails.
    origin: RefCell<Option<String>>,
    /// The repeat region whose body is being traced.
    region: Cell<Option<RegionId>>,
}

/// A value of the graph being traced.
#[derive(Clone, Copy)]
pub struct Tensor<'t> {
    tracer: &'t Tracer,
    pub id: NodeId,
}

impl Default for Tracer {
    fn default() -> Self {
        Self::resume(Graph::default())
    }
}

impl Tracer {
    pub fn new() -> Self {
        Self::default()
    }

    pub fn resume(mut graph: Graph) -> Self {
        let (assumptions, pinned_in) = (std::mem::take(&mut graph.assumptions).into(), graph.pinned_in.take().into());
        let (mode, draws, tabled, error, origin, region) = Default::default();
        Self {
            mode,
            draws,
            tabled,
            builder: RefCell::new(Builder::new(graph)),
            assumptions,
            pinned_in,
            error,
            origin,
            region,
        }
    }

    pub fn with_mode(mode: Mode) -> Self {
        Self { mode, ..Self::default() }
    }

    pub fn mode(&self) -> Mode {
        self.mode
    }

    /// An `f32` input.
    pub fn input(&self, name: &str, shape: impl Into<Shape>) -> Tensor<'_> {
        self.input_of(name, DType::F32, shape)
    }

    pub fn typed_input(&self, name: &str, ty: Type) -> Tensor<'_> {
        self.input_of(name, ty.dtype, ty.shape)
    }

    /// An input of any element type, whose sizes may [vary](Self::dim).
    pub fn input_of(&self, name: &str, dtype: DType, shape: impl Into<Shape>) -> Tensor<'_> {
        let position = self.graph().inputs.len();
        let input = self.push(Op::Sized(Sized::Input { position, dtype, shape: shape.into().0 }), &[]);
        self.edit(|graph| graph.inputs.push(input.with_name(name)));
        input
    }

    /// A trainable `f32` parameter, which is frozen unless an optimiser is appended. It is named `name` under the current layer.
    pub fn weight(&self, name: &str, shape: impl Into<Vec<usize>>, init: Init) -> Tensor<'_> {
        self.parameter(Op::Weight, Parameter::new(self.path(name), Type::new(DType::F32, shape), init, Kind::Trainable))
    }

    /// A frozen `f32` parameter that is never trained.
    pub fn buffer(&self, name: &str, shape: impl Into<Vec<usize>>, init: Init) -> Tensor<'_> {
        self.parameter(Op::Weight, Parameter::new(self.path(name), Type::new(DType::F32, shape), init, Kind::Buffer))
    }

    /// An `f32` parameter that lives on the device from run to run. It reads as it was when the run began.
    pub fn state(&self, name: &str, shape: impl Into<Vec<usize>>, init: Init) -> Tensor<'_> {
        self.parameter(Op::State, Parameter::new(self.path(name), Type::new(DType::F32, shape), init, Kind::Buffer))
    }

    /// A parameter of any type and kind, under its own name. A slot is one that a [`commit`](Self::commit) changes.
    pub fn declare(&self, parameter: Parameter, is_slot: bool) -> Tensor<'_> {
        self.parameter(if is_slot { Op::State } else { Op::Weight }, parameter)
    }

    pub fn parameter(&self, op: fn(usize) -> Op, parameter: Parameter) -> Tensor<'_> {
        let index = self.graph().parameters.len();
        self.edit(|graph| graph.parameters.push(parameter));
        self.push(op(index), &[])
    }

    pub fn constant(&self, array: Array) -> Tensor<'_> {
        self.push(Op::Constant(array), &[])
    }

    pub fn scalar(&self, dtype: DType, value: Scalar) -> Tensor<'_> {
        self.constant(Array::scalar(dtype, value))
    }

    /// An `i32` scalar.
    pub fn int(&self, value: impl TryInto<i32>) -> Tensor<'_> {
        match value.try_into() {
            Ok(value) => self.scalar(DType::I32, Scalar::Int(value.into())),
            Err(_) => self.fail("a position is beyond 32 bits"),
        }
    }

    /// A constant `i64` vector.
    pub fn ints(&self, values: impl IntoIterator<Item = i64>) -> Tensor<'_> {
        let values = Vec::from_iter(values);
        self.constant(Array::from_data(Type::new(DType::I64, [values.len()]), values))
    }

    /// Counts a table of these sizes towards their limit, before it is built.
    pub fn reserve_table(&self, sizes: &[usize]) -> Result<(), String> {
        let elements = elements_within(sizes, MAX_TABLES - self.tabled.get()).ok_or_else(|| {
            format!(
                "a table of {} is above the limit of {MAX_TABLES} elements for all; use smaller shapes",
                join(sizes, "x")
            )
        })?;
        self.tabled.set(self.tabled.get() + elements);
        Ok(())
    }

    /// The `i32` numbers from 0 to `length - 1`.
    pub fn iota(&self, length: impl Into<Size>) -> Tensor<'_> {
        self.push(Op::Sized(Sized::Iota(length.into())), &[])
    }

    pub fn output(&self, name: &str, value: Tensor<'_>) {
        self.check_owner(value);
        self.edit(|graph| graph.outputs.push(value.with_name(name)));
    }

    /// Gives a [`state`](Self::state) slot the value that the next run reads.
    pub fn commit(&self, slot: Tensor<'_>, value: Tensor<'_>) {
        [slot, value].into_iter().for_each(|tensor| self.check_owner(tensor));
        let value = value.reshape(value.shape());
        self.edit(|graph| graph.commits.push(Commit { slot: slot.id, value: value.id }));
    }

    /// Makes a run fail with `message` unless every element of `condition` is true.
    pub fn require(&self, condition: Tensor<'_>, message: &str) {
        self.check_owner(condition);
        let holds = condition.reshape(vec![condition.elements()]).min_over(&[0], false);
        let is_repeated = self.graph()[holds.id].region.is_some();
        match holds.value() {
            Some(value) if value.get(0) == Scalar::Int(0) => _ = self.fail(message),
            Some(_) => {}
            None if is_repeated => _ = self.fail(format!("a repeat's body cannot check at run time whether {message}")),
            None => {
                let origin = self.origin.borrow().as_ref().map(|origin| format!(" ({origin})"));
                let error = self.error_here(message.to_owned() + &origin.unwrap_or_default());
                self.edit(|graph| graph.requirements.push(holds.with_name(&error.to_string())));
            }
        }
    }

    /// Traces `body` with `name` added to the names of its parameters and nodes.
    pub fn scope<T>(&self, name: &str, body: impl FnOnce() -> T) -> T {
        let outer = self.enter(self.path(name).into());
        let result = body();
        self.enter(outer);
        result
    }

    /// A [`scope`](Self::scope) whose result [`Graph::select_outputs`] can return under the scope's full name.
    pub fn layer<'t>(&'t self, name: &str, body: impl FnOnce() -> Tensor<'t>) -> Tensor<'t> {
        self.scope(name, body).named(&self.path(name))
    }

    /// The graph, or the first mistake made while tracing it.
    pub fn finish(self) -> Result<Graph, TraceError> {
        let graph = self.into_graph()?;
        graph.verify().map_err(|invalid| TraceError::of_graph(invalid.0))?;
        Ok(graph)
    }

    /// As [`finish`](Self::finish), for a pass that has yet to put the nodes in order.
    pub(crate) fn into_graph(self) -> Result<Graph, TraceError> {
        self.status()?;
        let (assumptions, pinned_in) = (self.assumptions.into_inner(), self.pinned_in.into_inner());
        Ok(Graph { assumptions, pinned_in, ..self.builder.into_inner().graph })
    }

    /// Records a mistake, and gives a stand-in with which tracing can run to its end.
    pub fn fail(&self, cause: impl Into<String>) -> Tensor<'_> {
        self.fail_with(Diagnosis::new(cause.into()))
    }

    /// As [`fail`](Self::fail), with remedies.
    pub fn fail_with(&self, Diagnosis { problem, remedies }: Diagnosis) -> Tensor<'_> {
        let error = TraceError { remedies, ..self.error_here(problem) };
        self.error.borrow_mut().get_or_insert(error);
        self.scalar(DType::F32, Scalar::Float(f32::NAN))
    }

    pub fn has_failed(&self) -> bool {
        self.error.borrow().is_some()
    }

    /// Takes the first mistake so far.
    pub fn status(&self) -> Result<(), TraceError> {
        self.error.take().map_or(Ok(()), Err)
    }

    /// Sets the layer that new nodes belong to, and returns the one before.
    pub fn enter(&self, layer: Arc<str>) -> Arc<str> {
        std::mem::replace(&mut self.builder.borrow_mut().layer, layer)
    }

    pub fn set_origin(&self, origin: Option<String>) {
        self.origin.replace(origin);
    }

    /// Sets whether new nodes belong to the backward pass, and returns whether they did before.
    pub fn set_backward(&self, is_backward: bool) -> bool {
        std::mem::replace(&mut self.builder.borrow_mut().is_backward, is_backward)
    }

    /// Makes new nodes belong where `node` does.
    pub fn follow(&self, node: &Node) {
        self.enter(node.layer.clone());
        self.set_backward(node.is_backward);
    }

    pub fn push(&self, op: Op, inputs: &[Tensor<'_>]) -> Tensor<'_> {
        self.push_within(op, inputs, None)
    }

    /// As [`push`](Self::push), in a padded graph.
    pub fn push_within(&self, op: Op, inputs: &[Tensor<'_>], present: Option<Present>) -> Tensor<'_> {
        inputs.iter().for_each(|&input| self.check_owner(input));
        let ids: Vec<_> =
            inputs.iter().filter(|input| std::ptr::eq(input.tracer, self)).map(|input| input.id).collect();
        let pushed = self.assuming(|known| self.builder.borrow_mut().push(op, &ids, present, known));
        pushed.map_or_else(|cause| self.fail(cause), |id| self.tensor(id))
    }

    /// The tensor whose `id` this is.
    pub fn tensor(&self, id: NodeId) -> Tensor<'_> {
        Tensor { tracer: self, id }
    }

    pub fn graph(&self) -> Ref<'_, Graph> {
        Ref::map(self.builder.borrow(), |builder| &builder.graph)
    }

    pub fn edit(&self, change: impl FnOnce(&mut Graph)) {
        change(&mut self.builder.borrow_mut().graph);
    }

    pub(crate) fn check_owner(&self, tensor: Tensor<'_>) {
        if !std::ptr::eq(tensor.tracer, self) {
            self.fail("a tensor belongs to another tracer");
        }
    }

    fn error_here(&self, cause: String) -> TraceError {
        TraceError { layer: self.builder.borrow().layer.to_string(), cause, remedies: Vec::new() }
    }

    /// `name` under the present scope.
    pub fn path(&self, name: &str) -> String {
        let layer = &self.builder.borrow().layer;
        if layer.is_empty() { name.into() } else { format!("{layer}.{name}") }
    }
}

impl<'t> Tensor<'t> {
    pub fn tracer(self) -> &'t Tracer {
        self.tracer
    }

    /// The type, whose sizes then no longer vary. See [`sizes`](Self::sizes).
    pub fn ty(self) -> Type {
        Type::new(self.dtype(), self.shape())
    }

    pub fn dtype(self) -> DType {
        self.tracer.graph()[self.id].ty.dtype
    }

    /// The shape, whose sizes then no longer vary. See [`sizes`](Self::sizes).
    pub fn shape(self) -> Vec<usize> {
        let node = &self.tracer.graph()[self.id];
        node.varying.iter().flat_map(|sizes| sizes.iter()).for_each(|size| _ = self.tracer.pin(size));
        node.ty.shape.clone()
    }

    pub fn rank(self) -> usize {
        self.tracer.graph()[self.id].ty.shape.len()
    }

    /// The size of an axis. Here and everywhere, a negative axis counts from the end.
    pub fn dim(self, axis: isize) -> usize {
        self.tracer.pin(&self.size(axis))
    }

    /// Lets [`Graph::select_outputs`] return this tensor under `name`.
    pub fn named(self, name: &str) -> Self {
        self.tracer.edit(|graph| graph.layers.push(self.with_name(name)));
        self
    }

    /// The elements, if the graph alone determines them and they take little work.
    pub fn value(self) -> Option<Array> {
        let value = crate::interp::constant(&self.tracer.graph(), self.id)?;
        value.inspect_err(|error| _ = self.tracer.fail(error.to_string())).ok()
    }

    pub fn node(self) -> Node {
        self.tracer.graph()[self.id].clone()
    }

    pub fn operands(self) -> Vec<Self> {
        self.tracer.graph()[self.id].inputs.iter().map(|&id| self.tracer.tensor(id)).collect()
    }

    pub fn axis(self, axis: isize) -> Option<usize> {
        self.position(axis, self.rank())
    }

    /// `axis` as an index below `count`; a mistake is recorded if there is none.
    fn position(self, axis: isize, count: usize) -> Option<usize> {
        let position = if axis < 0 { count.checked_add_signed(axis) } else { Some(axis as usize) };
        position.filter(|&position| position < count).or_else(|| {
            self.tracer.fail(format!("{} has no axis {axis}", self.ty()));
            None
        })
    }

    pub fn apply(self, op: Op) -> Self {
        self.tracer.push(op, &[self])
    }

    fn with_name(self, name: &str) -> Named {
        Named { name: name.into(), node: self.id, present: None }
    }
}
