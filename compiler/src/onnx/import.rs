//! Traces the nodes of a model that its requested outputs need.

use std::collections::{HashMap, HashSet};

use super::node::{Fault, Node};
use super::{ImportError, Model, layer_of, ops, proto, tensor, unsupported_among};
use crate::ir::{Batching, Op, Parameter, UnknownLayer, ValueNumbers};
use crate::{Dim, Graph, Init, InputSpec, Shapes, Tensor, Tracer};

impl Model {
    /// The graph for these shapes. It returns the named tensors, or with none the model's own outputs. A file with a
    /// fixed batch takes another where its rows are independent.
    pub fn import(&self, shapes: &Shapes, outputs: &[&str]) -> Result<Graph, ImportError> {
        let Some(&Dim::Fixed(exported)) = self.batch_dim() else { return self.trace(shapes, &self.inputs, outputs) };
        let mut relaxed = self.inputs.clone();
        for spec in relaxed.iter_mut().filter(|spec| spec.dims.first() == self.batch_dim()) {
            spec.dims[0] = Dim::Named { name: "batch".into(), default: Some(exported) };
        }
        let batch =
            shapes.resolve(&relaxed).map_err(|error| shapes.resolve(&self.inputs).err().unwrap_or(error))?[0].shape[0];
        if batch == exported {
            return self.trace(shapes, &relaxed, outputs);
        }
        let graph = self.trace(&shapes.rebatched(&relaxed, exported)?, &relaxed, outputs)?;
        graph.with_batch(batch).map_err(|cause| ImportError::FixedBatch { exported, batch, cause })
    }

    /// As [`import`](Self::import), for compiling with [`Options::any_batch`](crate::Options::any_batch). A model can
    /// compute with its batch's size, which one graph does not show, so this compares the graphs of two sizes.
    pub fn import_for_any_batch(&self, shapes: &Shapes, outputs: &[&str]) -> Result<Graph, ImportError> {
        let mut graph = self.import(shapes, outputs)?;
        if matches!(self.batch_dim(), Some(Dim::Named { .. })) {
            let single_row = |batch: usize| {
                let graph = shapes
                    .rebatched(&self.inputs, batch)
                    .ok()
                    .and_then(|it| self.trace(&it, &self.inputs, outputs).ok());
                graph
                    .ok_or_else(|| format!("the model fails at a batch of {batch}"))?
                    .with_batch(1)
                    .map_err(|error| error.0)
            };
            let compared = single_row(2).and_then(|two| {
                let (three, mut numbers) = (single_row(3)?, ValueNumbers::default());
                let [a, b] = [&two, &three].map(|graph| (graph, numbers.of(graph)));
                let [a, b] =
                    [a, b].map(|(graph, numbers)| Vec::from_iter(graph.outputs().iter().map(|it| numbers[it.node.0])));
                if a == b { Ok(()) } else { Err("the model computes with the size of its batch".into()) }
            });
            graph.batching = compared.map_or_else(Batching::Refused, |()| graph.batching.clone());
        }
        Ok(graph)
    }

    fn batch_dim(&self) -> Option<&Dim> {
        self.inputs.first()?.dims.first()
    }

