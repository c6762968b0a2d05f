//! Backward and training on the command line, with a tiny ONNX model.

use std::path::Path;
use std::process::Command;

use serde_json::json;
use tenure::data::npy;
use tenure::{Array, Checkpoint};

use crate::cli::{assert_fails, command, json_of};
use crate::common::{assert_close, floats};

const MODEL: &str = "tests/data/tiny/model.onnx";

fn train(out: &Path, more: &str) -> Command {
    let mut command = command(&format!("train {MODEL} --data tests/data/tiny/data.npz --batch 4 --lr 0.05 {more} -o"));
    command.arg(out);
    command
}

#[test]
fn check_passes_the_gradient_cases_on_both_targets() {
    for target in ["device", "portable"] {
        assert_eq!(json_of(&mut command(&format!("check tests/data/gradient --target {target}")))["passed"], 4);
    }
}

#[test]
fn run_writes_gradients_under_their_names() {
    let folder = tempfile::tempdir().unwrap();
    let [x, target] = ["x.npy", "target.npy"].map(|name| folder.path().join(name));
    npy::write(&x, &floats(&[2, 3, 3, 3], &[0.5; 54])).unwrap();
    npy::write(&target, &Array::from_ints([2], vec![1, 7]).unwrap()).unwrap();
    let gradients = |options: &str, files: &[&Path]| {
        let report = json_of(command(&format!("run {MODEL} {options} -o")).arg(folder.path()).args(files));
        (report, Checkpoint::open(folder.path().join("gradients.safetensors")).unwrap())
    };

    let (report, file) = gradients("--backward", &[&x]);
    assert_eq!(Vec::from_iter(file.names()), ["conv.bias", "conv.weight", "fc.bias", "fc.weight"]);
    assert_eq!(
        (file.read("fc.bias").unwrap(), &report["outputs"]),
        (floats(&[10], &[2.0; 10]), &json!({ "output": [2, 10] }))
    );

    let (report, file) = gradients("--loss cross-entropy --wrt fc.bias --wrt input", &[&x, &target]);
    assert_eq!(report["gradients"], json!({ "input": [2, 3, 3, 3], "fc.bias": [10] }));
    let scores = npy::read(folder.path().join("output.npy")).unwrap();
    let powers = Vec::from_iter(scores.as_floats().unwrap()[..10].iter().map(|score| score.exp()));
    let expected =
        (0..10).map(|class| powers[class] / powers.iter().sum::<f32>() - if class % 6 == 1 { 0.5 } else { 0.0 });
    assert_close(&file.read("fc.bias").unwrap(), &floats(&[10], &Vec::from_iter(expected)), 1e-5);
}

#[test]
fn a_run_learns_and_writes_its_files() {
    let folder = tempfile::tempdir().unwrap();
    let report = json_of(&mut train(folder.path(), "--epochs 20 --eval-every 25"));
    assert_eq!((report["losses"].as_array().unwrap().len(), &report["accuracy"]), (60, &json!(1.0)));
    let metrics = std::fs::read_to_string(folder.path().join("metrics.csv")).unwrap();
    let evaluated = metrics.lines().filter(|line| !line.ends_with(",,")).map(|line| line.split(',').next().unwrap());
    assert_eq!(Vec::from_iter(evaluated), ["step", "25", "50", "60"]);
    assert!(std::fs::read_to_string(folder.path().join("loss.svg")).unwrap().contains("test loss"));
    let x = folder.path().join("x.npy");
    npy::write(&x, &floats(&[1, 3, 3, 3], &[[0.0; 9], [0.0; 9], [1.0; 9]].concat())).unwrap();
    json_of(
        command(&format!("run {MODEL} --weights"))
            .args([&folder.path().join("model.safetensors"), &x])
            .arg("-o")
            .arg(folder.path()),
    );
    let scores = npy::read(folder.path().join("output.npy")).unwrap();
    assert_eq!(scores.as_floats().unwrap().iter().enumerate().max_by(|a, b| a.1.total_cmp(b.1)).unwrap().0, 2);
    let model = Checkpoint::open(folder.path().join("model.safetensors")).unwrap();
    assert_eq!((model.names().count(), model.shape("conv.weight")), (4, Some(&[4, 3, 3, 3][..])));
}

