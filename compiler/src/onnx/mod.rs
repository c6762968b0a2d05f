//! ONNX import. Each operator is a short function over the tracing API, so it needs no kernel of its own.

mod apply;
mod functions;
mod import;
mod node;
mod ops;
mod proto;
mod scope;
mod tensor;
#[cfg(test)]
mod tests;
mod trained;

use std::collections::HashSet;
use std::fmt;
use std::ops::RangeInclusive;
use std::path::{Path, PathBuf};

use prost::Message;
use prost::bytes::Bytes;

pub use self::apply::{APPLIED_OPSET, Attribute, apply};
pub use self::ops::operators;
use crate::ir::UnknownLayer;
use crate::shape::join;
use crate::{Array, Dim, InputError, InputSpec, TraceError};

/// Later versions may mean anything.
const OPSETS: RangeInclusive<i64> = 1..=27;

#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum ImportError {
    #[error("cannot read `{}`: {cause}", path.display())]
    File { path: PathBuf, cause: String },
    #[error(
        "the model uses operators that are not supported:\n  {}\n\
         export it without them{}",
        join(.0, "\n  "),
        .0.first().and_then(|it| it.computed_input.as_ref()).map_or(String::new(), |it| format!(", or stop before them with --output {it}"))
    )]
    Unsupported(Vec<Unsupported>),
    #[error(
        "the model was exported for a batch of {exported} and cannot take {batch}: {cause}\n  \
         export it again with dynamic_shapes=({{0: torch.export.Dim(\"batch\")}},)"
    )]
    FixedBatch { exported: usize, batch: usize, cause: crate::RowsInteract },
    #[error("{place}: {cause}")]
    Invalid { place: String, cause: String },
    #[error(transparent)]
    Input(#[from] InputError),
    #[error(transparent)]
    Layer(#[from] UnknownLayer),
    #[error(transparent)]
    Trace(#[from] TraceError),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Unsupported {
    pub operator: String,
    pub uses: usize,
    pub first_layer: String,
    /// What its first use reads, unless that is only inputs and weights.
    pub computed_input: Option<String>,
}

impl fmt::Display for Unsupported {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}, in `{}`", self.operator, self.first_layer)?;
        if self.uses > 1 {
            write!(f, " and {} more", self.uses - 1)?;
        }
        ops::reason_against(&self.operator).map_or(Ok(()), |reason| write!(f, " ({reason})"))
    }
}

/// A parsed ONNX file, whose shapes are not fixed yet.
pub struct Model {
    graph: proto::Graph,
    opset: i64,
    folder: PathBuf,
    inputs: Vec<InputSpec>,
}

impl Model {
    pub fn open(path: impl AsRef<Path>) -> Result<Self, ImportError> {
        read_with(path.as_ref(), Self::parse)
    }

    fn parse(bytes: Bytes, folder: &Path) -> Result<Self, String> {
        let advice = "it is cut short or no ONNX model; write one with torch.onnx.export";
        let model = proto::Model::decode(bytes).map_err(|_| advice)?;
        let mut graph = model.graph.filter(|_| !model.opsets.is_empty()).ok_or(advice)?;
        functions::inline(&mut graph, &model.functions)?;
        let standard = model
            .opsets
            .iter()
            .chain(model.functions.iter().flat_map(|it| &it.opsets))
            .find(|opset| is_standard(&opset.domain));
        let opset = standard.map_or(*OPSETS.end(), |opset| opset.version);
        if !OPSETS.contains(&opset) {
            let (first, last) = OPSETS.into_inner();
            return Err(format!("it uses opset {opset}; export it with one from {first} to {last}"));
        }
        // Older exporters list every weight as an input too.
        let weights: HashSet<_> = graph.initializers.iter().map(|tensor| &tensor.name).collect();
        let inputs = graph.inputs.iter().filter(|input| !weights.contains(&input.name));
        let described = |input: &proto::Value| spec(input).map_err(|cause| format!("input `{}`: {cause}", input.name));
        Ok(Self { inputs: inputs.map(described).collect::<Result<_, _>>()?, graph, opset, folder: folder.into() })
    }

