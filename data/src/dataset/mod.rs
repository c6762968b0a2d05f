//! Training data: class folders, `.npz` files and CIFAR-10.

mod augment;
mod cifar;
mod folders;
mod npz;
mod pickle;

use std::hash::Hasher;
use std::path::{Path, PathBuf};

use tenure_core::{Remedy, Setting};

pub use augment::Augment;
use tenure_core::Array;
use twox_hash::XxHash64;

use crate::image::RgbImage;
use crate::{FileError, Preprocess, photos};

pub struct Dataset {
    pub train: Samples,
    pub test: Option<Samples>,
    /// Empty where the classes have only numbers.
    pub class_names: Vec<String>,
}

pub struct Samples {
    /// The file or folder, for messages.
    pub origin: PathBuf,
    inputs: SampleInputs,
    /// One `i64` label, or a row of floats, for each sample.
    pub targets: Array,
}

enum SampleInputs {
    /// Used as they are.
    Rows(Array),
    /// RGB images of one height and width, one after another.
    Pixels([usize; 2], Vec<u8>),
    Photos(Vec<PathBuf>),
}

/// What kind of inputs a data set has.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Content {
    /// Arrays that need no preparation.
    Arrays,
    /// Images of this height and width.
    Pixels([usize; 2]),
    Photos,
}

impl Dataset {
    /// Takes an `.npz` file, a folder that is or holds CIFAR-10's, or a folder of class folders.
    pub fn open(path: impl AsRef<Path>) -> Result<Self, FileError> {
        let path = path.as_ref();
        let dataset = match cifar::find(path) {
            _ if !path.is_dir() => npz::read(path)?,
            Some((folder, format)) => cifar::read(&folder, format)?,
            None => folders::read(path)?,
        };
        if let Some(empty) = dataset.parts().find(|samples| samples.is_empty()) {
            return Err(FileError::new("use", &empty.origin, "it holds no samples"));
        }
        Ok(dataset)
    }

    pub fn parts(&self) -> impl Iterator<Item = &Samples> {
        [&self.train].into_iter().chain(&self.test)
    }

    /// The number of classes, or of values in each target.
    pub fn width(&self) -> usize {
        let labels = self.parts().filter_map(|samples| samples.targets.as_ints()).flatten();
        let by_labels =
            labels.max().map(|&largest| usize::try_from(largest).map_or(1, |largest| largest.saturating_add(1)));
        let by_names = Some(self.class_names.len()).filter(|&count| count > 0);
        by_names.or(by_labels).unwrap_or_else(|| self.train.targets.ty().elements() / self.train.len())
    }

    /// Names the first sample whose label is not below `classes`.
    pub fn check_labels(&self, classes: usize) -> Result<(), FileError> {
        for samples in self.parts() {
            let labels = samples.targets.as_ints().unwrap_or_default();
            if let Some(position) = labels.iter().position(|&label| !(0..classes as i64).contains(&label)) {
                let (sample, label, last) = (samples.name_of(position), labels[position], classes.saturating_sub(1));
                let cause = format!("{sample} has the label {label}, but the classes are 0 to {last}");
                return Err(FileError::new("use", &samples.origin, cause)
                    .trying([Remedy::other("fixing it"), Remedy::Give(Setting::Classes)]));
            }
        }
        Ok(())
    }

    /// The first class that no training sample has.
    pub fn empty_class(&self) -> Option<usize> {
        let present = std::collections::HashSet::<_>::from_iter(self.train.targets.as_ints()?);
        (0..self.width()).find(|&class| !present.contains(&(class as i64)))
    }
}

impl Samples {
    pub fn len(&self) -> usize {
        self.targets.shape()[0]
    }

    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    pub fn content(&self) -> Content {
        match self.inputs {
            SampleInputs::Rows(_) => Content::Arrays,
            SampleInputs::Pixels(size, _) => Content::Pixels(size),
            SampleInputs::Photos(_) => Content::Photos,
        }
    }

    /// One sample's input, as a batch of one. Only [`Content::Arrays`] can do without `preprocess`.
    pub fn input(&self, position: usize, preprocess: Option<&Preprocess>) -> Result<Array, FileError> {
        let input = match (&self.inputs, preprocess) {
            _ if position >= self.len() => Err(format!("it has no sample {position}")),
            (SampleInputs::Rows(rows), _) => Ok(rows.row(position).expect("there is a row for each target")),
            (&SampleInputs::Pixels([height, width], ref pixels), Some(preprocess)) => {
                let own = pixels[position * 3 * height * width..][..3 * height * width].to_vec();
                preprocess.apply(&RgbImage::from_raw(width as u32, height as u32, own).expect("the sizes agree"))
            }
            (SampleInputs::Photos(files), Some(preprocess)) => return preprocess.load(&files[position]),
            (_, None) => Err("its images need preprocessing".into()),
        };
        input.map_err(|cause| FileError::new("prepare", &self.origin, cause))
    }

    /// The XXH64 of all inputs and targets. It reads every photo.
    pub fn fingerprint(&self) -> Result<u64, FileError> {
        let mut hasher = XxHash64::with_seed(0);
        match &self.inputs {
            SampleInputs::Rows(rows) => (0..self.len())
                .filter_map(|position| rows.row(position))
                .for_each(|row| hasher.write(&row.to_le_bytes())),
            SampleInputs::Pixels(_, pixels) => hasher.write(pixels),
            SampleInputs::Photos(files) => {
                for fingerprint in photos::fingerprints(Path::new(""), files) {
                    hasher.write(&fingerprint?.to_le_bytes());
                }
            }
        }
        hasher.write(&self.targets.to_le_bytes());
        Ok(hasher.finish())
    }

    fn name_of(&self, position: usize) -> String {
        match &self.inputs {
            SampleInputs::Photos(files) => format!("`{}`", files[position].display()),
            _ => format!("sample {position}"),
        }
    }

    fn labelled(origin: &Path, inputs: SampleInputs, labels: Vec<i64>) -> Result<Self, FileError> {
        let targets = Array::from_ints([labels.len()], labels).map_err(|cause| FileError::new("use", origin, cause))?;
        Ok(Self { origin: origin.into(), inputs, targets })
    }
}

/// One image's red, green and blue planes, as pixels.
fn interleaved(planes: &[u8]) -> impl Iterator<Item = u8> {
    let area = planes.len() / 3;
    (0..area).flat_map(move |pixel| [0, 1, 2].map(|channel| planes[channel * area + pixel]))
}
