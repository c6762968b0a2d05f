use std::collections::BTreeMap;
use std::path::PathBuf;

use crate::data::{Preprocess, npy};
use crate::interp::concat;
use crate::plan::Port;
use crate::training::GRADIENT_PREFIX;
use crate::{Array, Bytes, InputError};
use anyhow::{Result, bail, ensure};
use serde_json::{Map, Value, json};

use crate::cli::backward::{BackwardArgs, GRADIENTS, apart, write_gradients};
use crate::cli::compiled::Compiled;
use crate::cli::device::DeviceArgs;
use crate::cli::images::ImageArgs;
use crate::cli::inputs::Inputs;
use crate::cli::model::{Model, ModelArgs};
use crate::cli::predictions::{Prediction, likeliest};
use crate::cli::report::Report;
use crate::cli::results::{Kind, RUN_NOTE, check_replaceable};
use crate::cli::shapes::ShapeArgs;
use crate::cli::terminal::{self, table};
use crate::cli::training::folder::MODEL;
use crate::cli::training::state::State;
use crate::cli::weights::WeightUse;

const VALUES_SHOWN: usize = 6;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    model: ModelArgs,
    /// Photos, or one .npy file for each input
    #[arg(value_name = "[NAME=]FILE")]
    files: Vec<PathBuf>,
    /// Write each output to DIR/NAME.npy, and gradients to DIR/gradients.safetensors
    #[arg(short = 'o', long, value_name = "DIR")]
    out: Option<PathBuf>,
    #[command(flatten)]
    shapes: ShapeArgs,
    #[command(flatten)]
    backward: BackwardArgs,
    #[command(flatten)]
    device: DeviceArgs,
    #[command(flatten)]
    images: ImageArgs,
}

struct Results {
    outputs: Vec<(String, Array)>,
    planned: Bytes,
    /// Where the weights after an optimiser's step were written.
    updated: Option<PathBuf>,
}

pub fn execute(args: Args) -> Result<Report> {
    let model = args.model.open(WeightUse::PretrainedByDefault)?;
    let specs = model.inputs();
    let mut inputs = Inputs::read(&args.files, &args.backward.input_names(&model))?;
    inputs.arrays.extend(args.backward.learning_rate());
    if let Some(spec) = specs.iter().find(|spec| !inputs.has(&spec.name)) {
        bail!(InputError::Missing { name: spec.name.clone(), expected: spec.describe() });
    }
    if inputs.photos.is_none() && args.images.is_any_given() {
        eprintln!("warning: the options for photos do not change an .npy file, which is used as it is");
    }
    let Results { outputs, planned, updated } = match &inputs.photos {
        // A gradient is of the whole batch.
        Some((name, files)) if args.backward.request()?.is_some() => {
            let photos = (name.clone(), batch_of(files, &args.images.preprocess(&model)?)?);
            run_arrays(&args, &model, [vec![photos], inputs.arrays.clone()].concat())?
        }
        Some((name, files)) => run_photos(&args, &model, &inputs, name, files)?,
        None => run_arrays(&args, &model, inputs.arrays.clone())?,
    };
    let (outputs, gradients) = apart(outputs);

    let shapes = Map::from_iter(outputs.iter().map(|(name, array)| (name.clone(), json!(array.shape()))));
    let mut report = Report::new(Vec::new(), json!({ "planned_bytes": planned.0, "outputs": shapes }));
    match (&inputs.photos, &outputs[..]) {
        (Some((_, files)), [(_, scores)]) if model.may_classify() && are_class_scores(scores, files.len()) => {
            add_predictions(&mut report, files, scores, &model.labels(scores.shape()[1]));
        }
        _ => report.lines.extend(outputs.iter().map(|(name, array)| preview(name, array))),
    }
    for (folder, (name, array)) in args.out.iter().flat_map(|folder| outputs.iter().map(move |it| (folder, it))) {
        let path = folder.join(file_name(name));
        npy::write(&path, array)?;
        report.lines.push(format!("wrote {}", path.display()));
    }
    if !gradients.is_empty() {
        report.json["gradients"] =
            Value::from_iter(gradients.iter().map(|(name, array)| (name.clone(), array.shape())));
        report.lines.push(match args.out.as_ref().map(|folder| folder.join(GRADIENTS)) {
            Some(path) => write_gradients(&path, &gradients).map(|()| format!("wrote {}", path.display()))?,
            None => format!("{} gradients; -o DIR writes them", gradients.len()),
        });
    }
    report.lines.extend(updated.map(|path| format!("wrote {}", path.display())));
    report.lines.push(format!("planned memory: {planned}"));
    Ok(report)
}

fn run_arrays(args: &Args, model: &Model, arrays: Vec<(String, Array)>) -> Result<Results> {
    let (session, variants) = (args.device.open()?, args.shapes.variants_for(&model.inputs(), &arrays)?);
    let compiled = Compiled::of(model, &args.backward, &variants, &session.goal)?;
    check_results(args, &compiled)?;
    let mut executor = compiled.load(&session)?;
    let _spinner = terminal::spinner("running");
    let outputs = executor.run(&compiled.taken(arrays))?;
    let updated = args.backward.optimizer.and(args.out.as_ref()).map(|folder| folder.join(MODEL));
    if let Some(path) = &updated {
        let mut state = State { executor: &mut executor, parameters: compiled.parameters(), weights: &model.weights };
        state.write(path, false, &[(RUN_NOTE, "step".into())], &state.advanced(&state.batch_counts(), 1))?;
    }
    Ok(Results { outputs: outputs.into_iter().collect(), planned: executor.plan().total_bytes(), updated })
}

