//! Decoding photos as a viewer shows them.

use std::io::Cursor;
use std::path::Path;

pub use image::RgbImage;
use image::{DynamicImage, ImageDecoder, ImageError, ImageFormat, ImageReader};

use crate::FileError;
use crate::file::read_with;

/// A JPEG, PNG, WebP or BMP file, whatever its name, turned upright and without its alpha channel.
pub fn read(path: impl AsRef<Path>) -> Result<RgbImage, FileError> {
    read_with(path.as_ref(), |bytes| {
        let format = image::guess_format(&bytes).ok().filter(ImageFormat::reading_enabled);
        let format = format.ok_or("it is no JPEG, PNG, WebP or BMP image; convert it to one")?;
        if format == ImageFormat::Jpeg && !reaches_end_marker(&bytes) {
            return Err("the image is cut short; copy it again".into());
        }
        decode(&bytes, format).map_err(|error| match error {
            ImageError::Limits(_) => "its pixels take more than 512 MiB; scale it down first".into(),
            other => other.to_string(),
        })
    })
}

fn decode(bytes: &[u8], format: ImageFormat) -> Result<RgbImage, ImageError> {
    let mut decoder = ImageReader::with_format(Cursor::new(bytes), format).into_decoder()?;
    image::Limits::default().reserve(decoder.total_bytes())?;
    let orientation = decoder.orientation()?;
    let mut image = DynamicImage::from_decoder(decoder)?;
    image.apply_orientation(orientation);
    Ok(image.into_rgb8())
}

/// The decoder fills in what a cut JPEG lacks. Segments are skipped whole, since a thumbnail has an end of its own.
fn reaches_end_marker(mut rest: &[u8]) -> bool {
    loop {
        let skipped = match *rest {
            [] => return false,
            [0xff, 0xd9, ..] => return true,
            [0xff, 0xc0..=0xcf | 0xda..=0xfe, high, low, ..] => 2 + usize::from(u16::from_be_bytes([high, low])),
            _ => 1,
        };
        rest = rest.get(skipped..).unwrap_or_default();
    }
}