    fn trace(&self, shapes: &Shapes, specs: &[InputSpec], outputs: &[&str]) -> Result<Graph, ImportError> {
        let outputs: Vec<&str> = if outputs.is_empty() { self.outputs().collect() } else { outputs.to_vec() };
        let nodes = self.nodes_for(&outputs);
        let unsupported = unsupported_among(nodes.iter().copied());
        if !unsupported.is_empty() {
            return Err(ImportError::Unsupported(unsupported));
        }
        let types = shapes.resolve(specs)?;
        let mut compiled_in: HashSet<String> = HashSet::new();
        loop {
            let tracer = Tracer::new();
            let initializers = self.graph.initializers.iter().map(|tensor| (tensor.name.as_str(), tensor)).collect();
            let mut scope = Scope { model: self, tracer: &tracer, initializers, values: HashMap::new() };
            for (spec, ty) in self.inputs.iter().zip(&types) {
                let value = match shapes.array(&spec.name).filter(|_| compiled_in.contains(&spec.name)) {
                    Some(array) => tracer.constant(array.cast(spec.dtype)),
                    None => tracer.typed_input(&spec.name, ty.clone()),
                };
                scope.values.insert(&spec.name, value);
            }
            tracer.status()?;
            match nodes.iter().try_for_each(|&node| scope.trace(node).map_err(|fault| (node, fault))) {
                Ok(()) => {
                    for name in outputs {
                        let value = scope.value(name).map_err(|cause| invalid(format!("`{name}`"), cause))?;
                        tracer.output(name, value.ok_or_else(|| UnknownLayer(name.into()))?);
                    }
                    let batched = self
                        .inputs
                        .iter()
                        .filter(|spec| spec.dims.first().is_some_and(|dim| Some(dim) == self.batch_dim()));
                    let batching = Batching::Inputs(batched.map(|spec| spec.name.clone()).collect());
                    return Ok(Graph { batching, ..tracer.finish()? });
                }
                Err((_, Fault::NeedsInputs(names))) if names.iter().all(|name| shapes.array(name).is_some()) => {
                    compiled_in.extend(names);
                }
                Err((node, fault)) => {
                    return Err(invalid(format!("`{}` ({})", layer_of(node), node.op_type), fault.to_string()));
                }
            }
        }
    }

    fn nodes_for(&self, outputs: &[&str]) -> Vec<&proto::Node> {
        let mut needed: HashSet<&str> = outputs.iter().copied().collect();
        let mut nodes = Vec::new();
        for node in self.graph.nodes.iter().rev() {
            if node.outputs.iter().any(|name| !name.is_empty() && needed.contains(name.as_str())) {
                needed.extend(node.inputs.iter().map(String::as_str));
                nodes.push(node);
            }
        }
        nodes.reverse();
        nodes
    }
}

fn invalid(place: String, cause: String) -> ImportError {
    ImportError::Invalid { place, cause }
}

/// The tensors that have a name so far.
struct Scope<'t> {
    model: &'t Model,
    tracer: &'t Tracer,
    initializers: HashMap<&'t str, &'t proto::Tensor>,
    values: HashMap<&'t str, Tensor<'t>>,
}

impl<'t> Scope<'t> {
    fn trace(&mut self, proto: &'t proto::Node) -> Result<(), Fault> {
        self.tracer.enter(layer_of(proto).into());
        let mut operand = |name: &String| match name.as_str() {
            "" => Ok(None),
            _ => self.value(name)?.map(Some).ok_or_else(|| format!("no earlier node computes its input `{name}`")),
        };
        let operands = proto.inputs.iter().map(&mut operand).collect::<Result<_, String>>()?;
        let node = Node::new(proto, self.model, self.tracer, operands);
        let first = ops::find(proto).ok_or("the operator is not supported")?(&node);
        self.tracer.status().map_err(|error| error.cause)?;
        let results = node.finish(first?)?;
        self.values.extend(proto.outputs.iter().map(String::as_str).zip(results));
        Ok(())
    }

    /// An initialiser is read when it is first needed.
    fn value(&mut self, name: &str) -> Result<Option<Tensor<'t>>, String> {
        if let Some((name, stored)) = self.initializers.remove_entry(name) {
            let array = tensor::decode(stored, &self.model.folder).map_err(|cause| format!("`{name}`: {cause}"))?;
            let value = if array.dtype().is_float() && !array.shape().is_empty() {
                let kind = self.model.kind_of(name, &array);
                let parameter = Parameter::new(name, array.ty().clone(), Init::Given(array), kind);
                self.tracer.parameter(Op::Weight, parameter)
            } else {
                self.tracer.constant(array)
            };
            self.values.insert(name, value);
        }
        Ok(self.values.get(name).copied())
    }
}
