//! A folder for each class, numbered in the order of their names as torchvision numbers them.

use std::path::{Path, PathBuf};

use super::{Dataset, Inputs, Samples};
use crate::{FileError, photos};

pub(super) fn read(root: &Path) -> Result<Dataset, FileError> {
    // "train" may also be one class among others, beside "plane" and "ship".
    let is_split = entries(&root.join("train")).is_ok_and(|entries| entries.iter().any(|path| path.is_dir()));
    let train = if is_split { root.join("train") } else { root.into() };
    let test =
        ["val", "valid", "validation", "test"].map(|name| root.join(name)).into_iter().find(|path| path.is_dir());

    let class_names = Vec::from_iter(class_folders(&train)?.iter().map(|folder| name(folder)));
    if class_names.is_empty() {
        let cause = "it holds neither a folder for each class nor CIFAR-10's files";
        return Err(FileError::new("use", &train, cause));
    }
    let dataset = Dataset {
        train: samples(&train, &class_names)?,
        test: test.filter(|_| is_split).map(|folder| samples(&folder, &class_names)).transpose()?,
        class_names,
    };
    match dataset.empty_class() {
        Some(class) => {
            let cause = "the class has no image; add some, or remove its folder";
            Err(FileError::new("use", &train.join(&dataset.class_names[class]), cause))
        }
        None => Ok(dataset),
    }
}

fn samples(root: &Path, class_names: &[String]) -> Result<Samples, FileError> {
    let (mut files, mut labels) = (Vec::new(), Vec::new());
    for folder in class_folders(root)? {
        let label = class_names.iter().position(|class| *class == name(&folder));
        let label = label.ok_or_else(|| FileError::new("use", &folder, "the training data has no such class"))?;
        for photo in photos::in_folder(&folder)? {
            files.push(folder.join(photo.map_err(|it| FileError::new("use", &folder.join(it.name), it.cause))?));
        }
        labels.resize(files.len(), label as i64);
    }
    Samples::labelled(root, Inputs::Photos(files), labels)
}

fn class_folders(root: &Path) -> Result<Vec<PathBuf>, FileError> {
    Ok(entries(root)?.into_iter().filter(|path| path.is_dir()).collect())
}

fn entries(folder: &Path) -> Result<Vec<PathBuf>, FileError> {
    let listed = folder.read_dir().and_then(|entries| entries.map(|entry| Ok(entry?.path())).collect());
    let mut paths: Vec<PathBuf> = listed.map_err(|error| FileError::new("list", folder, error))?;
    paths.retain(|path| !photos::is_hidden(path.file_name().unwrap_or_default()));
    paths.sort();
    Ok(paths)
}

fn name(path: &Path) -> String {
    path.file_name().unwrap_or_default().to_string_lossy().into()
}
