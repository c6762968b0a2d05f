//! Weights in a safetensors file, read and written one tensor at a time.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::path::{Path, PathBuf};
use std::sync::{Mutex, PoisonError};

use safetensors::Dtype;
use safetensors::tensor::{Metadata, TensorInfo};
use tenure_compiler::foreign::{explain, start_of};
use tenure_compiler::ir::Parameter;
use tenure_compiler::{Array, DType, Type, WeightError, Weights};

/// What `DataParallel` and `torch.compile` put before every name.
const WRAPPERS: [&str; 2] = ["module.", "_orig_mod."];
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
    /// Stays open, so that it is still the same file after a newer one takes its name.
    file: Mutex<File>,
    data_start: u64,
    tensors: BTreeMap<String, TensorInfo>,
    notes: HashMap<String, String>,
}

impl Checkpoint {
    pub fn open(path: impl AsRef<Path>) -> Result<Self, WeightError> {
        let path = path.as_ref();
        let file = File::open(path).map_err(|cause| unreadable(path, cause))?;
        let (data_start, metadata) = header(&file).map_err(|cause| unreadable(path, cause))?;
        let tensors = metadata.tensors().into_iter().map(|(name, info)| (name, info.clone())).collect();
        Ok(Self {
            path: path.into(),
            file: file.into(),
            data_start,
            tensors,
            notes: metadata.metadata().clone().unwrap_or_default(),
        })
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
        self.tensors.get(name).map(|info| &info.shape[..])
    }

    pub fn read(&self, name: &str) -> Result<Array, WeightError> {
        let missing = || WeightError::Missing { name: name.into(), origin: self.origin() };
        let info = self.tensors.get(name).ok_or_else(missing)?;
        let read = || {
            let ty = Type::new(dtype(info.dtype)?, &*info.shape);
            let (mut file, mut bytes) = (
                self.file.lock().unwrap_or_else(PoisonError::into_inner),
                vec![0; info.data_offsets.1 - info.data_offsets.0],
            );
            file.seek(SeekFrom::Start(self.data_start + info.data_offsets.0 as u64))?;
            file.read_exact(&mut bytes)?;
            Array::from_le_bytes(ty, &bytes).map_err(io::Error::other)
        };
        read().map_err(|cause| unreadable(&self.path, cause))
    }

    /// Drops the prefixes of PyTorch's wrappers, and gives each name that starts with the first of a pair the second.
    pub fn renamed(mut self, prefixes: &[(&str, &str)]) -> Self {
        while let Some(wrapper) = WRAPPERS.iter().find(|&it| self.names().all(|name| name.starts_with(it))) {
            if self.tensors.is_empty() {
                break;
            }
            self.tensors = self.tensors.into_iter().map(|(name, info)| (name[wrapper.len()..].into(), info)).collect();
        }
        let rename = |name: String| {
            prefixes.iter().find_map(|(old, new)| Some(format!("{new}{}", name.strip_prefix(old)?))).unwrap_or(name)
        };
        Self { tensors: self.tensors.into_iter().map(|(name, info)| (rename(name), info)).collect(), ..self }
    }

    /// Refuses tensors that have none of these names. A deeper network's weights would otherwise load without a word.
    #[doc(hidden)]
    pub fn check_all_among<'a>(&self, names: impl IntoIterator<Item = &'a str>) -> Result<(), WeightError> {
        if self.note("tenure_checkpoint").is_some() {
            let advice = "it is a training checkpoint, for --resume; its weights are in model.safetensors beside it";
            return Err(unreadable(&self.path, io::Error::other(advice)));
        }
        let known = BTreeSet::from_iter(names);
        match self.names().find(|name| !known.contains(name) && !name.ends_with("num_batches_tracked")) {
            Some(name) => Err(WeightError::Unused { name: name.into(), origin: self.origin() }),
            None => Ok(()),
        }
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
