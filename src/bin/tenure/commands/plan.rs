use anyhow::Result;
use serde_json::{Value, json};
use tenure::plan::{PlacedTensor, Role, Space};
use tenure::{Bytes, Options, Plan};

use crate::backward::BackwardArgs;
use crate::device::DeviceArgs;
use crate::model::{ModelArgs, WeightUse};
use crate::report::Report;
use crate::shapes::ShapeArgs;
use crate::terminal::table;

const TENSORS_SHOWN: usize = 8;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    model: ModelArgs,
    /// List every buffer, tensor and step
    #[arg(long)]
    steps: bool,
    #[command(flatten)]
    shapes: ShapeArgs,
    #[command(flatten)]
    backward: BackwardArgs,
    #[command(flatten)]
    device: DeviceArgs,
}

pub fn execute(args: Args) -> Result<Report> {
    let model = args.model.open(WeightUse::Unused)?;
    let graph = args.backward.graph(&model, &args.shapes.shapes(&model.inputs())?)?;
    let (target, target_name) = args.device.planning_target()?;
    let program = tenure::compile(&graph, &Options::default(), &target)?;
    let plan = program.plan();

    let mut lines = Vec::from_iter(args.steps.then(|| plan.to_string()));
    let inputs = plan.inputs.iter().map(|input| format!("{} {}", input.name, plan[input.tensor].ty));
    lines.push(format!("{} on {}, for {target_name}", args.model.model, tenure::shape::join(inputs, ", ")));
    lines.extend(totals(plan));
    let (dispatches, shaders) = (plan.dispatch_count(), plan.shaders.len());
    lines.push(format!("{dispatches} dispatches of {shaders} shaders, {:.2} GFLOP", plan.flops() as f64 / 1e9));
    lines.push("Largest tensors at the arena's peak".into());
    let row = |tensor: &PlacedTensor| {
        [tensor.bytes.to_string(), tensor.role.to_string(), tensor.ty.to_string(), tensor.name.clone()]
    };
    lines.extend(table(at_peak(plan).into_iter().take(TENSORS_SHOWN).map(row), [true, false, false, false]));
    Ok(Report::new(lines, json(plan)))
}

fn weight_bytes(plan: &Plan) -> Bytes {
    plan.bytes_in(Space::Weights) + plan.bytes_in(Space::State) - plan.bytes_of(Role::Optimizer)
}

fn totals(plan: &Plan) -> Vec<String> {
    let unshared = Bytes(plan.arena_tensors().map(|tensor| tensor.bytes.0).sum());
    let comparison = format!("lower bound {}; keeping every tensor would take {unshared}", plan.lower_bound);
    let rows = [
        ("weights", weight_bytes(plan), ""),
        ("optimiser", plan.bytes_of(Role::Optimizer), ""),
        ("arena", plan.bytes_in(Space::Arena), &comparison),
        ("staging", plan.staging_bytes(), ""),
        ("total", plan.total_bytes(), ""),
    ];
    table(
        rows.into_iter()
            .filter(|row| row.1.0 > 0)
            .map(|(name, bytes, note)| [name.into(), bytes.to_string(), note.into()]),
        [false, true, false],
    )
}

/// The tensors that are live at the step with the most live bytes, the largest first.
fn at_peak(plan: &Plan) -> Vec<&PlacedTensor> {
    let live_at = |step: usize| {
        let mut live = Vec::from_iter(plan.arena_tensors().filter(|it| (it.span.first..=it.span.last).contains(&step)));
        // A tensor that is written over its operand counts once.
        live.sort_by_key(|it| (std::cmp::Reverse(it.bytes), it.location.buffer, it.location.offset));
        live.dedup_by_key(|it| it.location);
        live
    };
    let candidates = plan.arena_tensors().map(|tensor| live_at(tensor.span.first));
    candidates.min_by_key(|live| std::cmp::Reverse(live.iter().map(|it| it.bytes.0).sum::<u64>())).unwrap_or_default()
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
    // There is no budget to miss, and no pass recomputes.
    json!({
        "fits": true,
        "batch": plan.inputs.first().and_then(|input| plan[input.tensor].ty.shape.first()).unwrap_or(&1),
        "total_bytes": plan.total_bytes().0,
        "weight_bytes": weight_bytes(plan).0,
        "optimizer_bytes": plan.bytes_of(Role::Optimizer).0,
        "arena_bytes": plan.bytes_in(Space::Arena).0,
        "staging_bytes": plan.staging_bytes().0,
        "lower_bound_bytes": plan.lower_bound.0,
        "gradient_bytes": plan.bytes_of(Role::Gradient).0,
        "flops": plan.flops(),
        "recomputed_flops": 0,
        "dispatches": plan.dispatch_count(),
        "tensors": Value::from_iter(plan.arena_tensors().map(tensor)),
    })
}
