//! The values that have a name, while a model's nodes are traced.

use std::collections::HashMap;

use tenure_core::limits::{MAX_NODES, MAX_RANK};
use tenure_core::{ArrayError, Init, Parameter};
use tenure_graph::ir::Op;
use tenure_graph::{Tensor, Tracer};

use super::node::{Fault, Node, Result};
use super::{Model, functions, layer_of, ops, proto, tensor};

/// A sequence has a length that is known, so it exists only while tracing.
#[derive(Clone)]
pub(super) enum Value<'t> {
    Tensor(Tensor<'t>),
    Sequence(Vec<Tensor<'t>>),
    Absent,
}

impl<'t> Value<'t> {
    pub fn tensor(&self) -> Result<Tensor<'t>> {
        if let Self::Tensor(tensor) = self {
            Ok(*tensor)
        } else {
            Err("a tensor is needed, not a sequence or nothing".into())
        }
    }

    pub fn sequence(self) -> Result<Vec<Tensor<'t>>> {
        if let Self::Sequence(items) = self { Ok(items) } else { Err("a sequence is needed".into()) }
    }
}

pub(super) struct Scope<'t> {
    model: &'t Model,
    tracer: &'t Tracer,
    initializers: HashMap<&'t str, &'t proto::Tensor>,
    values: HashMap<&'t str, Value<'t>>,
    traced: usize,
}

impl<'t> Scope<'t> {
    pub fn new(model: &'t Model, tracer: &'t Tracer) -> Self {
        let initializers = model.graph.initializers.iter().map(|tensor| (tensor.name.as_str(), tensor)).collect();
        Self { model, tracer, initializers, values: HashMap::new(), traced: 0 }
    }

    pub fn define(&mut self, name: &'t str, value: Value<'t>) {
        self.values.insert(name, value);
    }

    pub fn trace(&mut self, proto: &'t proto::Node) -> Result<()> {
        self.count_step()?;
        let outer = self.tracer.enter(layer_of(proto).into());
        let operands = proto.inputs.iter().map(|name| self.operand(name)).collect::<Result<_>>()?;
        let results = ops::run(Node::new(proto, self.model, self.tracer, operands), self)?;
        let ranks = results.iter().filter_map(|result| Some(result.tensor().ok()?.rank()));
        if let Some(rank) = ranks.max().filter(|&rank| rank > MAX_RANK) {
            return Err(ArrayError::Rank(rank).to_string().into());
        }
        self.values.extend(proto.outputs.iter().map(String::as_str).zip(results));
        self.tracer.enter(outer);
        Ok(())
    }

    /// Loops within loops could otherwise be written out without end, even where their bodies are empty.
    fn count_step(&mut self) -> Result<()> {
        self.traced += 1;
        let is_within = self.traced.max(self.tracer.graph().nodes.len()) <= MAX_NODES;
        if is_within { Ok(()) } else { Err(functions::too_many().into()) }
    }

    /// The outputs of a branch or a body, which sees every name around it.
    pub fn call(&mut self, graph: &'t proto::Graph, arguments: Vec<Value<'t>>) -> Result<Vec<Value<'t>>> {
        self.count_step()?;
        if arguments.len() != graph.inputs.len() {
            return Err(format!("its body takes {} inputs, not {}", graph.inputs.len(), arguments.len()).into());
        }
        let given = graph.inputs.iter().map(|it| &it.name).chain(graph.initializers.iter().map(|it| &it.name));
        let own = given.chain(graph.nodes.iter().flat_map(|node| &node.outputs));
        let shadowed = Vec::from_iter(own.map(|name| (name.as_str(), self.values.get(name.as_str()).cloned())));
        for stored in &graph.initializers {
            let constant = self.tracer.constant(tensor::decode(stored, &self.model.folders)?);
            self.define(&stored.name, Value::Tensor(constant));
        }
        self.values.extend(graph.inputs.iter().map(|input| input.name.as_str()).zip(arguments));
        for node in &graph.nodes {
            self.trace(node).map_err(|fault| match fault {
                Fault::Invalid(cause) => format!("`{}` ({}): {cause}", layer_of(node), node.op_type).into(),
                other => other,
            })?;
        }
        let results = graph.outputs.iter().map(|output| self.operand(&output.name)).collect();
        for (name, earlier) in shadowed {
            self.values.remove(name);
            self.values.extend(earlier.map(|value| (name, value)));
        }
        results
    }

    fn operand(&mut self, name: &str) -> Result<Value<'t>> {
        if name.is_empty() {
            return Ok(Value::Absent);
        }
        self.value(name)?.ok_or_else(|| format!("no earlier node computes its input `{name}`").into())
    }

    /// An initialiser is read when it is first needed.
    pub fn value(&mut self, name: &str) -> Result<Option<Value<'t>>> {
        if !self.values.contains_key(name)
            && let Some((name, stored)) = self.initializers.remove_entry(name)
        {
            let array = tensor::decode(stored, &self.model.folders).map_err(|cause| format!("`{name}`: {cause}"))?;
            let value = match self.model.roles.kind(name, &array) {
                Some(kind) => self
                    .tracer
                    .parameter(Op::Weight, Parameter::new(name, array.ty().clone(), Init::Given(array), kind)),
                None => self.tracer.constant(array),
            };
            self.define(name, Value::Tensor(value));
        }
        Ok(self.values.get(name).cloned())
    }
}
