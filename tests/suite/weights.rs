//! Checkpoints as people save them.

use std::path::Path;

use safetensors::Dtype;
use safetensors::tensor::TensorView;
use tenure::{Array, Builtin, DType, Weights};

use crate::common::WEIGHTS;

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
