//! JPEG decoding that refuses damage. A viewer fills in what it cannot read, and a model would take that for the photo.

use image::{DynamicImage, RgbImage};
use zune_jpeg::JpegDecoder;
use zune_jpeg::zune_core::bytestream::ZCursor;
use zune_jpeg::zune_core::colorspace::ColorSpace;
use zune_jpeg::zune_core::options::DecoderOptions;

pub(super) fn decode(bytes: &[u8]) -> Result<DynamicImage, String> {
    if !reaches_end_marker(bytes) {
        return Err("the image is cut short; copy it again".into());
    }
    let damaged = |error| format!("it is damaged ({error}); copy it again");
    let options = DecoderOptions::default().set_max_width(usize::MAX).set_max_height(usize::MAX);
    let options = options.jpeg_set_out_colorspace(ColorSpace::RGB);
    // Cameras break the rules for headers in harmless ways, so only the pixels are read strictly.
    let mut decoder = JpegDecoder::new_with_options(ZCursor::new(bytes), options.set_strict_mode(false));
    decoder.decode_headers().map_err(damaged)?;
    decoder.set_options(options.set_strict_mode(true));
    let pixels = decoder.decode().map_err(damaged)?;
    let image = decoder.info().and_then(|info| RgbImage::from_raw(info.width.into(), info.height.into(), pixels));
    image.map(DynamicImage::from).ok_or_else(|| "its colour space is not supported; save it as RGB".into())
}

/// Segments are skipped whole, since a thumbnail has an end of its own.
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
