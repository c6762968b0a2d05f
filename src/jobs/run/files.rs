//! The files that a run writes.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use crate::data::{npy, write_atomically};
use crate::failure::Result;
use crate::jobs::present_weights::MODEL;
use crate::jobs::results::{ResultKind, check_replaceable, has_note};
use crate::training::GRADIENT_PREFIX;
use crate::{Array, Checkpoint, Plan};

pub const GRADIENTS: &str = "gradients.safetensors";
/// The note by which a run knows its own safetensors files.
pub const RUN_NOTE: &str = "tenure_run";

const DESCRIPTION: &str = "result of `tenure run`";
const OUTPUT: ResultKind = ResultKind { description: DESCRIPTION, is_one: |_, start| npy::is_own(start) };
/// Gradients, or the weights after one step.
const TENSORS: ResultKind = ResultKind { description: DESCRIPTION, is_one: |path, _| has_note(path, RUN_NOTE) };

/// Before the run, so that none of its files is written unless all can be.
pub fn check_all(folder: &Path, plan: &Plan, is_step: bool, sources: &[PathBuf]) -> Result<()> {
    let mut files = BTreeMap::from_iter(is_step.then(|| (MODEL.to_owned(), TENSORS)));
    for output in &plan.outputs {
        if output.name.starts_with(GRADIENT_PREFIX) {
            files.insert(GRADIENTS.into(), TENSORS);
        } else {
            files.insert(file_name(&output.name), OUTPUT);
        }
    }
    files.into_iter().try_for_each(|(name, kind)| check_replaceable(&folder.join(name), kind, sources))
}

/// Gives the paths.
pub fn write(folder: &Path, outputs: &[(String, Array)], gradients: &[(String, Array)]) -> Result<Vec<PathBuf>> {
    let mut written = Vec::new();
    for (name, array) in outputs {
        let path = folder.join(file_name(name));
        npy::write(&path, array)?;
        written.push(path);
    }
    if !gradients.is_empty() {
        let (path, notes) = (folder.join(GRADIENTS), [(RUN_NOTE, "gradients".into())]);
        let types = Vec::from_iter(gradients.iter().map(|(name, array)| (name.clone(), array.ty().clone())));
        let value = |name: &str| Ok(gradients.iter().find(|it| it.0 == name).expect("the name is listed").1.clone());
        write_atomically(&path, |file| Checkpoint::write(file, &notes, &types, value))?;
        written.push(path);
    }
    Ok(written)
}

/// Percent-encodes what could leave the folder, hide the file or upset a file system, so that names stay distinct.
fn file_name(output: &str) -> String {
    let spelled = output.char_indices().map(|(position, character)| match character {
        '.' if position > 0 => ".".into(),
        _ if character.is_alphanumeric() || "_-".contains(character) => character.to_string(),
        _ => String::from_iter(character.to_string().bytes().map(|byte| format!("%{byte:02X}"))),
    });
    String::from_iter(spelled) + ".npy"
}

#[cfg(test)]
mod tests {
    #[test]
    fn an_output_name_stays_inside_the_folder() {
        let names = ["layer1.0", "/layer1/Relu_output_0", "../up", r"C:\a%"].map(super::file_name);
        assert_eq!(names, ["layer1.0.npy", "%2Flayer1%2FRelu_output_0.npy", "%2E.%2Fup.npy", "C%3A%5Ca%25.npy"]);
    }
}
