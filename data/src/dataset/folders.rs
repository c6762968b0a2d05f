//! A folder for each class, numbered in the order of their names as torchvision numbers them.

use std::path::{Path, PathBuf};

use super::{Dataset, Inputs, Samples};
use crate::{FileError, photos};

const TRAIN: [&str; 2] = ["train", "training"];
/// The first of these that is there is evaluated on.
const TEST: [&str; 8] = ["val", "valid", "validation", "dev", "eval", "evaluation", "test", "testing"];

pub(super) fn read(root: &Path) -> Result<Dataset, FileError> {
    let (train, test) = split(root)?.unwrap_or((root.into(), None));
    let class_names = Vec::from_iter(class_folders(&train)?.iter().map(|folder| name(folder)));
    if class_names.is_empty() {
        let cause = "it holds neither a folder for each class nor CIFAR-10's files";
        return Err(FileError::new("use", &train, cause));
    }
    let dataset = Dataset {
        train: samples(&train, &class_names)?,
        test: test.map(|folder| samples(&folder, &class_names)).transpose()?,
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

/// The folders for training and for testing, unless the folders in `root` are classes.
fn split(root: &Path) -> Result<Option<(PathBuf, Option<PathBuf>)>, FileError> {
    let folders = class_folders(root)?;
    let (trains, tests) = (called(&folders, &TRAIN), called(&folders, &TEST));
    let has_classes = |folder: &Path| class_folders(folder).is_ok_and(|classes| !classes.is_empty());
    match (&trains[..], tests.first()) {
        (&[train], Some(&test)) if train != test && has_classes(train) => Ok(Some((train.clone(), Some(test.clone())))),
        // "train" may also be one class among others, beside "plane" and "ship", and then it holds photos itself.
        (&[train], None) if is_called(train, &TRAIN) && has_classes(train) && !is_class(train, folders.len())? => {
            Ok(Some((train.clone(), None)))
        }
        ([train, other, ..], _) if has_classes(train) && has_classes(other) && !tests.is_empty() => {
            let cause =
                format!("both `{}` and `{}` may be the training data; call one `train`", name(train), name(other));
            Err(FileError::new("use", root, cause))
        }
        _ if folders.len() > 1 && folders.iter().all(|it| has_word(it, &TRAIN) || has_word(it, &TEST)) => {
            let names = Vec::from_iter(folders.iter().map(|folder| name(folder))).join(", ");
            let cause =
                format!("{names} seem to be parts of the data, not classes; put a folder for each class into `train`");
            Err(FileError::new("use", root, cause))
        }
        _ => Ok(None),
    }
}

/// Those with one of the names in any case or, if there is none, those with one as a word, such as `seg_train`.
fn called<'a>(folders: &'a [PathBuf], names: &[&str]) -> Vec<&'a PathBuf> {
    let by = |test: fn(&Path, &[&str]) -> bool| {
        Vec::from_iter(names.iter().flat_map(|name| folders.iter().filter(move |folder| test(folder, &[name]))))
    };
    Some(by(is_called)).filter(|found| !found.is_empty()).unwrap_or_else(|| by(has_word))
}

fn is_called(folder: &Path, names: &[&str]) -> bool {
    names.contains(&name(folder).to_lowercase().as_str())
}

fn has_word(folder: &Path, words: &[&str]) -> bool {
    name(folder).to_lowercase().split(|c: char| !c.is_alphabetic()).any(|word| words.contains(&word))
}

fn is_class(folder: &Path, siblings: usize) -> Result<bool, FileError> {
    Ok(siblings > 1 && photos::in_folder(folder)?.iter().flatten().any(|name| !name.contains('/')))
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
