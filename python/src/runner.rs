//! A program on a device. Whatever takes time runs without the GIL.

use std::collections::{BTreeMap, HashMap};
use std::io::{self, Write};
use std::path::PathBuf;
use std::sync::{Mutex, PoisonError};

use pyo3::prelude::*;
use tenure::data::write_atomically;
use tenure::{Adapter, Array, Artifact, Bytes, CompileError, Device, Executor, Options, Precision, Program, Target};

use crate::array::{self, Given, Returned};
use crate::error::{self, FileError, InputError, Raise};
use crate::graph::Graph;
use crate::plan::Plan;

/// The artifact's note that says how arguments and results are nested.
const NOTE: &str = "python";

#[derive(FromPyObject)]
struct Choices {
    budget: Option<String>,
    precision: String,
    target: String,
    device: Option<String>,
    tune: bool,
}

impl Choices {
    fn options(&self) -> PyResult<Options> {
        let refusal =
            |name: &str, given: &str, known: &str| InputError::new_err(format!("{name} is {given:?}; give {known}"));
        let precision = match &*self.precision {
            "f32" => Precision::F32,
            "f16" => Precision::F16,
            other => return Err(refusal("precision", other, r#""f32" or "f16""#)),
        };
        if !["device", "portable"].contains(&&*self.target) {
            return Err(refusal("target", &self.target, r#""device" or "portable""#));
        }
        let parse = |text: &String| {
            text.trim().parse::<Bytes>().map_err(|_| refusal("budget", text, r#""512MiB", "8GB" or a number of bytes"#))
        };
        let budget = self.budget.as_ref().map(parse).transpose()?;
        Ok(budget.into_iter().fold(Options::default().precision(precision), Options::budget))
    }
}

enum Origin {
    Compiled { program: Box<Program>, weights: HashMap<String, Array> },
    Loaded(Artifact),
}

struct Loaded {
    origin: Origin,
    executor: Executor,
}

#[pyclass(frozen)]
pub struct Runner(Mutex<Loaded>);

impl Runner {
    fn locked<T: Send>(&self, py: Python<'_>, work: impl Send + FnOnce(&mut Loaded) -> T) -> T {
        py.detach(|| work(&mut self.0.lock().unwrap_or_else(PoisonError::into_inner)))
    }

    fn of_artifact(artifact: Artifact, device: Option<String>) -> PyResult<Self> {
        let executor = Executor::new(&artifact, &open(device)?).map_err(error::of_run)?;
        Ok(Self(Mutex::new(Loaded { origin: Origin::Loaded(artifact), executor })))
    }

    fn grow(&self, py: Python<'_>, add: impl Send + FnOnce(&mut Program) -> Result<(), CompileError>) -> PyResult<()> {
        self.locked(py, |Loaded { origin, executor }| {
            let Origin::Compiled { program, weights } = origin else {
                return Err(InputError::new_err("a loaded model takes only the shapes that it was saved with"));
            };
            add(program).map_err(error::of_compile)?;
            executor.catch_up(program, weights).map_err(error::of_run)
        })
    }
}

#[pymethods]
impl Runner {
    #[new]
    fn new(
        py: Python<'_>,
        graphs: Vec<PyRef<'_, Graph>>,
        weights: Vec<(String, Given<'_>)>,
        choices: Choices,
    ) -> PyResult<Self> {
        let (graphs, options) = (Vec::from_iter(graphs.iter().map(|graph| graph.0.clone())), choices.options()?);
        let weights: HashMap<_, _> = array::all_from_python(weights)?.into_iter().collect();
        py.detach(|| {
            let device = open(choices.device)?;
            let mut target = if choices.target == "portable" { Target::portable() } else { device.target().clone() };
            if choices.tune {
                target =
                    tenure::tune(&graphs, &weights, &options, &target, &device, |_, _| {}).map_err(error::of_tune)?;
            }
            let mut program = tenure::compile_all(&graphs, &options, &target).map_err(error::of_compile)?;
            program.leave_room();
            let executor = Executor::load(&program, &weights, &device).map_err(error::of_run)?;
            Ok(Self(Mutex::new(Loaded { origin: Origin::Compiled { program: program.into(), weights }, executor })))
        })
    }

    #[staticmethod]
    fn open(py: Python<'_>, path: PathBuf, device: Option<String>) -> PyResult<Self> {
        let unreadable = |cause| FileError::new_err(format!("cannot read `{}`: {cause}", path.display()));
        py.detach(|| Self::of_artifact(Artifact::open(&path).map_err(unreadable)?, device))
    }

    #[staticmethod]
    fn from_bytes(py: Python<'_>, bytes: &[u8], device: Option<String>) -> PyResult<Self> {
        py.detach(|| Self::of_artifact(Artifact::from_bytes(bytes.to_vec()).or_raise::<FileError>()?, device))
    }

    fn save(&self, py: Python<'_>, path: PathBuf, note: String) -> PyResult<()> {
        self.locked(py, |loaded| write_atomically(&path, |file| loaded.origin.write(file, note)))
            .or_raise::<FileError>()
    }

    fn to_bytes(&self, py: Python<'_>, note: String) -> PyResult<Vec<u8>> {
        let mut bytes = Vec::new();
        self.locked(py, |loaded| loaded.origin.write(&mut bytes, note)).or_raise::<FileError>()?;
        Ok(bytes)
    }

    fn note(&self, py: Python<'_>) -> Option<String> {
        self.locked(py, |loaded| match &loaded.origin {
            Origin::Loaded(artifact) => artifact.note(NOTE).map(Into::into),
            Origin::Compiled { .. } => None,
        })
    }

    fn plan(&self, py: Python<'_>) -> Plan {
        self.locked(py, |loaded| Plan(loaded.executor.plan().clone()))
    }

    /// The names of the first plan's inputs and outputs.
    fn ports(&self, py: Python<'_>) -> [Vec<String>; 2] {
        self.locked(py, |loaded| {
            let plan = loaded.executor.plan();
            [&plan.inputs, &plan.outputs].map(|ports| ports.iter().map(|port| port.name.clone()).collect())
        })
    }

    fn extend(&self, py: Python<'_>, graph: &Graph) -> PyResult<()> {
        self.grow(py, |program| program.extend(&graph.0))
    }

    /// Gives whether every batch runs now.
    fn extend_to_any_batch(&self, py: Python<'_>, graph: &Graph) -> PyResult<bool> {
        self.grow(py, |program| program.extend_to_any_batch(&graph.0))?;
        Ok(self.locked(py, |loaded| matches!(loaded.executor.manifest().rows, tenure::Rows::Independent { .. })))
    }

    /// All outputs, or `only` one.
    fn run<'py>(
        &self,
        py: Python<'py>,
        inputs: Vec<(String, Given<'_>)>,
        only: Option<&str>,
    ) -> PyResult<Vec<(String, Returned<'py>)>> {
        let (inputs, mut signal) = (array::all_from_python(inputs)?, Ok(()));
        let goes_on = || {
            signal = Python::attach(|py| py.check_signals());
            signal.is_ok()
        };
        let outputs =
            self.locked(py, |it| it.executor.run_while(&inputs, |name| only.is_none_or(|only| only == name), goes_on));
        signal?;
        Ok(outputs
            .map_err(error::of_run)?
            .into_iter()
            .map(|(name, array)| (name, array::to_python(py, &array)))
            .collect())
    }

    /// The present value of a slot, or of a weight that no run changes.
    fn read<'py>(&self, py: Python<'py>, name: &str) -> PyResult<Option<Returned<'py>>> {
        let value = self.locked(py, |Loaded { origin, executor }| match origin {
            _ if executor.slots().iter().any(|slot| slot.name == name) => executor.read_state(name).map(Some),
            Origin::Compiled { weights, .. } => Ok(weights.get(name).cloned()),
            Origin::Loaded(_) => Ok(None),
        });
        Ok(value.map_err(error::of_run)?.map(|array| array::to_python(py, &array)))
    }
}

impl Origin {
    fn write(&self, file: &mut dyn Write, note: String) -> io::Result<()> {
        match self {
            Self::Compiled { program, weights } => {
                Artifact::write(file, program, weights, &[(NOTE, note)]).map_err(io::Error::other)
            }
            Self::Loaded(artifact) => file.write_all(artifact.as_bytes()),
        }
    }
}

/// Models share the device of one name, for as long as it works.
fn open(wanted: Option<String>) -> PyResult<Device> {
    static OPEN: Mutex<BTreeMap<Option<String>, Device>> = Mutex::new(BTreeMap::new());
    let mut open = OPEN.lock().unwrap_or_else(PoisonError::into_inner);
    if let Some(device) = open.get(&wanted).filter(|device| device.wait().is_ok()) {
        return Ok(device.clone());
    }
    let adapter = wanted.as_deref().map_or_else(Adapter::best, Adapter::select);
    let device = adapter.and_then(|adapter| adapter.open()).map_err(error::of_run)?;
    open.insert(wanted, device.clone());
    Ok(device)
}
