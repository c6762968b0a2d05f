//! Traces the nodes of a model that its requested outputs need.

use std::collections::HashSet;

use tenure_core::{Dim, InputSpec, Range, Shapes};
use tenure_graph::ir::{Batching, UnknownLayer};
use tenure_graph::{Graph, Tracer};

use super::node::Fault;
use super::scope::{Scope, Value};
use super::{ImportError, Model, layer_of, proto, unsupported_among};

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
        let range = shapes.ranges().find(|range| range.name == "batch").cloned();
        if batch == exported && range.is_none() {
            return self.trace(shapes, &relaxed, outputs);
        }
        let graph = self.trace(&shapes.rebatched(&relaxed, exported)?, &relaxed, outputs)?;
        let range = range.unwrap_or(Range { name: "batch".into(), least: batch, greatest: batch });
        graph.with_batches(range, batch).map_err(|cause| ImportError::FixedBatch { exported, batch, cause })
    }

    /// As [`import`](Self::import), for compiling with `Options::any_batch`.
    pub fn import_for_any_batch(&self, shapes: &Shapes, outputs: &[&str]) -> Result<Graph, ImportError> {
        let graph = self.import(shapes, outputs)?;
        let traced_for = |batch| self.trace(&shapes.rebatched(&self.inputs, batch).ok()?, &self.inputs, outputs).ok();
        Ok(if matches!(self.batch_dim(), Some(Dim::Named { .. })) {
            graph.compared_across_batches(traced_for)
        } else {
            graph
        })
    }

    fn batch_dim(&self) -> Option<&Dim> {
        self.inputs.first()?.dims.first()
    }

    fn trace(&self, shapes: &Shapes, specs: &[InputSpec], outputs: &[&str]) -> Result<Graph, ImportError> {
        let outputs: Vec<&str> = if outputs.is_empty() { self.outputs().collect() } else { outputs.to_vec() };
        let nodes = self.nodes_for(&outputs);
        let unsupported = unsupported_among(&nodes);
        if !unsupported.is_empty() {
            return Err(ImportError::Unsupported(unsupported));
        }

        let mut compiled_in: HashSet<String> = HashSet::new();
        loop {
            let tracer = Tracer::new();
            let mut scope = Scope::new(self, &tracer);
            for (spec, sizes) in self.inputs.iter().zip(tracer.sizes_for(specs, shapes)?) {
                let value = match shapes.array(&spec.name).filter(|_| compiled_in.contains(&spec.name)) {
                    Some(array) => tracer.constant(array.cast(spec.dtype)),
                    None => tracer.input_of(&spec.name, spec.dtype, sizes),
                };
                scope.define(&spec.name, Value::Tensor(value));
            }
            tracer.status()?;
            match nodes.iter().try_for_each(|&node| scope.trace(node).map_err(|fault| (node, fault))) {
                Ok(()) => {
                    return_outputs(&outputs, &mut scope, &tracer)?;
                    return Ok(Graph {
                        batching: self.batching(),
                        doubts: self.roles.doubts.clone(),
                        ..tracer.finish()?
                    });
                }
                // A shape depends on these inputs' values, so they are traced again as constants.
                Err((_, Fault::NeedsInputs(names)))
                    if !names.is_empty() && names.iter().all(|name| shapes.array(name).is_some()) =>
                {
                    compiled_in.extend(names);
                }
                Err((node, fault)) => {
                    return Err(invalid(format!("`{}` ({})", layer_of(node), node.op_type), fault.to_string()));
                }
            }
        }
    }

    fn batching(&self) -> Batching {
        let has_rows = |spec: &&InputSpec| spec.dims.first().is_some_and(|dim| Some(dim) == self.batch_dim());
        Batching::Inputs(self.inputs.iter().filter(has_rows).map(|spec| spec.name.clone()).collect())
    }

    fn nodes_for(&self, outputs: &[&str]) -> Vec<&proto::Node> {
        let mut needed: HashSet<&str> = outputs.iter().copied().collect();
        let mut nodes = Vec::new();
        for node in self.graph.nodes.iter().rev() {
            if node.outputs.iter().any(|name| !name.is_empty() && needed.contains(name.as_str())) {
                for inner in node.with_nested() {
                    let results = inner.attributes.iter().filter_map(|it| it.graph.as_ref()).flat_map(|it| &it.outputs);
                    needed.extend(inner.inputs.iter().chain(results.map(|it| &it.name)).map(String::as_str));
                }
                nodes.push(node);
            }
        }
        nodes.reverse();
        nodes
    }
}

fn return_outputs<'t>(names: &[&str], scope: &mut Scope<'t>, tracer: &'t Tracer) -> Result<(), ImportError> {
    for &name in names {
        let invalid = |fault: Fault| invalid(format!("`{name}`"), fault.to_string());
        let value = scope.value(name).map_err(invalid)?.ok_or_else(|| UnknownLayer(name.into()))?;
        tracer.output(name, value.tensor().map_err(invalid)?);
    }
    Ok(())
}

fn invalid(place: String, cause: String) -> ImportError {
    ImportError::Invalid { place, cause }
}
