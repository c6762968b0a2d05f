//! `tenure embed` and the feature store, with a tiny model.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use serde_json::{Value, json};
use tenure::data::store::FeatureStore;
use tenure::data::{Interpolation, Preprocess, Resize};
use tenure::interp::Interpreter;
use tenure::{OwnWeights, Shapes, onnx};

use crate::cli::{assert_fails, command, json_of};
use crate::common::assert_close;

const MODEL: &str = "tests/data/tiny/model.onnx";
const PHOTOS: &str = "--resize 4x4 --mean 0.5 --std 0.25";

struct Scene {
    root: tempfile::TempDir,
    photos: PathBuf,
    store: PathBuf,
}

impl Scene {
    /// Photos named by their numbers.
    fn new(count: usize) -> Self {
        let root = tempfile::tempdir().unwrap();
        let scene = Self { photos: root.path().join("photos"), store: root.path().join("store"), root };
        (0..count).for_each(|number| scene.put(&format!("{number}.bmp"), &bmp(number as u64, [4, 4])));
        scene
    }

    fn put(&self, name: &str, bytes: &[u8]) {
        let path = self.photos.join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, bytes).unwrap();
    }

    fn embed_with(&self, model: &Path, options: &str) -> Command {
        let mut command = command("embed");
        command.args([model, &self.photos]).arg("-o").arg(&self.store).args(options.split_whitespace());
        command
    }

    fn embed(&self, options: &str) -> Command {
        self.embed_with(MODEL.as_ref(), &format!("--output tanh {PHOTOS} {options}"))
    }

    /// The names, after comparing every vector with the interpreter's.
    fn checked_names(&self) -> BTreeSet<String> {
        let (resize, interpolation) = (Resize::Exact([4, 4]), Interpolation::Bilinear);
        let preprocess = Preprocess { resize, crop: None, interpolation, mean: [0.5; 3], std: [0.25; 3] };
        let shapes = Shapes::default().input("input", [1, 3, 4, 4]);
        let graph = onnx::Model::open(MODEL).unwrap().import(&shapes, &["tanh"]).unwrap();
        let store = FeatureStore::open(&self.store).unwrap();
        for name in store.names() {
            let photo = preprocess.load(self.photos.join(name)).unwrap();
            let expected = Interpreter::new(&graph, &OwnWeights).run(&[photo]).unwrap().remove(0);
            assert_close(&store.get(name).unwrap().unwrap(), &expected.reshape(&expected.shape()[1..]).unwrap(), 1e-5);
        }
        store.names().map(String::from).collect()
    }
}

/// Noise. Only the header is whole if it claims more than 4 by 4 pixels.
fn bmp(seed: u64, [width, height]: [u32; 2]) -> Vec<u8> {
    let header = [102, 0, 54, 40, width, height, 24 << 16 | 1, 0, 0, 0, 0, 0, 0].map(u32::to_le_bytes);
    let mut random = fastrand::Rng::with_seed(seed);
    [b"BM", header.as_flattened(), &[(); 48].map(|()| random.u8(..))].concat()
}

fn counts(report: &Value) -> [u64; 2] {
    ["embedded", "skipped"].map(|key| report[key].as_u64().unwrap())
}

fn failures(report: &Value) -> Vec<(&str, &str)> {
    let failed = report["failed"].as_array().unwrap().iter();
    failed.map(|it| (it["name"].as_str().unwrap(), it["error"].as_str().unwrap())).collect()
}

#[test]
fn a_rerun_skips_what_is_done_and_picks_up_new_files() {
    let scene = Scene::new(23);
    assert_eq!(counts(&json_of(&mut scene.embed("--batch 4 --checkpoint-every 10"))), [23, 0]);
    assert_eq!(
        scene
            .store
            .read_dir()
            .unwrap()
            .filter(|it| it.as_ref().unwrap().path().extension().is_some_and(|it| it == "parquet"))
            .count(),
        3
    );
    scene.put("new/one.bmp", &bmp(100, [4, 4]));
    assert_eq!(counts(&json_of(&mut scene.embed("--target portable"))), [1, 23]);
    assert_eq!(counts(&json_of(&mut scene.embed(""))), [0, 24]);
    assert_eq!(scene.checked_names().len(), 24);
    assert_eq!(FeatureStore::open(&scene.store).unwrap().get("missing.bmp").unwrap(), None);
}

