//! Finds the photos in a folder, and prepares them on worker threads.

use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::path::{Component, Path, PathBuf};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::mpsc::sync_channel;

use rayon::prelude::*;
use tenure_core::Array;
use twox_hash::XxHash64;
use walkdir::WalkDir;

use crate::file::{read_with, refuse_file};
use crate::image::{OTHER_FORMAT, format_of};
use crate::{FileError, Preprocess};

const EXTENSIONS: [&str; 7] = ["bmp", "jfif", "jpe", "jpeg", "jpg", "png", "webp"];
/// Images that cannot be decoded, and that nobody would want left out without a word.
const OTHER_EXTENSIONS: [&str; 14] =
    ["arw", "avif", "cr2", "dng", "gif", "heic", "heif", "jp2", "jxl", "nef", "pgm", "ppm", "tif", "tiff"];

/// A file that seems meant as a photo, but cannot be used.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Unusable {
    pub name: String,
    pub cause: String,
}

/// A photo's name is its path relative to the folder, with `/`.
pub type Found = Result<String, Unusable>;

/// A photo's [`fingerprint`], and what a model is given for it.
pub type Prepared = Result<(u64, Array), FileError>;

/// The photos in `folder` and below it, in order. Links are followed; hidden files and those that are no images are
/// left out.
pub fn in_folder(folder: &Path) -> Result<Vec<Found>, FileError> {
    refuse_file(folder).and_then(|()| folder.read_dir()).map_err(|error| FileError::new("list", folder, error))?;
    let walk = WalkDir::new(folder).min_depth(1).follow_links(true).sort_by_file_name().into_iter();
    let relative = |path: &Path| path.strip_prefix(folder).unwrap_or(path).to_owned();
    let found = walk.filter_entry(|entry| !is_hidden(entry.file_name())).filter_map(|entry| match entry {
        Ok(entry) => examine(folder, &relative(entry.path())),
        // A link back to an enclosing folder has no cause, and nothing new in it.
        Err(error) => match (relative(error.path()?), error.io_error()?) {
            (path, cause) if folder.join(&path).is_dir() => Some(Err(unusable(&path, cause))),
            (path, _) => examine(folder, &path),
        },
    });
    Ok(found.collect())
}

/// The photos of `folder` that the file `list` names, one on each line: relative to the folder, or as `find` gives them.
pub fn in_list(folder: &Path, list: &Path) -> Result<Vec<Found>, FileError> {
    let roots = folder.canonicalize().and_then(|real| Ok([std::path::absolute(folder)?, real]));
    let roots = roots.map_err(|error| FileError::new("list", folder, error))?;
    let text = read_with(list, |bytes| {
        let text = encoding_rs::UTF_8.decode(&bytes).0.into_owned();
        let refusal = || tenure_core::foreign::explain(&bytes, "list of names", "give text with one on each line");
        if text.contains('\0') { Err(refusal()) } else { Ok(text) }
    })?;
    let inside = |spelling: &str| relative_path(spelling, folder, &roots);
    let find = |line: &str| {
        let found = inside(line).or_else(|| inside(&line.trim().replace('\\', "/")));
        found.ok_or_else(|| unusable(Path::new(line), format!("there is no such file in `{}`", folder.display())))
    };
    let lines = text.split(['\r', '\n']).filter(|line| !line.trim().is_empty());
    let listed = BTreeSet::from_iter(lines.map(find));
    // `find` prints each folder before its files.
    let parents = BTreeSet::from_iter(listed.iter().flatten().flat_map(|path| path.ancestors().skip(1)));
    let examined = |entry: &Result<PathBuf, Unusable>| match entry {
        Err(missing) => Some(Err(missing.clone())),
        Ok(path) if parents.contains(path.as_path()) => None,
        Ok(path) if folder.join(path).is_dir() => Some(Err(unusable(path, "it is a folder; list the files in it"))),
        Ok(path) => examine(folder, path).or_else(|| Some(Err(unusable(path, OTHER_FORMAT)))),
    };
    Ok(Vec::from_iter(BTreeSet::from_iter(listed.iter().filter_map(examined))))
}

