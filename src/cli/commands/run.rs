use std::path::PathBuf;

use serde_json::{Value, json};

use crate::Array;
use crate::cli::backward::BackwardArgs;
use crate::cli::device::DeviceArgs;
use crate::cli::images::ImageArgs;
use crate::cli::model::ModelArgs;
use crate::cli::report::{Outcome, Report};
use crate::cli::shapes::ShapeArgs;
use crate::jobs::{Prediction, Run};
use crate::view::table;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    model: ModelArgs,
    /// Photos, or one .npy file for each input
    #[arg(value_name = "[NAME=]FILE")]
    files: Vec<PathBuf>,
    /// Write each output to DIR/NAME.npy, and gradients to DIR/gradients.safetensors
    #[arg(short = 'o', long, value_name = "DIR")]
    out: Option<PathBuf>,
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
    let mut job = Run::new(args.model, args.files);
    (job.folder, job.sizes, job.photos) = (args.out, args.shapes.into(), args.images.into());
    job.gradients = args.backward.gradients()?;
    let ran = job.run(&args.device.choices())?;

    let (mut lines, mut json) =
        (Vec::new(), json!({ "planned_bytes": ran.planned.0, "outputs": shapes(&ran.outputs) }));
    for (file, classes) in &ran.predictions {
        let entry = |it: &Prediction| json!({ "index": it.index, "label": it.label, "probability": it.probability });
        let row = |it: &Prediction| [format!("{:.1}%", 100.0 * it.probability), it.index.to_string(), it.label.clone()];
        json["predictions"][file.display().to_string()] = Value::from_iter(classes.iter().map(entry));
        lines.push(file.display().to_string());
        lines.extend(table(classes.iter().map(row), [true, true, false]));
    }
    if ran.predictions.is_empty() {
        lines.extend(ran.outputs.iter().map(|(name, array)| preview(name, array)));
    }
    if !ran.gradients.is_empty() {
        json["gradients"] = shapes(&ran.gradients);
        lines.extend(job.folder.is_none().then(|| format!("{} gradients; -o DIR writes them", ran.gradients.len())));
    }
    lines.extend(ran.written.iter().map(|path| format!("wrote {}", path.display())));
    lines.push(format!("planned memory: {}", ran.planned));
    Ok(Report::new(lines, json))
}

fn shapes(arrays: &[(String, Array)]) -> Value {
    Value::from_iter(arrays.iter().map(|(name, array)| (name.clone(), array.shape())))
}

fn preview(name: &str, array: &Array) -> String {
    const SHOWN: usize = 6;
    let first = Vec::from_iter(array.scalars().take(SHOWN).map(|value| value.to_string())).join(", ");
    format!("{name}: {} {first}{}", array.ty(), if array.ty().elements() > SHOWN { ", ..." } else { "" })
}
