use std::path::PathBuf;

use crate::cli::backward::BackwardArgs;
use crate::cli::device::DeviceArgs;
use crate::cli::model::ModelArgs;
use crate::cli::report::{Failed, Outcome, Report};
use crate::cli::shapes::ShapeArgs;
use crate::cli::words::Flags;
use crate::jobs::Planning;
use crate::monitor::Notice;
use crate::view::{json, text};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    model: ModelArgs,
    /// List every buffer, tensor and step
    #[arg(long)]
    steps: bool,
    /// Show what each budget would cost, from the smallest that fits to the plain plan
    #[arg(long)]
    curve: bool,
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
    (job.shader_folder, job.curve) = (args.emit_wgsl, args.curve);
    let choices = args.device.choices();
    let mut planned = job.answer(&choices, &Flags)?;
    let (json, wrote) = (json::answer(&planned.answer), job.page.map(|path| format!("wrote {}", path.display())));

    if let Some(failure) = planned.answer.refusal.take() {
        wrote.into_iter().for_each(|line| choices.monitor.notice(Notice::Info(line)));
        return Err(Failed { failure, lines: text::curve(&planned.answer), json: json.into() });
    }
    let mut lines = Vec::from_iter(args.steps.then(|| planned.plan().to_string()));
    lines.push(format!("{} on {}", job.model.name, planned.subtitle));
    lines.extend(text::summary(&planned.answer));
    if let Some(manifest) = planned.manifest.filter(|manifest| manifest.plans.len() > 1) {
        lines.push(String::new());
        lines.extend(text::served(&manifest));
    }
    lines.extend(wrote.map(|line| format!("\n{line}")));
    Ok(Report::new(lines, json))
}
