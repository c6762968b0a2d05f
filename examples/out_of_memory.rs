//! Five jobs that run PyTorch out of memory, each within a budget. Arguments name those to run, as in
//! `cargo run --release --example out_of_memory -- contrastive`. Images are small and random, so that a software driver
//! takes seconds; docs/budgets.md has the commands for the full sizes.

use std::collections::HashMap;

use tenure::{Array, Backward, Builtin, Bytes, Device, Executor, Graph, Loss, Mode, Optimizer, Options, RandomWeights};

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;
type Job = fn(&Device) -> Result<()>;

/// Stored results are plain arrays, so they keep no history alive.
fn features(device: &Device) -> Result<()> {
    let graph = network("resnet101", Mode::EVALUATION, [8, 3, 64, 64])?.select_outputs(&["global_pool"])?;
    let mut executor = load(&[graph], Options::default().budget(Bytes::mib(64)), device)?;
    let mut table = HashMap::new();
    for batch in 0..4 {
        let outputs = executor.run(&[("input", images([8, 3, 64, 64])?)])?;
        table.extend((0..8).map(|row| (format!("photo{}.jpg", 8 * batch + row), outputs["global_pool"].row(row))));
    }
    println!("  {} feature vectors", table.len());
    Ok(())
}

/// The loss needs all feature maps at once, and its gradient is still exact.
fn contrastive(device: &Device) -> Result<()> {
    let request = Backward::default().loss(Loss::InfoNce { temperature: 0.1 });
    let graph = network("fpn-p3", Mode::EVALUATION, [40, 3, 64, 64])?.backward(&request)?;
    let mut executor = load(&[graph], Options::default().budget(Bytes::mib(160)), device)?;
    let outputs = executor.run(&[("input", images([40, 3, 64, 64])?)])?;
    println!(
        "  loss {:?}, and {} gradients",
        outputs["loss"].as_floats().unwrap_or_default(),
        outputs.iter().len() - 2
    );
    Ok(())
}

/// A step leaves nothing behind but the new weights, and evaluation uses the same arena.
fn training(device: &Device) -> Result<()> {
    let (request, shape) = (Backward::default().loss(Loss::CrossEntropy), [32, 3, 32, 32]);
    let step = network("resnet18", Mode::TRAINING, shape)?
        .backward(&request.optimizer(Optimizer::Adam { weight_decay: 0.0 }))?;
    let graphs = [step, network("resnet18", Mode::EVALUATION, [100, 3, 32, 32])?];
    let mut executor = load(&graphs, Options::default().budget(Bytes::mib(150)), device)?;
    let target = Array::from_ints([32], (0..32).map(|row| row % 10).collect())?;
    let batch = [("input", images(shape)?), ("target", target), ("learning_rate", Array::new([], vec![0.001])?)];
    for _ in 0..5 {
        println!("  loss {:?}", executor.run(&batch)?["loss"].as_floats().unwrap_or_default());
    }
    println!("  evaluated {}", executor.run(&[("input", images([100, 3, 32, 32])?)])?["output"].ty());
    Ok(())
}

/// The last output is on the host, so the next run has the whole arena.
fn repeated(device: &Device) -> Result<()> {
    let graph = network("vgg16", Mode::EVALUATION, [16, 3, 64, 64])?;
    let mut executor = load(&[graph], Options::default().budget(Bytes::mib(128)), device)?;
    let outputs = (0..3).map(|_| Ok(executor.run(&[("input", images([16, 3, 64, 64])?)])?));
    println!("  kept {} outputs", outputs.collect::<Result<Vec<_>>>()?.len());
    Ok(())
}

/// Every batch size runs in the memory that was taken at the start.
fn batches(device: &Device) -> Result<()> {
    let graph = network("inception-regressor", Mode::EVALUATION, [16, 3, 40, 48])?;
    let mut executor = load(&[graph], Options::default().any_batch().budget(Bytes::mib(32)), device)?;
    for rows in [1, 100, 7, 33] {
        println!("  {}", executor.run(&[("input", images([rows, 3, 40, 48])?)])?["output"].ty());
    }
    Ok(())
}

fn network(name: &str, mode: Mode, shape: [usize; 4]) -> Result<Graph> {
    Ok(Builtin::named(name).ok_or("no such network")?.graph_in(mode, shape, 10)?)
}

fn load(graphs: &[Graph], options: Options, device: &Device) -> Result<Executor> {
    let program = tenure::compile_all(graphs, &options, device.target())?;
    println!("  planned memory: {}", program.plan().total_bytes());
    program.plan().measures.iter().for_each(|measure| println!("  {measure}"));
    Ok(Executor::load(&program, &RandomWeights::default(), device)?)
}

fn images(shape: [usize; 4]) -> Result<Array> {
    Ok(Array::new(shape, (0..shape.iter().product()).map(|_| fastrand::f32()).collect())?)
}

fn main() -> Result<()> {
    let jobs: [(&str, Job); 5] = [
        ("features", features),
        ("contrastive", contrastive),
        ("training", training),
        ("loop", repeated),
        ("batches", batches),
    ];
    let (device, asked) = (Device::best()?, Vec::from_iter(std::env::args().skip(1)));
    if let Some(unknown) = asked.iter().find(|name| jobs.iter().all(|job| job.0 != *name)) {
        return Err(format!("`{unknown}` is not one of {:?}", jobs.map(|job| job.0)).into());
    }
    for (name, job) in jobs.into_iter().filter(|job| asked.is_empty() || asked.iter().any(|name| name == job.0)) {
        println!("{name}");
        job(&device)?;
    }
    Ok(())
}
