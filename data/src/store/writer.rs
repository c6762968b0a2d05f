//! Adds rows to a store that other jobs may be adding to.
//!
//! Files are written whole and under a lock. Before each, the writer reads the names in those that it has not seen. A
//! name that the store has keeps its row, whose file is written again if the photo has changed, so none is stored twice.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::fs::File;
use std::path::{Path, PathBuf};

use tenure_core::Array;

use super::Recipe;
use super::part::{self, PartFile, Row};
use crate::file::make_folder;
use crate::{FileError, prepare_folder, write_atomically};

/// Within this distance, a vector of version 1 counts as that of the same photo, and is kept.
const ROUNDING: f64 = 1e-4;

pub struct StoreWriter {
    folder: PathBuf,
    recipe: Recipe,
    /// The files with rows that were read, each with the folder that its photos came from.
    parts: Vec<(PathBuf, String)>,
    places: HashMap<String, Place>,
    /// The folders of photos whose rows this job may renew: its own, and those that it was moved from.
    own_folders: HashSet<String>,
}

#[derive(Clone, Copy)]
struct Place {
    part: usize,
    row: usize,
    fingerprint: Option<u64>,
}

/// The photo that a stored vector is of.
#[derive(Clone, Copy)]
pub struct Origin<'a> {
    pub folder: &'a str,
    /// Version 1 has none.
    pub fingerprint: Option<u64>,
}

/// How many rows were new or renewed, and how many the store had.
#[derive(Default)]
pub struct Added {
    pub written: usize,
    pub known: usize,
}

impl StoreWriter {
    /// Makes the store, or checks that it has this recipe.
    pub fn open(folder: impl AsRef<Path>, recipe: Recipe) -> Result<Self, FileError> {
        let (folder, own_folders) = (folder.as_ref(), HashSet::from([recipe.folder.clone()]));
        make_folder(folder).map_err(|error| FileError::new("make", folder, error))?;
        // Before the lock, so that nothing is left in a folder that is no store.
        part::check_is_store(folder)?;
        let mut writer = Self { folder: folder.into(), recipe, parts: Vec::new(), places: HashMap::new(), own_folders };
        let _lock = writer.lock()?;
        prepare_folder(folder)?;
        writer.catch_up()?;
        if writer.parts.is_empty() {
            // A file without rows makes the store readable. The first rows take its place.
            writer.write(&[])?;
        }
        Ok(writer)
    }

