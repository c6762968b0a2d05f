//! Reads a packed tensor several words at a time, where each load knows which of a block's elements it wants.

use tenure_core::Encoding;

use crate::kernel::Index;

#[derive(Clone, Copy)]
pub(super) struct Block {
    words: usize,
    elements_per_word: usize,
    is_wide: bool,
}

impl Block {
    /// The largest that suits all these loads, if it takes fewer accesses than vectors of four elements do.
    pub fn of(encoding: Encoding, loads: &[&Index], has_wide_loads: bool) -> Option<Self> {
        let elements_per_word = encoding.elements_per_word();
        let blocks = [4, 2, 1].map(|words| Self { words, elements_per_word, is_wide: has_wide_loads && words > 1 });
        let suits = |block: &Self| {
            let is_used =
                |load: &&Index| load.within_block(block.elements()).is_some_and(|it| 2 * it.1 >= block.elements());
            loads.iter().all(|load| load.within_block(block.elements()).is_some()) && loads.iter().any(is_used)
        };
        blocks.into_iter().find(suits).filter(|block| block.elements() > 4 || block.is_wide)
    }

    pub fn elements(self) -> usize {
        self.words * self.elements_per_word
    }

    /// The WGSL type of the bound array's entries.
    pub fn entry(self) -> &'static str {
        match (self.words, self.is_wide) {
            (1, _) => "u32",
            (2, false) => "vec2<u32>",
            (2, true) => "u64",
            (_, false) => "vec4<u32>",
            (_, true) => "vec2<u64>",
        }
    }

    /// The word of `entry` that holds the element at `position`.
    pub fn word_with(self, position: usize, entry: &str) -> String {
        let word = position / self.elements_per_word;
        let shift = if word % 2 == 1 { " >> 32u" } else { "" };
        match (self.words, self.is_wide) {
            (1, _) => entry.into(),
            (_, false) => format!("{entry}[{word}]"),
            (2, true) => format!("u32({entry}{shift})"),
            (_, true) => format!("u32({entry}[{}]{shift})", word / 2),
        }
    }
}
