//! Weights in a safetensors file or its shards, read and written one tensor at a time.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, OnceLock, PoisonError};

use memmap2::Mmap;
use safetensors::Dtype;
use safetensors::tensor::{Metadata, TensorInfo};
use tenure_core::foreign::{explain, start_of};
use tenure_core::{Array, DType, Parameter, SharedBytes, Type, WeightError, Weights};

/// The parts of a name that `DataParallel`, `AveragedModel`, `torch.compile`, checkpointing and FSDP add.
const WRAPPERS: [&str; 4] = ["module", "_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module"];
/// The counts that a batch norm and an `AveragedModel` keep, on which no result depends.
const COUNTS: [&str; 2] = ["num_batches_tracked", "n_averaged"];
const LARGEST_HEADER: u64 = 100_000_000;
const DTYPES: [(Dtype, DType); 13] = [
    (Dtype::BOOL, DType::Bool),
    (Dtype::U8, DType::U8),
    (Dtype::I8, DType::I8),
    (Dtype::U16, DType::U16),
    (Dtype::I16, DType::I16),
    (Dtype::U32, DType::U32),
    (Dtype::I32, DType::I32),
    (Dtype::U64, DType::U64),
    (Dtype::I64, DType::I64),
    (Dtype::F16, DType::F16),
    (Dtype::BF16, DType::BF16),
    (Dtype::F32, DType::F32),
    (Dtype::F64, DType::F64),
];

pub struct Checkpoint {
    path: PathBuf,
    shards: Vec<ShardFile>,
    tensors: BTreeMap<String, FileTensor>,
    /// The full names, by what is left of them without wrappers. None where two have the same.
    unwrapped: HashMap<String, Option<String>>,
    notes: HashMap<String, String>,
}

struct ShardFile {
    /// Stays open, so that it is still the same file after a newer one takes its name.
    file: Mutex<File>,
    mapping: OnceLock<Option<Arc<Mmap>>>,
    data_start: u64,
}

struct FileTensor {
    shard: usize,
    info: TensorInfo,
}

impl Checkpoint {
    /// What the Hub's libraries call the weights, and the list of their shards.
    pub const WHOLE: &str = "model.safetensors";
    pub const INDEX: &str = "model.safetensors.index.json";

    /// Takes a safetensors file, the `.json` index of several, or a folder with either under its usual name.
    pub fn open(path: impl AsRef<Path>) -> Result<Self, WeightError> {
        let mut path = path.as_ref().to_owned();
        if path.is_dir() {
            let is_sharded = path.join(Self::INDEX).exists() && !path.join(Self::WHOLE).exists();
            path.push(if is_sharded { Self::INDEX } else { Self::WHOLE });
        }
        let files = match path.extension().is_some_and(|extension| extension == "json") {
            true => Self::shards(&path)?.iter().map(|name| path.with_file_name(name)).collect(),
            false => vec![path.clone()],
        };
        let (mut shards, mut tensors, mut notes) = (Vec::new(), BTreeMap::new(), HashMap::new());
        for (shard, path) in files.iter().enumerate() {
            let file = File::open(path).map_err(|cause| unreadable(path, cause))?;
            let (data_start, metadata) = header(&file).map_err(|cause| unreadable(path, cause))?;
            for (name, info) in metadata.tensors() {
                if tensors.insert(name.clone(), FileTensor { shard, info: info.clone() }).is_some() {
                    let cause = format!("another shard has `{name}` too; are they all of one model?");
                    return Err(unreadable(path, io::Error::other(cause)));
                }
            }
            notes.extend(metadata.metadata().clone().unwrap_or_default());
            shards.push(ShardFile { file: file.into(), mapping: OnceLock::new(), data_start });
        }
        Ok(Self { path, shards, unwrapped: unwrapped_names(&tensors), tensors, notes })
    }

