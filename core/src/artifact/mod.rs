//! A compiled model in one file. `docs/artifacts.md` has the format.

mod format;
mod migrate;
mod storable;
mod stream;

use std::io::{self, Write};
use std::path::Path;
use std::sync::Arc;

use self::format::Header;
use self::storable::Storable;
pub use self::stream::{ArtifactStream, Source};
use crate::foreign::explain;
use crate::plan::Location;
use crate::{Diagnosis, Explain, InterpretError, Loadable, Manifest, Plan, SharedBytes, Wanted, Weights};

const MAGIC: &[u8; 8] = b"\x89TENURE\n";
const VERSION: u32 = 8;
/// Before the header: the magic, the version and the header's length.
const PREFIX_BYTES: usize = MAGIC.len() + size_of::<u32>() + size_of::<u64>();
const CHECKSUM_BYTES: usize = size_of::<u32>();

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

/// For writing an artifact where only an `io::Error` can be returned. Its [`Diagnosis`] is inside.
impl From<ArtifactError> for io::Error {
    fn from(error: ArtifactError) -> Self {
        io::Error::other(error.diagnosis())
    }
}

impl Explain for ArtifactError {
    fn diagnosis(&self) -> Diagnosis {
        match self {
            Self::Weights(error) => error.diagnosis(),
            other => Diagnosis::new(other),
        }
    }
}

/// Plans, their WGSL and their weights, ready for `Executor::new`.
pub struct Artifact {
    header: Header,
    bytes: Arc<dyn AsRef<[u8]> + Send + Sync>,
    data_start: usize,
}

impl Artifact {
    /// What every artifact starts with.
    pub const MAGIC: &[u8] = MAGIC;

    /// Writes a program with its weights, one tensor at a time. `notes` are the application's, and come back as they are.
    pub fn write(
        file: &mut dyn Write,
        program: &impl Loadable,
        weights: &dyn Weights,
        notes: &[(&str, String)],
    ) -> Result<(), ArtifactError> {
        let residents =
            program.resident_tensors().into_iter().map(|it| (it.location, it.filled_bytes().0 as usize)).collect();
        let notes = notes.iter().map(|(key, text)| (key.to_string(), text.clone())).collect();
        let header =
            Header { manifest: program.manifest().clone(), residents, notes }.to_json().map_err(io::Error::from)?;
        let mut checksum = crc32fast::Hasher::new();
        let mut put = |bytes: &[u8]| {
            checksum.update(bytes);
            file.write_all(bytes)
        };
        [MAGIC, &VERSION.to_le_bytes()[..], &(header.len() as u64).to_le_bytes(), &header]
            .into_iter()
            .try_for_each(&mut put)?;
        for resident in program.residents(weights, Wanted::FromPlan(0)) {
            put(&resident?.1.in_words())?;
        }
        Ok(file.write_all(&checksum.finalize().to_le_bytes())?)
    }

    /// Maps the file. It must not be changed in place while the artifact lives, or an executor that streams its weights;
    /// replacing it, as Tenure does, is safe.
    pub fn open(path: impl AsRef<Path>) -> Result<Self, ArtifactError> {
        // SAFETY: nothing here writes to the file, and the documentation asks the same of the caller.
        #[allow(unsafe_code)]
        Self::from_bytes(unsafe { memmap2::Mmap::map(&std::fs::File::open(path)?)? })
    }

    /// Verifies the checksum and checks every plan again. The bytes need no alignment, so `include_bytes!` will do.
    pub fn from_bytes(bytes: impl AsRef<[u8]> + Send + Sync + 'static) -> Result<Self, ArtifactError> {
        let all = bytes.as_ref();
        let version = version_of(all)?;
        let (header, data) = sections(all).ok_or(ArtifactError::Damaged)?;
        let header = Header::checked(header, version)?;
        if header.data_bytes() != data.len() as u64 {
            return Err(misfit());
        }
        Ok(Self { header, data_start: all.len() - CHECKSUM_BYTES - data.len(), bytes: Arc::new(bytes) })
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
    pub fn residents(&self) -> impl ExactSizeIterator<Item = (Location, SharedBytes)> {
        let mut end = self.data_start;
        self.header.residents.iter().map(move |&(location, length)| {
            end += length;
            (location, SharedBytes::new(self.bytes.clone(), end - length..end).expect("the lengths were checked"))
        })
    }
}

fn version_of(file: &[u8]) -> Result<u32, ArtifactError> {
    let foreign = || ArtifactError::Foreign(explain(file, "Tenure artifact", "make one with `tenure compile`"));
    let version = file.strip_prefix(MAGIC).ok_or_else(foreign)?.first_chunk().ok_or(ArtifactError::Damaged)?;
    match u32::from_le_bytes(*version) {
        version if version > VERSION => Err(ArtifactError::Newer(version)),
        version => Ok(version),
    }
}

/// The header and the resident tensors, if the checksum matches.
fn sections(file: &[u8]) -> Option<(&[u8], &[u8])> {
    let (content, checksum) = file.split_last_chunk()?;
    if crc32fast::hash(content).to_le_bytes() != *checksum {
        return None;
    }
    content.get(PREFIX_BYTES..)?.split_at_checked(header_length(content)?.try_into().ok()?)
}

fn header_length(file: &[u8]) -> Option<u64> {
    file.get(..PREFIX_BYTES)?.last_chunk().copied().map(u64::from_le_bytes)
}

fn misfit() -> ArtifactError {
    ArtifactError::Invalid("its weights do not fit its plans".into())
}

impl Header {
    /// From that of any version.
    fn checked(json: &[u8], version: u32) -> Result<Self, ArtifactError> {
        let mut json = serde_json::from_slice(json).map_err(|error| ArtifactError::Invalid(error.to_string()))?;
        migrate::to_present(&mut json, version);
        let header = Self::read(&json).map_err(ArtifactError::Invalid)?;
        header.manifest.check().map_err(ArtifactError::Invalid)?;
        let fits = |&(location, length): &(Location, usize)| header.manifest.plans[0].holds(location, length as u64);
        if header.residents.iter().all(fits) { Ok(header) } else { Err(misfit()) }
    }

    /// Of the resident tensors that follow it.
    fn data_bytes(&self) -> u64 {
        self.residents.iter().fold(0, |total, resident| total.saturating_add(resident.1 as u64))
    }
}
