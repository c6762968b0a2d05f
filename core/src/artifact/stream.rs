//! An artifact that is read while it arrives, so that nothing holds all of it.

use std::io;
use std::sync::LazyLock;

use crc::{CRC_32_ISO_HDLC, Crc, Digest, Table};

use super::format::Header;
use super::{ArtifactError, CHECKSUM_BYTES, PREFIX_BYTES, header_length, version_of};
use crate::foreign::TELLING_BYTES;
use crate::plan::Location;
use crate::{Bytes, Manifest};

/// Its table is computed here, where that of `crc32fast` would be 16 KB of a browser's download.
static CRC_32: LazyLock<Crc<u32, Table<16>>> = LazyLock::new(|| Crc::<u32, Table<16>>::new(&CRC_32_ISO_HDLC));
/// The CRC-32 of any bytes that end in their own.
const RESIDUE: u32 = 0x2144_df1c;
const CHUNK: usize = 1 << 16;

/// As [`io::Read`], but async: it fills the start of a buffer and gives the length of that, which is 0 at the end.
pub trait Source: AsyncFnMut(&mut [u8]) -> io::Result<usize> {}

impl<S: AsyncFnMut(&mut [u8]) -> io::Result<usize>> Source for S {}

/// Its plans are checked. Its checksum comes last, so nothing of it may run before [`finish`](Self::finish) succeeds.
pub struct ArtifactStream<S> {
    header: Header,
    file: Summed<S>,
    file_bytes: u64,
}

impl<S: Source> ArtifactStream<S> {
    /// Reads up to the first resident tensor.
    pub async fn open(source: S) -> Result<Self, ArtifactError> {
        let mut file = Summed { source, checksum: CRC_32.digest(), position: 0 };
        let mut start = file.up_to(PREFIX_BYTES as u64).await?;
        if !start.starts_with(super::MAGIC) {
            start.extend(file.up_to(TELLING_BYTES as u64).await?);
        }
        let version = version_of(&start)?;
        let json = file.up_to(header_length(&start).ok_or(ArtifactError::Damaged)?).await?;
        match Header::checked(&json, version) {
            Ok(header) => {
                let file_bytes = header.data_bytes().saturating_add(file.position + CHECKSUM_BYTES as u64);
                Ok(Self { header, file, file_bytes })
            }
            // Only the checksum tells a damaged header from one that was written so.
            Err(invalid) => file.verify().await.and(Err(invalid)),
        }
    }

    pub fn manifest(&self) -> &Manifest {
        &self.header.manifest
    }

    pub fn note(&self, key: &str) -> Option<&str> {
        self.header.notes.get(key).map(String::as_str)
    }

    /// Of the whole file.
    pub fn length(&self) -> Bytes {
        Bytes(self.file_bytes)
    }

    /// The place and length of each resident tensor, in the order in which [`read`](Self::read) gives their bytes.
    pub fn residents(&self) -> &[(Location, usize)] {
        &self.header.residents
    }

    pub async fn read(&mut self, bytes: &mut [u8]) -> Result<(), ArtifactError> {
        if self.file.fill(bytes).await? == bytes.len() { Ok(()) } else { Err(ArtifactError::Damaged) }
    }

    /// Reads the rest, and verifies the checksum.
    pub async fn finish(mut self) -> Result<(), ArtifactError> {
        self.file.verify().await?;
        if self.file.position == self.file_bytes { Ok(()) } else { Err(super::misfit()) }
    }
}

struct Summed<S> {
    source: S,
    checksum: Digest<'static, u32, Table<16>>,
    position: u64,
}

impl<S: Source> Summed<S> {
    /// It stops short only at the end of the file.
    async fn fill(&mut self, bytes: &mut [u8]) -> io::Result<usize> {
        let mut filled = 0;
        while filled < bytes.len() {
            let count = (self.source)(&mut bytes[filled..]).await?;
            if count == 0 {
                break;
            }
            self.checksum.update(&bytes[filled..][..count]);
            filled += count;
        }
        self.position += filled as u64;
        Ok(filled)
    }

    /// The length may be damaged, so memory is taken only for what arrives.
    async fn up_to(&mut self, length: u64) -> io::Result<Vec<u8>> {
        let (mut bytes, mut chunk) = (Vec::new(), vec![0; CHUNK]);
        loop {
            let wanted = (length - bytes.len() as u64).min(CHUNK as u64) as usize;
            match self.fill(&mut chunk[..wanted]).await? {
                0 => return Ok(bytes),
                count => bytes.extend(&chunk[..count]),
            }
        }
    }

    async fn verify(&mut self) -> Result<(), ArtifactError> {
        let mut chunk = vec![0; CHUNK];
        while self.fill(&mut chunk).await? == CHUNK {}
        if self.checksum.clone().finalize() == RESIDUE { Ok(()) } else { Err(ArtifactError::Damaged) }
    }
}
