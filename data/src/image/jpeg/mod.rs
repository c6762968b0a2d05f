//! JPEG decoding that refuses damage. A viewer fills in what it cannot read, and a model would take that for the photo.

mod scan;
mod segments;

use image::{DynamicImage, RgbImage};
use zune_jpeg::JpegDecoder;
use zune_jpeg::zune_core::bytestream::ZCursor;
use zune_jpeg::zune_core::colorspace::ColorSpace;
use zune_jpeg::zune_core::options::DecoderOptions;

pub(super) fn decode(bytes: &[u8]) -> Result<DynamicImage, String> {
    segments::check(bytes).map_err(|fault| format!("{fault}; copy it again"))?;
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
