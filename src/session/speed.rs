//! Measures a device's [`Speed`], with small programs that each spend their time on one thing.

use std::time::{Duration, Instant};

use super::tuning::filler;
use crate::failure::Result;
use crate::layers::{Conv2d, Through};
use crate::{Bytes, Device, Executor, Options, Plan, RandomWeights, Speed, Tensor, Tracer};

/// A program is repeated until one run takes this long, so that starting it does not count.
const LONG_ENOUGH: Duration = Duration::from_millis(100);
const RUNS: usize = 3;
/// Larger than a GPU's caches.
const LARGE_TENSOR: Bytes = Bytes::mib(96);
/// As in the middle of a residual network.
const FEATURES: [usize; 4] = [16, 256, 28, 28];

/// It takes a few seconds, and about 110 MiB of the device's memory.
pub fn measure_speed(device: &Device) -> Result<Speed> {
    let large = LARGE_TENSOR.min(device.target().largest_tensor()).0 as usize / size_of::<f32>();
    let (_, round_trip) = timed(device, |tracer| tracer.input("x", [4]).narrow(0, 0, 1))?;
    let (upload, upload_time) = timed(device, |tracer| tracer.input("x", [large]).narrow(0, 0, 1))?;
    let (tiny, tiny_time) = repeated(device, &[4], |x| x * 0.5 + 1.0)?;
    let (map, map_time) = repeated(device, &[large], |x| x * 0.5 + 1.0)?;
    let (products, product_time) =
        repeated(device, &FEATURES, |x| x.through("conv", Conv2d::new(FEATURES[1], 3).padding(1)).tanh())?;

    let moved = map.dispatches().iter().map(|&(dispatch, times)| map.bytes_moved_by(dispatch).0 * times).sum();
    let per_second = |amount: u64, time: Duration| ((amount as f64 / time.as_secs_f64()) as u64).max(1);
    Ok(Speed {
        flops_per_second: per_second(products.flops(), product_time),
        memory_bytes_per_second: per_second(moved, map_time),
        transfer_bytes_per_second: per_second(upload[upload.inputs[0].tensor].bytes.0, upload_time),
        dispatch_time: tiny_time.div_f64(tiny.dispatch_count() as f64),
        transfer_time: round_trip / 2,
    })
}

/// The plan and the time of applying `step` to a tensor again and again.
fn repeated(device: &Device, shape: &[usize], step: impl Fn(Tensor<'_>) -> Tensor<'_>) -> Result<(Plan, Duration)> {
    let mut count = 2;
    loop {
        let (plan, time) = timed(device, |tracer| {
            let first = tracer.input("x", []).broadcast_to(shape);
            let last = tracer.repeat(count, |body| {
                let x = body.carry(first);
                body.update(x, step(x));
            });
            last[0].flatten(0).narrow(0, 0, 1)
        })?;
        if time >= LONG_ENOUGH {
            return Ok((plan, time));
        }
        count *= 4;
    }
}

/// The plan, and the fastest of a few runs after one that is not counted.
fn timed(device: &Device, trace: impl Fn(&Tracer) -> Tensor<'_>) -> Result<(Plan, Duration)> {
    let tracer = Tracer::new();
    tracer.output("y", trace(&tracer));
    let graph = tracer.finish()?;
    let program = crate::compile(&graph, &Options::default(), device.target())?;
    let mut executor = Executor::load(&program, &RandomWeights::default(), device)?;
    let inputs = [("x", filler(graph.type_of(&graph.inputs()[0])))];
    executor.run(&inputs)?;
    let mut fastest = Duration::MAX;
    for _ in 0..RUNS {
        let start = Instant::now();
        executor.run(&inputs)?;
        fastest = fastest.min(start.elapsed());
    }
    Ok((program.plan().clone(), fastest))
}
