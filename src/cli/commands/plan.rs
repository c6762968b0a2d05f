use std::path::PathBuf;

use crate::cli::backward::BackwardArgs;
use crate::cli::device::DeviceArgs;
use crate::cli::model::ModelArgs;
use crate::cli::report::{Failed, Outcome, Report};
use crate::cli::shapes::ShapeArgs;
use crate::jobs::Planning;
use crate::view::{self, text};
use crate::{Cause, CompileError, Failure};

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
    /// Write each shader to DIR/PLAN-SHADER.wgsl, numbered as --steps numbers them
    #[arg(long, value_name = "DIR")]
    emit_wgsl: Option<PathBuf>,
    #[command(flatten)]
    shapes: ShapeArgs,
    #[command(flatten)]
    backward: BackwardArgs,
    #[command(flatten)]
    device: DeviceArgs,
}

pub fn execute(args: Args) -> Outcome {
    let mut job = Planning::new(args.model);
    (job.sizes, job.gradients, job.page) = (args.shapes.into(), args.backward.gradients()?, args.html);
    job.shader_folder = args.emit_wgsl;
    let planned = job.run(&args.device.choices()).map_err(with_smallest_plan)?;

    let mut lines = Vec::from_iter(args.steps.then(|| planned.plan().to_string()));
    lines.push(format!("{} on {}", job.model.name, planned.subtitle));
    lines.extend(text::summary(planned.plan()));
    if planned.manifest.plans.len() > 1 {
        lines.push(String::new());
        lines.extend(text::served(&planned.manifest));
    }
    lines.extend(job.page.map(|path| format!("\nwrote {}", path.display())));
    Ok(Report::new(lines, view::json::summary(planned.plan())))
}

/// Where the budget is not met, the JSON describes the smallest plan.
fn with_smallest_plan(failure: Failure) -> Failed {
    match failure.cause() {
        Cause::Compile(CompileError::OverBudget(over)) => Failed { json: view::json::refusal(over).into(), failure },
        _ => failure.into(),
    }
}
