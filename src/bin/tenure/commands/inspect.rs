use anyhow::Result;
use serde_json::{Value, json};
use tenure::{Dim, InputSpec, Mode, Shapes};

use crate::model::{ModelArgs, Network, WeightUse};
use crate::report::Report;
use crate::terminal::table;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    model: ModelArgs,
}

pub fn execute(args: Args) -> Result<Report> {
    let model = args.model.open(WeightUse::Unused)?;
    let (outputs, layers, unsupported): (Vec<String>, Vec<[String; 2]>, _) = match &model.network {
        Network::Onnx(onnx) => {
            let layers = onnx.layers().map(|(name, operator)| [name.into(), operator.into()]);
            (onnx.outputs().map(String::from).collect(), layers.collect(), onnx.unsupported())
        }
        Network::Builtin { .. } => {
            let graph = model.graph_in(Mode::EVALUATION, &Shapes::default())?;
            let layers = graph.layers().iter().map(|layer| [layer.name.clone(), graph[layer.node].ty.to_string()]);
            (graph.outputs().iter().map(|output| output.name.clone()).collect(), layers.collect(), Vec::new())
        }
    };
    let inputs = model.inputs();

    let mut lines = vec!["Layers, for --output".to_owned()];
    lines.extend(table(layers.clone(), [false; 2]));
    lines.push("Inputs".into());
    lines.extend(table(inputs.iter().map(|input| [input.name.clone(), input.describe()]), [false; 2]));
    lines.push("Outputs".into());
    lines.extend(outputs.iter().map(|name| format!("  {name}")));
    lines.push(if unsupported.is_empty() { "Every operator is supported" } else { "Unsupported operators" }.into());
    lines.extend(unsupported.iter().map(|operator| format!("  {operator}")));

    let unsupported =
        unsupported.iter().map(|it| json!({ "operator": it.operator, "uses": it.uses, "first_layer": it.first_layer }));
    let json = json!({
        "inputs": Value::from_iter(inputs.iter().map(input_json)),
        "outputs": outputs,
        "layers": Value::from_iter(layers.iter().map(|[name, _]| name.as_str())),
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
