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
        std::fs::create_dir_all(folder).map_err(|error| FileError::new("make", folder, error))?;
        // Before the lock, so that nothing is left in a folder that is no store.
        part::in_folder(folder)?;
        let mut writer = Self { folder: folder.into(), recipe, seen, names, other_source };
        let _lock = writer.lock()?;
        prepare_folder(folder)?;
        if writer.catch_up()? == 0 {
            write_atomically(&folder.join("_store.json"), |file| writeln!(file, "{}", part::header(&writer.recipe)))?;
            // A file without rows makes the store readable and fixes its recipe. The first rows take its place.
            part::write(&writer.next_path(), &writer.recipe, &[])?;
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
        let (path, count) = (self.next_path(), rows.len());
        if count > 0 {
            part::write(&path, &self.recipe, &rows)?;
            self.seen.insert(path);
            self.names.extend(rows.into_iter().map(|row| row.0));
        }
        Ok(count)
    }

    /// Held until it is dropped, or the process dies.
    fn lock(&self) -> Result<File, FileError> {
        let path = self.folder.join("_lock");
        let locked = File::options().create(true).append(true).open(&path).and_then(|file| file.lock().map(|()| file));
        locked.map_err(|error| FileError::new("lock", &path, error))
    }

    /// Reads the files that are new, and gives how many there are in all.
    fn catch_up(&mut self) -> Result<usize, FileError> {
        let paths = part::in_folder(&self.folder)?;
        for path in &paths {
            if self.seen.contains(path) {
                continue;
            }
            let (part, names) = Part::open(path)?;
            let unknown = Some(format!("`{}` does not say which model made it", path.display()));
            if let Some(conflict) = part.recipe.as_ref().map_or(unknown, |earlier| earlier.conflict_with(&self.recipe))
            {
                let advice = "use the same model and options, or another folder";
                return Err(FileError::new("add to", &self.folder, format!("{conflict}\n  {advice}")));
            }
            if !names.is_empty() {
                let source = part.recipe.map(|earlier| earlier.folder).filter(|folder| *folder != self.recipe.folder);
                self.other_source = self.other_source.take().or(source);
                self.seen.insert(path.clone());
                self.names.extend(names);
            }
        }
        Ok(paths.len())
    }

    /// The first numbered name, from the count of files on, that holds no rows.
    fn next_path(&self) -> PathBuf {
        let mut paths = (self.seen.len()..).map(|number| self.folder.join(format!("part-{number:06}.parquet")));
        paths.find(|path| !self.seen.contains(path)).expect("the numbers do not end")
    }
}
