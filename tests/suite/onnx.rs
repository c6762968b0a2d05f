//! The importer's documentation, and the kernels and memory of a transformer's layers.

use tenure::plan::Space;
use tenure::{Graph, Init, Options, Target, Tensor};

use crate::common::*;

#[test]
fn the_operator_table_is_the_importers() {
    let (path, heading) = ("docs/onnx.md", "| Family | Operators |\n|---|---|\n");
    let page = std::fs::read_to_string(path).unwrap();
    let (before, rest) = page.split_once(heading).unwrap();
    let row = |(family, names): (&str, Vec<&str>)| format!("| {family} | {} |\n", names.join(", "));
    let rows = String::from_iter(tenure::onnx::operators().into_iter().map(row));
    let current = [before, heading, &rows, &rest[rest.find("\nLeft out").unwrap()..]].concat();
    if std::env::var_os("UPDATE_DOCS").is_some() {
        std::fs::write(path, &current).unwrap();
    }
    assert_eq!(std::fs::read_to_string(path).unwrap(), current);
}

#[test]
fn softmax_layer_norm_and_gelu_are_one_kernel_each() {
    let layers: [for<'t> fn(Tensor<'t>) -> Tensor<'t>; 5] = [
        |x| x.softmax(-1),
        |x| x.log_softmax(-1),
        |x| x.standardize(&[1, 2], 1e-5) * x.tracer().weight("scale", [x.dim(2)], Init::Uniform(1.0)) + 0.5,
        |x| x.softmax(-1).standardize(&[-1], 1e-2),
        |x| x.gelu(),
    ];
    for (layer, shape) in layers.into_iter().flat_map(|layer| [[2, 37, 48], [3, 2, 701]].map(|shape| (layer, shape))) {
        let graph = trace(|t| layer(t.input("x", shape)));
        assert_agrees(&graph);
        let large = Vec::from_iter(random_inputs(&graph, 0)[0].as_floats().unwrap().iter().map(|x| x * 1e4));
        assert_agrees_on(&graph, &Options::default(), device().target(), &[vec![floats(&shape, &large)]]);
        assert_eq!(
            tenure::compile(&graph, &Options::default(), &Target::portable()).unwrap().plan().dispatch_count(),
            1,
            "{graph}"
        );
    }
}

fn attention(length: usize) -> Graph {
    trace(|t| {
        let [query, keys, values] = ["q", "k", "v"].map(|name| t.input(name, [2, length, 8]));
        let scores = query.matmul(keys.transpose(1, 2)) * 0.35 + t.input("mask", [2, 1, length]);
        scores.softmax(-1).matmul(values)
    })
}

#[test]
fn attention_runs_in_blocks_of_queries() {
    assert_agrees(&attention(150));
    let arena = |length| {
        let program = tenure::compile(&attention(length), &Options::default(), &Target::portable()).unwrap();
        program.plan().bytes_in(Space::Arena).0
    };
    assert!(10 * arena(2048) <= 41 * arena(512), "{} and {}", arena(512), arena(2048));
}
