//! No command replaces a file that is not an earlier result of its own.

use std::fs;
use std::path::Path;
use std::process::Command;

use tenure::data::npy;

use crate::cli::{assert_fails, command, json_of};
use crate::common::floats;

/// A folder with a model, its data and an input, in which the commands run.
fn scene() -> tempfile::TempDir {
    let folder = tempfile::tempdir().unwrap();
    for name in ["model.onnx", "data.npz"] {
        fs::copy(Path::new("tests/data/tiny").join(name), folder.path().join(name)).unwrap();
    }
    npy::write(folder.path().join("x.npy"), &floats(&[1, 3, 3, 3], &[0.5; 27])).unwrap();
    folder
}

fn within(folder: &tempfile::TempDir, arguments: &str) -> Command {
    let mut command = command(arguments);
    command.current_dir(folder);
    command
}

#[test]
fn every_write_replaces_its_own_file_and_no_other() {
    let train = "train model.onnx --data data.npz --steps 1 --resume -o out";
    let compile = "compile model.onnx --shape 1x3x4x4 -o out/m.tenure --emit-wgsl out";
    let writes = [
        ("run model.onnx x.npy -o out", "output.npy"),
        ("run model.onnx x.npy --backward -o out", "gradients.safetensors"),
        ("run model.onnx x.npy --optimizer sgd -o out", "model.safetensors"),
        ("plan model.onnx --shape 1x3x4x4 --html out/plan.html", "plan.html"),
        (compile, "m.tenure"),
        (compile, "0-0.wgsl"),
        (train, "model.safetensors"),
        (train, "metrics.csv"),
        (train, "loss.svg"),
    ];
    for (arguments, name) in writes {
        let folder = scene();
        let (out, mut command) = (folder.path().join("out"), within(&folder, arguments));
        fs::create_dir(&out).unwrap();
        fs::write(out.join(name), "mine").unwrap();
        assert_fails(&mut command, 1, "would be replaced");
        assert_eq!((fs::read(out.join(name)).unwrap(), out.read_dir().unwrap().count()), (b"mine".into(), 1), "{name}");
        fs::remove_file(out.join(name)).unwrap();
        for _ in 0..2 {
            json_of(&mut within(&folder, arguments));
        }
    }
}

#[test]
fn a_run_keeps_a_trained_model_and_what_it_reads() {
    let folder = scene();
    json_of(&mut within(&folder, "train model.onnx --data data.npz --steps 1 -o trained"));
    assert_fails(
        &mut within(&folder, "run model.onnx x.npy --optimizer sgd -o trained"),
        1,
        "no result of `tenure run`",
    );

    json_of(&mut within(&folder, "run model.onnx x.npy --optimizer sgd -o ."));
    let again = "run model.onnx x.npy --optimizer sgd --weights model.safetensors -o .";
    assert_fails(&mut within(&folder, again), 2, "is read here");
    assert_fails(&mut within(&folder, &again.replace("model.safetensors", ".")), 2, "is read here");
    fs::rename(folder.path().join("x.npy"), folder.path().join("output.npy")).unwrap();
    assert_fails(&mut within(&folder, "run model.onnx input=./output.npy -o ."), 2, "is read here");
}

#[test]
fn metrics_are_replaced_only_by_the_run_that_wrote_them() {
    let (folder, train) = (scene(), "train model.onnx --data data.npz --steps 1 --resume -o out");
    json_of(&mut within(&folder, train));
    let [metrics, checkpoint, model] =
        ["metrics.csv", "checkpoint.safetensors", "model.safetensors"].map(|name| folder.path().join("out").join(name));
    let own = fs::read_to_string(&metrics).unwrap();
    fs::write(&metrics, own.replacen('\n', ",notes\n", 1)).unwrap();
    assert_fails(&mut within(&folder, train), 1, "metrics.csv` would be replaced");
    fs::write(&metrics, own).and_then(|()| fs::remove_file(checkpoint)).and_then(|()| fs::remove_file(model)).unwrap();
    assert_fails(&mut within(&folder, train), 1, "metrics.csv` exists");
}

#[test]
fn two_runs_cannot_train_into_one_folder() {
    let folder = scene();
    let lock = fs::File::create(folder.path().join(".lock")).unwrap();
    lock.lock().unwrap();
    assert_fails(&mut within(&folder, "train model.onnx --data data.npz -o ."), 1, "another run is writing");
}

#[cfg(unix)]
#[test]
fn a_replaced_file_stays_private() {
    use std::os::unix::fs::PermissionsExt;

    let folder = scene();
    let path = folder.path().join("output.npy");
    fs::write(&path, "").and_then(|()| fs::set_permissions(&path, PermissionsExt::from_mode(0o600))).unwrap();
    json_of(&mut within(&folder, "run model.onnx x.npy -o ."));
    assert_eq!(path.metadata().unwrap().permissions().mode() & 0o777, 0o600);
}
