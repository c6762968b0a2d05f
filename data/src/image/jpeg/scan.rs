//! Counts the blocks in a scan's data. Damage nearly always leaves too few or too many, which decoders pass over.

use std::collections::HashMap;

/// Some cameras leave a few bytes before a marker.
const SPARE_BYTES: usize = 8;
/// Added to the number of a table that is for a block's later coefficients.
const LATER: u8 = 0x10;

pub(super) type Tables = HashMap<u8, Codes>;

/// For any 16 bits, the length of the Huffman code that they start with, or 0, and its symbol.
pub(super) struct Codes(Vec<[u8; 2]>);

impl Codes {
    pub fn all_in(mut segment: &[u8]) -> impl Iterator<Item = (u8, Self)> {
        std::iter::from_fn(move || {
            let (&number, counts) = (segment.split_off_first()?, segment.split_off(..16)?);
            let mut entries = Vec::with_capacity(1 << 16);
            for (length, &count) in (1..=16).zip(counts) {
                for &symbol in segment.split_off(..usize::from(count))? {
                    entries.resize((entries.len() + (1 << (16 - length))).min(1 << 16), [length, symbol]);
                }
            }
            entries.resize(1 << 16, [0; 2]);
            Some((number & 0x13, Self(entries)))
        })
    }
}

pub(super) struct Frame {
    /// Width and height, as are all pairs here.
    size: [usize; 2],
    is_progressive: bool,
    components: Vec<Component>,
}

struct Component {
    id: u8,
    sampling: [usize; 2],
    /// For each block of a progressive image, a bit for each coefficient that is not zero so far.
    filled: Vec<u64>,
}

impl Frame {
    pub fn new(header: &[u8], is_progressive: bool) -> Option<Self> {
        let &[_, h1, h0, w1, w0, _, ref components @ ..] = header else { return None };
        let size = [[w1, w0], [h1, h0]].map(|bytes| u16::from_be_bytes(bytes).into());
        let component = |&[id, sampling, _]: &[u8; 3]| Component {
            id,
            sampling: [sampling >> 4, sampling & 15].map(|it| it.clamp(1, 4).into()),
            filled: Vec::new(),
        };
        Some(Self { size, is_progressive, components: components.as_chunks().0.iter().map(component).collect() })
    }

    /// How many units cover the image, where each is a block of a component that is sampled so.
    fn units(&self, sampling: [usize; 2]) -> usize {
        let finest = |axis: usize| self.components.iter().map(|it| it.sampling[axis]).max().unwrap_or(1);
        (0..2).map(|axis| (self.size[axis] * sampling[axis]).div_ceil(8 * finest(axis))).product()
    }
}

pub(super) struct Scan<'a> {
    units: usize,
    /// For each block of a unit, the codes of its first coefficient and of its later ones, where the scan has such.
    blocks: Vec<[Option<&'a Codes>; 2]>,
    /// The first and the last coefficient.
    band: [u32; 2],
    is_progressive: bool,
    /// Whether it adds one bit to coefficients that an earlier scan began.
    refines: bool,
    filled: &'a mut Vec<u64>,
}

impl<'a> Scan<'a> {
    /// None where it names what the file has not defined, as frames of a video do.
    pub fn new(header: &[u8], frame: &'a mut Frame, tables: &'a Tables) -> Option<Self> {
        let &[_, ref selectors @ .., first, last, bits] = header else { return None };
        let is_progressive = frame.is_progressive;
        let (band, refines) =
            if is_progressive { ([first, last.min(63)].map(u32::from), bits >> 4 != 0) } else { ([0, 63], false) };
        let (selectors, mut blocks, mut position) = (selectors.as_chunks().0, Vec::new(), None);
        let is_interleaved = selectors.len() > 1;
        for &[id, numbers] in selectors {
            let own = frame.components.iter().position(|it| it.id == id).filter(|&own| Some(own) != position)?;
            let codes =
                |number: u8, is_needed: bool| if is_needed { tables.get(&number).map(Some) } else { Some(None) };
            let block = [codes(numbers >> 4, band[0] == 0 && !refines)?, codes(LATER | numbers & 15, band[1] > 0)?];
            let count = if is_interleaved { frame.components[own].sampling.iter().product() } else { 1 };
            blocks.extend(std::iter::repeat_n(block, count));
            position = Some(own);
        }
        let units = frame.units(if is_interleaved { [1; 2] } else { frame.components[position?].sampling });
        let filled = &mut frame.components[position?].filled;
        Some(Self { units, blocks, band, is_progressive, refines, filled })
    }

