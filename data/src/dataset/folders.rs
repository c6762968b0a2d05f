//! A folder for each class, numbered in the order of their names as torchvision numbers them.

use std::path::{Path, PathBuf};

use super::{Dataset, SampleInputs, Samples};
use crate::{FileError, photos};

const TRAIN: [&str; 2] = ["train", "training"];
/// The first of these that is there is evaluated on.
const TEST: [&str; 8] = ["val", "valid", "validation", "dev", "eval", "evaluation", "test", "testing"];

pub(super) fn read(root: &Path) -> Result<Dataset, FileError> {
    let root = unwrapped(root)?;
    let (train, test) = split(&root)?.unwrap_or((root, None));
    let class_names = class_names(&train)?;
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

/// An archive often unpacks into one more folder, which is not the only class.
fn unwrapped(folder: &Path) -> Result<PathBuf, FileError> {
    match &class_folders(folder)?[..] {
        [only] if class_folders(only)?.len() > 1 && !has_own_photos(only)? => Ok(only.clone()),
        _ => Ok(folder.into()),
    }
}

/// The folders for training and for testing, unless the folders in `root` are classes.
fn split(root: &Path) -> Result<Option<(PathBuf, Option<PathBuf>)>, FileError> {
    let folders = class_folders(root)?;
    let mut trains = Vec::from_iter(folders.iter().filter(|folder| lower_name(folder).contains(TRAIN[0])));
    trains.sort_by_key(|folder| !TRAIN.contains(&&*lower_name(folder)));
    let refusal = |cause: String| Err(FileError::new("use", root, cause));
    for train in trains {
        let (classes, shown) = (class_names(train)?, name(train));
        let is_plain = TRAIN.contains(&&*lower_name(train));
        match test_beside(train, &folders) {
            Some(test) if classes.is_empty() => {
                return refusal(format!(
                    "`{shown}` and `{}` seem to be parts of the data, not classes; put a folder for each class into each",
                    name(test)
                ));
            }
            Some(test) => return Ok(Some((unwrapped(train)?, Some(unwrapped(test)?)))),
            // "train" may also be one class among others, beside "plane" and "ship", and then it holds photos itself.
            None if is_plain && !classes.is_empty() && (folders.len() == 1 || !has_own_photos(train)?) => {
                return Ok(Some((unwrapped(train)?, None)));
            }
            None => {}
        }
        for other in folders.iter().filter(|&other| other != train && classes.len() > 1) {
            if class_names(other)? == classes {
                return refusal(format!(
                    "`{shown}` and `{}` hold the same folders, so they may be parts of the data or classes; \
                     call the parts `train` and `test`, or put each class's photos right into its folder",
                    name(other)
                ));
            }
        }
    }
    Ok(None)
}

/// The folder whose name differs only in its word for the part, as `seg_test` does from `seg_train`.
fn test_beside<'a>(train: &Path, folders: &'a [PathBuf]) -> Option<&'a PathBuf> {
    let own = lower_name(train);
    let mut names = TEST.iter().flat_map(|test| TRAIN.map(|word| own.replace(word, test))).filter(|name| *name != own);
    names.find_map(|name| folders.iter().find(|folder| lower_name(folder) == name))
}

fn has_own_photos(folder: &Path) -> Result<bool, FileError> {
    Ok(photos::in_folder(folder)?.iter().flatten().any(|name| !name.contains('/')))
}

fn class_names(root: &Path) -> Result<Vec<String>, FileError> {
    Ok(class_folders(root)?.iter().map(|folder| name(folder)).collect())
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
    Samples::labelled(root, SampleInputs::Photos(files), labels)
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

fn lower_name(path: &Path) -> String {
    name(path).to_lowercase()
}
