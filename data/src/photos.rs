//! Finds the photos in a folder, and prepares them on worker threads.

use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::path::{Component, Path, PathBuf};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::mpsc::sync_channel;

use tenure_compiler::Array;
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
        let refusal = || tenure_compiler::foreign::explain(&bytes, "list of names", "give text with one on each line");
        if text.contains('\0') { Err(refusal()) } else { Ok(text) }
    })?;
    let inside = |spelling: &str| {
        let absolute = std::path::absolute(spelling).ok()?;
        let real = absolute.parent().and_then(|parent| Some(parent.canonicalize().ok()?.join(absolute.file_name()?)));
        let stripped = [&absolute]
            .into_iter()
            .chain(&real)
            .flat_map(|path| roots.iter().filter_map(|root| path.strip_prefix(root).ok()));
        let mut paths = [Path::new(spelling)].into_iter().chain(stripped).filter_map(plain);
        paths.find(|path| folder.join(path).symlink_metadata().is_ok())
    };
    let examined = |line: &str| match inside(line).or_else(|| inside(&line.trim().replace('\\', "/"))) {
        Some(path) => examine(folder, &path),
        None => Some(Err(unusable(Path::new(line), format!("there is no such file in `{}`", folder.display())))),
    };
    let lines = text.split(['\r', '\n']).filter(|line| !line.trim().is_empty());
    Ok(Vec::from_iter(BTreeSet::from_iter(lines.filter_map(examined))))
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
        _ if relative.iter().any(is_hidden) => None,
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
        consume: impl FnOnce(&mut dyn Iterator<Item = (&'a str, Result<Array, FileError>)>) -> T,
    ) -> T {
        let (next, (sender, receiver)) = (AtomicUsize::new(0), sync_channel(ahead));
        std::thread::scope(|scope| {
            for sender in std::iter::repeat_n(sender, std::thread::available_parallelism().map_or(1, usize::from)) {
                let mut unclaimed = std::iter::from_fn(|| names.get(next.fetch_add(1, Ordering::Relaxed)));
                scope.spawn(move || unclaimed.all(|name| sender.send((&**name, self.load(folder.join(name)))).is_ok()));
            }
            consume(&mut receiver.into_iter())
        })
    }
}
