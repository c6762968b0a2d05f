//! How photos become a model's input: the model's own settings, overruled by the user's.

use std::path::PathBuf;

use super::Model;
use crate::data::{Interpolation, Preprocess, Resize};
use crate::failure::{Failure, Result};
use crate::monitor::Notice;
use crate::{Remedy, Setting};

/// Whatever is not given comes from the `config`, or else from the model.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct PhotoSettings {
    pub resize: Option<Resize>,
    pub crop: Option<[usize; 2]>,
    pub interpolation: Option<Interpolation>,
    pub mean: Option<[f32; 3]>,
    pub std: Option<[f32; 3]>,
    /// timm's `config.json`.
    pub config: Option<PathBuf>,
}

impl PhotoSettings {
    pub fn is_any_given(&self) -> bool {
        *self != Self::default()
    }

    pub fn preprocess(&self, model: &Model) -> Result<Preprocess> {
        self.preprocess_from(model, None)
    }

    /// Images that all have `own_size` keep it, unless a setting says otherwise.
    pub(crate) fn preprocess_from(&self, model: &Model, own_size: Option<[usize; 2]>) -> Result<Preprocess> {
        if self.mean.is_some_and(|mean| mean.iter().any(|&value| value > 1.0)) {
            let warning = "the mean and the standard deviation are of values from 0 to 1; divide yours by 255";
            model.monitor.notice(Notice::Warning(warning.into()));
        }
        let resize = self.resize.or(own_size.filter(|_| self.config.is_none()).map(Resize::Exact));
        let base = self.base(model)?;
        let base = base.as_ref();
        let usual_crop = match resize {
            Some(Resize::ShorterSide(side)) => Some([side; 2]),
            Some(Resize::Within(size) | Resize::Around(size)) => Some(size),
            Some(Resize::Exact(_)) => None,
            None => base.and_then(|base| base.crop),
        };
        let preprocess = Preprocess {
            resize: resize.or(base.map(|base| base.resize)).ok_or_else(untold)?,
            crop: self.crop.or(usual_crop),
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

    /// What fills the gaps. The model is not asked where there are none, since that may take a download.
    fn base(&self, model: &Model) -> Result<Option<Preprocess>> {
        let is_complete = self.resize.is_some() && self.interpolation.is_some() && self.mean.and(self.std).is_some();
        match &self.config {
            Some(path) => Ok(Some(Preprocess::from_timm_config(path)?)),
            None if is_complete => Ok(None),
            None => model.preprocess(),
        }
    }
}

fn untold() -> Failure {
    let torchvision = Preprocess::imagenet([224; 2], Some(0.875), Interpolation::Bilinear).settings();
    Failure::settings("an ONNX model does not say how its photos were prepared")
        .trying([Remedy::set(Setting::Preprocess, "config.json"), torchvision.to("match torchvision's classifiers")])
}

/// Only a config or `within:` pads, since a larger crop is likelier a slip.
fn check_fits([height, width]: [usize; 2], resize: Resize) -> Result<()> {
    let least = match resize {
        Resize::ShorterSide(side) => [side; 2],
        Resize::Exact(size) | Resize::Around(size) => size,
        Resize::Within(_) => return Ok(()),
    };
    let [rows, columns] = least;
    if height > rows || width > columns {
        return Err(Failure::unsuitable(format!(
            "cannot take {height}x{width} from {rows}x{columns}; a crop must fit"
        )));
    }
    Ok(())
}
