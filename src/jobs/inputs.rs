//! Reads the files that a job is given, as `FILE` or `NAME=FILE`, into a model's inputs.

use std::path::{Path, PathBuf};

use tenure_core::foreign::PHOTO;

use crate::data::npy;
use crate::failure::{Failure, Result};
use crate::model::format_of;
use crate::{Array, InputError};

#[derive(Default)]
pub struct Inputs {
    pub arrays: Vec<(String, Array)>,
    /// The input that photos go to, and their files.
    pub photos: Option<(String, Vec<PathBuf>)>,
}

impl Inputs {
    /// A file without a name goes to the next input that has none yet, and all photos go to one input.
    pub fn read(arguments: &[PathBuf], known: &[String]) -> Result<Self> {
        let files = Vec::from_iter(arguments.iter().map(|argument| split(argument)));
        let mut free = known.iter().map(String::as_str).filter(|&name| files.iter().all(|file| file.0 != Some(name)));
        let mut inputs = Self::default();
        for &(name, path) in &files {
            if let Some(name) = name.filter(|&name| known.iter().all(|known| known != name)) {
                return Err(InputError::Unknown { kind: "input", name: name.into(), known: known.to_vec() }.into());
            }
            refuse_other_files(path)?;
            match &mut inputs.photos {
                Some((input, photos)) if !is_array(path) && name.is_none_or(|name| name == input) => {
                    photos.push(path.into())
                }
                _ => {
                    let surplus = || format!("no input is left for `{}`; stack arrays into one batch", path.display());
                    inputs.add(name.or_else(|| free.next()).ok_or_else(|| Failure::settings(surplus()))?, path)?;
                }
            }
        }
        Ok(inputs)
    }

    pub fn paths(arguments: &[PathBuf]) -> Vec<PathBuf> {
        arguments.iter().map(|argument| split(argument).1.into()).collect()
    }

    pub fn has(&self, name: &str) -> bool {
        self.arrays.iter().any(|given| given.0 == name) || self.photos.as_ref().is_some_and(|given| given.0 == name)
    }

    fn add(&mut self, name: &str, path: &Path) -> Result<()> {
        if self.has(name) {
            return Err(InputError::Repeated(name.into()).into());
        }
        if is_array(path) {
            self.arrays.push((name.into(), npy::read(path)?));
        } else if self.photos.replace((name.into(), vec![path.into()])).is_some() {
            return Err(Failure::settings("photos can go to one input only; give the others as .npy files"));
        }
        Ok(())
    }
}

fn is_array(path: &Path) -> bool {
    path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("npy"))
}

fn refuse_other_files(path: &Path) -> Result<()> {
    let shown = path.display();
    if path.is_dir() {
        return Err(Failure::unsuitable(format!(
            "`{shown}` is a folder; give its files as {shown}/*, or use `tenure embed`"
        )));
    }
    match format_of(path).filter(|&format| !is_array(path) && format != PHOTO) {
        Some(format) => Err(Failure::unsuitable(format!(
            "`{shown}` is {format}; give photos, or each array in a file that ends in .npy"
        ))),
        None => Ok(()),
    }
}

/// A file's own name may hold an equals sign.
fn split(argument: &Path) -> (Option<&str>, &Path) {
    let named = argument.to_str().and_then(|text| text.split_once('=')).filter(|_| !argument.exists());
    named.map_or((None, argument), |(name, path)| (Some(name), Path::new(path)))
}
