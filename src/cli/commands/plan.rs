use std::path::PathBuf;

use crate::data::write_atomically;
use crate::limits::MAX_ELEMENTS;
use crate::plan::{PlacedTensor, Role, Space};
use crate::{CompileError, Plan};
use anyhow::Result;
use serde_json::{Value, json};

use crate::cli::backward::BackwardArgs;
use crate::cli::compiled::Compiled;
use crate::cli::device::DeviceArgs;
use crate::cli::model::ModelArgs;
use crate::cli::report::{Detailed, Report};
use crate::cli::results::{Kind, check_replaceable};
use crate::cli::shapes::ShapeArgs;
use crate::cli::view::{page, text};
use crate::cli::weights::WeightUse;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    model: ModelArgs,
    /// List every buffer, tensor and step
    #[arg(long)]
    steps: bool,
    /// Write the plan as a page to explore, which needs no network
    #[arg(long, value_name = "FILE")]
    html: Option<PathBuf>,
    #[command(flatten)]
    shapes: ShapeArgs,
    #[command(flatten)]
    backward: BackwardArgs,
    #[command(flatten)]
    device: DeviceArgs,
}

pub fn execute(args: Args) -> Result<Report> {
    args.html.iter().try_for_each(|page| check_replaceable(page, Kind::Page, &args.model.sources()))?;
    let model = args.model.open(if args.device.tune { WeightUse::RandomByDefault } else { WeightUse::Unused })?;
    let model = model.taken_as_it_is();
    let ((mut goal, target_name), specs) = (args.device.planning_goal()?, model.inputs());
    let graphs_for = |shapes: &ShapeArgs| args.backward.graphs(&model, &shapes.variants(&specs)?);
    let settled = args.shapes.settled(&mut goal, (args.backward.batch_step(), MAX_ELEMENTS), graphs_for);
    let variants = settled.map_err(with_smallest_plan)?.variants(&specs)?;
    let compiled = Compiled::of(&model, &args.backward, &variants, &goal).map_err(with_smallest_plan)?;
    let (plans, asked) = (&compiled.manifest().plans, variants[0].resolve(&specs).unwrap_or_default());
    let is_asked = |plan: &&Plan| plan.inputs.iter().map(|port| &plan[port.tensor].ty).eq(&asked);
    let plan = plans.iter().find(is_asked).unwrap_or(&plans[0]);

    let origin =
        if matches!(compiled, Compiled::Earlier(_)) { "as compiled".into() } else { format!("for {target_name}") };
    let subtitle = format!("{}, {origin}", text::inputs(plan));
    let mut lines = Vec::from_iter(args.steps.then(|| plan.to_string()));
    lines.push(format!("{} on {subtitle}", args.model.model));
    lines.extend(text::summary(plan));
    if plans.len() > 1 {
        lines.extend([vec![String::new()], text::served(compiled.manifest())].concat());
    }
    if let Some(path) = &args.html {
        write_atomically(path, |file| file.write_all(page::render(plan, &args.model.model, &subtitle).as_bytes()))?;
        lines.push(format!("\nwrote {}", path.display()));
    }
    Ok(Report::new(lines, json(plan)))
}

/// Where the budget is not met, the JSON describes the smallest plan.
fn with_smallest_plan(error: anyhow::Error) -> anyhow::Error {
    let Some(CompileError::OverBudget(over)) = error.downcast_ref() else { return error };
    let mut json = json(&over.smallest);
    (json["fits"], json["min_budget_bytes"]) = (false.into(), over.smallest.total_bytes().0.into());
    Detailed { message: error.to_string(), json }.into()
}

fn json(plan: &Plan) -> Value {
    let tensor = |tensor: &PlacedTensor| {
        json!({
            "name": tensor.name,
            "role": tensor.role.to_string(),
            "bytes": tensor.bytes.0,
            "buffer": tensor.location.buffer,
            "offset": tensor.location.offset.0,
            "first": tensor.span.first,
            "last": tensor.span.last,
        })
    };
    json!({
        "fits": true,
        "batch": plan.inputs.first().and_then(|input| plan[input.tensor].ty.shape.first()).unwrap_or(&1),
        "total_bytes": plan.total_bytes().0,
        "weight_bytes": plan.weight_bytes().0,
        "optimizer_bytes": plan.bytes_of(Role::Optimizer).0,
        "arena_bytes": plan.bytes_in(Space::Arena).0,
        "staging_bytes": plan.staging_bytes().0,
        "lower_bound_bytes": plan.lower_bound.0,
        "gradient_bytes": plan.bytes_of(Role::Gradient).0,
        "flops": plan.flops(),
        "recomputed_flops": plan.recomputed_flops,
        "streamed_bytes": plan.streamed_bytes().0,
        "measures": Value::from_iter(plan.measures.iter().map(ToString::to_string)),
        "dispatches": plan.dispatch_count(),
        "tensors": Value::from_iter(plan.arena_tensors().map(tensor)),
    })
}
