use std::path::PathBuf;
use std::time::Duration;

use serde_json::{Value, json};

use crate::cli::backward::BackwardArgs;
use crate::cli::device::DeviceArgs;
use crate::cli::model::ModelArgs;
use crate::cli::report::{Outcome, Report};
use crate::cli::shapes::ShapeArgs;
use crate::jobs::{Benchmark, KernelTime};
use crate::view::table;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    model: ModelArgs,
    /// .npy files for the inputs [default: seeded random floats, and zeros for other types]
    #[arg(value_name = "[NAME=]FILE")]
    files: Vec<PathBuf>,
    /// How many runs to time, after one that is not counted
    #[arg(long, value_name = "N", default_value = "10", value_parser = crate::cli::shapes::size)]
    runs: usize,
    /// Also time each kernel
    #[arg(long)]
    profile: bool,
    #[command(flatten)]
    shapes: ShapeArgs,
    #[command(flatten)]
    backward: BackwardArgs,
    #[command(flatten)]
    device: DeviceArgs,
}

pub fn execute(args: Args) -> Outcome {
    let mut job = Benchmark::new(args.model);
    (job.files, job.runs, job.profile) = (args.files, args.runs, args.profile);
    (job.sizes, job.gradients) = (args.shapes.into(), args.backward.gradients()?);
    let times = job.run(&args.device.choices())?;

    let (median, fastest, first_result) = (ms(times.median), ms(times.fastest), times.first_result.as_secs_f64());
    let rate = billions_per_second(times.flops, times.median);
    let mut lines = vec![
        format!("{} on {}", job.model.name, times.device),
        format!("  median {median:.2} ms of {} runs ({rate:.1} GFLOP/s), fastest {fastest:.2} ms", job.runs),
        format!("  first result after {first_result:.1} s"),
        format!("  planned memory: {}", times.planned),
    ];
    let mut json = json!({
        "median_ms": median,
        "fastest_ms": fastest,
        "estimated_ms": ms(times.estimated),
        "first_result_s": first_result,
        "planned_bytes": times.planned.0,
        "device": times.device,
    });
    if job.profile {
        lines.push("Kernels, the slowest first".into());
        lines.extend(table(times.kernels.iter().map(kernel_row), [true, true, true, false, false]));
        json["kernels"] = Value::from_iter(times.kernels.iter().map(kernel_json));
    }
    Ok(Report::new(lines, json))
}

fn kernel_row(&KernelTime { ref layer, ref output, time, flops, bytes, .. }: &KernelTime) -> [String; 5] {
    let rate = if flops > 0 { format!("{:.1} GFLOP/s", billions_per_second(flops, time)) } else { String::new() };
    let traffic = format!("{:.1} GB/s", billions_per_second(bytes, time));
    [format!("{:.3} ms", ms(time)), rate, traffic, output.to_string(), layer.clone()]
}

fn kernel_json(it: &KernelTime) -> Value {
    json!({ "layer": it.layer, "ms": ms(it.time), "flops": it.flops, "bytes": it.bytes, "product": it.product })
}

fn ms(time: Duration) -> f64 {
    1e3 * time.as_secs_f64()
}

fn billions_per_second(count: u64, time: Duration) -> f64 {
    count as f64 / time.as_nanos().max(1) as f64
}
