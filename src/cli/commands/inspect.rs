use serde_json::{Value, json};

use crate::cli::model::ModelArgs;
use crate::cli::report::{Outcome, Report};
use crate::cli::terminal::Terminal;
use crate::jobs::{Inspection, inspect};
use crate::view::{table, text};
use crate::{Choices, Dim, InputSpec};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    model: ModelArgs,
}

pub fn execute(args: Args) -> Outcome {
    let found = inspect(&args.model.into(), &Choices::default().monitor(Terminal::default()).monitor)?;
    let unsupported = found.unsupported.iter().flatten();
    let unsupported =
        unsupported.map(|it| json!({ "operator": it.operator, "uses": it.uses, "first_layer": it.first_layer }));
    let json = json!({
        "inputs": Value::from_iter(found.inputs.iter().map(input_json)),
        "outputs": found.outputs,
        "layers": Value::from_iter(found.layers.iter().map(|[name, _]| name.as_str())),
        "weights": found.weights,
        "unsupported": Value::from_iter(unsupported),
    });
    Ok(Report::new(lines(found), json))
}

fn lines(found: Inspection) -> Vec<String> {
    let listed = |names: &[String]| Vec::from_iter(names.iter().map(|name| format!("  {name}")));
    let sections = [
        ("Weights, for --wrt", listed(&found.weights)),
        ("Layers, for --output", table(found.layers, [false; 2])),
        ("Inputs", table(found.inputs.iter().map(|input| [input.name.clone(), input.describe()]), [false; 2])),
        ("Outputs", listed(&found.outputs)),
        ("Unsupported operators", found.unsupported.iter().flatten().map(|operator| format!("  {operator}")).collect()),
    ];
    let filled = sections.into_iter().filter(|(_, lines)| !lines.is_empty());
    let mut lines = Vec::from_iter(filled.flat_map(|(title, lines)| [vec![title.into()], lines].concat()));
    lines.extend(found.manifest.iter().flat_map(text::served));
    if found.unsupported.is_some_and(|operators| operators.is_empty()) {
        lines.push("All operators are known; `tenure plan` also checks their attributes".into());
    }
    lines
}

fn input_json(input: &InputSpec) -> Value {
    let dim = |dim: &Dim| match dim {
        Dim::Fixed(size) => json!(size),
        Dim::Named { name, .. } => json!(name),
    };
    json!({ "name": input.name, "type": input.dtype.to_string(), "shape": Value::from_iter(input.dims.iter().map(dim)) })
}
