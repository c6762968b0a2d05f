use crate::{Dim, InputSpec, Mode, Shapes};
use anyhow::Result;
use serde_json::{Value, json};

use crate::cli::model::{ModelArgs, Network};
use crate::cli::report::Report;
use crate::cli::terminal::table;
use crate::cli::weights::WeightUse;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    model: ModelArgs,
}

pub fn execute(args: Args) -> Result<Report> {
    let model = args.model.open(WeightUse::Unused)?;
    let (mut layers, mut weights, mut unsupported) = (Vec::<[String; 2]>::new(), Vec::<String>::new(), Vec::new());
    let outputs: Vec<String> = match &model.network {
        Network::Onnx(onnx) => {
            layers.extend(onnx.layers().map(|(name, operator)| [name.into(), operator.into()]));
            (weights, unsupported) = (onnx.weights().map(String::from).collect(), onnx.unsupported());
            onnx.outputs().map(String::from).collect()
        }
        Network::Builtin(_) => {
            let graph = model.graph_in(Mode::EVALUATION, &Shapes::default())?;
            layers.extend(graph.layers().iter().map(|layer| [layer.name.clone(), graph.type_of(layer).to_string()]));
            weights.extend(graph.parameters().iter().map(|parameter| parameter.name.clone()));
            graph.outputs().iter().map(|output| output.name.clone()).collect()
        }
        Network::Artifact(artifact) => artifact.plan().outputs.iter().map(|port| port.name.clone()).collect(),
    };
    let inputs = model.inputs();

    let listed = |names: &[String]| Vec::from_iter(names.iter().map(|name| format!("  {name}")));
    let sections = [
        ("Weights, for --wrt", listed(&weights)),
        ("Layers, for --output", table(layers.clone(), [false; 2])),
        ("Inputs", table(inputs.iter().map(|input| [input.name.clone(), input.describe()]), [false; 2])),
        ("Outputs", listed(&outputs)),
        ("Unsupported operators", unsupported.iter().map(|operator| format!("  {operator}")).collect()),
    ];
    let filled = sections.into_iter().filter(|(_, lines)| !lines.is_empty());
    let mut lines = Vec::from_iter(filled.flat_map(|(title, lines)| [vec![title.into()], lines].concat()));
    match &model.network {
        Network::Artifact(artifact) => lines.extend(crate::cli::view::text::served(artifact.manifest())),
        Network::Onnx(_) if unsupported.is_empty() => {
            lines.push("All operators are known; `tenure plan` also checks their attributes".into())
        }
        _ => {}
    }

    let unsupported =
        unsupported.iter().map(|it| json!({ "operator": it.operator, "uses": it.uses, "first_layer": it.first_layer }));
    let json = json!({
        "inputs": Value::from_iter(inputs.iter().map(input_json)),
        "outputs": outputs,
        "layers": Value::from_iter(layers.iter().map(|[name, _]| name.as_str())),
        "weights": weights,
        "unsupported": Value::from_iter(unsupported),
    });
    Ok(Report::new(lines, json))
}

fn input_json(input: &InputSpec) -> Value {
    let dim = |dim: &Dim| match dim {
        Dim::Fixed(size) => json!(size),
        Dim::Named { name, .. } => json!(name),
    };
    json!({ "name": input.name, "type": input.dtype.to_string(), "shape": Value::from_iter(input.dims.iter().map(dim)) })
}
