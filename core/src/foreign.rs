//! Names what a file is, where it is not what was asked for.

use std::io::{self, Read};

/// How many of a file's first bytes tell its kind.
pub(crate) const TELLING_BYTES: usize = 512;
pub const PHOTO: &str = "a photo";
pub const SAFETENSORS: &str = "a safetensors file";

pub fn start_of(file: impl Read) -> io::Result<Vec<u8>> {
    let mut start = Vec::new();
    file.take(TELLING_BYTES as u64).read_to_end(&mut start).map(|_| start)
}

/// Why a file with this start is no `wanted`, and the way out. `advice` says how to get one.
pub fn explain(start: &[u8], wanted: &str, advice: &str) -> String {
    match (stand_in(start), format(start).filter(|format| !format.ends_with(wanted))) {
        (Some(cause), _) => cause.into(),
        _ if start.is_empty() => "it is empty; copy or download it again".into(),
        (_, Some(format)) => format!("it is no {wanted} but {format}; {advice}"),
        _ => format!("it is cut short or no {wanted}; {advice}"),
    }
}

/// What a failed download leaves in place of a file, with the way out.
pub fn stand_in(start: &[u8]) -> Option<&'static str> {
    let text = String::from_utf8_lossy(&start[..start.len().min(TELLING_BYTES)]).to_ascii_lowercase();
    let text = text.trim_start_matches('\u{feff}').trim_start();
    if text.starts_with("version https://git-lfs") {
        Some("it is a Git LFS pointer, not the file itself; fetch that with `git lfs pull`")
    } else if ["<!doctype html", "<html", "<head"].iter().any(|tag| text.starts_with(tag)) {
        Some(
            "it is a web page, not the file itself; download that by its raw link (on Hugging Face, /resolve/ for /blob/)",
        )
    } else {
        None
    }
}

pub fn format(start: &[u8]) -> Option<&'static str> {
    let holds =
        |text: &str| start[..start.len().min(TELLING_BYTES)].windows(text.len()).any(|it| it == text.as_bytes());
    Some(match start {
        [b'P', b'K', 3, 4, ..] if holds("/data.pkl") || holds("/data/") => "a PyTorch file",
        [b'P', b'K', 3, 4, ..] if holds(".npy") => "an .npz file",
        [b'P', b'K', 3, 4, ..] => "a zip archive",
        [0x1f, 0x8b, 8, ..] => "a gzip archive",
        [0x93, b'N', b'U', b'M', b'P', b'Y', ..] => "an .npy file",
        [0x89, b'T', b'E', b'N', b'U', b'R', b'E', ..] => "a Tenure artifact",
        [0x89, b'H', b'D', b'F', ..] => "an HDF5 file",
        [b'G', b'G', b'U', b'F', ..] => "a GGUF file",
        [_, _, _, _, b'T', b'F', b'L', b'3', ..] => "a TensorFlow Lite model",
        [_, _, _, _, 0, 0, 0, 0, b'{', ..] => SAFETENSORS,
        [0x08, 3..=20, 0x12 | 0x3a, ..] => "an ONNX model",
        [0x80, 2, 0x8a, 0x0a, ..] => "a PyTorch file",
        [0x80, 2..=5, ..] => "a Python pickle",
        [0xff, 0xd8, 0xff, ..] | [0x89, b'P', b'N', b'G', ..] => PHOTO,
        _ => return None,
    })
}
