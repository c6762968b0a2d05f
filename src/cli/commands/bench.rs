use std::cmp::Reverse;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use crate::limits::MAX_ELEMENTS;
use crate::tuning::filler;
use crate::{Array, Executor};
use anyhow::{Result, ensure};
use serde_json::{Value, json};

use crate::cli::backward::BackwardArgs;
use crate::cli::compiled::Compiled;
use crate::cli::device::DeviceArgs;
use crate::cli::inputs::Inputs;
use crate::cli::model::ModelArgs;
use crate::cli::report::{Report, Usage};
use crate::cli::shapes::ShapeArgs;
use crate::cli::terminal::{self, table};
use crate::cli::weights::WeightUse;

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

pub fn execute(args: Args) -> Result<Report> {
    let start = Instant::now();
    let model = args.model.open(WeightUse::RandomByDefault)?.taken_as_it_is();
    let mut given = Inputs::read(&args.files, &args.backward.input_names(&model))?;
    ensure!(given.photos.is_none(), Usage("bench takes .npy files, or none".into()));
    given.arrays.extend(args.backward.learning_rate());
    let (mut session, specs) = (args.device.open()?, model.inputs());
    let variants_of = |shapes: &ShapeArgs| shapes.variants_for(&specs, &given.arrays);
    let graphs_for = |shapes: &ShapeArgs| args.backward.graphs(&model, &variants_of(shapes)?);
    let variants = match &args.files[..] {
        [] => variants_of(&args.shapes.settled(
            &mut session.goal,
            (args.backward.batch_step(), MAX_ELEMENTS),
            graphs_for,
        )?)?,
        _ => variants_of(&args.shapes)?,
    };
    let compiled = Compiled::of(&model, &args.backward, &variants, &session.goal)?;
    let (mut executor, mut inputs) = (compiled.load(&session)?, compiled.taken(given.arrays.clone()));
    let plan = executor.plan();
    let types = match compiled {
        Compiled::Earlier(_) => variants[0].resolve(&specs)?,
        Compiled::Now { .. } => plan.inputs.iter().map(|port| plan[port.tensor].ty.clone()).collect(),
    };
    for (port, ty) in plan.inputs.iter().zip(types).filter(|(port, _)| !given.has(&port.name)) {
        inputs.push((port.name.clone(), filler(&ty)));
    }

    let flops = executor.plans_for(&inputs)?.iter().map(|plan| plan.flops()).sum();
    let bar = terminal::counter("timing", args.runs);
    executor.run(&inputs)?;
    let first_result = start.elapsed().as_secs_f64();
    let timed = |_| {
        let start = Instant::now();
        executor.run(&inputs).map(|_| start.elapsed())
    };
    let times = (0..args.runs).map(timed).inspect(|_| bar.inc(1)).collect::<Result<Vec<_>, _>>()?;
    let (fastest, median) = (times.iter().copied().min().unwrap_or_default(), median(times));

    let (planned, rate) = (executor.plan().total_bytes(), billions_per_second(flops, median));
    let lines = vec![
        format!("{} on {}", args.model.model, session.device),
        format!(
            "  median {:.2} ms of {} runs ({rate:.1} GFLOP/s), fastest {:.2} ms",
            ms(median),
            args.runs,
            ms(fastest)
        ),
        format!("  first result after {first_result:.1} s"),
        format!("  planned memory: {planned}"),
    ];
    let json = json!({
        "median_ms": ms(median),
        "fastest_ms": ms(fastest),
        "first_result_s": first_result,
        "planned_bytes": planned.0,
        "device": session.device.to_string(),
    });
    let mut report = Report::new(lines, json);
    if args.profile {
        add_profile(&mut report, &mut executor, &inputs, args.runs)?;
    }
    Ok(report)
}

fn add_profile(report: &mut Report, executor: &mut Executor, inputs: &[(String, Array)], runs: usize) -> Result<()> {
    let bar = terminal::counter("timing kernels", runs);
    let samples = (0..runs).map(|_| executor.profile(inputs)).inspect(|_| bar.inc(1)).collect::<Result<Vec<_>, _>>()?;
    let plan = executor.plans_for(inputs)?[0];
    let timed = plan.dispatches().into_iter().enumerate().map(|(position, (dispatch, times))| {
        let time = median(samples.iter().map(|sample| sample[position]).collect());
        (dispatch, dispatch.flops * times, plan.bytes_moved_by(dispatch).0 * times, time)
    });
    let mut kernels = Vec::from_iter(timed);
    kernels.sort_by_key(|&(.., time)| Reverse(time));
    let rows = kernels.iter().map(|&(dispatch, flops, bytes, time)| {
        let rate = if flops > 0 { format!("{:.1} GFLOP/s", billions_per_second(flops, time)) } else { String::new() };
        let traffic = format!("{:.1} GB/s", billions_per_second(bytes, time));
        [format!("{:.3} ms", ms(time)), rate, traffic, plan[dispatch.output].ty.to_string(), dispatch.layer.clone()]
    });
    report.lines.push("Kernels, the slowest first".into());
    report.lines.extend(table(rows, [true, true, true, false, false]));
    let entries = kernels.iter().map(|&(it, flops, bytes, time)| {
        json!({ "layer": it.layer, "ms": ms(time), "flops": flops, "bytes": bytes, "product": it.product })
    });
    report.json["kernels"] = Value::from_iter(entries);
    Ok(())
}

fn median(mut times: Vec<Duration>) -> Duration {
    times.sort_unstable();
    (times[(times.len() - 1) / 2] + times[times.len() / 2]) / 2
}

fn ms(time: Duration) -> f64 {
    1e3 * time.as_secs_f64()
}

fn billions_per_second(count: u64, time: Duration) -> f64 {
    count as f64 / time.as_nanos().max(1) as f64
}
