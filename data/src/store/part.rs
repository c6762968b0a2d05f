//! One Parquet file of a store.

use std::collections::HashMap;
use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::SystemTime;

use arrow_array::cast::AsArray;
use arrow_array::types::Float32Type;
use arrow_array::{ArrayRef, FixedSizeListArray, Float32Array, RecordBatch, StringArray};
use arrow_schema::{DataType, Field, Schema};
use parquet::arrow::arrow_reader::{ArrowReaderMetadata, ParquetRecordBatchReaderBuilder};
use parquet::arrow::{ArrowWriter, ProjectionMask};
use parquet::file::metadata::KeyValue;
use parquet::file::properties::{EnabledStatistics, WriterProperties};
use serde::{Deserialize, Serialize};
use tenure_core::Array;

use super::{Recipe, VERSION};
use crate::{FileError, write_atomically};

/// The file that has the [`PartHeader`] for people.
pub(super) const SUMMARY: &str = "_store.json";
const NAME: &str = "name";
const EMBEDDING: &str = "embedding";
/// The key of the [`PartHeader`] in the schema's metadata.
const KEY: &str = "tenure";
/// The key of the rows' fingerprints in the file's metadata. As a column they would change what readers get.
const FINGERPRINTS: &str = "tenure_photos";
/// A lookup reads one row group, so each holds about this many floats.
const GROUP_FLOATS: usize = 1 << 18;

const MISSING: &str = "a row is missing";

type AnyError = Box<dyn std::error::Error + Send + Sync>;

type Stamp = (u64, Option<SystemTime>);

#[derive(Serialize, Deserialize)]
struct PartHeader<R> {
    version: u32,
    #[serde(flatten)]
    recipe: R,
}

pub struct Row {
    pub name: String,
    /// Of the photo's file. Version 1 has none.
    pub fingerprint: Option<u64>,
    pub vector: Array,
}

pub(super) struct PartFile {
    path: PathBuf,
    metadata: ArrowReaderMetadata,
    /// Of the file that the metadata is of. A job may write it again, with each name in the same row.
    stamp: Stamp,
    pub recipe: Option<Recipe>,
}

/// In order, the files that pandas would read.
pub(super) fn in_folder(folder: &Path) -> Result<Vec<PathBuf>, FileError> {
    let listed = folder.read_dir().and_then(|entries| entries.map(|entry| Ok(entry?.path())).collect());
    let mut paths: Vec<PathBuf> = listed.map_err(|error| FileError::new("list", folder, error))?;
    paths.retain(|path| !path.file_name().unwrap_or_default().to_string_lossy().starts_with(['_', '.']));
    paths.sort();
    match paths.iter().find(|path| path.extension().is_none_or(|extension| extension != "parquet")) {
        Some(other) => Err(no_part(folder, other)),
        None => Ok(paths),
    }
}

/// Refuses a folder in which a job would write beside or over other files.
pub(super) fn check_is_store(folder: &Path) -> Result<(), FileError> {
    let (parts, summary) = (in_folder(folder)?, folder.join(SUMMARY));
    let is_foreign =
        std::fs::read(&summary).is_ok_and(|json| serde_json::from_slice::<PartHeader<Recipe>>(&json).is_err());
    if is_foreign && parts.is_empty() { Err(no_part(folder, &summary)) } else { Ok(()) }
}

fn no_part(folder: &Path, other: &Path) -> FileError {
    let cause = format!("`{}` is no part of a feature store, which needs a folder of its own", other.display());
    FileError::new("use", folder, cause)
}

pub(super) fn header(recipe: &Recipe) -> String {
    serde_json::json!(PartHeader { version: VERSION, recipe }).to_string()
}

pub(super) fn write(path: &Path, recipe: &Recipe, rows: &[Row]) -> Result<(), FileError> {
    let (width, item) =
        (recipe.shape.iter().product::<usize>(), Arc::new(Field::new_list_field(DataType::Float32, true)));
    let fields = [(NAME, DataType::Utf8), (EMBEDDING, DataType::FixedSizeList(item.clone(), width as i32))];
    let metadata = HashMap::from([(KEY.to_owned(), header(recipe))]);
    let schema =
        Arc::new(Schema::new(fields.map(|(name, ty)| Field::new(name, ty, false)).to_vec()).with_metadata(metadata));
    // Floats neither repeat nor compress.
    let properties =
        WriterProperties::builder().set_dictionary_enabled(false).set_statistics_enabled(EnabledStatistics::None);
    let encoded = || -> Result<Vec<u8>, AnyError> {
        let mut writer = ArrowWriter::try_new(Vec::new(), schema.clone(), Some(properties.build()))?;
        for group in rows.chunks(GROUP_FLOATS.div_ceil(width)) {
            let floats = group.iter().flat_map(|row| row.vector.as_floats().unwrap_or_default()).copied();
            let vectors = Arc::new(Float32Array::from_iter_values(floats));
            let columns: Vec<ArrayRef> = vec![
                Arc::new(StringArray::from_iter_values(group.iter().map(|row| &row.name))),
                Arc::new(FixedSizeListArray::try_new(item.clone(), width as i32, vectors, None)?),
            ];
            writer.write(&RecordBatch::try_new(schema.clone(), columns)?)?;
            writer.flush()?;
        }
        let spelled = rows.iter().map(|row| row.fingerprint.map_or("-".into(), |it| format!("{it:016x}")));
        writer.append_key_value_metadata(KeyValue::new(FINGERPRINTS.into(), Vec::from_iter(spelled).join(" ")));
        Ok(writer.into_inner()?)
    };
    write_atomically(path, |file| file.write_all(&encoded().map_err(io::Error::other)?))
}

