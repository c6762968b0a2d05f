//! Decoding photos as a viewer shows them.

mod jpeg;
mod orientation;

use std::fs::File;
use std::io::{self, Cursor, Read};
use std::path::Path;

pub use image::RgbImage;
use image::{DynamicImage, ImageDecoder, ImageError, ImageFormat, ImageReader};

use crate::FileError;

/// About where Pillow refuses too.
pub const MOST_PIXELS: u64 = 180_000_000;

pub(crate) const OTHER_FORMAT: &str = "it is no JPEG, PNG, WebP or BMP image; convert it to one";

/// A JPEG, PNG, WebP or BMP file, whatever its name, turned upright and without its alpha channel.
pub fn read(path: impl AsRef<Path>) -> Result<RgbImage, FileError> {
    let attempt = || {
        let path = path.as_ref();
        let format = match format_of(path).map_err(|error| error.to_string())? {
            Some(format) => format,
            None if path.metadata().is_ok_and(|file| file.len() == 0) => {
                return Err("it is empty; copy it again".into());
            }
            None => return Err(OTHER_FORMAT.into()),
        };
        let bytes = std::fs::read(path).map_err(|error| error.to_string())?;
        // One damaged photo must not end a job over thousands.
        std::panic::catch_unwind(|| decode(&bytes, format)).unwrap_or_else(|_| Err("it is damaged".into()))
    };
    attempt().map_err(|cause| FileError::new("read", path.as_ref(), cause))
}

/// By the file's first bytes.
pub(crate) fn format_of(path: &Path) -> io::Result<Option<ImageFormat>> {
    let mut start = Vec::new();
    File::open(path)?.take(32).read_to_end(&mut start)?;
    // A text may start with "BM" too, but has no zeros.
    let is_likely =
        |format: &ImageFormat| format.reading_enabled() && (*format != ImageFormat::Bmp || start.contains(&0));
    Ok(image::guess_format(&start).ok().filter(is_likely))
}

fn decode(bytes: &[u8], format: ImageFormat) -> Result<RgbImage, String> {
    let too_large = || format!("it is above the limit of {} megapixels; scale it down first", MOST_PIXELS / 1_000_000);
    let described = |error| match error {
        ImageError::Limits(_) => too_large(),
        other => format!("it is damaged or cut short ({other}); copy it again"),
    };
    let mut decoder = ImageReader::with_format(Cursor::new(bytes), format).into_decoder().map_err(described)?;
    let (width, height) = decoder.dimensions();
    if u64::from(width) * u64::from(height) > MOST_PIXELS {
        return Err(too_large());
    }
    let orientation = orientation::of(bytes, format, &mut decoder);
    let mut image = match format {
        ImageFormat::Jpeg => jpeg::decode(bytes)?,
        _ => DynamicImage::from_decoder(decoder).map_err(described)?,
    };
    image.apply_orientation(orientation);
    Ok(image.into_rgb8())
}