#[test]
fn what_is_no_photo_is_ignored_or_listed_with_its_cause() {
    let (scene, photo) = (Scene::new(0), bmp(1, [4, 4]));
    let kept = ["A.BMP", "día 1/写真.jpg", "no extension", "wrong.txt"];
    kept.iter().chain(&[".hidden.bmp", ".cache/a.bmp", "__MACOSX/a.bmp"]).for_each(|name| scene.put(name, &photo));
    scene.put("notes.txt", b"BMW, parked");
    let unusable: [(_, &[u8], _); 6] = [
        ("cut.bmp", &photo[..70], "cut short"),
        ("cut.jpg", include_bytes!("../data/photos/cut_short.jpg"), "cut short"),
        ("empty.png", b"", "empty"),
        ("huge.bmp", &bmp(1, [20_000, 20_000]), "180 megapixels"),
        ("page.jpg", b"<html>", "no JPEG"),
        ("phone.HEIC", b"....ftypheic", "convert"),
    ];
    unusable.iter().for_each(|(name, bytes, _)| scene.put(name, bytes));
    let report = json_of(&mut scene.embed(""));
    assert_eq!(scene.checked_names(), kept.map(String::from).into());
    assert_eq!(failures(&report).len(), unusable.len());
    for ((name, error), (expected, _, cause)) in failures(&report).into_iter().zip(unusable) {
        assert!(name == expected && error.contains(cause), "{name}: {error}");
    }
}

#[cfg(unix)]
#[test]
fn links_are_followed_but_not_in_circles() {
    let scene = Scene::new(1);
    let links = [("0.bmp", "link.bmp"), ("../elsewhere", "album"), (".", "circle"), ("nowhere", "dangling.jpg")];
    fs::create_dir(scene.root.path().join("elsewhere")).unwrap();
    links.iter().for_each(|(to, name)| std::os::unix::fs::symlink(to, scene.photos.join(name)).unwrap());
    scene.put("album/a.bmp", &bmp(5, [4, 4]));
    let report = json_of(&mut scene.embed(""));
    assert!(matches!(failures(&report)[..], [("dangling.jpg", _)]), "{report}");
    assert_eq!(scene.checked_names(), ["0.bmp", "album/a.bmp", "link.bmp"].map(String::from).into());
}

#[test]
fn a_list_names_photos_as_people_write_them() {
    let (scene, list) = (Scene::new(6), tempfile::NamedTempFile::new().unwrap());
    scene.put("sub/a.bmp", &bmp(9, [4, 4]));
    let text = format!(
        "\u{feff}0.bmp\r\n\r\n./1.bmp\r\n{}\r\nsub\\a.bmp \r\n0.bmp\r\n../x.bmp",
        scene.photos.join("2.bmp").display()
    );
    for bytes in [text.encode_utf16().flat_map(u16::to_le_bytes).collect(), text.into_bytes()] {
        fs::write(&list, bytes).unwrap();
        let report = json_of(scene.embed("--files").arg(list.path()));
        assert!(
            counts(&report).iter().sum::<u64>() == 4 && matches!(failures(&report)[..], [("../x.bmp", _)]),
            "{report}"
        );
    }
    assert_eq!(scene.checked_names(), ["0.bmp", "1.bmp", "2.bmp", "sub/a.bmp"].map(String::from).into());
}

