//! Bytes that are read where they lie, such as in a mapped file, for as long as anything holds them.

use std::borrow::Cow;
use std::ops::Range;
use std::sync::Arc;

use crate::{Array, ArrayError, Bytes, Encoding};

#[derive(Clone)]
pub struct SharedBytes {
    source: Arc<dyn AsRef<[u8]> + Send + Sync>,
    /// Its stretches of the source, in order.
    runs: Vec<Range<usize>>,
}

impl SharedBytes {
    /// None if the range is not within the source.
    pub fn new(source: Arc<dyn AsRef<[u8]> + Send + Sync>, range: Range<usize>) -> Option<Self> {
        (*source).as_ref().get(range.clone())?;
        Some(Self { source, runs: vec![range] })
    }

    pub fn all_of(source: impl AsRef<[u8]> + Send + Sync + 'static) -> Self {
        let all = 0..source.as_ref().len();
        Self { source: Arc::new(source), runs: vec![all] }
    }

    /// The array's words. Floats that are stored as they are held are not copied.
    pub fn encoded(array: &Array, encoding: Encoding) -> Result<Self, ArrayError> {
        Ok(match encoding.encode(array)? {
            Cow::Borrowed(_) => Self::all_of(Floats(array.clone())),
            Cow::Owned(words) => Self::all_of(Words(words)),
        })
    }

    pub fn length(&self) -> Bytes {
        Bytes(self.runs.iter().map(|run| run.len() as u64).sum())
    }

    /// These runs of its elements. None unless it lies in one stretch, and has them all.
    pub fn runs_of(&self, runs: Vec<Range<usize>>, element_size: usize) -> Option<Self> {
        let [all] = &self.runs[..] else { return None };
        let in_bytes = |run: Range<usize>| all.start + run.start * element_size..all.start + run.end * element_size;
        let runs = Vec::from_iter(runs.into_iter().map(in_bytes));
        runs.iter().all(|run| run.end <= all.end).then(|| Self { runs, source: self.source.clone() })
    }

    /// One after another, and filled up to whole words.
    pub fn in_words(&self) -> Cow<'_, [u8]> {
        let (source, length) = ((*self.source).as_ref(), self.length().0 as usize);
        match &self.runs[..] {
            [run] if length.is_multiple_of(4) => source[run.clone()].into(),
            runs => {
                let mut bytes = Vec::with_capacity(length.next_multiple_of(4));
                runs.iter().for_each(|run| bytes.extend_from_slice(&source[run.clone()]));
                bytes.resize(length.next_multiple_of(4), 0);
                bytes.into()
            }
        }
    }
}

struct Floats(Array);
struct Words(Vec<u32>);

impl AsRef<[u8]> for Floats {
    fn as_ref(&self) -> &[u8] {
        bytemuck::cast_slice(self.0.as_floats().unwrap_or_default())
    }
}

impl AsRef<[u8]> for Words {
    fn as_ref(&self) -> &[u8] {
        bytemuck::cast_slice(&self.0)
    }
}
