use tenure_core::{OwnWeights, Shapes};
use tenure_graph::interp::Interpreter;

use super::*;

fn node(op_type: &str, inputs: &[&str], output: &str) -> proto::Node {
    let inputs = inputs.iter().map(|&name| name.into()).collect();
    proto::Node { op_type: op_type.into(), inputs, outputs: vec![output.into()], ..Default::default() }
}

fn value(name: &str, element: i32, dims: &[&str]) -> proto::Value {
    let dim = |text: &&str| proto::Dimension { size: text.parse().ok(), name: text.to_string() };
    let shape = Some(proto::Shape { dims: dims.iter().map(dim).collect() });
    proto::Value {
        name: name.into(),
        ty: Some(proto::ValueType { tensor: Some(proto::TensorType { element, shape }) }),
        notes: Vec::new(),
    }
}

/// From `x`, of `n x 2` floats, to `y`.
fn graph(nodes: Vec<proto::Node>) -> proto::Graph {
    proto::Graph {
        nodes,
        inputs: vec![value("x", 1, &["n", "2"])],
        outputs: vec![value("y", 1, &[])],
        ..Default::default()
    }
}

fn encoded(graph: proto::Graph, version: i64) -> Vec<u8> {
    proto::Model {
        graph: Some(graph),
        opsets: vec![proto::Opset { domain: String::new(), version }],
        ..Default::default()
    }
    .encode_to_vec()
}

fn model(graph: proto::Graph) -> Model {
    Model::from_bytes(encoded(graph, 18)).unwrap()
}

fn error(graph: proto::Graph) -> String {
    model(graph).import(&Shapes::default(), &[]).unwrap_err().to_string()
}

fn with_unsupported_tail() -> proto::Graph {
    let custom = proto::Node { domain: "com.example".into(), ..node("Relu", &["c"], "y") };
    graph(vec![node("Neg", &["x"], "a"), node("NonZero", &["a"], "b"), node("NonZero", &["b"], "c"), custom])
}

#[test]
fn one_error_lists_every_unsupported_operator() {
    let message = error(with_unsupported_tail());
    assert!(
        message.contains("NonZero, in `b` and 1 more (its shape depends on its data)\n  com.example.Relu, in `y`"),
        "{message}"
    );
    assert!(message.ends_with("or output a"), "{message}");
}

#[test]
fn an_inner_output_needs_nothing_that_follows_it() {
    let graph = model(with_unsupported_tail()).import(&Shapes::default().batch(2), &["a"]).unwrap();
    let x = Array::new([2, 2], vec![1.0, 2.0, 3.0, 4.0]).unwrap();
    let outputs = Interpreter::new(&graph, &OwnWeights).run(&[x]).unwrap();
    assert_eq!(outputs[0].as_floats().unwrap(), [-1.0, -2.0, -3.0, -4.0]);
}

#[test]
fn an_attribute_that_no_operator_reads_is_an_error() {
    let attributes = vec![proto::Attribute { name: "slope".into(), ..Default::default() }];
    let message = error(graph(vec![proto::Node { attributes, ..node("Relu", &["x"], "y") }]));
    assert_eq!(message, "`y` (Relu): the attribute `slope` is not supported");
}

#[test]
fn an_input_that_decides_a_shape_is_compiled_in_if_it_is_given() {
    let mut reshaping = graph(vec![node("Reshape", &["x", "shape"], "y")]);
    reshaping.inputs.push(value("shape", 7, &["1"]));
    assert!(error(reshaping.clone()).contains("depends on the values of `shape`"));
    let shapes = Shapes::default().batch(3).example("shape", &Array::from_ints([1], vec![-1]).unwrap());
    let graph = model(reshaping).import(&shapes, &[]).unwrap();
    assert_eq!((graph.inputs().len(), &graph[graph.outputs()[0].node].ty.shape[..]), (1, &[6][..]));
}

#[test]
fn external_data_must_exist_and_lie_inside_the_folder() {
    let reading = |location: &str| {
        let external = vec![proto::Entry { key: "location".into(), value: location.into() }];
        let weight =
            proto::Tensor { name: "w".into(), dims: vec![2], element: 1, location: 1, external, ..Default::default() };
        error(proto::Graph { initializers: vec![weight], ..graph(vec![node("Add", &["x", "w"], "y")]) })
    };
    assert!(reading("w.data").contains("keep it beside the model"));
    assert!(reading("../w.data").contains("leads out of the model's folder"));
    assert!(reading("/w.data").contains("leads out of the model's folder"));
}

#[test]
fn a_cut_file_or_a_foreign_opset_is_refused() {
    let bytes = encoded(graph(vec![node("Relu", &["x"], "y")]), 18);
    let refusal = |bytes: Vec<u8>| Model::from_bytes(bytes).err().unwrap().to_string();
    assert!((1..bytes.len()).all(|length| refusal(bytes[..length].to_vec()).contains("cut short")));
    assert!(refusal(encoded(graph(Vec::new()), 28)).contains("opset 28"));
}

#[test]
fn a_constant_position_outside_a_scatter_is_an_error() {
    let at = proto::Tensor { name: "at".into(), dims: vec![1, 1], element: 7, int64s: vec![9], ..Default::default() };
    let message =
        error(proto::Graph { initializers: vec![at], ..graph(vec![node("ScatterND", &["x", "at", "x"], "y")]) });
    assert_eq!(message, "`y` (ScatterND): an index is outside an axis of size 1");
}

#[test]
fn flags_have_no_sum() {
    let message = error(graph(vec![node("IsNaN", &["x"], "flags"), node("ReduceSum", &["flags"], "y")]));
    assert!(message.starts_with("`y` (ReduceSum): ") && message.ends_with("cannot take bool[1x2]"), "{message}");
}
