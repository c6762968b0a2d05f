//! The options that say how photos become a model's input.

use std::path::PathBuf;

use clap::Args;

use crate::PhotoSettings;
use crate::cli::shapes::sizes;
use crate::data::{Interpolation, Resize};

#[derive(Args)]
#[command(next_help_heading = "Photos (a built-in brings its own settings; an ONNX model must be told)")]
pub struct ImageArgs {
    /// Resize the shorter side to N, or the whole photo to HxW; within:HxW and around:HxW keep its proportions
    #[arg(long, value_name = "N|HxW", value_parser = resize)]
    resize: Option<Resize>,
    /// Keep this centre of the resized photo [default with --resize: a square of N, or all of HxW]
    #[arg(long, value_name = "N|HxW", value_parser = crop)]
    crop: Option<[usize; 2]>,
    /// nearest, bilinear, bicubic or lanczos [default for ONNX: bilinear]
    #[arg(long, value_name = "KIND", value_parser = interpolation)]
    interpolation: Option<Interpolation>,
    /// Subtracted from values between 0 and 1; one number, or one for each channel
    #[arg(long, value_name = "R,G,B", value_parser = channels, allow_hyphen_values = true)]
    mean: Option<[f32; 3]>,
    /// What the values are then divided by
    #[arg(long, value_name = "R,G,B", value_parser = channels)]
    std: Option<[f32; 3]>,
    /// Take these settings from timm's config.json
    #[arg(long, value_name = "FILE")]
    preprocess: Option<PathBuf>,
}

impl From<ImageArgs> for PhotoSettings {
    fn from(ImageArgs { resize, crop, interpolation, mean, std, preprocess }: ImageArgs) -> Self {
        Self { resize, crop, interpolation, mean, std, config: preprocess }
    }
}

fn resize(text: &str) -> Result<Resize, String> {
    match text.split_once(':') {
        Some(("within", size)) => crop(size).map(Resize::Within),
        Some(("around", size)) => crop(size).map(Resize::Around),
        _ if text.contains(['x', ',']) => crop(text).map(Resize::Exact),
        _ => crop(text).map(|[side, _]| Resize::ShorterSide(side)),
    }
}

fn crop(text: &str) -> Result<[usize; 2], String> {
    match sizes(text)?[..] {
        [side] => Ok([side; 2]),
        [height, width] => Ok([height, width]),
        _ => Err("write it as 224 or 224x224".into()),
    }
}

fn interpolation(text: &str) -> Result<Interpolation, serde_json::Error> {
    serde_json::from_value(text.into())
}

fn channels(text: &str) -> Result<[f32; 3], String> {
    match text.split(',').map(|part| part.trim().parse()).collect::<Result<Vec<f32>, _>>().as_deref() {
        Ok(&[all]) => Ok([all; 3]),
        Ok(&[red, green, blue]) => Ok([red, green, blue]),
        _ => Err("write it as 0.5 or 0.485,0.456,0.406".into()),
    }
}
