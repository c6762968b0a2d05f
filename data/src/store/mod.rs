//! The feature store: a folder of Parquet files with the columns `name` and `embedding`. `docs/embedding.md` has the format.

mod part;
mod writer;

use std::collections::HashMap;
use std::path::Path;

use serde::{Deserialize, Serialize};
use tenure_core::Array;
pub use writer::{Added, Origin, StoreWriter};

use self::part::PartFile;
pub use self::part::Row;
use crate::FileError;

const VERSION: u32 = 2;

/// What decides a store's vectors. Each of its files holds this as JSON, so its names are a file format.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Recipe {
    /// For people. Two recipes may differ in this and in `folder`, since files move.
    pub model: String,
    pub folder: String,
    /// A fingerprint.
    pub weights: String,
    pub output: String,
    /// Of one photo's vector, before it was flattened.
    pub shape: Vec<usize>,
    pub preprocess: serde_json::Value,
}

impl Recipe {
    /// Why vectors of `other` do not belong beside these.
    fn conflict_with(&self, other: &Self) -> Option<String> {
        if self.output != other.output {
            Some(format!("it holds the layer `{}`, not `{}`", self.output, other.output))
        } else if self.weights != other.weights {
            Some(format!("it was made with other weights (those of `{}`)", self.model))
        } else if self.preprocess != other.preprocess || self.shape != other.shape {
            Some(format!("it was made with other preprocessing, {}", self.preprocess))
        } else {
            None
        }
    }
}

/// Looks vectors up by name. It holds the names, and reads a vector when it is asked for.
pub struct FeatureStore {
    parts: Vec<PartFile>,
    /// The part and the row.
    places: HashMap<String, (usize, usize)>,
}

impl FeatureStore {
    /// With the rows that it has now; a job may be adding more.
    pub fn open(folder: impl AsRef<Path>) -> Result<Self, FileError> {
        let (folder, mut store) = (folder.as_ref(), Self { parts: Vec::new(), places: HashMap::new() });
        for path in part::in_folder(folder)? {
            let (part, names) = PartFile::open(&path)?;
            let recipes = store.recipe().zip(part.recipe.as_ref());
            if let Some(conflict) = recipes.and_then(|(first, own)| own.conflict_with(first)) {
                return Err(FileError::new(
                    "use",
                    &path,
                    format!("{conflict}, unlike the files beside it; move it out"),
                ));
            }
            store.places.extend(names.into_iter().enumerate().map(|(row, name)| (name, (store.parts.len(), row))));
            store.parts.push(part);
        }
        if store.parts.is_empty() {
            return Err(FileError::new("read", folder, "it holds no Parquet file; make a store with `tenure embed`"));
        }
        Ok(store)
    }

    /// None where another program wrote the files.
    pub fn recipe(&self) -> Option<&Recipe> {
        self.parts.first()?.recipe.as_ref()
    }

    /// In no fixed order.
    pub fn names(&self) -> impl ExactSizeIterator<Item = &str> {
        self.places.keys().map(String::as_str)
    }

    /// In the shape that the layer gave it.
    pub fn get(&self, name: &str) -> Result<Option<Array>, FileError> {
        self.places.get(name).map(|&(part, row)| self.parts[part].vector(row)).transpose()
    }
}
