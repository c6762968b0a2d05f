//! From a photo to a model's input, as torchvision's and timm's evaluation transforms do it.

use std::fmt;
use std::path::Path;

use fast_image_resize::images::{TypedImage, TypedImageRef};
use fast_image_resize::pixels::U8x3;
use fast_image_resize::{FilterType, ResizeAlg, ResizeOptions, Resizer};
use serde::{Deserialize, Serialize};
use tenure_core::foreign::stand_in;
use tenure_core::shape::join;
use tenure_core::{Array, PlainWords, Remedy, Setting};

use crate::FileError;
use crate::file::read_with;
use crate::image::RgbImage;

const LONGEST_SIDE: usize = 16_384;

/// Sizes are height, then width. Trained models store this as JSON, so its names are a file format.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Preprocess {
    pub resize: Resize,
    /// The centre that is kept of the resized image, padded with black if that is smaller; none keeps all of it.
    pub crop: Option<[usize; 2]>,
    pub interpolation: Interpolation,
    /// Per channel, of values from 0 to 1.
    pub mean: [f32; 3],
    pub std: [f32; 3],
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Resize {
    ShorterSide(usize),
    Exact([usize; 2]),
    /// The largest size within this one that has the photo's proportions. The crop is filled up with the mean.
    Within([usize; 2]),
    /// The smallest size around this one that has the photo's proportions.
    Around([usize; 2]),
}

