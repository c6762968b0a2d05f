//! Traces the nodes of a model that its requested outputs need.

use std::collections::{HashMap, HashSet};

use super::node::{Fault, Node};
use super::{ImportError, Model, layer_of, ops, proto, tensor, unsupported_among};
use crate::ir::{Kind, Op, Parameter, UnknownLayer};
use crate::{Graph, Init, Shapes, Tensor, Tracer};

impl Model {
    /// The graph for these shapes. It returns the named tensors, or with none the model's own outputs.
    pub fn import(&self, shapes: &Shapes, outputs: &[&str]) -> Result<Graph, ImportError> {
        let outputs: Vec<&str> = if outputs.is_empty() { self.outputs().collect() } else { outputs.to_vec() };
        let nodes = self.nodes_for(&outputs);
        let unsupported = unsupported_among(nodes.iter().copied());
        if !unsupported.is_empty() {
            return Err(ImportError::Unsupported(unsupported));
        }
        let types = shapes.resolve(&self.inputs)?;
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
                    return Ok(tracer.finish()?);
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

    /// ONNX does not say what is trained; a batch norm's statistics are not.
    fn kind_of(&self, name: &str) -> Kind {
        let norms = self.model.graph.nodes.iter().filter(|node| node.op_type == "BatchNormalization");
        let is_statistic = norms.flat_map(|node| node.inputs.iter().skip(3)).any(|input| input == name);
        if is_statistic { Kind::Buffer } else { Kind::Trainable }
    }

    /// An initialiser is read when it is first needed.
    fn value(&mut self, name: &str) -> Result<Option<Tensor<'t>>, String> {
        if let Some((name, stored)) = self.initializers.remove_entry(name) {
            let array = tensor::decode(stored, &self.model.folder).map_err(|cause| format!("`{name}`: {cause}"))?;
            let value = if array.dtype().is_float() && !array.shape().is_empty() {
                let parameter = Parameter::new(name, array.ty().clone(), Init::Given(array), self.kind_of(name));
                self.tracer.parameter(Op::Weight, parameter)
            } else {
                self.tracer.constant(array)
            };
            self.values.insert(name, value);
        }
        Ok(self.values.get(name).copied())
    }
}
