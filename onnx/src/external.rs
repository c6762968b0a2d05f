//! Weights in files beside the model. No other file is ever read, whatever the model names.

use std::fs::File;
use std::io;
use std::path::{Component, Path, PathBuf};

use memmap2::{Mmap, MmapOptions};
use tenure_core::foreign::{stand_in, start_of};

use super::proto;

/// The folder in which the model was named and, where that name is a link, the one in which it lies. The Hugging
/// Face cache links a model and its data from the first into the second.
#[derive(Default)]
pub(super) struct Folders(Vec<PathBuf>);

impl Folders {
    pub fn of(model: &Path) -> io::Result<Self> {
        let folder = |file: PathBuf| file.with_file_name("").canonicalize();
        Ok(Self(vec![folder(std::path::absolute(model)?)?, folder(model.canonicalize()?)?]))
    }

    /// The tensor's `length` bytes.
    pub fn map(&self, tensor: &proto::Tensor, length: u64) -> Result<Mmap, String> {
        let entry = |key| tensor.external.iter().find(|entry| entry.key == key).map(|entry| entry.value.as_str());
        let number = |key| entry(key).map(str::parse::<u64>).transpose().map_err(|_| format!("its {key} is no number"));
        if let Some(stated) = number("length")?.filter(|&stated| stated != length) {
            return Err(format!("its shape needs {length} bytes, but its external data has {stated}"));
        }
        let path = self.find(entry("location").ok_or("its external data has no location")?)?;
        mapped(&path, number("offset")?.unwrap_or(0), length)
            .map_err(|cause| format!("cannot read its data file `{}`: {cause}", path.display()))
    }

    fn find(&self, location: &str) -> Result<PathBuf, String> {
        let outside = || format!("its data is in `{location}`, which leads out of the model's folder; copy it in");
        if !Path::new(location).components().all(|part| matches!(part, Component::Normal(_) | Component::CurDir)) {
            return Err(outside());
        }
        let found = self.0.iter().map(|folder| folder.join(location)).find(|path| path.is_file());
        let path = found.ok_or_else(|| format!("its data file `{location}` is missing; keep it beside the model"))?;
        let is_inside = path.canonicalize().is_ok_and(|real| self.0.iter().any(|folder| real.starts_with(folder)));
        is_inside.then_some(path).ok_or_else(outside)
    }
}

fn mapped(path: &Path, offset: u64, length: u64) -> io::Result<Mmap> {
    let file = File::open(path)?;
    let start = start_of(&file)?;
    let is_short = file.metadata()?.len() < offset.saturating_add(length);
    if let Some(cause) = stand_in(&start).or(is_short.then_some("it is cut short; copy or download it again")) {
        return Err(io::Error::other(cause));
    }
    // SAFETY: the mapping is only read, lies within the file, and ends as soon as its elements are decoded.
    #[allow(unsafe_code)]
    unsafe {
        MmapOptions::new().offset(offset).len(length as usize).map(&file)
    }
}
