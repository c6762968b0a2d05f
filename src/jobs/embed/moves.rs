//! Tells a folder that was moved or copied from a second folder whose photos have the same names.

use std::collections::BTreeMap;
use std::path::Path;

use super::encoder::Loaded;
use crate::data::Preprocess;
use crate::data::photos::fingerprint;
use crate::data::store::StoreWriter;
use crate::failure::Result;

/// How many of a folder's photos are compared.
const SAMPLE: usize = 32;
/// Two vectors of one photo are this near, whatever the device and the precision.
const SAME_PHOTO: f64 = 5e-3;

pub struct Source<'a> {
    /// Without links, as the store notes it.
    pub folder: &'a Path,
    pub preprocess: &'a Preprocess,
}

impl Source<'_> {
    /// Lets the job renew these names, unless that would replace the vectors of another folder's photos.
    pub fn claim(&self, names: &[String], store: &mut StoreWriter, encoder: &mut Loaded) -> Result<()> {
        let mut by_folder = BTreeMap::<String, Vec<&str>>::new();
        for name in names {
            if let Some(origin) = store.origin(name).filter(|origin| Path::new(origin.folder) != self.folder) {
                by_folder.entry(origin.folder.into()).or_default().push(name);
            }
        }
        for (earlier, names) in by_folder {
            if let Some(name) = names.into_iter().find(|name| self.has_rival(name, store)) {
                return Err(store.clash(name).into());
            }
            self.check_mostly_same(&earlier, store, encoder)?;
            store.moved_from(&earlier);
        }
        Ok(())
    }

    /// After a job, when its rows have fingerprints. Another folder may later take the place of the one that was moved.
    pub fn note_moves(&self, store: &mut StoreWriter) -> Result<()> {
        for earlier in store.lost_folders() {
            let names = store.names_from(&earlier);
            let is_here = |name: &&&str| self.is_same_file(name, store) == Some(true);
            if 2 * sample(&names).filter(is_here).count() >= sample(&names).count() {
                store.note_move(&earlier)?;
            }
        }
        Ok(())
    }

    /// Whether the stored photo is still where it was, and is not this folder's.
    fn has_rival(&self, name: &str, store: &StoreWriter) -> bool {
        let Some(origin) = store.origin(name) else { return false };
        match [Path::new(origin.folder), self.folder].map(|folder| fingerprint(&folder.join(name))) {
            [Ok(there), Ok(here)] => there != here && origin.fingerprint.is_none_or(|stored| stored == there),
            _ => false,
        }
    }

    fn check_mostly_same(&self, earlier: &str, store: &StoreWriter, encoder: &mut Loaded) -> Result<()> {
        let mut shared = store.names_from(earlier);
        shared.retain(|name| self.folder.join(name).is_file());
        let (mut same, mut others) = (0, Vec::new());
        for name in sample(&shared) {
            match self.is_same(name, store, encoder)? {
                Some(true) => same += 1,
                Some(false) => others.push(name),
                None => {}
            }
        }
        if others.len() > same {
            return Err(store.clash(others[0]).into());
        }
        Ok(())
    }

    /// None for a photo that cannot be read. Version 1 has no fingerprints, so there the vector decides.
    fn is_same(&self, name: &str, store: &StoreWriter, encoder: &mut Loaded) -> Result<Option<bool>> {
        if let Some(is_same) = self.is_same_file(name, store) {
            return Ok(Some(is_same));
        }
        let Ok(photo) = self.preprocess.load(self.folder.join(name)) else { return Ok(None) };
        Ok(Some(store.distance(name, &encoder.encode(&[photo])?[0])? <= SAME_PHOTO))
    }

    fn is_same_file(&self, name: &str, store: &StoreWriter) -> Option<bool> {
        Some(store.origin(name)?.fingerprint? == fingerprint(&self.folder.join(name)).ok()?)
    }
}

fn sample<T>(all: &[T]) -> impl Iterator<Item = &T> {
    all.iter().step_by(all.len().div_ceil(SAMPLE).max(1))
}
