//! One Parquet file of a store.

use std::collections::HashMap;
use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use arrow_array::cast::AsArray;
use arrow_array::types::Float32Type;
use arrow_array::{ArrayRef, FixedSizeListArray, Float32Array, RecordBatch, StringArray};
use arrow_schema::{DataType, Field, Schema};
use parquet::arrow::arrow_reader::{ArrowReaderMetadata, ParquetRecordBatchReaderBuilder};
use parquet::arrow::{ArrowWriter, ProjectionMask};
use parquet::file::properties::{EnabledStatistics, WriterProperties};
use serde::{Deserialize, Serialize};
use tenure_compiler::Array;

use super::{Recipe, VERSION};
use crate::{FileError, write_atomically};

const NAME: &str = "name";
const EMBEDDING: &str = "embedding";
/// The key of the [`Header`] in the schema's metadata.
const KEY: &str = "tenure";
/// A lookup reads one row group, so each holds about this many floats.
const GROUP_FLOATS: usize = 1 << 18;

type Failure = Box<dyn std::error::Error + Send + Sync>;

#[derive(Serialize, Deserialize)]
struct Header<R> {
    version: u32,
    #[serde(flatten)]
    recipe: R,
}

pub(super) struct Part {
    path: PathBuf,
    metadata: ArrowReaderMetadata,
    pub recipe: Option<Recipe>,
}

/// In order, the files that pandas would read.
pub(super) fn in_folder(folder: &Path) -> Result<Vec<PathBuf>, FileError> {
    let listed = folder.read_dir().and_then(|entries| entries.map(|entry| Ok(entry?.path())).collect());
    let mut paths: Vec<PathBuf> = listed.map_err(|error| FileError::new("list", folder, error))?;
    paths.retain(|path| !path.file_name().unwrap_or_default().to_string_lossy().starts_with(['_', '.']));
    paths.sort();
    match paths.iter().find(|path| path.extension().is_none_or(|extension| extension != "parquet")) {
        Some(other) => Err(FileError::new(
            "use",
            folder,
            format!("`{}` is no part of a feature store, which needs a folder of its own", other.display()),
        )),
        None => Ok(paths),
    }
}

pub(super) fn header(recipe: &Recipe) -> String {
    serde_json::json!(Header { version: VERSION, recipe }).to_string()
}

pub(super) fn write(path: &Path, recipe: &Recipe, rows: &[(String, Array)]) -> Result<(), FileError> {
    let (width, item) =
        (recipe.shape.iter().product::<usize>(), Arc::new(Field::new_list_field(DataType::Float32, true)));
    let fields = [(NAME, DataType::Utf8), (EMBEDDING, DataType::FixedSizeList(item.clone(), width as i32))];
    let metadata = HashMap::from([(KEY.to_owned(), header(recipe))]);
    let schema =
        Arc::new(Schema::new(fields.map(|(name, ty)| Field::new(name, ty, false)).to_vec()).with_metadata(metadata));
    // Floats neither repeat nor compress.
    let properties =
        WriterProperties::builder().set_dictionary_enabled(false).set_statistics_enabled(EnabledStatistics::None);
    let encoded = || -> Result<Vec<u8>, Failure> {
        let mut writer = ArrowWriter::try_new(Vec::new(), schema.clone(), Some(properties.build()))?;
        for group in rows.chunks(GROUP_FLOATS.div_ceil(width)) {
            let floats = group.iter().flat_map(|row| row.1.as_floats().unwrap_or_default()).copied();
            let vectors = Arc::new(Float32Array::from_iter_values(floats));
            let columns: Vec<ArrayRef> = vec![
                Arc::new(StringArray::from_iter_values(group.iter().map(|row| &row.0))),
                Arc::new(FixedSizeListArray::try_new(item.clone(), width as i32, vectors, None)?),
            ];
            writer.write(&RecordBatch::try_new(schema.clone(), columns)?)?;
            writer.flush()?;
        }
        Ok(writer.into_inner()?)
    };
    write_atomically(path, |file| file.write_all(&encoded().map_err(io::Error::other)?))
}

impl Part {
    /// Also gives the names of its rows.
    pub fn open(path: &Path) -> Result<(Self, Vec<String>), FileError> {
        let opened = || -> Result<_, Failure> {
            let metadata = ArrowReaderMetadata::load(&File::open(path)?, Default::default())?;
            let header: Option<Header<serde_json::Value>> =
                metadata.schema().metadata().get(KEY).map(|json| serde_json::from_str(json)).transpose()?;
            let (part, mut names) = (Self { path: path.into(), metadata, recipe: None }, Vec::new());
            for batch in part.column(NAME)?.build()? {
                let batch = batch?;
                let column = batch.column(0).as_string_opt::<i32>().ok_or("its names are no strings")?;
                names.extend(column.iter().map(|name| name.unwrap_or_default().to_owned()));
            }
            Ok((part, header, names))
        };
        let (part, header, names) = opened().map_err(|cause| damaged(path, cause))?;
        if let Some(Header { version, .. }) = header.as_ref().filter(|header| header.version > VERSION) {
            let cause =
                format!("it has format version {version}, and this Tenure reads up to {VERSION}; upgrade Tenure");
            return Err(FileError::new("read", path, cause));
        }
        let recipe = header.map(|header| serde_json::from_value(header.recipe)).transpose();
        Ok((Self { recipe: recipe.map_err(|cause| damaged(path, cause.into()))?, ..part }, names))
    }

    pub fn vector(&self, row: usize) -> Result<Array, FileError> {
        let read = || -> Result<Array, Failure> {
            let (mut group, mut row) = (0, row);
            while let Some(later) = row.checked_sub(self.metadata.metadata().row_group(group).num_rows() as usize) {
                (group, row) = (group + 1, later);
            }
            let mut reader =
                self.column(EMBEDDING)?.with_row_groups(vec![group]).with_offset(row).with_limit(1).build()?;
            let batch = reader.next().ok_or("a row is missing")??;
            let list =
                batch.column(0).as_fixed_size_list_opt().ok_or("its embeddings are no lists of one size")?.value(0);
            let floats =
                list.as_primitive_opt::<Float32Type>().ok_or("its embeddings are not float32")?.values().to_vec();
            Ok(Array::new(self.recipe.as_ref().map_or(vec![floats.len()], |recipe| recipe.shape.clone()), floats)?)
        };
        read().map_err(|cause| damaged(&self.path, cause))
    }

    fn column(&self, name: &str) -> Result<ParquetRecordBatchReaderBuilder<File>, Failure> {
        let mask = ProjectionMask::roots(self.metadata.parquet_schema(), [self.metadata.schema().index_of(name)?]);
        Ok(ParquetRecordBatchReaderBuilder::new_with_metadata(File::open(&self.path)?, self.metadata.clone())
            .with_projection(mask))
    }
}

fn damaged(path: &Path, cause: Failure) -> FileError {
    FileError::new("read", path, format!("{cause}; if you move it out, `tenure embed` makes its rows again"))
}
