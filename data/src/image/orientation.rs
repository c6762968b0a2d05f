//! Which way is up, from every place where Pillow looks for that.

use std::io::Cursor;

use exif::{In, Tag};
use image::metadata::Orientation;
use image::{ImageDecoder, ImageFormat};

/// By the EXIF tag or, failing that, by XMP's. Metadata that cannot be read says nothing.
pub(super) fn of(bytes: &[u8], format: ImageFormat, decoder: &mut impl ImageDecoder) -> Orientation {
    let (exif, xmp) = match format {
        ImageFormat::Png => png_metadata(bytes).unwrap_or_default(),
        _ => (decoder.exif_metadata().ok().flatten(), decoder.xmp_metadata().ok().flatten()),
    };
    let code = exif.and_then(|exif| in_exif(&exif)).or_else(|| in_xmp(&String::from_utf8_lossy(&xmp?)));
    code.and_then(|code| Orientation::from_exif(code.try_into().ok()?)).unwrap_or(Orientation::NoTransforms)
}

fn in_exif(mut tiff: &[u8]) -> Option<u32> {
    while let Some(rest) = tiff.strip_prefix(b"Exif\0\0") {
        tiff = rest;
    }
    let parsed = exif::Reader::new().continue_on_error(true).read_raw(tiff.to_vec());
    let fields = parsed.or_else(|error| error.distill_partial_result(drop)).ok()?;
    fields.get_field(Tag::Orientation, In::PRIMARY)?.value.get_uint(0)
}

fn in_xmp(xml: &str) -> Option<u32> {
    let after = xml.split_once("tiff:Orientation")?.1;
    after.trim_start_matches(['=', '"', '\'', '>']).chars().next()?.to_digit(10)
}

type Packet = Option<Vec<u8>>;

/// A PNG may have its EXIF and XMP after the pixels, and ImageMagick writes EXIF as text.
fn png_metadata(bytes: &[u8]) -> Option<(Packet, Packet)> {
    let mut reader = png::Decoder::new(Cursor::new(bytes)).read_info().ok()?;
    // Damage is reported when the pixels are decoded.
    _ = reader.finish();
    let info = reader.info();
    let text = |key: &str| {
        let plain = info.uncompressed_latin1_text.iter().find(|it| it.keyword == key).map(|it| it.text.clone());
        let packed = || info.compressed_latin1_text.iter().find(|it| it.keyword == key)?.get_text().ok();
        plain.or_else(packed).or_else(|| info.utf8_text.iter().find(|it| it.keyword == key)?.get_text().ok())
    };
    // Three lines of heading come before the digits.
    let profile = || hex::decode(String::from_iter(text("Raw profile type exif")?.lines().skip(3))).ok();
    let exif = info.exif_metadata.as_deref().map(<[u8]>::to_vec).or_else(profile);
    Some((exif, text("XML:com.adobe.xmp").map(String::into_bytes)))
}
