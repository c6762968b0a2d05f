//! A program that links the runtime, and no compiler.

use tenure_core::{Array, Artifact};
use tenure_runtime::{Device, Executor};

/// For `x` of `batch x seq x 4` with an even `seq` up to 40: the rows of `x.view(batch, seq // 2, 8)`, less their mean.
/// It was saved from Python for a batch of 6 and a budget of 4,500 bytes, and runs in chunks.
const ARTIFACT: &[u8] = include_bytes!("../../tests/data/tiny/artifact_v5.tenure");

fn centred(sample: &[f32]) -> Vec<f32> {
    let mean = |column: usize| sample.iter().skip(column).step_by(8).sum::<f32>() / (sample.len() / 8) as f32;
    sample.iter().enumerate().map(|(position, value)| value - mean(position % 8)).collect()
}

#[test]
fn an_artifact_serves_its_whole_range() {
    let mut executor = Executor::new(&Artifact::from_bytes(ARTIFACT).unwrap(), &Device::best().unwrap()).unwrap();
    for (batch, seq) in (1..=8).flat_map(|batch| (1..=41).map(move |seq| (batch, seq))) {
        let values = Vec::from_iter((0..batch * seq * 4).map(|position| (position as f32).sin()));
        executor.poison_arena().unwrap();
        let outputs = executor.run(&[("x", Array::new([batch, seq, 4], values.clone()).unwrap())]);
        if seq % 2 == 1 {
            assert!(outputs.unwrap_err().to_string().contains("`seq`"));
            continue;
        }
        let got = &outputs.unwrap()["output"];
        assert_eq!(got.shape(), [batch, seq / 2, 8]);
        let mut pairs = got.as_floats().unwrap().iter().zip(values.chunks(seq * 4).flat_map(centred));
        assert!(pairs.all(|(got, expected)| (got - expected).abs() < 1e-5), "at {batch} x {seq}");
    }
}