#[test]
fn shards_and_rivals_at_once_store_each_name_once() {
    let scene = Scene::new(200);
    let jobs = ["--shard 1/3", "--shard 2/3", "--shard 3/3", "", ""].map(|options| {
        let mut job = scene.embed(&format!("--json --batch 4 --checkpoint-every 3 {options}"));
        job.stdout(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap()
    });
    let counts = jobs.map(|job| counts(&serde_json::from_slice(&job.wait_with_output().unwrap().stdout).unwrap()));
    assert_eq!(counts.iter().map(|it| it[0]).sum::<u64>(), 200);
    assert_eq!(counts[..3].as_flattened().iter().sum::<u64>(), 200);
    assert_eq!(scene.checked_names().len(), 200);
    assert_fails(&mut scene.embed("--shard 4/3"), 2, "I/N");
}

#[test]
fn a_store_takes_only_vectors_of_its_own_kind() {
    let (scene, model) = (Scene::new(2), Path::new(MODEL));
    // A job that stores nothing fixes nothing.
    assert_fails(&mut scene.embed("--interpolation nearest --budget 1"), 1, "cannot fit");
    json_of(&mut scene.embed(""));
    assert_fails(&mut scene.embed_with(model, &format!("--output pool {PHOTOS}")), 1, "holds the layer `tanh`");
    assert_fails(&mut scene.embed("--interpolation nearest"), 1, "other preprocessing");
    let trained = scene.root.path().join("trained");
    json_of(command(&format!("train {MODEL} --data tests/data/tiny/data.npz --steps 1 -o")).arg(&trained));
    assert_fails(scene.embed("--weights").arg(trained.join("model.safetensors")), 1, "other weights");

    // An artifact of the same model is the same kind.
    let artifact = scene.root.path().join("model.tenure");
    json_of(command(&format!("compile {MODEL} --output tanh {PHOTOS} --batch 2 -o")).arg(&artifact));
    (2..5).for_each(|number| scene.put(&format!("{number}.bmp"), &bmp(number, [4, 4])));
    assert_eq!(counts(&json_of(&mut scene.embed_with(&artifact, ""))), [3, 2]);
    assert_eq!(scene.checked_names().len(), 5);
}

#[test]
fn mistakes_are_named_before_any_work() {
    let scene = Scene::new(1);
    assert_fails(&mut scene.embed("--crop 9"), 1, "a crop must fit");
    assert_fails(&mut scene.embed("--output pool"), 2, "--output to choose one");
    let (photo, list) = (scene.photos.join("0.bmp"), scene.root.path().join("list"));
    fs::write(&list, "elsewhere/0.bmp").unwrap();
    assert_fails(scene.embed("--files").arg(&list), 1, "elsewhere/0.bmp: there is no such file");
    for [photos, store] in [[&photo, &scene.store], [&scene.photos, &list]] {
        let mut embed = command(&format!("embed {MODEL} {PHOTOS}"));
        assert_fails(embed.arg(photos).arg("-o").arg(store), 1, "is a file, and a folder is needed");
    }
    assert!(!scene.store.exists());
    let scene = Scene { store: scene.photos.clone(), ..scene };
    assert_fails(&mut scene.embed(""), 1, "needs a folder of its own");
    assert_eq!(scene.photos.read_dir().unwrap().count(), 1);
}

#[test]
fn a_listed_file_is_embedded_or_reported() {
    let (scene, list) = (Scene::new(1), tempfile::NamedTempFile::new().unwrap());
    [".cache/a.bmp", "album/a.bmp"].iter().for_each(|name| scene.put(name, &bmp(9, [4, 4])));
    scene.put("notes.txt", b"text");
    fs::write(&list, ".\n./0.bmp\n./.cache\n./.cache/a.bmp\n./notes.txt\nalbum").unwrap();
    let report = json_of(scene.embed("--files").arg(list.path()));
    assert_eq!(Vec::from_iter(failures(&report).iter().map(|it| it.0)), ["album", "notes.txt"]);
    assert_eq!(scene.checked_names(), [".cache/a.bmp", "0.bmp"].map(String::from).into());
}

#[test]
fn a_changed_photo_gets_a_new_vector_in_its_own_row() {
    let scene = Scene::new(9);
    json_of(&mut scene.embed("--checkpoint-every 4"));
    let (reader, files) = (FeatureStore::open(&scene.store).unwrap(), scene.store.read_dir().unwrap().count());
    [1, 2, 8].iter().for_each(|number| scene.put(&format!("{number}.bmp"), &bmp(100 + number, [4, 4])));
    assert_eq!(counts(&json_of(&mut scene.embed(""))), [3, 6]);
    assert_eq!(counts(&json_of(&mut scene.embed(""))), [0, 9]);
    assert_eq!((scene.checked_names().len(), scene.store.read_dir().unwrap().count()), (9, files));
    let fresh = FeatureStore::open(&scene.store).unwrap();
    assert!(fresh.names().all(|name| reader.get(name).unwrap() == fresh.get(name).unwrap()));

    scene.put("1.bmp", b"BM\0");
    assert!(failures(&json_of(&mut scene.embed("")))[0].1.contains("keeps its earlier vector"));
}

/// With the photos 0 and 1 in a store of this format version, which were then in another folder.
fn stored(version: u32) -> Scene {
    let scene = Scene::new(3);
    fs::create_dir(&scene.store).unwrap();
    fs::copy(format!("tests/data/tiny/store_v{version}.parquet"), scene.store.join("part-000000.parquet")).unwrap();
    scene
}

#[test]
fn a_store_of_each_version_is_read_and_follows_its_moved_folder() {
    for scene in [1, 2].map(stored) {
        assert_eq!(scene.checked_names().len(), 2);
        let before = FeatureStore::open(&scene.store).unwrap().get("0.bmp").unwrap();
        assert_eq!(counts(&json_of(&mut scene.embed(""))), [1, 2]);
        assert_eq!(json_of(&mut scene.embed(""))["planned_bytes"], json!(0));
        assert_eq!(FeatureStore::open(&scene.store).unwrap().get("0.bmp").unwrap(), before);

        let part = scene.store.join("part-000000.parquet");
        fs::write(&part, &fs::read(&part).unwrap()[..500]).unwrap();
        assert_fails(&mut scene.embed(""), 1, "part-000000.parquet");
    }
}

#[test]
fn a_store_of_each_version_tells_a_changed_photo_from_a_second_folder() {
    for version in [1, 2] {
        let (changed, second) = (stored(version), stored(version));
        changed.put("1.bmp", &bmp(100, [4, 4]));
        assert_eq!(counts(&json_of(&mut changed.embed(""))), [2, 1]);
        assert_eq!(changed.checked_names().len(), 3);

        (0..2).for_each(|number| second.put(&format!("{number}.bmp"), &bmp(100 + number, [4, 4])));
        assert_fails(&mut second.embed(""), 1, "give this folder a store of its own");
        let part = fs::read(second.store.join("part-000000.parquet")).unwrap();
        assert!(part == fs::read(format!("tests/data/tiny/store_v{version}.parquet")).unwrap());
    }
}

#[test]
fn a_moved_folder_keeps_its_rows_when_another_takes_its_place() {
    let first = Scene::new(3);
    json_of(&mut first.embed(""));
    let moved = Scene { store: first.store.clone(), ..Scene::new(3) };
    fs::remove_dir_all(&first.photos).unwrap();
    assert_eq!(counts(&json_of(&mut moved.embed(""))), [0, 3]);
    (0..3).for_each(|number| first.put(&format!("{number}.bmp"), &bmp(100 + number, [4, 4])));
    assert_fails(&mut first.embed(""), 1, "give this folder a store of its own");
    (0..2).for_each(|number| moved.put(&format!("{number}.bmp"), &bmp(200 + number, [4, 4])));
    assert_eq!(counts(&json_of(&mut moved.embed(""))), [2, 1]);
    assert_eq!(moved.checked_names().len(), 3);
}

#[test]
fn a_summary_that_is_no_stores_is_kept() {
    let scene = Scene::new(1);
    fs::create_dir_all(&scene.store).and_then(|()| fs::write(scene.store.join("_store.json"), "{}")).unwrap();
    assert_fails(&mut scene.embed(""), 1, "_store.json` is no part of a feature store");
}

#[test]
fn a_copy_resumes_but_does_not_replace_the_vectors_of_the_original() {
    let first = Scene::new(5);
    json_of(&mut first.embed(""));
    let copy = Scene { store: first.store.clone(), ..Scene::new(6) };
    assert_eq!(counts(&json_of(&mut copy.embed(""))), [1, 5]);
    copy.put("3.bmp", &bmp(100, [4, 4]));
    assert_fails(&mut copy.embed(""), 1, "its `3.bmp` is of the photo in");
    fs::remove_dir_all(&first.photos).unwrap();
    assert_eq!(counts(&json_of(&mut copy.embed(""))), [1, 5]);
    assert_eq!(copy.checked_names().len(), 6);
}
