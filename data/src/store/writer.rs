//! Adds rows to a store that other jobs may be adding to.
//!
//! Files are only ever added, whole and under a lock. Before each, the writer reads the names in those that it has not
//! seen and drops the rows that they have, so no name is stored twice.

use std::collections::HashSet;
use std::fs::File;
use std::path::{Path, PathBuf};

use tenure_compiler::Array;

use super::Recipe;
use super::part::{self, Part};
use crate::file::make_folder;
use crate::{FileError, prepare_folder, write_atomically};

pub struct StoreWriter {
    folder: PathBuf,
    recipe: Recipe,
    /// The files with rows that were read, and their names.
    seen: HashSet<PathBuf>,
    names: HashSet<String>,
    other_source: Option<String>,
}

impl StoreWriter {
    /// Makes the store, or checks that it has this recipe.
    pub fn open(folder: impl AsRef<Path>, recipe: Recipe) -> Result<Self, FileError> {
        let (folder, (seen, names, other_source)) = (folder.as_ref(), Default::default());
        make_folder(folder).map_err(|error| FileError::new("make", folder, error))?;
        // Before the lock, so that nothing is left in a folder that is no store.
        part::in_folder(folder)?;
        let mut writer = Self { folder: folder.into(), recipe, seen, names, other_source };
        let _lock = writer.lock()?;
        prepare_folder(folder)?;
        writer.catch_up()?;
        if writer.seen.is_empty() {
            // A file without rows makes the store readable. The first rows take its place.
            writer.write(&[])?;
        }
        Ok(writer)
    }

    pub fn contains(&self, name: &str) -> bool {
        self.names.contains(name)
    }

    /// Another folder of photos that rows have come from, where a name may mean another photo.
    pub fn other_source(&self) -> Option<&str> {
        self.other_source.as_deref()
    }

    /// Writes one file, with the rows whose names the store lacks. Gives how many those are.
    pub fn add(&mut self, mut rows: Vec<(String, Array)>) -> Result<usize, FileError> {
        let width = self.recipe.shape.iter().product::<usize>();
        if let Some((name, array)) = rows.iter().find(|row| row.1.as_floats().map(<[_]>::len) != Some(width)) {
            return Err(FileError::new(
                "add to",
                &self.folder,
                format!("`{name}` is {}, not {width} floats", array.ty()),
            ));
        }
        let _lock = self.lock()?;
        self.catch_up()?;
        rows.retain(|row| !self.contains(&row.0));
        rows.sort_by(|a, b| a.0.cmp(&b.0));
        rows.dedup_by(|a, b| a.0 == b.0);
        if !rows.is_empty() {
            let path = self.write(&rows)?;
            self.seen.insert(path);
        }
        let count = rows.len();
        self.names.extend(rows.into_iter().map(|row| row.0));
        Ok(count)
    }

    /// Into the first numbered file, from the count of files on, that holds no rows.
    fn write(&self, rows: &[(String, Array)]) -> Result<PathBuf, FileError> {
        if self.seen.is_empty() {
            write_atomically(&self.folder.join("_store.json"), |file| {
                writeln!(file, "{}", part::header(&self.recipe))
            })?;
        }
        let mut paths = (self.seen.len()..).map(|number| self.folder.join(format!("part-{number:06}.parquet")));
        let path = paths.find(|path| !self.seen.contains(path)).expect("the numbers do not end");
        part::write(&path, &self.recipe, rows).map(|()| path)
    }

    /// Held until it is dropped, or the process dies.
    fn lock(&self) -> Result<File, FileError> {
        let path = self.folder.join("_lock");
        let locked = File::options().create(true).append(true).open(&path).and_then(|file| file.lock().map(|()| file));
        locked.map_err(|error| FileError::new("lock", &path, error))
    }

    /// Reads the files that are new. Only one with rows binds the store to its recipe.
    fn catch_up(&mut self) -> Result<(), FileError> {
        for path in part::in_folder(&self.folder)? {
            let opened = (!self.seen.contains(&path)).then(|| Part::open(&path)).transpose()?;
            let Some((part, names)) = opened.filter(|(_, names)| !names.is_empty()) else { continue };
            let unknown = Some(format!("`{}` does not say which model made it", path.display()));
            if let Some(conflict) = part.recipe.as_ref().map_or(unknown, |earlier| earlier.conflict_with(&self.recipe))
            {
                let advice = "use the same model and options, or another folder";
                return Err(FileError::new("add to", &self.folder, format!("{conflict}\n  {advice}")));
            }
            let source = part.recipe.map(|earlier| earlier.folder).filter(|folder| *folder != self.recipe.folder);
            self.other_source = self.other_source.take().or(source);
            self.seen.insert(path);
            self.names.extend(names);
        }
        Ok(())
    }
}
