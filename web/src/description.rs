//! What a page is told of a model.

use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use tenure_core::{ArtifactStream, Dim, InputSpec, Manifest, Source, labels_for, notes};

pub fn of(file: &ArtifactStream<impl Source>) -> Value {
    let (manifest, plan) = (file.manifest(), &file.manifest().plans[0]);
    let inputs = manifest.inputs(&note::<Vec<_>>(file, notes::INPUTS).unwrap_or_default());
    let may_classify = note(file, notes::CLASSIFIER) != Some(false);
    let preprocess = note::<Value>(file, notes::PREPROCESS);
    let classes = classes(manifest).filter(|_| may_classify && preprocess.is_some());
    let mut outputs = Vec::new();
    for port in manifest.plans.iter().flat_map(|plan| &plan.outputs) {
        outputs.extend((!outputs.contains(&&port.name)).then_some(&port.name));
    }
    json!({
        "totalBytes": plan.total_bytes().0,
        "hostBytes": plan.host_bytes().0,
        "inputs": Vec::from_iter(inputs.iter().map(input)),
        "outputs": outputs,
        "state": Vec::from_iter(manifest.slots.iter().map(|slot| &slot.name)),
        "labels": classes.map(|classes| labels_for(classes, note(file, notes::LABELS))),
        "preprocess": preprocess,
    })
}

/// None where it is missing, null or no `T`.
fn note<T: DeserializeOwned>(file: &ArtifactStream<impl Source>, key: &str) -> Option<T> {
    serde_json::from_str(file.note(key)?).ok()?
}

fn input(spec: &InputSpec) -> Value {
    let size = |dim: &Dim| match dim {
        Dim::Fixed(size) => json!(size),
        Dim::Named { name, .. } => json!(name),
    };
    json!({ "name": spec.name, "dtype": spec.dtype.to_string(), "shape": Vec::from_iter(spec.dims.iter().map(size)) })
}

/// None unless the only output is rows of scores.
fn classes(manifest: &Manifest) -> Option<usize> {
    let plan = &manifest.plans[0];
    let [only] = &plan.outputs[..] else { return None };
    let scores = &plan[only.tensor].ty;
    let [_, classes] = scores.shape[..] else { return None };
    (scores.dtype.is_float() && classes > 1).then_some(classes)
}
