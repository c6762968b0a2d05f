//! Runs ONNX test directories, and compares the results with the ones that they hold.

use std::path::{Path, PathBuf};

use super::compiled::Compiled;
use super::run::{GRADIENTS, apart};
use crate::failure::{Cause, Failure, Result};
use crate::monitor::Unit;
use crate::training::TARGET;
use crate::{Array, Checkpoint, Choices, DType, Gradients, OwnWeights, Remedy, Scalar, Session, Setting, Shapes, onnx};

#[derive(Debug)]
#[non_exhaustive]
pub struct CaseResult {
    pub name: String,
    /// Of the last data set that compiled.
    pub dispatches: u64,
    pub failure: Option<Failure>,
}

/// `folders` hold `model.onnx` and `test_data_set_N`, or folders that do.
pub fn check(folders: &[PathBuf], gradients: &Gradients, choices: &Choices) -> Result<Vec<CaseResult>> {
    let mut cases = Vec::new();
    for folder in folders {
        let found = cases_in(folder)?;
        if found.is_empty() {
            return Err(Failure::unsuitable(format!("`{}` holds no folder with a model.onnx", folder.display())));
        }
        cases.extend(found);
    }
    let (session, mut results) = (choices.open()?, Vec::new());
    let progress = choices.monitor.begin("checking", Unit::Items);
    for case in &cases {
        progress.set(results.len() as u64, cases.len() as u64);
        let (name, mut dispatches) = (case.file_name().unwrap_or(case.as_os_str()).to_string_lossy().into(), 0);
        let failure = check_case(case, gradients, &session, &mut dispatches).err();
        results.push(CaseResult { name, dispatches, failure });
    }
    Ok(results)
}

fn cases_in(folder: &Path) -> Result<Vec<PathBuf>> {
    if folder.join("model.onnx").exists() {
        return Ok(vec![folder.into()]);
    }
    Ok(subfolders(folder)?.iter().map(|folder| cases_in(folder)).collect::<Result<Vec<_>>>()?.concat())
}

fn subfolders(folder: &Path) -> Result<Vec<PathBuf>> {
    let entries = folder.read_dir().and_then(|entries| entries.map(|entry| Ok(entry?.path())).collect());
    let mut folders: Vec<PathBuf> =
        entries.map_err(|error| Failure::from(error).within(format!("cannot list `{}`", folder.display())))?;
    folders.retain(|path| path.is_dir());
    folders.sort();
    Ok(folders)
}

fn check_case(case: &Path, gradients: &Gradients, session: &Session, dispatches: &mut u64) -> Result<()> {
    let model = onnx::Model::open(case.join("model.onnx"))?;
    let mut data_sets = subfolders(case)?;
    data_sets.retain(|path| path.file_name().is_some_and(|name| name.to_string_lossy().starts_with("test_data_set")));
    if data_sets.is_empty() {
        return Err(Failure::unsuitable("there is no test_data_set_0 to compare with"));
    }
    for folder in data_sets {
        let data = DataSet::open(folder)?;
        let gradients = data.with_its_gradients(gradients);
        let (inputs, shapes) = data.inputs(&model, &gradients)?;
        let graph = gradients.append_to(model.import(&shapes, &[])?)?;
        let compiled = Compiled::of_graphs(&[graph], &OwnWeights, &session.planner)?;
        let mut executor = compiled.load(session)?;
        *dispatches = executor.plan().dispatch_count();
        executor.poison_arena()?;
        let (outputs, gradients) = apart(executor.run(&compiled.taken(inputs))?);
        data.compare_outputs(&outputs, model.outputs().count())?;
        data.compare_gradients(&gradients)?;
    }
    Ok(())
}

struct DataSet {
    folder: PathBuf,
    gradients: Option<Checkpoint>,
}

impl DataSet {
    fn open(folder: PathBuf) -> Result<Self> {
        let gradients = Some(folder.join(GRADIENTS)).filter(|path| path.exists()).map(Checkpoint::open).transpose()?;
        Ok(Self { folder, gradients })
    }

    /// Unless other tensors were named, those whose gradients it holds are asked for.
    fn with_its_gradients(&self, asked: &Gradients) -> Gradients {
        let mut gradients = asked.clone();
        for name in self.gradients.iter().flat_map(Checkpoint::names) {
            if asked.request.as_ref().is_none_or(|request| request.wrt.is_empty()) {
                gradients.request.get_or_insert_default().wrt.push(name.into());
            }
        }
        gradients
    }

    fn inputs(&self, model: &onnx::Model, gradients: &Gradients) -> Result<(Vec<(String, Array)>, Shapes)> {
        let (mut inputs, mut shapes) = (Vec::new(), Shapes::default());
        for spec in model.inputs() {
            let array = onnx::read_tensor(self.file("input", inputs.len()))?;
            shapes = shapes.example(&spec.name, &array);
            inputs.push((spec.name.clone(), array));
        }
        if gradients.has_target() {
            inputs.push((TARGET.into(), onnx::read_tensor(self.file("input", inputs.len()))?));
        }
        inputs.extend(gradients.rate_input());
        Ok((inputs, shapes))
    }

    /// An appended loss, which follows the model's `own` outputs, is compared only where the data set has it.
    fn compare_outputs(&self, outputs: &[(String, Array)], own: usize) -> Result<()> {
        for (position, (name, got)) in outputs.iter().enumerate() {
            let file = self.file("output", position);
            if position < own || file.exists() {
                compare(got, &onnx::read_tensor(file)?).map_err(|it| it.within(format!("the output `{name}`")))?;
            }
        }
        Ok(())
    }

    fn compare_gradients(&self, gradients: &[(String, Array)]) -> Result<()> {
        let Some(expected) = &self.gradients else { return Ok(()) };
        if gradients.is_empty() {
            return Err(Failure::settings("an optimiser returns no gradients to compare")
                .trying([Remedy::Omit(Setting::Optimizer)]));
        }
        for (name, got) in gradients {
            compare(got, &expected.read(name)?.cast(got.dtype()))
                .map_err(|it| it.within(format!("the gradient of `{name}`")))?;
        }
        Ok(())
    }

    fn file(&self, kind: &str, position: usize) -> PathBuf {
        self.folder.join(format!("{kind}_{position}.pb"))
    }
}

fn compare(got: &Array, expected: &Array) -> Result<()> {
    if got.ty() != expected.ty() {
        return Err(Failure::new(Cause::WrongResult, format!("it is {}, not {}", got.ty(), expected.ty())));
    }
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
        let problem = format!("{count} of {total} elements differ; element {position} is {got}, not {wanted}");
        return Err(Failure::new(Cause::WrongResult, problem));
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
