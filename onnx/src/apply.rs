//! ONNX's operators on traced tensors, for front ends that have no file.

use tenure_graph::{Tensor, Tracer};

use super::scope::{Scope, Value};
use super::{Model, node, ops, proto};

/// The version whose operators [`apply`] means.
pub const APPLIED_OPSET: i64 = 24;

#[derive(Clone, Debug)]
pub enum Attribute {
    Int(i64),
    Float(f32),
    Text(String),
    Ints(Vec<i64>),
    Texts(Vec<String>),
}

/// The first `count` results of a standard operator. A mistake is recorded in the tracer, as with any operation.
pub fn apply<'t>(
    tracer: &'t Tracer,
    operator: &str,
    inputs: &[Option<Tensor<'t>>],
    attributes: Vec<(String, Attribute)>,
    count: usize,
) -> Vec<Tensor<'t>> {
    let attributes = attributes.into_iter().map(|(name, value)| proto::Attribute { name, ..encoded(value) }).collect();
    let outputs = Vec::from_iter((0..count).map(|position| position.to_string()));
    let proto = proto::Node { op_type: operator.into(), outputs, attributes, ..Default::default() };
    let (graph, folders, inputs_of_model, roles) = Default::default();
    let model = Model { graph, opset: APPLIED_OPSET, folders, inputs: inputs_of_model, roles };
    let operands = inputs.iter().map(|input| input.map_or(Value::Absent, Value::Tensor)).collect();
    let results = ops::run(node::Node::new(&proto, &model, tracer, operands), &mut Scope::new(&model, tracer));
    match results.and_then(|results| results.iter().take(count).map(Value::tensor).collect::<Result<Vec<_>, _>>()) {
        Ok(results) => results.into_iter().map(|result| tracer.tensor(result.id)).collect(),
        Err(fault) => vec![tracer.fail(format!("{operator}: {fault}")); count],
    }
}

fn encoded(value: Attribute) -> proto::Attribute {
    let of = |kind: proto::Kind| proto::Attribute { kind: kind as i32, ..Default::default() };
    match value {
        Attribute::Int(int) => proto::Attribute { int, ..of(proto::Kind::Int) },
        Attribute::Float(float) => proto::Attribute { float, ..of(proto::Kind::Float) },
        Attribute::Text(text) => proto::Attribute { text: text.into(), ..of(proto::Kind::Text) },
        Attribute::Texts(texts) => {
            proto::Attribute { texts: texts.into_iter().map(Into::into).collect(), ..of(proto::Kind::Texts) }
        }
        Attribute::Ints(ints) => proto::Attribute { ints, ..of(proto::Kind::Ints) },
    }
}