#[test]
fn a_resumed_run_equals_an_unbroken_one_bit_for_bit() {
    let [whole, parts] = [(); 2].map(|()| tempfile::tempdir().unwrap());
    let run = |folder: &Path, steps: usize| {
        let report = json_of(&mut train(folder, &format!("--augment crop,flip --resume --steps {steps}")));
        (report["losses"].clone(), std::fs::read(folder.join("model.safetensors")).unwrap())
    };
    let expected = run(whole.path(), 8);
    run(parts.path(), 2);
    let leftover = parts.path().join("_tenure-unfinished-abc");
    std::fs::write(&leftover, "half a checkpoint").unwrap();
    assert!(run(parts.path(), 8) == expected && run(parts.path(), 8) == expected);
    assert!(!leftover.exists());

    // A file of each format version holds the first four steps, from another machine.
    for version in [1, 2] {
        let stored = tempfile::tempdir().unwrap();
        let file = format!("tests/data/tiny/checkpoint_v{version}.safetensors");
        std::fs::copy(file, stored.path().join("checkpoint.safetensors")).unwrap();
        run(stored.path(), 8);
        let weight =
            |folder: &Path| Checkpoint::open(folder.join("model.safetensors")).unwrap().read("conv.weight").unwrap();
        assert_close(&weight(stored.path()), &weight(whole.path()), 1e-3);
    }
}

#[test]
fn an_earlier_run_is_never_overwritten_or_continued_differently() {
    let folder = tempfile::tempdir().unwrap();
    json_of(&mut train(folder.path(), "--steps 1"));
    assert_fails(&mut train(folder.path(), ""), 1, "--resume to continue its run");
    assert_fails(&mut train(folder.path(), "--resume --seed 1"), 1, "made with seed 0, and this run has 1");
    assert_fails(&mut train(folder.path(), "--resume --optimizer sgd"), 1, "made with optimizer");
}

#[test]
fn class_folders_are_checked_before_the_first_step() {
    let folder = tempfile::tempdir().unwrap();
    let place = |path: &str, source: &str| {
        let path = folder.path().join(path);
        std::fs::create_dir_all(path.parent().unwrap()).unwrap();
        std::fs::copy(source, path).unwrap();
    };
    let train = |out: &str, more: &str| {
        let mut command = command(&format!("train {MODEL} --resize 8 --mean 0.5 --std 0.5 {more} --data"));
        command.arg(folder.path()).arg("-o").arg(folder.path().join(out));
        command
    };
    place("train/cat/._a.jpg", "Cargo.toml");
    place("train/.ipynb_checkpoints/a.jpg", "photos/cat.jpg");
    place("train/coffee/notes.txt", "Cargo.toml");
    assert_fails(&mut train("out", ""), 1, "cat`: the class has no image");
    place("train/cat/a.JPG", "photos/cat.jpg");
    assert_fails(&mut train("out", ""), 1, "coffee`: the class has no image");
    place("train/coffee/2024/b.jpeg", "photos/coffee.jpg");
    place("val/coffee/b.jpg", "photos/coffee.jpg");
    assert_eq!(json_of(&mut train("out", "--epochs 30 --lr 0.05 --eval-every 30"))["accuracy"], 1.0);
    assert!(
        json_of(&mut train("pairs", "--loss info-nce"))["losses"][0]
            .as_f64()
            .is_some_and(|loss| loss > 0.0 && loss < 1.0)
    );
    place("val/tea/b.jpg", "photos/coffee.jpg");
    assert_fails(&mut train("other", ""), 1, "tea`: the training data has no such class");
}

