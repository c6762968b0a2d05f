//! One job's share of a job array.

use twox_hash::XxHash64;

/// One of several shares of the photos, by a hash of their names.
#[derive(Clone, Copy, Debug)]
pub struct Shard {
    index: u64,
    count: u64,
}

impl Shard {
    /// From `I/N`. Job arrays count from 0 or from 1, so shard N of N is shard 0.
    pub fn parse(text: &str) -> Result<Self, &'static str> {
        let numbers = text.split_once('/').and_then(|(index, count)| Some((index.parse().ok()?, count.parse().ok()?)));
        let (index, count): (u64, u64) = numbers
            .filter(|&(index, count)| count > 0 && index <= count)
            .ok_or("write it as I/N, with I from 0 to N")?;
        Ok(Self { index: index % count, count })
    }

    /// By the name alone, so that jobs agree although files come and go between their starts.
    pub fn has(self, name: &str) -> bool {
        XxHash64::oneshot(0, name.as_bytes()) % self.count == self.index
    }
}
