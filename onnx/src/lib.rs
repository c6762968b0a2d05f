//! ONNX import. Each operator is a short function over the tracing API, so it needs no kernel of its own.

mod apply;
mod external;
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

use std::collections::{HashMap, HashSet};
use std::fmt;
use std::ops::RangeInclusive;
use std::path::{Path, PathBuf};

use prost::Message;
use prost::bytes::Bytes;
use tenure_core::{Diagnosis, Explain, Remedy, Setting};

pub use self::apply::{APPLIED_OPSET, Attribute, apply};
use self::external::Folders;
pub use self::ops::operators;
use tenure_core::shape::join;
use tenure_core::{Array, Dim, InputError, InputSpec, foreign};
use tenure_graph::TraceError;
use tenure_graph::ir::UnknownLayer;

/// Later versions may mean anything.
const OPSETS: RangeInclusive<i64> = 1..=27;
/// No protobuf message is longer.
const LARGEST_FILE: u64 = 1 << 31;

#[derive(Debug, thiserror::Error)]
#[error("{}", self.diagnosis())]
#[non_exhaustive]
pub enum ImportError {
    File {
        path: PathBuf,
        cause: String,
    },
    Unsupported(Vec<Unsupported>),
    FixedBatch {
        exported: usize,
        batch: usize,
        cause: tenure_graph::RowsInteract,
    },
    Invalid {
        place: String,
        cause: String,
    },
    #[error(transparent)]
    Input(#[from] InputError),
    #[error(transparent)]
    Layer(#[from] UnknownLayer),
    #[error(transparent)]
    Trace(#[from] TraceError),
}

impl Explain for ImportError {
    fn diagnosis(&self) -> Diagnosis {
        match self {
            Self::File { path, cause } => format!("cannot read `{}`: {cause}", path.display()).into(),
            Self::Unsupported(operators) => {
                let before_them = operators.first().and_then(|first| first.computed_input.as_ref());
                Diagnosis::new(format!(
                    "the model uses operators that are not supported:\n  {}",
                    join(operators, "\n  ")
                ))
                .trying([Remedy::other("exporting it without them")])
                .trying(before_them.map(|layer| Remedy::set(Setting::Output, layer)))
            }
            Self::FixedBatch { exported, batch, cause } => format!(
                "the model was exported for a batch of {exported} and cannot take {batch}: {cause}\n  \
                 export it again with dynamic_shapes=({{0: torch.export.Dim(\"batch\")}},)"
            )
            .into(),
            Self::Invalid { place, cause } => Diagnosis::new(cause).within(place),
            Self::Input(error) => error.diagnosis(),
            Self::Layer(error) => Diagnosis::new(error),
            Self::Trace(error) => error.diagnosis(),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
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
    folders: Folders,
    inputs: Vec<InputSpec>,
    roles: trained::Roles,
}

impl Model {
    pub fn open(path: impl AsRef<Path>) -> Result<Self, ImportError> {
        read_with(path.as_ref(), Self::parse)
    }

    /// A model that has no external data.
    pub fn from_bytes(bytes: impl Into<Vec<u8>>) -> Result<Self, ImportError> {
        let parsed = Self::parse(bytes.into().into(), Folders::default());
        parsed.map_err(|cause| ImportError::Invalid { place: "cannot read the model".into(), cause })
    }

    fn parse(bytes: Bytes, folders: Folders) -> Result<Self, String> {
        let foreign = || foreign::explain(&bytes, "ONNX model", "write one with torch.onnx.export");
        // The decoder tells its errors apart only by their text.
        let model = proto::Model::decode(bytes.clone())
            .map_err(|error| if error.to_string().contains("recursion") { functions::too_deep() } else { foreign() })?;
        let mut graph = model.graph.filter(|_| !model.opsets.is_empty()).ok_or_else(foreign)?;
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
        let inputs = inputs.map(described).collect::<Result<_, _>>()?;
        Ok(Self { inputs, roles: trained::Roles::of(&graph, &model.producer, &folders), graph, opset, folders })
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

    /// Bytes that stand for the operators and their wiring, whatever the weights. Checkpoints keep their hash.
    pub fn structure(&self) -> Vec<u8> {
        let mut numbers = HashMap::new();
        let mut text = String::new();
        for node in self.graph.nodes.iter().flat_map(proto::Node::with_nested) {
            let number = |name| {
                let next = numbers.len();
                *numbers.entry(name).or_insert(next)
            };
            text += &format!("{}({})", node.op_type, join(node.inputs.iter().chain(&node.outputs).map(number), ","));
            for it in &node.attributes {
                let (floats, ints) = (join(it.floats.iter().map(|it| it.to_bits()), ","), join(&it.ints, ","));
                let word = String::from_utf8_lossy(&it.text);
                text += &format!("{}={};{};{word};{floats};{ints}", it.name, it.float.to_bits(), it.int);
            }
        }
        text.into_bytes()
    }

    pub fn unsupported(&self) -> Vec<Unsupported> {
        unsupported_among(&Vec::from_iter(&self.graph.nodes))
    }

    /// Whether an input or a weight is `f64`, which is computed in `f32`.
    pub fn has_doubles(&self) -> bool {
        let weights = self.graph.initializers.iter().filter_map(|stored| tensor::dtype(stored.element.into()).ok());
        self.inputs.iter().map(|spec| spec.dtype).chain(weights).any(|dtype| dtype == tenure_core::DType::F64)
    }
}

/// Reads a `.pb` file with one tensor, as ONNX's test directories hold.
pub fn read_tensor(path: impl AsRef<Path>) -> Result<Array, ImportError> {
    read_with(path.as_ref(), |bytes, folders| {
        let foreign = |_| foreign::explain(&bytes, "ONNX tensor", "write one with onnx.save_tensor");
        tensor::decode(&proto::Tensor::decode(bytes.clone()).map_err(foreign)?, &folders)
    })
}

fn read_with<T>(path: &Path, parse: impl FnOnce(Bytes, Folders) -> Result<T, String>) -> Result<T, ImportError> {
    let read = || {
        if path.metadata()?.len() > LARGEST_FILE {
            let advice = "give the small .onnx file, with its weights as external data beside it";
            return Err(std::io::Error::other(format!("it is above the limit of 2 GiB for an ONNX file; {advice}")));
        }
        Ok((std::fs::read(path)?, Folders::of(path)?))
    };
    let parsed = read().map_err(|error| error.to_string()).and_then(|(bytes, folders)| parse(bytes.into(), folders));
    parsed.map_err(|cause| ImportError::File { path: path.into(), cause })
}

fn is_standard(domain: &str) -> bool {
    matches!(domain, "" | "ai.onnx")
}

fn spec(value: &proto::Value) -> Result<InputSpec, String> {
    let ty = value.ty.as_ref().and_then(|ty| ty.tensor.as_ref()).ok_or("only tensors are supported")?;
    let shape = ty.shape.as_ref().ok_or("it has no declared rank; export the model with input shapes")?;
    if shape.dims.len() > tenure_core::limits::MAX_RANK {
        return Err(tenure_core::ArrayError::Rank(shape.dims.len()).to_string());
    }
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