impl Resize {
    fn of(self, own: [usize; 2]) -> [usize; 2] {
        let proportional = |size: [usize; 2], choose: fn(f64, f64) -> f64| {
            let ratio = choose(own[0] as f64 / size[0] as f64, own[1] as f64 / size[1] as f64);
            own.map(|length| ((length as f64 / ratio).round_ties_even() as usize).max(1))
        };
        match self {
            Self::ShorterSide(side) => own.map(|length| side.saturating_mul(length) / own[0].min(own[1]).max(1)),
            Self::Exact(size) => size,
            Self::Within(size) => proportional(size, f64::max),
            Self::Around(size) => proportional(size, f64::min),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Interpolation {
    Nearest,
    Bilinear,
    Bicubic,
    Lanczos,
}

impl Preprocess {
    /// With ImageNet's statistics: keeps `crop_share` of the shorter side, or with none stretches the whole image.
    pub fn imagenet(size: [usize; 2], crop_share: Option<f64>, interpolation: Interpolation) -> Self {
        let resize = crop_share.map_or(Resize::Exact(size), |share| {
            let sides = size.map(|side| (side as f64 / share) as usize);
            if sides[0] == sides[1] { Resize::ShorterSide(sides[0]) } else { Resize::Exact(sides) }
        });
        let (mean, std) = ([0.485, 0.456, 0.406], [0.229, 0.224, 0.225]);
        Self { resize, crop: crop_share.map(|_| size), interpolation, mean, std }
    }

    /// Reads the `config.json` that timm publishes with a model.
    pub fn from_timm_config(path: impl AsRef<Path>) -> Result<Self, FileError> {
        let parsed = read_with(path.as_ref(), |bytes| Self::from_timm_json(&bytes));
        let by_hand = [Setting::Resize, Setting::Crop, Setting::Mean, Setting::Std].map(Remedy::Give);
        parsed.map_err(|error| error.trying([Remedy::other("timm's config.json"), Remedy::Together(by_hand.into())]))
    }

    /// From the content of such a file, or from its `pretrained_cfg` alone.
    pub fn from_timm_json(bytes: &[u8]) -> Result<Self, String> {
        #[derive(Deserialize)]
        struct Config {
            input_size: [usize; 3],
            interpolation: Interpolation,
            crop_pct: f64,
            crop_mode: Option<String>,
            mean: [f32; 3],
            std: [f32; 3],
        }
        let json: serde_json::Value = serde_json::from_str(&encoding_rs::UTF_8.decode(bytes).0)
            .map_err(|error| stand_in(bytes).map_or_else(|| error.to_string(), String::from))?;
        let config = Config::deserialize(json.get("pretrained_cfg").unwrap_or(&json));
        let Config { input_size: [_, height, width], interpolation, crop_pct, crop_mode, mean, std } =
            config.map_err(|error| error.to_string())?;
        let scaled = [height, width].map(|side| (side as f64 / crop_pct) as usize);
        let resize = match crop_mode.as_deref().unwrap_or("center") {
            "center" if scaled[0] == scaled[1] => Resize::ShorterSide(scaled[0]),
            "center" => Resize::Around(scaled),
            "squash" => Resize::Exact(scaled),
            "border" => Resize::Within(scaled),
            mode => return Err(format!("the crop mode `{mode}` is not supported")),
        };
        Ok(Self { resize, crop: Some([height, width]), interpolation, mean, std })
    }

    /// The settings that ask for it.
    pub fn settings(&self) -> Remedy {
        let resize = match self.resize {
            Resize::ShorterSide(side) => side.to_string(),
            Resize::Exact(size) => join(size, "x"),
            Resize::Within(size) => format!("within:{}", join(size, "x")),
            Resize::Around(size) => format!("around:{}", join(size, "x")),
        };
        let mut settings = vec![Remedy::Set(Setting::Resize, resize)];
        settings.extend(self.crop.map(|size| Remedy::Set(Setting::Crop, join(size, "x"))));
        settings.push(Remedy::Set(Setting::Interpolation, format!("{:?}", self.interpolation).to_lowercase()));
        settings.push(Remedy::Set(Setting::Mean, join(self.mean, ",")));
        settings.push(Remedy::Set(Setting::Std, join(self.std, ",")));
        Remedy::Together(settings)
    }

    /// The size of every prepared photo, if they all have one.
    pub fn size(&self) -> Option<[usize; 2]> {
        if let Resize::Exact(size) = self.resize { self.crop.or(Some(size)) } else { self.crop }
    }

    /// As [`size`](Self::size), or why these settings would fail for every photo.
    pub fn checked_size(&self) -> Result<[usize; 2], String> {
        self.apply(&RgbImage::new(1, 1))?;
        self.size().ok_or_else(|| "the photos would differ in size; give a crop".into())
    }

    /// Reads a photo into an array of `1 x 3 x height x width`.
    pub fn load(&self, path: impl AsRef<Path>) -> Result<Array, FileError> {
        let image = crate::image::read(&path)?;
        self.apply(&image).map_err(|cause| FileError::new("prepare", path.as_ref(), cause))
    }

    pub(crate) fn apply(&self, image: &RgbImage) -> Result<Array, String> {
        let resized = self.resize.of([image.height() as usize, image.width() as usize]);
        let size @ [height, width] = self.crop.unwrap_or(resized);
        if resized.contains(&0) || !size.iter().all(|side| (1..=LONGEST_SIDE).contains(side)) {
            return Err(format!(
                "cannot take {height}x{width} from the resized {}x{}; give sides from 1 to {LONGEST_SIDE}",
                resized[0], resized[1]
            ));
        }
        if self.std.iter().any(|std| !std.is_normal()) || self.mean.iter().any(|mean| !mean.is_finite()) {
            return Err("the mean and the standard deviation must be finite, and the latter not zero".into());
        }
        let kept = [0, 1].map(|axis| size[axis].min(resized[axis]));
        let mut prepared = self.centre(image, resized, kept)?;
        if kept != size {
            let is_bordered = matches!(self.resize, Resize::Within(_));
            let fill = self.mean.map(|mean| if is_bordered { (255.0 * mean).round_ties_even() as u8 } else { 0 });
            let mut padded = RgbImage::from_pixel(width as u32, height as u32, fill.into());
            let [top, left] = [0, 1].map(|axis| (size[axis] - kept[axis]) as i64 / 2);
            image::imageops::replace(&mut padded, &prepared, left, top);
            prepared = padded;
        }
        let plane = |channel: usize| {
            let samples = prepared.as_raw()[channel..].iter().step_by(3);
            samples.map(move |&sample| (f32::from(sample) / 255.0 - self.mean[channel]) / self.std[channel])
        };
        Array::new([1, 3, height, width], (0..3).flat_map(plane).collect()).map_err(|error| error.to_string())
    }

    /// The centre of the image at the size `resized`. Only that is computed, so a panorama costs no more than a square.
    fn centre(&self, image: &RgbImage, resized: [usize; 2], [height, width]: [usize; 2]) -> Result<RgbImage, String> {
        let own = [image.height() as usize, image.width() as usize];
        let window = |axis: usize, kept: usize| {
            let (start, scale) =
                (((resized[axis] - kept) as f64 / 2.0).round_ties_even(), own[axis] as f64 / resized[axis] as f64);
            (start * scale, (kept as f64 * scale).min(own[axis] as f64 - start * scale))
        };
        let ((top, rows), (left, columns)) = (window(0, height), window(1, width));
        let algorithm = match self.interpolation {
            Interpolation::Nearest => ResizeAlg::Nearest,
            Interpolation::Bilinear => ResizeAlg::Convolution(FilterType::Bilinear),
            Interpolation::Bicubic => ResizeAlg::Convolution(FilterType::CatmullRom),
            Interpolation::Lanczos => ResizeAlg::Convolution(FilterType::Lanczos3),
        };
        // The typed call compiles the filters of one kind of pixel, where the other takes a minute for all kinds.
        let source = TypedImageRef::<U8x3>::from_buffer(image.width(), image.height(), image);
        let source = source.map_err(|error| error.to_string())?;
        let mut target = RgbImage::new(width as u32, height as u32);
        let mut view =
            TypedImage::<U8x3>::from_buffer(width as u32, height as u32, &mut target).expect("the sizes agree");
        let options = ResizeOptions::new().resize_alg(algorithm).crop(left, top, columns, rows);
        Resizer::new().resize_typed(&source, &mut view, &options).map_err(|error| error.to_string())?;
        Ok(target)
    }
}

impl fmt::Display for Preprocess {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.settings().worded(&PlainWords))
    }
}