    /// The files that an index lists, which lie beside it.
    pub fn shards(index: &Path) -> Result<BTreeSet<String>, WeightError> {
        let read = || {
            let bytes = std::fs::read(index)?;
            let text = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&bytes);
            let json: serde_json::Value = serde_json::from_slice(text).unwrap_or_default();
            let beside = |name: &serde_json::Value| {
                name.as_str().filter(|name| Path::new(name).file_name().is_some_and(|it| it == *name)).map(String::from)
            };
            let names = json["weight_map"].as_object().and_then(|map| map.values().map(beside).collect());
            let advice = format!("give {}, with its shards beside it", Self::INDEX);
            names.ok_or_else(|| io::Error::other(explain(&bytes, "index of shards", &advice)))
        };
        read().map_err(|cause| unreadable(index, cause))
    }

    /// Writes a safetensors file of these tensors and notes. `value` is asked for one tensor at a time.
    pub fn write(
        file: &mut dyn io::Write,
        notes: &[(&str, String)],
        tensors: &[(String, Type)],
        mut value: impl FnMut(&str) -> io::Result<Array>,
    ) -> io::Result<()> {
        // The widest types go first, so that every tensor is aligned.
        let mut tensors = Vec::from_iter(tensors);
        tensors.sort_by_key(|(_, ty)| std::cmp::Reverse(ty.dtype.size()));
        let notes = serde_json::Value::from_iter(notes.iter().cloned().chain([("format", "pt".into())]));
        let (mut header, mut end) = (serde_json::json!({ "__metadata__": notes }), 0);
        for (name, ty) in &tensors {
            let dtype = DTYPES.iter().find(|pair| pair.1 == ty.dtype).expect("every type is listed").0;
            let data_offsets = (end, end + ty.elements() * ty.dtype.size());
            header[name] = serde_json::to_value(TensorInfo { dtype, shape: ty.shape.clone(), data_offsets })?;
            end = data_offsets.1;
        }
        let mut header = header.to_string().into_bytes();
        header.resize(header.len().next_multiple_of(8), b' ');
        file.write_all(&(header.len() as u64).to_le_bytes())?;
        file.write_all(&header)?;
        tensors.into_iter().try_for_each(|(name, ty)| match value(name)? {
            array if array.ty() == ty => file.write_all(&array.to_le_bytes()),
            other => Err(io::Error::other(format!("`{name}` is {}, not {ty}", other.ty()))),
        })
    }

    /// An entry of the file's metadata.
    pub fn note(&self, key: &str) -> Option<&str> {
        self.notes.get(key).map(String::as_str)
    }

    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.tensors.keys().map(String::as_str)
    }

    pub fn shape(&self, name: &str) -> Option<&[usize]> {
        self.find(name).map(|stored| &stored.info.shape[..])
    }

    pub fn dtype(&self, name: &str) -> Option<DType> {
        dtype(self.find(name)?.info.dtype).ok()
    }

    pub fn read(&self, name: &str) -> Result<Array, WeightError> {
        let missing = || WeightError::Missing { name: name.into(), origin: self.origin() };
        let FileTensor { shard, info } = self.find(name).ok_or_else(missing)?;
        let shard = &self.shards[*shard];
        let read = || {
            let ty = Type::new(dtype(info.dtype)?, &*info.shape);
            let (mut file, mut bytes) = (
                shard.file.lock().unwrap_or_else(PoisonError::into_inner),
                vec![0; info.data_offsets.1 - info.data_offsets.0],
            );
            file.seek(SeekFrom::Start(shard.data_start + info.data_offsets.0 as u64))?;
            file.read_exact(&mut bytes)?;
            Array::from_le_bytes(ty, &bytes).map_err(io::Error::other)
        };
        read().map_err(|cause| unreadable(&self.path, cause))
    }

    /// Drops what PyTorch's wrappers add to names, and gives each that starts with the first of a pair the second.
    pub fn renamed(mut self, prefixes: &[(&str, &str)]) -> Self {
        let rename = |name: String| {
            let name = Some(unwrapped(&name)).filter(|plain| self.unwrapped[plain].is_some()).unwrap_or(name);
            prefixes.iter().find_map(|(old, new)| Some(format!("{new}{}", name.strip_prefix(old)?))).unwrap_or(name)
        };
        self.tensors = self.tensors.into_iter().map(|(name, stored)| (rename(name), stored)).collect();
        Self { unwrapped: unwrapped_names(&self.tensors), ..self }
    }

    /// Refuses tensors that have none of these names. A deeper network's weights would otherwise load without a word.
    pub fn check_all_among<'a>(&self, names: impl IntoIterator<Item = &'a str>) -> Result<(), WeightError> {
        if self.note("tenure_checkpoint").is_some() {
            let advice =
                "it is a training checkpoint, to resume a run from; its weights are in model.safetensors beside it";
            return Err(unreadable(&self.path, io::Error::other(advice)));
        }
        let used = BTreeSet::from_iter(names.into_iter().filter_map(|name| self.full_name(name)));
        let is_count = |name: &str| COUNTS.iter().any(|count| name.rsplit('.').next() == Some(count));
        match self.names().find(|name| !used.contains(name) && !is_count(name)) {
            Some(name) => Err(WeightError::Unused { name: name.into(), origin: self.origin() }),
            None => Ok(()),
        }
    }

    /// The model or the weights may have been inside a wrapper, and the other not.
    fn full_name<'a>(&'a self, name: &'a str) -> Option<&'a str> {
        if self.tensors.contains_key(name) { Some(name) } else { self.unwrapped.get(&unwrapped(name))?.as_deref() }
    }

    fn find(&self, name: &str) -> Option<&FileTensor> {
        self.tensors.get(self.full_name(name)?)
    }

    fn origin(&self) -> String {
        format!("`{}`", self.path.display())
    }
}

