//! Traces a small network, and trains it to tell horizontal stripes from vertical ones.
//! Training and evaluation share one arena and one copy of the weights.

use tenure::layers::{BatchNorm, Conv2d, Linear, Through};
use tenure::{Array, Backward, Device, Executor, Graph, Loss, Mode, Optimizer, Options, RandomWeights, Tracer};

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

fn network(mode: Mode, batch: usize) -> Result<Graph> {
    let tracer = Tracer::with_mode(mode);
    let image = tracer.input("image", [batch, 1, 8, 8]);
    let features = image.through("conv", Conv2d::new(8, 3)).through("norm", BatchNorm::new()).relu();
    tracer.output("logits", features.mean(&[2, 3], false).dropout(0.1).through("fc", Linear::new(2)));
    Ok(tracer.finish()?)
}

fn stripes(count: usize, random: &mut fastrand::Rng) -> Result<(Array, Vec<i64>)> {
    let labels: Vec<i64> = (0..count).map(|_| random.i64(0..2)).collect();
    let line = |pixel: usize| if labels[pixel / 64] == 0 { pixel / 8 } else { pixel };
    let pixels = (0..count * 64).map(|pixel| (line(pixel) % 2) as f32 + random.f32());
    Ok((Array::new([count, 1, 8, 8], pixels.collect())?, labels))
}

fn main() -> Result<()> {
    let request = Backward::default().loss(Loss::CrossEntropy).optimizer(Optimizer::AdamW { weight_decay: 0.01 });
    let graphs = [network(Mode::TRAINING, 16)?.backward(&request)?, network(Mode::EVALUATION, 100)?];
    let device = Device::best()?;
    let program = tenure::compile_all(&graphs, &Options::default(), device.target())?;
    println!("planned memory: {}", program.plan().total_bytes());
    let mut executor = Executor::load(&program, &RandomWeights::default(), &device)?;

    let mut random = fastrand::Rng::with_seed(0);
    for step in 1..=100 {
        let (images, labels) = stripes(16, &mut random)?;
        let (target, rate) = (Array::from_ints([16], labels)?, Array::new([], vec![1.0 / (20 + step) as f32])?);
        let outputs = executor.run(&[("image", images), ("target", target), ("learning_rate", rate)])?;
        if step % 20 == 0 {
            println!("step {step}: loss {:.4}", outputs["loss"].as_floats().unwrap_or_default()[0]);
        }
    }

    // The inputs' names and shapes choose the plan.
    let (images, labels) = stripes(100, &mut random)?;
    let outputs = executor.run(&[("image", images)])?;
    let predictions = outputs["logits"].as_floats().unwrap_or_default().chunks(2).map(|row| i64::from(row[1] > row[0]));
    let right = predictions.zip(labels).filter(|(prediction, label)| prediction == label).count();
    println!("{right} of 100 right; fc.bias is {:?}", executor.read_state("fc.bias")?.as_floats().unwrap_or_default());
    if right >= 95 { Ok(()) } else { Err("the network has not learned".into()) }
}