    /// Whether each stretch holds `interval` units, the last one the rest, and nothing else. With 0 there is one.
    pub fn fills_the_frame(mut self, stretches: &[Vec<u8>], interval: usize) -> bool {
        let (units, interval) = (self.units, if interval == 0 { self.units } else { interval });
        let holds_its_units = |(number, bytes): (usize, &Vec<u8>)| {
            let mut bits = Bits { bytes, position: 0, ended_blocks: 0 };
            let mut own = number * interval..units.min((number + 1) * interval);
            own.all(|unit| self.skip_unit(unit, &mut bits).is_some()) && bits.is_at_end()
        };
        stretches.len() * interval >= units && stretches.iter().enumerate().all(holds_its_units)
    }

    fn skip_unit(&mut self, unit: usize, bits: &mut Bits<'_>) -> Option<()> {
        let mut filled = self.filled.get(unit).copied().unwrap_or(0);
        for &[first, later] in &self.blocks {
            bits.position += match first {
                Some(codes) => bits.symbol(codes)?.into(),
                None => usize::from(self.band[0] == 0),
            };
            if let Some(codes) = later {
                filled = self.skip_later(bits, codes, filled)?;
            }
        }
        if self.is_progressive {
            self.filled.resize(self.filled.len().max(unit + 1), 0);
            self.filled[unit] = filled;
        }
        (bits.position <= 8 * bits.bytes.len()).then_some(())
    }

    /// Takes a block's coefficients after the first, and gives those that are then filled.
    fn skip_later(&self, bits: &mut Bits<'_>, codes: &Codes, mut filled: u64) -> Option<u64> {
        let (mut at, last) = (self.band[0].max(1), self.band[1]);
        // A refining scan has a bit for each filled coefficient that it passes, and counts only the others as zeros.
        let passed = if self.refines { filled & u64::MAX >> (63 - last) } else { 0 };
        while at <= last && bits.ended_blocks == 0 {
            let symbol = bits.symbol(codes)?;
            let (zeros, size) = (u32::from(symbol >> 4), symbol & 15);
            if size == 0 && zeros < 15 {
                bits.ended_blocks = if self.is_progressive { (1 << zeros) + bits.take(zeros) } else { 1 };
                break;
            }
            let (distance, corrections) = if passed == 0 { (zeros, 0) } else { beyond_zeros(zeros, passed >> at) };
            bits.position += usize::from(size) + corrections;
            at += distance;
            if size > 0 {
                filled |= (at <= last).then(|| 1 << at)?;
            }
            at += 1;
        }
        if bits.ended_blocks > 0 {
            bits.position += (passed >> at).count_ones() as usize;
            bits.ended_blocks -= 1;
        }
        Some(filled)
    }
}

/// How far away the coefficient after `zeros` empty ones is, and how many filled ones lie before it.
fn beyond_zeros(zeros: u32, filled: u64) -> (u32, usize) {
    let distance = (0..zeros).fold(!filled, |empty, _| empty & empty.wrapping_sub(1)).trailing_zeros();
    (distance, (filled & !u64::MAX.unbounded_shl(distance)).count_ones() as usize)
}

struct Bits<'a> {
    bytes: &'a [u8],
    position: usize,
    /// How many blocks, from the present one on, have no further codes.
    ended_blocks: u32,
}

impl Bits<'_> {
    /// The next 16, with zeros beyond the end.
    fn peek(&self) -> u32 {
        let rest = self.bytes.get(self.position / 8..).unwrap_or_default();
        let padded = || std::array::from_fn(|offset| rest.get(offset).copied().unwrap_or(0));
        u32::from_be_bytes(rest.first_chunk().copied().unwrap_or_else(padded)) << (self.position % 8) >> 16
    }

    fn take(&mut self, count: u32) -> u32 {
        let value = self.peek() >> (16 - count);
        self.position += count as usize;
        value
    }

    fn symbol(&mut self, codes: &Codes) -> Option<u8> {
        let [length, symbol] = codes.0[self.peek() as usize];
        self.position += usize::from(length);
        (length > 0).then_some(symbol)
    }

    /// Zeros may pad a file, unless they began before its data ended.
    fn is_at_end(&self) -> bool {
        let (read, spare) = self.bytes.split_at(self.position.div_ceil(8));
        spare.len() <= SPARE_BYTES || spare.iter().all(|&byte| byte == 0) && !read.ends_with(&[0; 2])
    }
}
