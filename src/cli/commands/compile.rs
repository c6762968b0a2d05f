use std::path::PathBuf;

use serde_json::json;

use crate::cli::backward::BackwardArgs;
use crate::cli::device::DeviceArgs;
use crate::cli::images::ImageArgs;
use crate::cli::model::ModelArgs;
use crate::cli::report::{Outcome, Report};
use crate::cli::shapes::ShapeArgs;
use crate::jobs::{Export, Exported};
use crate::view::text;
use crate::{Failure, Rows};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    model: ModelArgs,
    #[arg(short = 'o', long, value_name = "FILE.tenure")]
    out: PathBuf,
    /// Also write each shader to DIR/PLAN-SHADER.wgsl, numbered as `tenure plan --steps` numbers them
    #[arg(long, value_name = "DIR")]
    emit_wgsl: Option<PathBuf>,
    #[command(flatten)]
    shapes: ShapeArgs,
    #[command(flatten)]
    backward: BackwardArgs,
    #[command(flatten)]
    device: DeviceArgs,
    #[command(flatten)]
    images: ImageArgs,
}

pub fn execute(args: Args) -> Outcome {
    if args.backward.lr.is_some() {
        return Err(Failure::settings("an artifact takes its rate as the input `learning_rate`; leave out --lr").into());
    }
    let mut job = Export::new(args.model, args.out);
    job.gradients = args.backward.gradients()?;
    (job.shader_folder, job.sizes, job.photos) = (args.emit_wgsl, args.shapes.into(), args.images.into());
    let Exported { manifest, file_size, .. } = job.run(&args.device.choices())?;

    let (mut lines, planned) = (text::served(&manifest), manifest.plans[0].total_bytes());
    lines.extend([format!("wrote {}, {file_size}", job.artifact.display()), format!("planned memory: {planned}")]);
    let json = json!({
        "file_bytes": file_size.0,
        "planned_bytes": planned.0,
        "plans": manifest.plans.len(),
        "any_batch": matches!(manifest.rows, Rows::Independent { .. }),
    });
    Ok(Report::new(lines, json))
}