    pub fn origin(&self, name: &str) -> Option<Origin<'_>> {
        self.places.get(name).map(|place| Origin { folder: &self.parts[place.part].1, fingerprint: place.fingerprint })
    }

    /// In order, the names whose photos came from this folder.
    pub fn names_from(&self, folder: &str) -> Vec<&str> {
        let own = self.places.iter().filter(|(_, place)| self.parts[place.part].1 == folder);
        let mut names = Vec::from_iter(own.map(|(name, _)| name.as_str()));
        names.sort_unstable();
        names
    }

    /// The relative distance of a vector from the one stored under this name; infinite if there is none.
    pub fn distance(&self, name: &str, vector: &Array) -> Result<f64, FileError> {
        let Some(place) = self.places.get(name) else { return Ok(f64::INFINITY) };
        Ok(distance(vector, &PartFile::open(&self.parts[place.part].0)?.0.vector(place.row)?))
    }

    /// Says that the job's photos are those that were in `folder`.
    pub fn moved_from(&mut self, folder: &str) {
        self.own_folders.insert(folder.into());
    }

    /// The folders that rows came from, and that are no longer there.
    pub fn lost_folders(&self) -> BTreeSet<String> {
        self.parts.iter().map(|part| part.1.clone()).filter(|folder| !Path::new(folder).exists()).collect()
    }

    /// Writes into the store that the photos of `folder` are now in the job's.
    pub fn note_move(&mut self, folder: &str) -> Result<(), FileError> {
        let _lock = self.lock()?;
        for (path, source) in self.parts.iter_mut().filter(|part| part.1 == folder) {
            part::write(path, &self.recipe, &PartFile::read(path)?.0)?;
            source.clone_from(&self.recipe.folder);
        }
        Ok(())
    }

    /// The error for a name that means another photo in the store.
    pub fn clash(&self, name: &str) -> FileError {
        let folder = self.origin(name).map_or("", |origin| origin.folder);
        let cause = format!(
            "its `{name}` is of the photo in `{folder}`, and the one in `{}` is another\n  \
             give this folder a store of its own, or embed a folder that holds both",
            self.recipe.folder
        );
        FileError::new("add to", &self.folder, cause)
    }

    /// Writes one file with the rows whose names the store lacks, and renews the others.
    pub fn add(&mut self, rows: Vec<Row>) -> Result<Added, FileError> {
        let width = self.recipe.shape.iter().product::<usize>();
        if let Some(row) = rows.iter().find(|row| row.vector.as_floats().map(<[_]>::len) != Some(width)) {
            let cause = format!("`{}` is {}, not {width} floats", row.name, row.vector.ty());
            return Err(FileError::new("add to", &self.folder, cause));
        }
        let _lock = self.lock()?;
        self.catch_up()?;
        let (count, mut by_part) = (rows.len(), BTreeMap::<_, BTreeMap<_, _>>::new());
        for row in rows {
            let place = self.places.get(&row.name);
            if place.is_none_or(|place| place.fingerprint != row.fingerprint) {
                by_part.entry(place.map(|place| place.part)).or_default().insert(row.name.clone(), row);
            }
        }
        let mut written = 0;
        for (part, rows) in by_part {
            let rows = Vec::from_iter(rows.into_values());
            written += match part {
                None => self.write(&rows).map(|()| rows.len())?,
                Some(part) => self.renew(part, rows)?,
            };
        }
        Ok(Added { written, known: count - written })
    }

    /// Into the first numbered file, from the count of files on, that holds no rows.
    fn write(&self, rows: &[Row]) -> Result<(), FileError> {
        if self.parts.is_empty() {
            write_atomically(&self.folder.join(part::SUMMARY), |file| {
                writeln!(file, "{}", part::header(&self.recipe))
            })?;
        }
        let mut paths = (self.parts.len()..).map(|number| self.folder.join(format!("part-{number:06}.parquet")));
        let path = paths.find(|path| self.parts.iter().all(|part| part.0 != *path)).expect("the numbers do not end");
        part::write(&path, &self.recipe, rows)
    }

    /// Gives how many vectors have changed.
    fn renew(&mut self, part: usize, rows: Vec<Row>) -> Result<usize, FileError> {
        let (path, folder) = &self.parts[part];
        let ((mut stored, recipe), mut changed) = (PartFile::read(path)?, 0);
        for row in rows {
            let earlier = stored.get_mut(self.places[&row.name].row).filter(|earlier| earlier.name == row.name);
            let earlier = earlier.ok_or_else(|| FileError::new("add to", path, "another program has changed it"))?;
            let is_near = || distance(&row.vector, &earlier.vector) <= ROUNDING;
            if earlier.fingerprint.map_or_else(is_near, |stored| Some(stored) == row.fingerprint) {
                earlier.fingerprint = row.fingerprint;
            } else if self.own_folders.contains(folder) {
                (*earlier, changed) = (row, changed + 1);
            } else {
                return Err(self.clash(&row.name));
            }
        }
        part::write(path, recipe.as_ref().unwrap_or(&self.recipe), &stored)?;
        self.note(part, stored.into_iter().map(|row| (row.name, row.fingerprint)));
        Ok(changed)
    }

    fn note(&mut self, part: usize, rows: impl Iterator<Item = (String, Option<u64>)>) {
        self.places.extend(rows.enumerate().map(|(row, (name, fingerprint))| (name, Place { part, row, fingerprint })));
    }

    /// Held until it is dropped, or the process dies.
    fn lock(&self) -> Result<File, FileError> {
        let path = self.folder.join("_lock");
        let locked = File::options().create(true).append(true).open(&path).and_then(|file| file.lock().map(|()| file));
        locked.map_err(|error| FileError::new("lock", &path, error))
    }

    /// Reads the files that are new. Only one with rows binds the store to its recipe.
    fn catch_up(&mut self) -> Result<(), FileError> {
        let seen = HashSet::<PathBuf>::from_iter(self.parts.iter().map(|part| part.0.clone()));
        for path in part::in_folder(&self.folder)?.into_iter().filter(|path| !seen.contains(path)) {
            let (part, names) = PartFile::open(&path)?;
            if names.is_empty() {
                continue;
            }
            let unknown = Some(format!("`{}` does not say which model made it", path.display()));
            if let Some(conflict) = part.recipe.as_ref().map_or(unknown, |earlier| earlier.conflict_with(&self.recipe))
            {
                let advice = "use the same model and options, or another folder";
                return Err(FileError::new("add to", &self.folder, format!("{conflict}\n  {advice}")));
            }
            self.note(self.parts.len(), names.into_iter().zip(part.fingerprints()));
            self.parts.push((path, part.recipe.map(|earlier| earlier.folder).unwrap_or_default()));
        }
        Ok(())
    }
}

fn distance(vector: &Array, stored: &Array) -> f64 {
    let pairs = || vector.scalars().zip(stored.scalars()).map(|(new, old)| (new.to_f64(), old.to_f64()));
    let error: f64 = pairs().map(|(new, old)| (new - old).powi(2)).sum();
    let size: f64 = pairs().map(|(_, old)| old.powi(2)).sum();
    (error / size.max(f64::MIN_POSITIVE)).sqrt()
}
