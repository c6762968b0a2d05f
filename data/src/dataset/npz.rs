//! An `.npz` file with `x` and `y`, and optionally `x_test` and `y_test`.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use tenure_core::foreign::{explain, start_of};
use tenure_core::{Array, DType};
use zip::ZipArchive;

use super::{Dataset, SampleInputs, Samples, interleaved};
use crate::FileError;
use crate::npy::NpyArray;

pub(super) fn read(path: &Path) -> Result<Dataset, FileError> {
    let read = || {
        let file = File::open(path).map_err(|error| error.to_string())?;
        let start = start_of(&file).map_err(|error| error.to_string())?;
        let advice = "write one with numpy.savez(path, x=x, y=y), or give an unpacked folder";
        let mut archive = ZipArchive::new(file).map_err(|_| explain(&start, ".npz file", advice))?;
        let has = |name: &str| archive.index_for_name(&format!("{name}.npy")).is_some();
        // Keras names the training part too.
        let (train_suffix, has_test) =
            (if has("x_train") && !has("x") { "_train" } else { "" }, has("x_test") || has("y_test"));
        let train = samples(&mut archive, path, train_suffix)?;
        let test = has_test.then(|| samples(&mut archive, path, "_test")).transpose()?;
        Ok(Dataset { train, test, class_names: Vec::new() })
    };
    read().map_err(|cause: String| FileError::new("read", path, cause))
}

fn samples(archive: &mut ZipArchive<File>, path: &Path, suffix: &str) -> Result<Samples, String> {
    let mut entry = |name: &str| {
        let (name, mut bytes) = (format!("{name}{suffix}"), Vec::new());
        let mut file =
            archive.by_name(&format!("{name}.npy")).map_err(|_| format!("it has no array named `{name}`"))?;
        file.read_to_end(&mut bytes)
            .map_err(|error| error.to_string())
            .and_then(|_| NpyArray::parse(bytes))
            .map_err(|cause| format!("`{name}`: {cause}"))
    };
    let (x, y) = (entry("x")?, entry("y")?.decode()?);
    if x.ty.shape.is_empty() || x.ty.shape.first() != y.shape().first() {
        return Err(format!(
            "`x{suffix}` is {} and `y{suffix}` is {}, but they need one row for each sample",
            x.ty,
            y.ty()
        ));
    }
    let inputs = if x.ty.dtype == DType::U8 { pixels(x)? } else { SampleInputs::Rows(x.decode()?) };
    let targets = match (y.shape(), y.dtype().is_float()) {
        (&[rows] | &[rows, 1], false) => y.cast(DType::I64).reshape([rows]),
        (&[rows], true) => y.reshape([rows, 1]),
        (_, false) => Ok(y.cast(DType::I64)),
        (_, true) => Ok::<Array, _>(y),
    };
    let origin = path.join(format!("y{suffix}"));
    Ok(Samples { origin, inputs, targets: targets.map_err(|error| error.to_string())? })
}

fn pixels(x: NpyArray) -> Result<SampleInputs, String> {
    let ty = x.ty.clone();
    let is_whole = tenure_core::shape::checked_elements(&ty.shape).ok() == Some(x.bytes.len());
    let bytes = if is_whole && !x.is_column_major { x.bytes } else { x.decode()?.to_le_bytes() };
    Ok(match ty.shape[..] {
        _ if bytes.is_empty() => return Err("its images are empty".into()),
        [_, 3, height, width] if width != 3 => {
            SampleInputs::Pixels([height, width], bytes.chunks(3 * height * width).flat_map(interleaved).collect())
        }
        [_, height, width, 3] if height != 3 => SampleInputs::Pixels([height, width], bytes),
        [_, height, width] | [_, 1, height, width] | [_, height, width, 1] => {
            SampleInputs::Pixels([height, width], bytes.into_iter().flat_map(|grey| [grey; 3]).collect())
        }
        _ => {
            return Err(format!(
                "{ty} is not clearly grey or RGB images; save `x` as floats, which are used as they are"
            ));
        }
    })
}
