//! Walks a JPEG file from marker to marker, and has each scan counted.

use super::scan::{Codes, Frame, Scan, Tables};

const START_OF_IMAGE: u8 = 0xd8;
const END_OF_IMAGE: u8 = 0xd9;
const BASELINE_FRAME: u8 = 0xc0;
const PROGRESSIVE_FRAME: u8 = 0xc2;
const HUFFMAN_TABLES: u8 = 0xc4;
const RESTART_INTERVAL: u8 = 0xdd;
const START_OF_SCAN: u8 = 0xda;

const CUT: &str = "the image is cut short";
const DAMAGED: &str = "it is damaged: its data does not match its size";

/// A header that cannot be understood is left for the decoder to judge.
pub(super) fn check(mut rest: &[u8]) -> Result<(), &'static str> {
    let (mut frame, mut tables, mut interval) = (None, Tables::new(), 0);
    loop {
        let (marker, body) = next_segment(&mut rest).ok_or(CUT)?;
        match (marker, body) {
            (END_OF_IMAGE, _) => return Ok(()),
            (BASELINE_FRAME..=PROGRESSIVE_FRAME, _) => frame = frame.or(Frame::new(body, marker == PROGRESSIVE_FRAME)),
            (HUFFMAN_TABLES, _) => tables.extend(Codes::all_in(body)),
            (RESTART_INTERVAL, &[high, low]) => interval = u16::from_be_bytes([high, low]).into(),
            (START_OF_SCAN, _) => {
                let stretches = stretches(&mut rest)?;
                let scan = frame.as_mut().and_then(|frame| Scan::new(body, frame, &tables));
                if scan.is_some_and(|scan| !scan.fills_the_frame(&stretches, interval)) {
                    return Err(DAMAGED);
                }
            }
            _ => {}
        }
    }
}

/// A segment is taken whole, since a thumbnail has markers of its own.
fn next_segment<'a>(rest: &mut &'a [u8]) -> Option<(u8, &'a [u8])> {
    loop {
        match **rest {
            [0xff, END_OF_IMAGE, ..] => return Some((END_OF_IMAGE, &[])),
            [0xff, marker @ (0xc0..=0xcf | 0xda..=0xfe), high, low, ..] => {
                let segment = rest.split_off(..2 + usize::from(u16::from_be_bytes([high, low])))?;
                return Some((marker, segment.get(4..).unwrap_or_default()));
            }
            _ => _ = rest.split_off_first()?,
        }
    }
}

/// A scan's data from each restart marker to the next, without the zero that follows every 0xff.
fn stretches(rest: &mut &[u8]) -> Result<Vec<Vec<u8>>, &'static str> {
    let (mut done, mut stretch) = (Vec::new(), Vec::new());
    loop {
        let (plain, marked) = rest.split_at(rest.iter().position(|&byte| byte == 0xff).ok_or(CUT)?);
        stretch.extend(plain);
        let &[_, marker, ref after @ ..] = marked else { return Err(CUT) };
        *rest = after;
        match marker {
            0 => stretch.push(0xff),
            0xff => *rest = &marked[1..],
            0xd0..START_OF_IMAGE if usize::from(marker % 8) == done.len() % 8 => {
                done.push(std::mem::take(&mut stretch))
            }
            0xd0..=START_OF_IMAGE | ..BASELINE_FRAME => return Err(DAMAGED),
            _ => {
                *rest = marked;
                done.push(stretch);
                return Ok(done);
            }
        }
    }
}
