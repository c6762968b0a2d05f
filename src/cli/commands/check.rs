use std::path::{Path, PathBuf};

use crate::training::TARGET;
use crate::{Array, Checkpoint, DType, OwnWeights, Scalar, Shapes, onnx};
use anyhow::{Context, Result, bail, ensure};
use serde_json::{Value, json};

use crate::cli::backward::{BackwardArgs, GRADIENTS, apart};
use crate::cli::compiled::Compiled;
use crate::cli::device::{DeviceArgs, Session};
use crate::cli::report::Report;
use crate::cli::terminal;

#[derive(clap::Args)]
pub struct Args {
    /// Folders with model.onnx and test_data_set_N, or folders of those
    #[arg(required = true, value_name = "CASE_DIR")]
    folders: Vec<PathBuf>,
    #[command(flatten)]
    backward: BackwardArgs,
    #[command(flatten)]
    device: DeviceArgs,
}

pub fn execute(args: Args) -> Result<Report> {
    args.backward.request()?;
    let mut cases = Vec::new();
    for folder in &args.folders {
        let found = cases_in(folder)?;
        ensure!(!found.is_empty(), "`{}` holds no folder with a model.onnx", folder.display());
        cases.extend(found);
    }
    let session = args.device.open()?;
    let bar = terminal::counter("checking", cases.len());
    let (mut lines, mut entries, mut failed) = (Vec::new(), Vec::new(), 0);
    for case in &cases {
        let name = case.file_name().unwrap_or(case.as_os_str()).to_string_lossy();
        let mut dispatches = 0;
        let error = check(case, &session, &args.backward, &mut dispatches).err().map(|error| format!("{error:#}"));
        failed += usize::from(error.is_some());
        lines.push(error.as_ref().map_or(format!("ok    {name}"), |error| format!("FAIL  {name}: {error}")));
        entries.push(json!({ "name": name, "passed": error.is_none(), "dispatches": dispatches, "error": error }));
        bar.inc(1);
    }
    let passed = cases.len() - failed;
    lines.push(format!("{passed} passed, {failed} failed"));
    let json = json!({ "passed": passed, "failed": failed, "cases": Value::from(entries) });
    Ok(Report { lines, json, is_success: failed == 0 })
}

fn cases_in(folder: &Path) -> Result<Vec<PathBuf>> {
    if folder.join("model.onnx").exists() {
        return Ok(vec![folder.into()]);
    }
    Ok(subfolders(folder)?.iter().map(|folder| cases_in(folder)).collect::<Result<Vec<_>>>()?.concat())
}

fn subfolders(folder: &Path) -> Result<Vec<PathBuf>> {
    let entries = folder.read_dir().and_then(|entries| entries.map(|entry| Ok(entry?.path())).collect());
    let mut folders: Vec<PathBuf> = entries.with_context(|| format!("cannot list `{}`", folder.display()))?;
    folders.retain(|path| path.is_dir());
    folders.sort();
    Ok(folders)
}

fn check(case: &Path, session: &Session, backward: &BackwardArgs, dispatches: &mut u64) -> Result<()> {
    let model = onnx::Model::open(case.join("model.onnx"))?;
    let mut data_sets = subfolders(case)?;
    data_sets.retain(|path| path.file_name().is_some_and(|name| name.to_string_lossy().starts_with("test_data_set")));
    ensure!(!data_sets.is_empty(), "there is no test_data_set_0 to compare with");
    for data in data_sets {
        let expected = Some(data.join(GRADIENTS)).filter(|path| path.exists()).map(Checkpoint::open).transpose()?;
        let mut backward = backward.clone();
        if backward.wrt.is_empty() {
            backward.wrt.extend(expected.iter().flat_map(Checkpoint::names).map(String::from));
        }
        let file = |kind: &str, position: usize| data.join(format!("{kind}_{position}.pb"));
        let names =
            model.inputs().iter().map(|spec| spec.name.clone()).chain(backward.has_target().then(|| TARGET.into()));
        let inputs = names.enumerate().map(|(at, name)| Ok((name, onnx::read_tensor(file("input", at))?)));
        let mut inputs = inputs.collect::<Result<Vec<_>>>()?;
        let shapes = inputs
            .iter()
            .take(model.inputs().len())
            .fold(Shapes::default(), |it, (name, array)| it.example(name, array));
        inputs.extend(backward.learning_rate());
        let compiled =
            Compiled::of_graphs(&[backward.append_to(model.import(&shapes, &[])?)?], &OwnWeights, &session.goal)?;
        let mut executor = compiled.load(session)?;
        *dispatches = executor.plan().dispatch_count();
        executor.poison_arena()?;
        let (outputs, gradients) = apart(executor.run(&compiled.taken(inputs))?);
        // An appended loss is compared only where the data set has it.
        let is_expected = |&(at, _): &(usize, _)| at < model.outputs().count() || file("output", at).exists();
        for (position, (name, got)) in outputs.iter().enumerate().filter(is_expected) {
            compare(got, &onnx::read_tensor(file("output", position))?)
                .with_context(|| format!("the output `{name}`"))?;
        }
        if let Some(expected) = expected {
            ensure!(!gradients.is_empty(), "an optimiser returns no gradients to compare; leave out --optimizer");
            for (name, got) in gradients {
                let wanted = expected.read(&name)?.cast(got.dtype());
                compare(&got, &wanted).with_context(|| format!("the gradient of `{name}`"))?;
            }
        }
    }
    Ok(())
}

fn compare(got: &Array, expected: &Array) -> Result<()> {
    ensure!(got.ty() == expected.ty(), "it is {}, not {}", got.ty(), expected.ty());
    let (absolute, relative) =
        if matches!(got.dtype(), DType::F16 | DType::BF16) { (1e-3, 1e-2) } else { (1e-5, 1e-3) };
    let agree = |pair: &(Scalar, Scalar)| match *pair {
        (Scalar::Float(got), Scalar::Float(expected)) if expected.is_finite() => {
            (got - expected).abs() <= absolute + relative * expected.abs()
        }
        (Scalar::Float(got), Scalar::Float(expected)) if expected.is_nan() => got.is_nan(),
        (got, expected) => got == expected,
    };
    let mut wrong = got.scalars().zip(expected.scalars()).enumerate().filter(|(_, pair)| !agree(pair));
    if let Some((position, (got, wanted))) = wrong.next() {
        let (count, total) = (wrong.count() + 1, expected.ty().elements());
        bail!("{count} of {total} elements differ; element {position} is {got}, not {wanted}");
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn floats_agree_within_the_tolerance_and_special_values_only_with_themselves() {
        let agree = |got: f32, expected: f32| {
            compare(&Array::new([1], vec![got]).unwrap(), &Array::new([1], vec![expected]).unwrap()).is_ok()
        };
        assert!(agree(100.09, 100.0) && agree(9e-6, 0.0) && agree(f32::NAN, -f32::NAN));
        assert!(agree(f32::INFINITY, f32::INFINITY));
        assert!(!agree(100.2, 100.0) && !agree(f32::NAN, 1.0) && !agree(1.0, f32::NAN));
        assert!(!agree(f32::MAX, f32::INFINITY) && !agree(f32::NEG_INFINITY, f32::INFINITY));
    }
}
