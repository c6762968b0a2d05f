//! The options that say how photos become a model's input.

use std::path::PathBuf;

use crate::data::{Interpolation, Preprocess, Resize};
use anyhow::{Result, ensure};
use clap::Args;

use crate::cli::model::Model;
use crate::cli::report::Usage;
use crate::cli::shapes::sizes;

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

impl ImageArgs {
    pub fn is_any_given(&self) -> bool {
        let sizes = self.resize.is_some() || self.crop.is_some() || self.interpolation.is_some();
        sizes || self.mean.or(self.std).is_some() || self.preprocess.is_some()
    }

    pub fn preprocess(&self, model: &Model) -> Result<Preprocess> {
        self.preprocess_from(model, None)
    }

    /// Images that all have `own_size` keep it, unless an option says otherwise.
    pub fn preprocess_from(&self, model: &Model, own_size: Option<[usize; 2]>) -> Result<Preprocess> {
        if self.mean.is_some_and(|mean| mean.iter().any(|&value| value > 1.0)) {
            eprintln!("warning: --mean and --std are of values from 0 to 1; divide yours by 255");
        }
        let resize = self.resize.or(own_size.filter(|_| self.preprocess.is_none()).map(Resize::Exact));
        let base = match &self.preprocess {
            Some(path) => Some(Preprocess::from_timm_config(path)?),
            None if self.resize.is_some() && self.interpolation.is_some() && self.mean.and(self.std).is_some() => None,
            None => model.preprocess()?,
        };
        let base = base.as_ref();
        let untold = || {
            let example = Preprocess::imagenet([224; 2], Some(0.875), Interpolation::Bilinear);
            Usage(format!(
                "an ONNX model does not say how its photos were prepared; give --preprocess config.json, \
                 or --resize, --mean and --std\n  torchvision's classifiers take {example}"
            ))
        };
        let crop = match resize {
            Some(Resize::ShorterSide(side)) => Some([side; 2]),
            Some(Resize::Within(size) | Resize::Around(size)) => Some(size),
            Some(Resize::Exact(_)) => None,
            None => base.and_then(|base| base.crop),
        };
        let preprocess = Preprocess {
            resize: resize.or(base.map(|base| base.resize)).ok_or_else(untold)?,
            crop: self.crop.or(crop),
            interpolation: self
                .interpolation
                .or(base.map(|base| base.interpolation))
                .unwrap_or(Interpolation::Bilinear),
            mean: self.mean.or(base.map(|base| base.mean)).ok_or_else(untold)?,
            std: self.std.or(base.map(|base| base.std)).ok_or_else(untold)?,
        };
        self.crop.iter().try_for_each(|&crop| check_fits(crop, preprocess.resize))?;
        Ok(preprocess)
    }
}

/// Only a config or `within:` pads, since a larger `--crop` is likelier a slip.
fn check_fits([height, width]: [usize; 2], resize: Resize) -> Result<()> {
    let least = match resize {
        Resize::ShorterSide(side) => [side; 2],
        Resize::Exact(size) | Resize::Around(size) => size,
        Resize::Within(_) => return Ok(()),
    };
    let [rows, columns] = least;
    ensure!(height <= rows && width <= columns, "cannot take {height}x{width} from {rows}x{columns}; a crop must fit");
    Ok(())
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
