//! Finds the fastest tile for each product of a model, by timing the whole model with each in turn.

use std::collections::{HashMap, HashSet};
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::path::{Path, PathBuf};
use std::time::Duration;

use crate::data::{FileError, write_atomically};
use crate::failure::{Cause, Failure};
use crate::{
    Array, CompileError, Device, Diagnosis, Executor, Explain, Graph, Options, Precision, Product, Program, Remedy,
    Setting, Target, Tile, Type, Weights, compile_all, tile_variants,
};

const RUNS: usize = 3;
/// Another tile must beat the default by this factor, so that noise changes nothing.
const MARGIN: f64 = 1.03;
const TOLERANCE: f64 = 1e-3;

#[derive(Debug, thiserror::Error)]
#[error("{}", self.diagnosis())]
#[non_exhaustive]
pub enum TuneError {
    #[error(transparent)]
    Compile(#[from] CompileError),
    #[error(transparent)]
    Run(#[from] crate::Error),
    #[error(transparent)]
    Cache(#[from] FileError),
    Disagreement {
        name: String,
        device: String,
    },
}

impl Explain for TuneError {
    fn diagnosis(&self) -> Diagnosis {
        match self {
            Self::Compile(error) => error.diagnosis(),
            Self::Run(error) => error.diagnosis(),
            Self::Cache(error) => error.diagnosis(),
            Self::Disagreement { name, device } => Diagnosis::new(format!(
                "two variants of the kernels disagree on `{name}` on {device}; please report it"
            ))
            .trying([Remedy::Omit(Setting::Tune)]),
        }
    }
}

impl From<TuneError> for Failure {
    fn from(error: TuneError) -> Self {
        match error {
            TuneError::Compile(error) => error.into(),
            TuneError::Run(error) => error.into(),
            TuneError::Cache(error) => error.into(),
            TuneError::Disagreement { .. } => Self::new(Cause::WrongResult, error.diagnosis()),
        }
    }
}

/// `target`, with the tiles that are fastest on `device` for these graphs. Only products that the user's cache lacks
/// are timed. `progress` gets the number of variants that are done, and of all.
pub fn tune(
    graphs: &[Graph],
    weights: &dyn Weights,
    options: &Options,
    target: &Target,
    device: &Device,
    progress: impl FnMut(usize, usize),
) -> Result<Target, TuneError> {
    let with_tiles = |tiles| target.with(|it| it.tuning.tiles = tiles);
    let plain = compile_all(graphs, options, &with_tiles(Vec::new()))?;
    let dispatches = plain.manifest().plans.iter().flat_map(|plan| plan.dispatches());
    let used = HashSet::<Product>::from_iter(dispatches.filter_map(|(dispatch, _)| dispatch.product));

    let path = cache_path(target, options, device);
    let mut known = path.as_deref().and_then(read_cache).unwrap_or_default();
    known.retain(|(shape, tile)| tile_variants(shape, target).contains(tile));
    let new = used.iter().filter(|&shape| known.iter().all(|(cached, _)| cached != shape));
    let variants = Vec::from_iter(new.map(|shape| (*shape, alike_variants(shape, options, target))));
    let run_with = |tiles| Ok(trial(&compile_all(graphs, options, &with_tiles(tiles))?, weights, device)?);
    known.extend(fastest(&variants, run_with, device, progress)?);
    if let Some(path) = path.filter(|_| !variants.is_empty()) {
        write_atomically(&path, |file| Ok(serde_json::to_writer(file, &known)?))?;
    }
    known.retain(|(shape, _)| used.contains(shape));
    Ok(with_tiles(known))
}

/// Matrix units round in their own way, so a product stays on them or off them, and all variants give the same.
fn alike_variants(shape: &Product, options: &Options, target: &Target) -> Vec<Tile> {
    let mut tiles = tile_variants(shape, target);
    if options.precision == Precision::F16 && target.matrices.is_some() {
        let uses_matrices = tiles[0].suits_matrices();
        tiles.retain(|tile| tile.suits_matrices() == uses_matrices);
    }
    tiles
}

/// Runs the model with the first variant of every product, then with the second, and so on. All must give the same.
fn fastest(
    variants: &[(Product, Vec<Tile>)],
    run_with: impl Fn(Tiles) -> Result<Trial, TuneError>,
    device: &Device,
    mut progress: impl FnMut(usize, usize),
) -> Result<Tiles, TuneError> {
    let rounds = variants.iter().map(|(_, tiles)| tiles.len()).max().unwrap_or(0);
    let (mut fastest, mut first_results) = (HashMap::<Product, (Duration, Tile)>::new(), None);
    for round in 0..rounds {
        progress(round, rounds);
        let tiles = Vec::from_iter(variants.iter().filter_map(|(shape, tiles)| Some((*shape, *tiles.get(round)?))));
        let Trial { times, results } = run_with(tiles.clone())?;
        let expected = first_results.get_or_insert_with(|| results.clone());
        if let Some(((name, _), _)) = results.iter().zip(expected).find(|(got, expected)| !agree(&got.1, &expected.1)) {
            return Err(TuneError::Disagreement { name: name.clone(), device: device.to_string() });
        }
        let handicap = if round == 0 { 1.0 } else { MARGIN };
        for (shape, tile) in tiles {
            let time = times.get(&shape).map_or(Duration::MAX, |time| time.mul_f64(handicap));
            if fastest.get(&shape).is_none_or(|&(least, _)| time < least) {
                fastest.insert(shape, (time, tile));
            }
        }
    }
    Ok(fastest.into_iter().map(|(shape, (_, tile))| (shape, tile)).collect())
}

/// A cache that cannot be read is made again.
fn read_cache(path: &Path) -> Option<Tiles> {
    serde_json::from_slice(&std::fs::read(path).ok()?).ok()
}

/// One file for each release, adapter, driver, target and precision.
fn cache_path(target: &Target, options: &Options, device: &Device) -> Option<PathBuf> {
    let info = device.wgpu().adapter_info();
    let key = format!("{} {device} {} {target:?} {:?}", env!("CARGO_PKG_VERSION"), info.driver_info, options.precision);
    let hash = BuildHasherDefault::<DefaultHasher>::new().hash_one(key);
    Some(dirs::cache_dir()?.join("tenure").join(format!("tiles-{hash:016x}.json")))
}

type Tiles = Vec<(Product, Tile)>;

struct Trial {
    /// The least that each product took.
    times: HashMap<Product, Duration>,
    /// All that one run of each plan gave and changed.
    results: Vec<(String, Array)>,
}

fn trial(program: &Program, weights: &dyn Weights, device: &Device) -> Result<Trial, crate::Error> {
    let (mut executor, mut results, mut times) =
        (Executor::load(program, weights, device)?, Vec::new(), HashMap::new());
    for plan in &program.manifest().plans {
        let inputs = Vec::from_iter(plan.inputs.iter().map(|port| (&port.name, filler(&plan[port.tensor].ty))));
        results.extend(executor.run(&inputs)?);
        let samples = (0..RUNS).map(|_| executor.profile(&inputs)).collect::<Result<Vec<_>, _>>()?;
        for (position, (dispatch, _)) in executor.plans_for(&inputs)?[0].dispatches().into_iter().enumerate() {
            let Some(shape) = dispatch.product else { continue };
            *times.entry(shape).or_default() += samples.iter().map(|it| it[position]).min().unwrap_or_default();
        }
    }
    for slot in &program.manifest().slots {
        results.push((slot.name.clone(), executor.read_state(&slot.name)?));
    }
    Ok(Trial { times, results })
}

/// Seeded floats from -1 to 1, or zeros. A scalar, as a learning rate is, is small.
pub(crate) fn filler(ty: &Type) -> Array {
    let mut random = fastrand::Rng::with_seed(0);
    let value = |_| match (ty.dtype.is_float(), &ty.shape[..]) {
        (false, _) => 0.0,
        (true, []) => 1e-4,
        (true, _) => 2.0 * random.f32() - 1.0,
    };
    Array::new(&*ty.shape, (0..ty.elements()).map(value).collect())
        .expect("a plan's type is within the limits")
        .cast(ty.dtype)
}

fn agree(got: &Array, expected: &Array) -> bool {
    let (mut error, mut size) = (0.0, 0.0);
    for (got, expected) in got.scalars().zip(expected.scalars()).map(|(a, b)| (a.to_f64(), b.to_f64())) {
        if expected.is_finite() || got.is_finite() {
            (error, size) = (error + (got - expected).powi(2), size + expected.powi(2));
        }
    }
    error.is_finite() && error.sqrt() <= TOLERANCE * size.sqrt()
}
