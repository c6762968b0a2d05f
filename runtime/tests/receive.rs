//! An artifact that is loaded while it arrives, against one that is there whole.

use std::io::Read;

use pollster::block_on;
use tenure_core::{Array, Artifact, ArtifactError, ArtifactStream};
use tenure_runtime::{Device, Engine, Error, Executor};

const RESIDENT: &[u8] = include_bytes!("../../tests/data/tiny/artifact_v1.tenure");
const STREAMED: &[u8] = include_bytes!("../../tests/data/tiny/artifact_v2.tenure");

fn received(mut file: &[u8], most_at_once: usize, device: &Device) -> Result<Engine, Error> {
    let source = async |buffer: &mut [u8]| file.by_ref().take(most_at_once as u64).read(buffer);
    block_on(async { Engine::receive(ArtifactStream::open(source).await?, device, async {}).await })
}

#[test]
fn the_answers_are_the_same_however_the_bytes_arrive() {
    let device = Device::best().unwrap();
    let input = Array::new([3, 3, 4, 4], (0..144).map(|at| (at as f32).sin()).collect()).unwrap();
    for file in [RESIDENT, STREAMED] {
        let mut whole = Executor::new(&Artifact::from_bytes(file).unwrap(), &device).unwrap();
        for most_at_once in [1, 7, usize::MAX] {
            let mut engine = received(file, most_at_once, &device).unwrap();
            let outputs = block_on(engine.run(|_| true, &[("input", &input)], |_| true, || true));
            assert_eq!(outputs.unwrap(), whole.run(&[("input", &input)]).unwrap());
        }
    }
}

#[test]
fn a_file_that_is_cut_altered_or_too_long_is_refused_as_a_whole_one_is() {
    let device = Device::best().unwrap();
    let altered = |position: usize| [&STREAMED[..position], &[!STREAMED[position]], &STREAMED[position + 1..]].concat();
    let positions = (0..24).chain((24..STREAMED.len()).step_by(211)).chain(STREAMED.len() - 6..STREAMED.len());
    let mut files = Vec::from_iter(positions.flat_map(|position| [STREAMED[..position].to_vec(), altered(position)]));
    files.push([STREAMED, b"\n"].concat());
    for file in files {
        let (got, expected) = (received(&file, 1000, &device).err(), Artifact::from_bytes(file).err());
        let Some((Error::Artifact(got), expected)) = got.zip(expected) else { panic!("a fault was not found") };
        assert!(!matches!(got, ArtifactError::Invalid(_)));
        assert_eq!(got.to_string(), expected.to_string());
    }
}