impl PartFile {
    /// Also gives the names of its rows.
    pub fn open(path: &Path) -> Result<(Self, Vec<String>), FileError> {
        let opened = || -> Result<_, AnyError> {
            let file = File::open(path)?;
            let (stamp, metadata) = (stamp_of(&file)?, ArrowReaderMetadata::load(&file, Default::default())?);
            let header: Option<PartHeader<serde_json::Value>> =
                metadata.schema().metadata().get(KEY).map(|json| serde_json::from_str(json)).transpose()?;
            let (part, mut names) = (Self { path: path.into(), metadata, stamp, recipe: None }, Vec::new());
            for batch in part.column(NAME)?.build()? {
                let batch = batch?;
                let column = batch.column(0).as_string_opt::<i32>().ok_or("its names are no strings")?;
                names.extend(column.iter().map(|name| name.unwrap_or_default().to_owned()));
            }
            Ok((part, header, names))
        };
        let (part, header, names) = opened().map_err(|cause| damaged(path, cause))?;
        if let Some(PartHeader { version, .. }) = header.as_ref().filter(|header| header.version > VERSION) {
            let cause =
                format!("it has format version {version}, and this Tenure reads up to {VERSION}; upgrade Tenure");
            return Err(FileError::new("read", path, cause));
        }
        let recipe = header.map(|header| serde_json::from_value(header.recipe)).transpose();
        Ok((Self { recipe: recipe.map_err(|cause| damaged(path, cause.into()))?, ..part }, names))
    }

    /// One for each row, and then none without end.
    pub fn fingerprints(&self) -> impl Iterator<Item = Option<u64>> {
        let notes = self.metadata.metadata().file_metadata().key_value_metadata().into_iter().flatten();
        let text = notes.filter(|note| note.key == FINGERPRINTS).find_map(|note| note.value.as_deref());
        let words = text.unwrap_or_default().split_whitespace();
        words.map(|word| u64::from_str_radix(word, 16).ok()).chain(std::iter::repeat(None))
    }

    pub fn vector(&self, row: usize) -> Result<Array, FileError> {
        let read = || -> Result<Array, AnyError> {
            let (column, mut group, mut row) = (self.column(EMBEDDING)?, 0, row);
            for length in column.metadata().row_groups().iter().map(|group| group.num_rows() as usize) {
                let Some(later) = row.checked_sub(length) else { break };
                (group, row) = (group + 1, later);
            }
            if group == column.metadata().num_row_groups() {
                return Err(MISSING.into());
            }
            let mut reader = column.with_row_groups(vec![group]).with_offset(row).with_limit(1).build()?;
            Ok(self.vectors_in(&reader.next().ok_or(MISSING)??)?.pop().ok_or(MISSING)?)
        };
        read().map_err(|cause| damaged(&self.path, cause))
    }

    /// All of a file's rows, and its recipe.
    pub fn read(path: &Path) -> Result<(Vec<Row>, Option<Recipe>), FileError> {
        let (part, names) = Self::open(path)?;
        let vectors = || -> Result<Vec<Vec<Array>>, AnyError> {
            part.column(EMBEDDING)?.with_batch_size(16).build()?.map(|batch| part.vectors_in(&batch?)).collect()
        };
        let vectors = vectors().map_err(|cause| damaged(path, cause))?.into_iter().flatten();
        let rows = names.into_iter().zip(part.fingerprints()).zip(vectors);
        let rows = rows.map(|((name, fingerprint), vector)| Row { name, fingerprint, vector }).collect();
        Ok((rows, part.recipe))
    }

    fn vectors_in(&self, batch: &RecordBatch) -> Result<Vec<Array>, AnyError> {
        let lists = batch.column(0).as_fixed_size_list_opt().ok_or("its embeddings are no lists of one size")?;
        let vector = |row| {
            let list = lists.value(row);
            let floats = list.as_primitive_opt::<Float32Type>().ok_or("its embeddings are not float32")?.values();
            let shape = self.recipe.as_ref().map_or(vec![floats.len()], |recipe| recipe.shape.clone());
            Ok(Array::new(shape, floats.to_vec())?)
        };
        (0..batch.num_rows()).map(vector).collect()
    }

    fn column(&self, name: &str) -> Result<ParquetRecordBatchReaderBuilder<File>, AnyError> {
        let file = File::open(&self.path)?;
        let metadata = match stamp_of(&file)? == self.stamp {
            true => self.metadata.clone(),
            false => ArrowReaderMetadata::load(&file, Default::default())?,
        };
        let mask = ProjectionMask::roots(metadata.parquet_schema(), [metadata.schema().index_of(name)?]);
        Ok(ParquetRecordBatchReaderBuilder::new_with_metadata(file, metadata).with_projection(mask))
    }
}

fn stamp_of(file: &File) -> io::Result<Stamp> {
    file.metadata().map(|file| (file.len(), file.modified().ok()))
}

fn damaged(path: &Path, cause: AnyError) -> FileError {
    FileError::new("read", path, format!("{cause}; if you move it out, `tenure embed` makes its rows again"))
}
