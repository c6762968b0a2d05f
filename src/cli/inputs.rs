//! The `[NAME=]FILE` arguments.

use std::path::{Path, PathBuf};

use crate::data::npy;
use crate::foreign::{self, PHOTO};
use crate::{Array, InputError};
use anyhow::{Result, bail, ensure};

use crate::cli::report::Usage;

pub struct Inputs {
    pub arrays: Vec<(String, Array)>,
    /// The input that photos go to, and their files.
    pub photos: Option<(String, Vec<PathBuf>)>,
}

impl Inputs {
    /// A file without a name goes to the next input that has none yet, and all photos go to one input.
    pub fn read(arguments: &[PathBuf], known: &[String]) -> Result<Self> {
        let files: Vec<_> = arguments.iter().map(|argument| split(argument)).collect();
        let names = || known.iter().map(String::as_str);
        let mut free = names().filter(|&name| files.iter().all(|file| file.0 != Some(name)));
        let mut inputs = Self { arrays: Vec::new(), photos: None };
        for &(name, path) in &files {
            if let Some(name) = name.filter(|&name| names().all(|known| known != name)) {
                bail!(InputError::Unknown { kind: "input", name: name.into(), known: known.to_vec() });
            }
            let is_array = path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("npy"));
            ensure!(
                !path.is_dir(),
                "`{0}` is a folder; give its files as {0}/*, or use `tenure embed`",
                path.display()
            );
            if let Some(format) = format_of(path).filter(|&format| !is_array && format != PHOTO) {
                bail!("`{}` is {format}; give photos, or each array in a file that ends in .npy", path.display());
            }
            if let Some((_, photos)) =
                inputs.photos.as_mut().filter(|it| !is_array && name.is_none_or(|name| name == it.0))
            {
                photos.push(path.into());
                continue;
            }
            let surplus = || Usage(format!("no input is left for `{}`; stack arrays into one batch", path.display()));
            let name = name.or_else(|| free.next()).ok_or_else(surplus)?.to_owned();
            match (inputs.has(&name), is_array, &inputs.photos) {
                (true, ..) => bail!(InputError::Repeated(name)),
                (_, true, _) => inputs.arrays.push((name, npy::read(path)?)),
                (_, _, None) => inputs.photos = Some((name, vec![path.into()])),
                _ => bail!(Usage("photos can go to one input only; give the others as .npy files".into())),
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
}

/// Whoever reads the file reports why it cannot be read.
pub fn format_of(path: &Path) -> Option<&'static str> {
    foreign::format(&std::fs::File::open(path).and_then(foreign::start_of).ok()?)
}

/// A file's own name may hold an equals sign.
fn split(argument: &Path) -> (Option<&str>, &Path) {
    let named = argument.to_str().and_then(|text| text.split_once('=')).filter(|_| !argument.exists());
    named.map_or((None, argument), |(name, path)| (Some(name), Path::new(path)))
}