/// Runs `--batch` photos at a time. A shorter last group gets a plan of its own, so nothing is padded.
fn run_photos(args: &Args, model: &Model, inputs: &Inputs, name: &str, files: &[PathBuf]) -> Result<Results> {
    let preprocess = args.images.preprocess(model)?;
    eprintln!("photos: {preprocess}");
    let (mut session, specs) = (args.device.open()?, model.inputs());
    let graphs_for = |it: &ShapeArgs| args.backward.graphs(model, &it.variants_or_photo(&specs, preprocess.size())?);
    let size = args.shapes.settled(&mut session.goal, (1, files.len()), graphs_for)?.rows()?.unwrap_or(1);
    let shapes = args.shapes.with_rows(None);
    let (full, short) = files.split_at(files.len() / size * size);
    let (mut groups, mut planned) = (Vec::new(), Bytes(0));
    for files in [full, short].into_iter().filter(|files| !files.is_empty()) {
        let arrays = |group| -> Result<Vec<_>> {
            Ok([vec![(name.to_owned(), batch_of(group, &preprocess)?)], inputs.arrays.clone()].concat())
        };
        let first = arrays(&files[..size.min(files.len())])?;
        let compiled = Compiled::of(model, &args.backward, &shapes.variants_for(&specs, &first)?, &session.goal)?;
        check_results(args, &compiled)?;
        let mut executor = compiled.load(&session)?;
        planned = planned.max(executor.plan().total_bytes());
        let bar = terminal::counter("running", files.len());
        for group in files.chunks(size) {
            groups.push(executor.run(&compiled.taken(arrays(group)?))?);
            bar.inc(group.len() as u64);
        }
    }
    let joined = |(name, first): (&str, &Array)| {
        let parts: Vec<_> = groups.iter().map(|outputs| &outputs[name]).collect();
        let has_rows = |part: &&Array| part.shape().get(1..).is_some_and(|row| Some(row) == first.shape().get(1..));
        let advice = format!("run all photos at once with --batch {}", files.len());
        ensure!(parts.len() == 1 || parts.iter().all(has_rows), "the output `{name}` has no row per photo; {advice}");
        Ok((name.to_owned(), if parts.len() == 1 { first.clone() } else { concat(&parts, 0) }))
    };
    Ok(Results { outputs: groups[0].iter().map(joined).collect::<Result<_>>()?, planned, updated: None })
}

/// Before the run, so that none of its files is written unless all can be.
fn check_results(args: &Args, compiled: &Compiled<'_>) -> Result<()> {
    let Some(folder) = &args.out else { return Ok(()) };
    let sources = [args.model.sources(), Inputs::paths(&args.files)].concat();
    let file_of = |output: &Port| match output.name.starts_with(GRADIENT_PREFIX) {
        true => (GRADIENTS.into(), Kind::RunTensors),
        false => (file_name(&output.name), Kind::Output),
    };
    let weights = args.backward.optimizer.map(|_| (MODEL.into(), Kind::RunTensors));
    let files = BTreeMap::from_iter(compiled.manifest().plans[0].outputs.iter().map(file_of).chain(weights));
    files.into_iter().try_for_each(|(name, kind)| check_replaceable(&folder.join(name), kind, &sources))
}

fn batch_of(files: &[PathBuf], preprocess: &Preprocess) -> Result<Array> {
    let photos = files.iter().map(|file| preprocess.load(file)).collect::<Result<Vec<_>, _>>()?;
    Ok(concat(&Vec::from_iter(&photos), 0))
}

fn are_class_scores(scores: &Array, photos: usize) -> bool {
    matches!(*scores.shape(), [rows, classes] if rows == photos && classes > 1) && scores.dtype().is_float()
}

fn add_predictions(report: &mut Report, files: &[PathBuf], scores: &Array, labels: &[String]) {
    for (file, scores) in files.iter().zip(scores.as_floats().unwrap_or_default().chunks(scores.shape()[1])) {
        let (file, classes) = (file.display().to_string(), likeliest(scores));
        let row = |it: &Prediction| {
            [format!("{:.1}%", 100.0 * it.probability), it.index.to_string(), labels[it.index].clone()]
        };
        let entry =
            |it: &Prediction| json!({ "index": it.index, "label": labels[it.index], "probability": it.probability });
        report.json["predictions"][&file] = Value::from_iter(classes.iter().map(entry));
        report.lines.push(file);
        report.lines.extend(table(classes.iter().map(row), [true, true, false]));
    }
}

fn preview(name: &str, array: &Array) -> String {
    let more = if array.ty().elements() > VALUES_SHOWN { ", ..." } else { "" };
    format!("{name}: {} {}{more}", array.ty(), crate::shape::join(array.scalars().take(VALUES_SHOWN), ", "))
}

/// Percent-encodes what could leave the folder, hide the file or upset a file system, so that names stay distinct.
fn file_name(output: &str) -> String {
    let spelled = output.char_indices().map(|(position, character)| match character {
        '.' if position > 0 => ".".into(),
        _ if character.is_alphanumeric() || "_-".contains(character) => character.to_string(),
        _ => String::from_iter(character.to_string().bytes().map(|byte| format!("%{byte:02X}"))),
    });
    String::from_iter(spelled) + ".npy"
}

#[cfg(test)]
mod tests {
    #[test]
    fn an_output_name_stays_inside_the_folder() {
        let names = ["layer1.0", "/layer1/Relu_output_0", "../up", r"C:\a%"].map(super::file_name);
        assert_eq!(names, ["layer1.0.npy", "%2Flayer1%2FRelu_output_0.npy", "%2E.%2Fup.npy", "C%3A%5Ca%25.npy"]);
    }
}