    pub fn inputs(&self) -> &[InputSpec] {
        &self.inputs
    }

    pub fn outputs(&self) -> impl Iterator<Item = &str> {
        self.graph.outputs.iter().map(|output| output.name.as_str())
    }

    /// The name of each inner tensor, with the operator that computes it.
    pub fn layers(&self) -> impl Iterator<Item = (&str, &str)> {
        let layers = self.graph.nodes.iter().flat_map(|node| node.outputs.iter().map(move |name| (name, node)));
        layers.filter(|(name, _)| !name.is_empty()).map(|(name, node)| (name.as_str(), node.op_type.as_str()))
    }

    pub fn unsupported(&self) -> Vec<Unsupported> {
        unsupported_among(&Vec::from_iter(&self.graph.nodes))
    }

    /// Whether an input or a weight is `f64`, which is computed in `f32`.
    pub fn has_doubles(&self) -> bool {
        let weights = self.graph.initializers.iter().filter_map(|stored| tensor::dtype(stored.element.into()).ok());
        self.inputs.iter().map(|spec| spec.dtype).chain(weights).any(|dtype| dtype == crate::DType::F64)
    }
}

/// Reads a `.pb` file with one tensor, as ONNX's test directories hold.
pub fn read_tensor(path: impl AsRef<Path>) -> Result<Array, ImportError> {
    read_with(path.as_ref(), |bytes, folder| {
        tensor::decode(&proto::Tensor::decode(bytes).map_err(|_| "it is cut short or no ONNX tensor")?, folder)
    })
}

fn read_with<T>(path: &Path, parse: impl FnOnce(Bytes, &Path) -> Result<T, String>) -> Result<T, ImportError> {
    let bytes = std::fs::read(path).map_err(|error| error.to_string());
    let parsed = bytes.and_then(|bytes| parse(bytes.into(), path.parent().unwrap_or(path)));
    parsed.map_err(|cause| ImportError::File { path: path.into(), cause })
}

fn is_standard(domain: &str) -> bool {
    matches!(domain, "" | "ai.onnx")
}

fn spec(value: &proto::Value) -> Result<InputSpec, String> {
    let ty = value.ty.as_ref().and_then(|ty| ty.tensor.as_ref()).ok_or("only tensors are supported")?;
    let shape = ty.shape.as_ref().ok_or("it has no declared rank; export the model with input shapes")?;
    let dim = |(axis, dim): (usize, &proto::Dimension)| match (dim.size.map(usize::try_from), dim.name.as_str()) {
        (Some(Ok(size)), _) => Dim::Fixed(size),
        (_, "" | "?") => Dim::Named { name: format!("{}_{axis}", value.name), default: None },
        (_, name) => Dim::Named { name: name.into(), default: None },
    };
    let dims = shape.dims.iter().enumerate().map(dim).collect();
    Ok(InputSpec { name: value.name.clone(), dtype: tensor::dtype(ty.element.into())?, dims })
}

fn layer_of(node: &proto::Node) -> &str {
    node.outputs.iter().find(|name| !name.is_empty()).unwrap_or(&node.op_type)
}

fn unsupported_among(nodes: &[&proto::Node]) -> Vec<Unsupported> {
    let mut found: Vec<Unsupported> = Vec::new();
    let is_computed =
        |name: &&String| nodes.iter().any(|node| node.op_type != "Constant" && node.outputs.contains(name));
    for outer in nodes {
        for node in outer.with_nested().into_iter().filter(|node| ops::find(node).is_none()) {
            let domain = if is_standard(&node.domain) { String::new() } else { format!("{}.", node.domain) };
            let operator = domain + &node.op_type;
            match found.iter_mut().find(|known| known.operator == operator) {
                Some(known) => known.uses += 1,
                None => {
                    let computed_input = outer.inputs.iter().filter(|name| !name.is_empty()).find(is_computed).cloned();
                    found.push(Unsupported { operator, uses: 1, first_layer: layer_of(outer).into(), computed_input });
                }
            }
        }
    }
    found
}
