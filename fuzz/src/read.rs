//! Takes any bytes as far as Tenure lets them go. A refusal is fine; a panic, a hang or a fault of Tenure's own is not.

use std::path::PathBuf;

use tenure_compiler::onnx::{Model, read_tensor};
use tenure_compiler::{Artifact, Backward, Bytes, CompileError, Dim, Graph, Options, OwnWeights, Program};
use tenure_compiler::{Shapes, Target, compile};
use tenure_data::dataset::Dataset;
use tenure_data::{Interpolation, Preprocess, npy, photos};
use tenure_models::Checkpoint;

/// Imports a model, compiles it forward and backward, and folds its weights.
pub fn onnx(bytes: &[u8]) -> Option<Artifact> {
    let model = Model::from_bytes(bytes.to_vec()).ok()?;
    _ = (model.unsupported(), model.structure(), model.has_doubles());
    let sized =
        |shapes: Shapes, dim: &Dim| if let Dim::Named { name, .. } = dim { shapes.dim(name, 4) } else { shapes };
    let shapes = model.inputs().iter().flat_map(|input| &input.dims).fold(Shapes::default(), sized);
    let graph = model.import_for_any_batch(&shapes, &[]).ok()?;
    let program = compiled(&graph)?;
    if program.plan().total_bytes() > Bytes::mib(16) {
        return None;
    }
    _ = graph.backward(&Backward::default()).map(|graph| compiled(&graph));
    let mut file = Vec::new();
    Artifact::write(&mut file, &program, &OwnWeights, &[]).ok()?;
    Some(Artifact::from_bytes(file).expect("what was written can be read"))
}

fn compiled(graph: &Graph) -> Option<Program> {
    match compile(graph, &Options::default(), &Target::portable()) {
        Err(error @ (CompileError::Internal(_) | CompileError::Plan(_))) => panic!("{error}"),
        result => result.ok(),
    }
}

/// The checksum is made right first, since otherwise no change would get past it.
pub fn artifact(bytes: &[u8]) -> Option<Artifact> {
    let (content, _) = bytes.split_last_chunk::<4>()?;
    let artifact = Artifact::from_bytes([content, &crc32fast::hash(content).to_le_bytes()].concat()).ok()?;
    for plan in &artifact.manifest().plans {
        let timeline = plan.timeline();
        _ = (plan.to_string(), timeline.live_at(timeline.peak()), plan.weight_bytes(), plan.total_bytes());
        _ = (plan.flops(), plan.dispatch_count(), plan.streamed_bytes());
        plan.dispatches().iter().for_each(|(dispatch, _)| _ = plan.bytes_moved_by(dispatch));
    }
    for slot in artifact.manifest().slots.iter().filter(|slot| slot.ty.device_bytes() <= Bytes::mib(16)) {
        _ = slot.decode(slot.stretches().iter().map(|(_, bytes)| vec![0; bytes.0 as usize / 4]).collect());
    }
    Some(artifact)
}

/// As `.npy`, as safetensors and as an ONNX tensor. Gives whether it is any of them.
pub fn tensor_files(bytes: &[u8]) -> bool {
    let path = saved(bytes);
    let is_checkpoint = Checkpoint::open(&path).is_ok_and(|file| {
        let file = file.renamed(&[]);
        file.names().all(|name| file.read(name).is_ok())
    });
    is_checkpoint | npy::read(&path).is_ok() | read_tensor(&path).is_ok()
}

/// As `.npz`, as a batch of CIFAR-10, as timm's config and as a list of photos. Gives whether it is any of the first three.
pub fn data_files(bytes: &[u8]) -> bool {
    let path = saved(bytes);
    let (folder, small) = (path.with_file_name(""), Preprocess::imagenet([2, 2], None, Interpolation::Bilinear));
    let is_dataset = |path: &PathBuf| {
        Dataset::open(path).is_ok_and(|dataset| {
            _ = (dataset.check_labels(dataset.width()), dataset.empty_class());
            dataset.parts().all(|samples| samples.input(samples.len() - 1, Some(&small)).is_ok())
        })
    };
    _ = photos::in_list(&folder, &path);
    is_dataset(&path) | is_dataset(&folder) | Preprocess::from_timm_config(&path).is_ok()
}

fn saved(bytes: &[u8]) -> PathBuf {
    thread_local!(static FOLDER: tempfile::TempDir = tempfile::tempdir().unwrap());
    let path = FOLDER.with(|folder| folder.path().join("data_batch_1"));
    std::fs::write(&path, bytes).unwrap();
    path
}
