//! Checkpoints as people save them.

use std::path::Path;

use safetensors::Dtype;
use safetensors::tensor::TensorView;
use tenure::{Array, Builtin, DType, Weights};

use crate::common::{WEIGHTS, floats};

type StateDict = Vec<(String, Array)>;

fn regressor() -> (&'static Builtin, tenure::Graph) {
    let builtin = Builtin::named("inception-regressor").unwrap();
    (builtin, builtin.graph([1, 3, 40, 48], 1).unwrap())
}

pub fn state_dict() -> StateDict {
    regressor().1.parameters().iter().map(|it| (it.name.clone(), WEIGHTS.get(it).unwrap())).collect()
}

pub fn save(path: &Path, tensors: impl IntoIterator<Item = (String, Array)>) {
    let tensors = Vec::from_iter(tensors.into_iter().map(|(name, array)| (name, array.to_le_bytes(), array)));
    let views = tensors.iter().map(|(name, bytes, array)| {
        let dtype = if array.dtype() == DType::F16 { Dtype::F16 } else { Dtype::F32 };
        (name, TensorView::new(dtype, array.shape().into(), bytes).unwrap())
    });
    safetensors::serialize_to_file(views, None, path).unwrap();
}

fn load_all(path: &Path) -> Result<Vec<Array>, String> {
    let (builtin, graph) = regressor();
    let checkpoint = builtin.open_checkpoint(path).map_err(|error| error.to_string())?;
    graph.parameters().iter().map(|it| it.load(&checkpoint).map_err(|error| error.to_string())).collect()
}

#[test]
fn half_precision_weights_from_a_wrapped_module_load() {
    let path = tempfile::NamedTempFile::new().unwrap().into_temp_path();
    save(&path, state_dict().into_iter().map(|(name, it)| (format!("module._orig_mod.{name}"), it.cast(DType::F16))));
    let expected = Vec::from_iter(state_dict().into_iter().map(|(_, it)| it.cast(DType::F16).cast(DType::F32)));
    assert!(load_all(&path).unwrap() == expected);
}

#[test]
fn wrappers_anywhere_in_a_name_and_an_average_count_make_no_other_architecture() {
    let path = tempfile::NamedTempFile::new().unwrap().into_temp_path();
    let inside = |name: String| format!("module.{}", name.replacen('.', "._orig_mod.module.", 1));
    let count = ("n_averaged".to_owned(), floats(&[], &[3.0]));
    save(&path, state_dict().into_iter().map(|(name, it)| (inside(name), it)).chain([count]));
    assert!(load_all(&path).unwrap() == Vec::from_iter(state_dict().into_iter().map(|it| it.1)));

    // Of a model and its average in one file, neither is taken without a word.
    save(&path, state_dict().into_iter().flat_map(|(name, it)| [(format!("module.{name}"), it.clone()), (name, it)]));
    assert!(load_all(&path).unwrap_err().contains("no place for `module."));
}

/// The names of the files that it writes, of which the last is the index.
pub fn save_in_shards(folder: &Path) -> [&'static str; 3] {
    let names =
        ["model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors", "model.safetensors.index.json"];
    let (tensors, mut index) = (state_dict(), serde_json::json!({ "metadata": {}, "weight_map": {} }));
    for (file, part) in names.iter().zip(tensors.chunks(tensors.len().div_ceil(2))) {
        save(&folder.join(file), part.to_vec());
        part.iter().for_each(|(name, _)| index["weight_map"][name] = (*file).into());
    }
    std::fs::write(folder.join(names[2]), index.to_string()).unwrap();
    names
}

#[test]
fn shards_load_by_their_index_or_their_folder() {
    let folder = tempfile::tempdir().unwrap();
    let [_, second, index] = save_in_shards(folder.path()).map(|name| folder.path().join(name));
    let expected = Vec::from_iter(state_dict().into_iter().map(|it| it.1));
    assert!(load_all(&index).unwrap() == expected && load_all(folder.path()).unwrap() == expected);
    std::fs::remove_file(second).unwrap();
    assert!(load_all(&index).unwrap_err().contains("model-00002-of-00002.safetensors"));
    std::fs::write(&index, r#"{"weight_map": {"a": "../elsewhere.safetensors"}}"#).unwrap();
    assert!(load_all(&index).unwrap_err().contains("with its shards beside it"));
}

#[test]
fn missing_surplus_and_misshapen_tensors_are_named() {
    let path = tempfile::NamedTempFile::new().unwrap().into_temp_path();
    let refusal = |change: fn(&mut StateDict)| {
        let mut tensors = state_dict();
        change(&mut tensors);
        save(&path, tensors);
        load_all(&path).unwrap_err()
    };
    assert!(refusal(|tensors| _ = tensors.pop()).contains("no values for `head.3.bias`"));
    assert!(refusal(|all| all.push(("head.5.bias".into(), all[1].1.clone()))).contains("no place for `head.5.bias`"));
    assert!(
        refusal(|all| all[0].1 = all[1].1.clone())
            .contains("is f32[32] in the weights, but the model needs f32[32x3x1x1]")
    );
}

#[test]
fn a_cut_or_pickled_file_is_refused() {
    let path = tempfile::NamedTempFile::new().unwrap().into_temp_path();
    save(&path, state_dict());
    let bytes = std::fs::read(&path).unwrap();
    std::fs::write(&path, &bytes[..bytes.len() - 1]).unwrap();
    assert!(load_all(&path).unwrap_err().contains("cut short"));
    std::fs::write(&path, b"PK\x03\x04\0\0\x08\x08\0\0").unwrap();
    assert!(load_all(&path).unwrap_err().contains("save_file(model.state_dict()"));
}