#[test]
fn the_parts_of_a_data_set_are_never_taken_for_its_classes() {
    let classes = |photos: &[&str]| {
        let folder = tempfile::tempdir().unwrap();
        for photo in photos.iter().map(|photo| folder.path().join(photo).join("a.jpg")) {
            std::fs::create_dir_all(photo.parent().unwrap()).and_then(|()| std::fs::write(photo, "")).unwrap();
        }
        let data = tenure::data::dataset::Dataset::open(folder.path()).map_err(|error| error.cause)?;
        Ok::<_, String>((data.class_names.join(" "), data.test.is_some()))
    };
    let parts = [
        ["Train", "TEST"],
        ["training", "Validation"],
        ["TrainSet", "TestSet"],
        ["train2014", "val2014"],
        ["train", "dev"],
        ["pets/train", "pets/test"],
        ["seg_train/seg_train", "seg_test/seg_test"],
    ];
    for [train, test] in parts {
        let photos = [format!("{train}/cat"), format!("{train}/dog"), format!("{test}/cat"), format!("{test}/dog")];
        assert_eq!(classes(&photos.each_ref().map(String::as_str)), Ok(("cat dog".into(), true)));
    }
    assert_eq!(classes(&["Train/cat", "Train/dog"]), Ok(("cat dog".into(), false)));
    assert_eq!(classes(&["plane", "train", "train/2024"]), Ok(("plane train".into(), false)));
    assert_eq!(classes(&["bullet_train/2024", "plane/2024"]), Ok(("bullet_train plane".into(), false)));
    assert_eq!(classes(&["bullet_train/images", "test_tube/images"]), Ok(("bullet_train test_tube".into(), false)));
    assert_eq!(classes(&["freight_train", "toy_train"]), Ok(("freight_train toy_train".into(), false)));
    assert_eq!(classes(&["train/cat", "train/dog", "test1"]), Ok(("cat dog".into(), false)));
    assert!(classes(&["Meta", "Train", "Test"]).unwrap_err().contains("parts of the data, not classes"));
    let unpaired = ["train_a/cat", "train_a/dog", "holdout/cat", "holdout/dog"];
    assert!(classes(&unpaired).unwrap_err().contains("call the parts `train` and `test`"));
}

#[test]
fn a_resumed_run_refuses_a_changed_photo_but_not_a_moved_folder() {
    let folder = tempfile::tempdir().unwrap();
    for (name, source) in [("a/1", "cat"), ("a/2", "cat"), ("b/1", "coffee")] {
        let path = folder.path().join(format!("first/{name}.jpg"));
        std::fs::create_dir_all(path.parent().unwrap()).unwrap();
        std::fs::copy(format!("photos/{source}.jpg"), path).unwrap();
    }
    let train = |data: &str| {
        let mut command = command(&format!("train {MODEL} --resize 8 --mean 0.5 --std 0.5 --resume --data"));
        command.arg(folder.path().join(data)).arg("-o").arg(folder.path().join("out"));
        command
    };
    json_of(&mut train("first"));
    std::fs::rename(folder.path().join("first"), folder.path().join("moved")).unwrap();
    assert_eq!(json_of(train("moved").args(["--steps", "2"]))["losses"].as_array().unwrap().len(), 2);
    std::fs::copy("photos/coffee.jpg", folder.path().join("moved/a/2.jpg")).unwrap();
    assert_fails(&mut train("moved"), 1, "made with data fingerprint");
}

#[test]
fn a_trained_builtin_remembers_its_photo_settings_and_class_names() {
    let folder = tempfile::tempdir().unwrap();
    for class in ["cat", "coffee"] {
        std::fs::create_dir(folder.path().join(class)).unwrap();
        std::fs::copy(format!("photos/{class}.jpg"), folder.path().join(class).join("1.jpg")).unwrap();
    }
    let training = "train resnet18 --data . --resize 8 --wrt fc --freeze-norm --steps 20 -o .out";
    json_of(command(training).current_dir(&folder));
    let output =
        command("run resnet18 --weights .out/model.safetensors cat/1.jpg").current_dir(&folder).output().unwrap();
    assert!(String::from_utf8_lossy(&output.stderr).contains("photos: --resize 8 --crop 8x8"));
    assert!(String::from_utf8_lossy(&output.stdout).lines().nth(1).unwrap().ends_with("0  cat"));

    // A resumed run compares this text, so it must stay as format version 1 wrote it.
    let photos = "--resize 8 --crop 8x8 --interpolation bicubic --mean 0.485,0.456,0.406 --std 0.229,0.224,0.225";
    let checkpoint = Checkpoint::open(folder.path().join(".out/checkpoint.safetensors")).unwrap();
    let settings: serde_json::Value = serde_json::from_str(checkpoint.note("settings").unwrap()).unwrap();
    assert_eq!(settings["preprocessing"], photos);
}

#[test]
fn options_that_do_not_go_together_are_refused() {
    assert_fails(&mut command("plan resnet18 --optimizer adam --momentum 0.9"), 2, "--momentum needs --optimizer sgd");
    assert_fails(&mut command("plan resnet18 --wrt layer5"), 1, "no weight, input or layer named `layer5`");
    assert_fails(&mut command("plan resnet18 --loss info-nce --batch 3"), 1, "an even batch, not 3");
    assert_fails(&mut command("plan resnet18 --loss mse --shape 1x3x32x32"), 1, "--freeze-norm");
}