impl Weights for Checkpoint {
    fn get(&self, parameter: &Parameter) -> Result<Array, WeightError> {
        let array = self.read(&parameter.name)?;
        // A linear layer may be stored as the convolution that computes the same.
        Ok(match (array.shape(), &parameter.ty.shape[..]) {
            ([filters, _, _, _], [rows, _]) if filters == rows => array.reshape(&*parameter.ty.shape).unwrap_or(array),
            _ => array,
        })
    }

    /// The file must then not be changed in place while an executor streams from it. Replacing it is safe.
    fn lend(&self, parameter: &Parameter) -> Option<SharedBytes> {
        let FileTensor { shard, info } = self.find(&parameter.name)?;
        let ShardFile { file, mapping, data_start } = &self.shards[*shard];
        let map = || {
            // SAFETY: nothing here writes to the file, and the documentation asks the same of the caller.
            #[allow(unsafe_code)]
            unsafe { Mmap::map(&*file.lock().unwrap_or_else(PoisonError::into_inner)) }.ok().map(Arc::new)
        };
        let (start, (first, end)) = (*data_start as usize, info.data_offsets);
        let is_alike = Type::new(dtype(info.dtype).ok()?, &*info.shape) == parameter.ty;
        SharedBytes::new(is_alike.then(|| mapping.get_or_init(map).clone())??, start + first..start + end)
    }
}

fn unwrapped(name: &str) -> String {
    Vec::from_iter(name.split('.').filter(|part| !WRAPPERS.contains(part))).join(".")
}

fn unwrapped_names(tensors: &BTreeMap<String, FileTensor>) -> HashMap<String, Option<String>> {
    let mut names = HashMap::new();
    for name in tensors.keys() {
        names.entry(unwrapped(name)).and_modify(|shared| *shared = None).or_insert(Some(name.clone()));
    }
    names
}

fn unreadable(path: &Path, cause: io::Error) -> WeightError {
    WeightError::Unreadable { origin: format!("`{}`", path.display()), cause: cause.to_string() }
}

/// Where the elements start, and what they are.
fn header(mut file: &File) -> io::Result<(u64, Metadata)> {
    let size = file.metadata()?.len();
    let start = start_of(file)?;
    let advice = "write one with safetensors.torch.save_file(model.state_dict(), path)";
    let foreign = || io::Error::other(explain(&start, "safetensors file", advice));
    let length = start.first_chunk().map(|&length| u64::from_le_bytes(length));
    let length = length.filter(|&length| length <= LARGEST_HEADER).ok_or_else(foreign)?;
    file.seek(SeekFrom::Start(8))?;
    let metadata: Metadata = serde_json::from_reader(io::BufReader::new(file.take(length))).map_err(|_| foreign())?;
    if size - 8 < length.saturating_add(metadata.data_len() as u64) {
        return Err(io::Error::other("it is cut short; delete it, and copy or download it again"));
    }
    Ok((8 + length, metadata))
}

fn dtype(stored: Dtype) -> io::Result<DType> {
    let known = DTYPES.iter().find(|pair| pair.0 == stored).map(|pair| pair.1);
    known.ok_or_else(|| io::Error::other(format!("{stored:?} is not supported; save the weights as float32")))
}
