//! CIFAR-10, in its binary version and in the pickled one that torchvision downloads.

use std::path::{Path, PathBuf};

use super::pickle::{self, Value};
use super::{Dataset, SampleInputs, Samples, interleaved};
use crate::FileError;
use crate::file::read_with;

const IMAGE_BYTES: usize = 3 * 32 * 32;
const CLASSES: [&str; 10] = ["airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck"];

/// The planes of all images, and their labels.
type Records = (Vec<u8>, Vec<i64>);

#[derive(Clone, Copy)]
pub(super) struct Format {
    extension: &'static str,
    parse: fn(Vec<u8>) -> Result<Records, String>,
}

/// The folder with the batches, which is `path` or lies in it.
pub(super) fn find(path: &Path) -> Option<(PathBuf, Format)> {
    let formats = [Format { extension: ".bin", parse: binary }, Format { extension: "", parse: pickled }];
    let folders = [path.into(), path.join("cifar-10-batches-bin"), path.join("cifar-10-batches-py")];
    let mut candidates = folders.into_iter().flat_map(|folder| formats.map(|format| (folder.clone(), format)));
    candidates.find(|(folder, format)| folder.join(format!("data_batch_1{}", format.extension)).is_file())
}

pub(super) fn read(folder: &Path, format: Format) -> Result<Dataset, FileError> {
    let path = |name: &str| folder.join(format!("{name}{}", format.extension));
    let samples = |origin: &Path, files: &[PathBuf]| {
        let (mut pixels, mut labels) = (Vec::new(), Vec::new());
        for file in files {
            let (planes, more) = read_with(file, format.parse)?;
            pixels.extend(planes.chunks(IMAGE_BYTES).flat_map(interleaved));
            labels.extend(more);
        }
        Samples::labelled(origin, SampleInputs::Pixels([32, 32], pixels), labels)
    };
    let mut batches = Vec::from_iter((1..=5).map(|number| path(&format!("data_batch_{number}"))));
    // Fewer batches make a smaller data set, but one missing between others is an error.
    batches.truncate(1 + batches.iter().rposition(|file| file.exists()).unwrap_or(0));
    let test = Some(path("test_batch")).filter(|file| file.exists());
    Ok(Dataset {
        train: samples(folder, &batches)?,
        test: test.map(|file| samples(&file, std::slice::from_ref(&file))).transpose()?,
        class_names: CLASSES.map(String::from).into(),
    })
}

fn binary(bytes: Vec<u8>) -> Result<Records, String> {
    let (records, []) = bytes.as_chunks::<{ 1 + IMAGE_BYTES }>() else {
        return Err("it is cut short, or no batch of CIFAR-10; download it again".into());
    };
    Ok((
        records.iter().flat_map(|record| &record[1..]).copied().collect(),
        records.iter().map(|record| record[0].into()).collect(),
    ))
}

fn pickled(bytes: Vec<u8>) -> Result<Records, String> {
    let batch = || {
        let root = pickle::parse(&bytes)?;
        let Value::Items(labels) = root.entry("labels")? else { return None };
        let labels: Vec<i64> = labels.iter().map(Value::as_int).collect::<Option<_>>()?;
        Some((root.entry("data")?.byte_matrix(labels.len(), IMAGE_BYTES)?.to_vec(), labels))
    };
    batch().ok_or("it is cut short, or no pickled batch of CIFAR-10; download it again".into())
}
