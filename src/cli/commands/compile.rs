use std::io;
use std::path::{Path, PathBuf};

use crate::data::write_atomically;
use crate::limits::MAX_ELEMENTS;
use crate::{Artifact, Bytes, Manifest, Rows};
use anyhow::Result;
use serde_json::json;

use crate::cli::device::DeviceArgs;
use crate::cli::fingerprint::fingerprint;
use crate::cli::images::ImageArgs;
use crate::cli::model::{CLASSIFIER_NOTE, FINGERPRINT_NOTE, INPUTS_NOTE, LABELS_NOTE, ModelArgs, PREPROCESS_NOTE};
use crate::cli::report::Report;
use crate::cli::results::{Kind, check_replaceable};
use crate::cli::shapes::ShapeArgs;
use crate::cli::terminal;
use crate::cli::view::text;
use crate::cli::weights::WeightUse;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    model: ModelArgs,
    #[arg(short = 'o', long, value_name = "FILE.tenure")]
    out: PathBuf,
    /// Also write each shader to DIR/PLAN-SHADER.wgsl, numbered as `tenure plan --steps` numbers them
    #[arg(long, value_name = "DIR")]
    emit_wgsl: Option<PathBuf>,
    #[command(flatten)]
    shapes: ShapeArgs,
    #[command(flatten)]
    device: DeviceArgs,
    #[command(flatten)]
    images: ImageArgs,
}

pub fn execute(args: Args) -> Result<Report> {
    check_replaceable(&args.out, Kind::Artifact, &args.model.sources())?;
    let model = args.model.open(WeightUse::PretrainedByDefault)?;
    let preprocess =
        if args.images.is_any_given() { Some(args.images.preprocess(&model)?) } else { model.preprocess()? };
    let (specs, (mut goal, _)) = (model.inputs(), args.device.planning_goal()?);
    let graphs_for = |shapes: &ShapeArgs| {
        let variants = shapes.variants_or_photo(&specs, preprocess.as_ref().and_then(|it| it.size()))?;
        variants.iter().map(|shapes| model.graph_for_any_batch(shapes)).collect()
    };
    let graphs = graphs_for(&args.shapes.settled(&mut goal, (1, MAX_ELEMENTS), graphs_for)?)?;
    goal.options.any_batch = true;
    let program = goal.compile(&graphs, &model.weights)?;
    let _spinner = terminal::spinner("writing");

    let notes = [
        (PREPROCESS_NOTE, json!(preprocess)),
        (LABELS_NOTE, json!(model.own_labels())),
        (INPUTS_NOTE, json!(specs)),
        (CLASSIFIER_NOTE, json!(model.may_classify())),
        (FINGERPRINT_NOTE, json!(fingerprint(&model, Some(&graphs[0]))?)),
    ];
    let notes = notes.map(|(key, value)| (key, value.to_string()));
    let manifest = program.manifest();
    let shaders = args.emit_wgsl.as_ref().map_or(Vec::new(), |folder| shader_files(manifest, folder));
    shaders.iter().try_for_each(|(path, _)| check_replaceable(path, Kind::Shader, &[]))?;
    write_atomically(&args.out, |file| {
        Artifact::write(file, &program, &model.weights, &notes).map_err(io::Error::other)
    })?;
    for (path, wgsl) in shaders {
        write_atomically(&path, |file| file.write_all(wgsl.as_bytes()))?;
    }

    let (size, planned) = (Bytes(args.out.metadata()?.len()), program.plan().total_bytes());
    let lines = [format!("wrote {}, {size}", args.out.display()), format!("planned memory: {planned}")];
    let json = json!({
        "file_bytes": size.0,
        "planned_bytes": planned.0,
        "plans": manifest.plans.len(),
        "any_batch": matches!(manifest.rows, Rows::Independent { .. }),
    });
    Ok(Report::new([text::served(manifest), lines.into()].concat(), json))
}

fn shader_files<'a>(manifest: &'a Manifest, folder: &Path) -> Vec<(PathBuf, &'a String)> {
    let mut files = Vec::new();
    for (number, plan) in manifest.plans.iter().enumerate() {
        let file = |(shader, wgsl)| (folder.join(format!("{number}-{shader}.wgsl")), wgsl);
        files.extend(plan.shaders.iter().enumerate().map(file));
    }
    files
}