/// The file's path within `folder`, whether `spelling` starts from there or from the working folder. `roots` are the
/// folder's absolute paths, with its links and without.
fn relative_path(spelling: &str, folder: &Path, roots: &[PathBuf]) -> Option<PathBuf> {
    let absolute = std::path::absolute(spelling).ok()?;
    let real = absolute.parent().and_then(|parent| Some(parent.canonicalize().ok()?.join(absolute.file_name()?)));
    let mut candidates = vec![Path::new(spelling)];
    for path in [&absolute].into_iter().chain(&real) {
        candidates.extend(roots.iter().filter_map(|root| path.strip_prefix(root).ok()));
    }
    candidates.into_iter().filter_map(plain).find(|path| folder.join(path).symlink_metadata().is_ok())
}

/// The XXH64 of a file's bytes, which tells whether a photo is still the same wherever it has been copied.
pub fn fingerprint(path: &Path) -> Result<u64, FileError> {
    read_with(path, |bytes| Ok(XxHash64::oneshot(0, &bytes)))
}

/// The [`fingerprint`] of each file, read on all cores.
pub fn fingerprints(folder: &Path, names: &[impl AsRef<Path> + Sync]) -> Vec<Result<u64, FileError>> {
    names.par_iter().map(|name| fingerprint(&folder.join(name))).collect()
}

/// What notebooks and macOS leave behind too.
pub(crate) fn is_hidden(name: &OsStr) -> bool {
    name.as_encoded_bytes().starts_with(b".") || name == "__MACOSX"
}

/// Without `.`, unless it is absolute or has `..`.
fn plain(path: &Path) -> Option<PathBuf> {
    let parts = path.components().filter(|part| *part != Component::CurDir);
    parts.map(|part| matches!(part, Component::Normal(_)).then_some(part)).collect()
}

/// None for what is ignored. A photo is known by its extension or, failing that, by its first bytes.
fn examine(folder: &Path, relative: &Path) -> Option<Found> {
    let (path, extension) = (folder.join(relative), relative.extension().unwrap_or_default());
    let is_among = |extensions: &[&str]| extensions.iter().any(|known| extension.eq_ignore_ascii_case(known));
    let refused = |cause: &dyn ToString| Some(Err(unusable(relative, cause.to_string())));
    match path.metadata() {
        Err(error) if is_among(&EXTENSIONS) => refused(&error),
        Ok(file) if file.is_file() && (is_among(&EXTENSIONS) || matches!(format_of(&path), Ok(Some(_)))) => {
            relative.to_str().map_or_else(|| refused(&"its name is not UTF-8; rename it"), |_| Some(Ok(name(relative))))
        }
        Ok(file) if file.is_file() && is_among(&OTHER_EXTENSIONS) => refused(&OTHER_FORMAT),
        _ => None,
    }
}

fn name(relative: &Path) -> String {
    relative.to_string_lossy().replace(std::path::MAIN_SEPARATOR, "/")
}

fn unusable(relative: &Path, cause: impl ToString) -> Unusable {
    Unusable { name: name(relative), cause: cause.to_string() }
}

impl Preprocess {
    /// Gives `consume` the named photos in no fixed order, while a thread for each core prepares up to `ahead` more.
    pub fn load_each<'a, T>(
        &self,
        folder: &Path,
        names: &'a [String],
        ahead: usize,
        consume: impl FnOnce(&mut dyn Iterator<Item = (&'a str, Prepared)>) -> T,
    ) -> T {
        let (next, (sender, receiver)) = (AtomicUsize::new(0), sync_channel(ahead));
        // The fingerprint comes first, so a photo that changes meanwhile counts as changed the next time.
        let prepare = |path: PathBuf| Ok((fingerprint(&path)?, self.load(&path)?));
        std::thread::scope(|scope| {
            for sender in std::iter::repeat_n(sender, std::thread::available_parallelism().map_or(1, usize::from)) {
                let mut unclaimed = std::iter::from_fn(|| names.get(next.fetch_add(1, Ordering::Relaxed)));
                scope.spawn(move || unclaimed.all(|name| sender.send((&**name, prepare(folder.join(name)))).is_ok()));
            }
            consume(&mut receiver.into_iter())
        })
    }
}
