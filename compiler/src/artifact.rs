//! A compiled model in one file. `docs/artifacts.md` has the format.

use std::collections::BTreeMap;
use std::io::{self, Write};
use std::path::Path;

use serde::{Deserialize, Serialize};

use crate::foreign::explain;
use crate::interp::InterpretError;
use crate::plan::Location;
use crate::{Manifest, Plan, Program, Weights};

const MAGIC: &[u8; 8] = b"\x89TENURE\n";
const VERSION: u32 = 3;

#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum ArtifactError {
    #[error(transparent)]
    Io(#[from] io::Error),
    /// It says what the file is instead.
    #[error("{0}")]
    Foreign(String),
    #[error("it has format version {0}, and this Tenure reads up to {VERSION}; upgrade Tenure, or compile it again")]
    Newer(u32),
    #[error("it is cut short or altered, since its checksum does not match; copy it again")]
    Damaged,
    #[error("its content is not valid ({0}); compile it again")]
    Invalid(String),
    #[error(transparent)]
    Weights(#[from] InterpretError),
}

#[derive(Serialize, Deserialize)]
struct Header {
    manifest: Manifest,
    /// Where each of the stretches that follow the header goes, and its length.
    residents: Vec<(Location, usize)>,
    notes: BTreeMap<String, String>,
}

/// Plans, their WGSL and their weights, ready for `Executor::new`.
pub struct Artifact {
    header: Header,
    bytes: Box<dyn AsRef<[u8]> + Send + Sync>,
    data_start: usize,
}

impl Artifact {
    /// What every artifact starts with.
    #[doc(hidden)]
    pub const MAGIC: &[u8] = MAGIC;

    /// Writes a program with its weights, one tensor at a time. `notes` are the application's, and come back as they are.
    pub fn write(
        file: &mut dyn Write,
        program: &Program,
        weights: &dyn Weights,
        notes: &[(&str, String)],
    ) -> Result<(), ArtifactError> {
        let residents = program.resident_tensors().map(|it| (it.location, it.filled_bytes().0 as usize)).collect();
        let notes = notes.iter().map(|(key, text)| (key.to_string(), text.clone())).collect();
        let header = serde_json::to_vec(&Header { manifest: program.manifest().clone(), residents, notes })
            .map_err(io::Error::from)?;
        let mut checksum = crc32fast::Hasher::new();
        let mut put = |bytes: &[u8]| {
            checksum.update(bytes);
            file.write_all(bytes)
        };
        [MAGIC, &VERSION.to_le_bytes()[..], &(header.len() as u64).to_le_bytes(), &header]
            .into_iter()
            .try_for_each(&mut put)?;
        for resident in program.residents(weights, 0) {
            put(bytemuck::cast_slice(&resident?.1))?;
        }
        Ok(file.write_all(&checksum.finalize().to_le_bytes())?)
    }

    /// Maps the file. It must not be changed in place while the artifact lives; replacing it, as Tenure does, is safe.
    pub fn open(path: impl AsRef<Path>) -> Result<Self, ArtifactError> {
        // SAFETY: nothing here writes to the file, and the documentation asks the same of the caller.
        #[allow(unsafe_code)]
        Self::from_bytes(unsafe { memmap2::Mmap::map(&std::fs::File::open(path)?)? })
    }

    /// Verifies the checksum and checks every plan again. The bytes need no alignment, so `include_bytes!` will do.
    pub fn from_bytes(bytes: impl AsRef<[u8]> + Send + Sync + 'static) -> Result<Self, ArtifactError> {
        let all = bytes.as_ref();
        let foreign = || ArtifactError::Foreign(explain(all, "Tenure artifact", "make one with `tenure compile`"));
        let (version, rest) =
            all.strip_prefix(MAGIC).ok_or_else(foreign)?.split_first_chunk().ok_or(ArtifactError::Damaged)?;
        if u32::from_le_bytes(*version) > VERSION {
            return Err(ArtifactError::Newer(u32::from_le_bytes(*version)));
        }
        let parts = || {
            let (rest, checksum) = rest.split_last_chunk()?;
            let (length, rest) = rest
                .split_first_chunk()
                .filter(|_| crc32fast::hash(&all[..all.len() - 4]).to_le_bytes() == *checksum)?;
            rest.split_at_checked(u64::from_le_bytes(*length).try_into().ok()?)
        };
        let (header, data) = parts().ok_or(ArtifactError::Damaged)?;
        let header: Header =
            serde_json::from_slice(header).map_err(|error| ArtifactError::Invalid(error.to_string()))?;
        header.check(data.len()).map_err(ArtifactError::Invalid)?;
        Ok(Self { header, data_start: all.len() - 4 - data.len(), bytes: Box::new(bytes) })
    }

    /// The whole file.
    pub fn as_bytes(&self) -> &[u8] {
        (*self.bytes).as_ref()
    }

    pub fn manifest(&self) -> &Manifest {
        &self.header.manifest
    }

    /// The first plan, whose memory is that of all.
    pub fn plan(&self) -> &Plan {
        &self.manifest().plans[0]
    }

    pub fn note(&self, key: &str) -> Option<&str> {
        self.header.notes.get(key).map(String::as_str)
    }

    /// The weights and the first state, as the device holds them.
    #[doc(hidden)]
    pub fn residents(&self) -> impl ExactSizeIterator<Item = (Location, &[u8])> {
        let mut rest = &self.as_bytes()[self.data_start..];
        self.header
            .residents
            .iter()
            .map(move |&(location, length)| (location, rest.split_off(..length).unwrap_or_default()))
    }
}

impl Header {
    fn check(&self, data_length: usize) -> Result<(), String> {
        self.manifest.check()?;
        let fits = |&(location, length): &(Location, usize)| self.manifest.plans[0].holds(location, length as u64);
        let total = self.residents.iter().try_fold(0usize, |total, resident| total.checked_add(resident.1));
        let is_placed = total == Some(data_length) && self.residents.iter().all(fits);
        is_placed.then_some(()).ok_or("its weights do not fit its plans".into())
    }
}

/// `Bytes` as a number; its own text form is rounded.
pub(crate) mod byte_count {
    use serde::{Deserialize, Deserializer, Serializer};

    use crate::Bytes;

    pub fn serialize<S: Serializer>(bytes: &Bytes, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_u64(bytes.0)
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Bytes, D::Error> {
        u64::deserialize(deserializer).map(Bytes)
    }
}
