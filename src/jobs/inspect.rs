//! Lists what a model takes, gives and holds.

use std::sync::Arc;

use crate::failure::Result;
use crate::monitor::Monitor;
use crate::onnx::Unsupported;
use crate::{InputSpec, Manifest, Mode, ModelSource, Network, Shapes, WeightUse};

#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Inspection {
    pub inputs: Vec<InputSpec>,
    pub outputs: Vec<String>,
    /// Each inner tensor's name, with its operator or its type.
    pub layers: Vec<[String; 2]>,
    pub weights: Vec<String>,
    /// Of an ONNX file.
    pub unsupported: Option<Vec<Unsupported>>,
    /// Of an artifact.
    pub manifest: Option<Manifest>,
}

pub fn inspect(source: &ModelSource, monitor: &Arc<dyn Monitor>) -> Result<Inspection> {
    let model = source.open(WeightUse::Unused, monitor)?;
    let mut found = Inspection { inputs: model.inputs(), ..Inspection::default() };
    match &model.network {
        Network::Onnx(onnx) => {
            found.outputs.extend(onnx.outputs().map(String::from));
            found.layers.extend(onnx.layers().map(|(name, operator)| [name.into(), operator.into()]));
            found.weights.extend(onnx.weights().map(String::from));
            found.unsupported = Some(onnx.unsupported());
        }
        Network::Builtin(_) => {
            let graph = model.graph_in(Mode::EVALUATION, &Shapes::default())?;
            found.outputs.extend(graph.outputs().iter().map(|output| output.name.clone()));
            found
                .layers
                .extend(graph.layers().iter().map(|layer| [layer.name.clone(), graph.type_of(layer).to_string()]));
            found.weights.extend(graph.parameters().iter().map(|parameter| parameter.name.clone()));
        }
        Network::Artifact(artifact) => {
            found.outputs.extend(artifact.plan().outputs.iter().map(|port| port.name.clone()));
            found.manifest = Some(artifact.manifest().clone());
        }
    }
    Ok(found)
}
