//! The library's `Runner`, or a loaded artifact, behind a lock. Whatever takes time runs without the GIL.

use std::cell::Cell;
use std::collections::HashMap;
use std::io::{self, Write};
use std::path::PathBuf;
use std::sync::{Mutex, PoisonError};

use pyo3::prelude::*;
use pyo3::types::PyDict;
use tenure::data::write_atomically;
use tenure::{Array, Artifact, Bytes, CompileError, Executor, Failure, Manifest, Outputs};

use crate::array::{self, Given, Returned};
use crate::choices::Choices;
use crate::device;
use crate::error::{DeviceError, InputError, raised};
use crate::graph::Graph;
use crate::loan::Offered;
use crate::plan::Plan;

/// The artifact's note that says how arguments and results are nested.
const NOTE: &str = "python";

thread_local! {
    /// A run holds its runner's lock meanwhile, for which a handler would wait for ever.
    static IS_HANDLING_SIGNALS: Cell<bool> = const { Cell::new(false) };
}

enum Backing {
    Compiled(Box<tenure::Runner>),
    Stored(Box<Artifact>, Box<Executor>),
}

/// It holds None only while the runner is dropped.
#[pyclass(frozen)]
pub struct Runner(Option<Mutex<Backing>>);

impl Drop for Runner {
    fn drop(&mut self) {
        if device::is_forked() {
            std::mem::forget(self.0.take());
        }
    }
}

impl Runner {
    fn of(backing: Backing) -> Self {
        Self(Some(Mutex::new(backing)))
    }

    fn of_artifact(artifact: Artifact, device: Option<String>) -> PyResult<Self> {
        let executor = Executor::new(&artifact, &device::open(device)?).map_err(raised)?;
        Ok(Self::of(Backing::Stored(artifact.into(), executor.into())))
    }

    fn locked<T: Send>(&self, py: Python<'_>, work: impl Send + FnOnce(&mut Backing) -> PyResult<T>) -> PyResult<T> {
        device::refuse_fork()?;
        if IS_HANDLING_SIGNALS.get() {
            return Err(DeviceError::new_err(
                "a signal's handler needs the device in the middle of a run\n  set a flag there, and act on it in your loop",
            ));
        }
        let state = self.0.as_ref().expect("the runner is alive");
        py.detach(|| work(&mut state.lock().unwrap_or_else(PoisonError::into_inner)))
    }

    /// `run` gets a function that tells it whether to go on, which it may not after a Ctrl-C.
    fn running(
        &self,
        py: Python<'_>,
        run: impl Send + FnOnce(&mut Executor, &mut dyn FnMut() -> bool) -> Result<Outputs, tenure::Error>,
    ) -> PyResult<Outputs> {
        let mut signal = Ok(());
        let mut goes_on = || {
            IS_HANDLING_SIGNALS.set(true);
            signal = Python::attach(|py| py.check_signals());
            IS_HANDLING_SIGNALS.set(false);
            signal.is_ok()
        };
        let results = self.locked(py, |it| run(it.executor()?, &mut goes_on).map_err(raised));
        signal.and(results)
    }
}

#[pymethods]
impl Runner {
    /// Compiles, and takes no device memory until the first `write`. Only tuning reads the weights.
    #[new]
    fn new(
        py: Python<'_>,
        graphs: Vec<PyRef<'_, Graph>>,
        weights: Vec<(String, Given<'_>)>,
        choices: Choices,
        earlier_bytes: Option<u64>,
    ) -> PyResult<Self> {
        let graphs = Vec::from_iter(graphs.iter().map(|graph| graph.0.clone()));
        let weights: HashMap<_, _> = array::all_from_python(weights)?.into_iter().collect();
        let compile =
            || tenure::Runner::new(&choices.open()?, &graphs, &weights, earlier_bytes.map(Bytes)).map_err(raised);
        py.detach(compile).map(|runner| Self::of(Backing::Compiled(runner.into())))
    }

    #[staticmethod]
    fn open(py: Python<'_>, path: PathBuf, device: Option<String>) -> PyResult<Self> {
        let unreadable = |cause| raised(Failure::from(cause).within(format!("cannot read `{}`", path.display())));
        py.detach(|| Self::of_artifact(Artifact::open(&path).map_err(unreadable)?, device))
    }

    #[staticmethod]
    fn from_bytes(py: Python<'_>, bytes: &[u8], device: Option<String>) -> PyResult<Self> {
        py.detach(|| Self::of_artifact(Artifact::from_bytes(bytes.to_vec()).map_err(raised)?, device))
    }

    /// A runner that was opened writes the file that it came from.
    fn save(&self, py: Python<'_>, path: PathBuf, weights: Vec<(String, Given<'_>)>, note: String) -> PyResult<()> {
        let weights = array::all_from_python(weights)?.into_iter().collect();
        self.locked(py, |it| write_atomically(&path, |file| it.write(file, &weights, note)).map_err(raised))
    }

    fn to_bytes(&self, py: Python<'_>, weights: Vec<(String, Given<'_>)>, note: String) -> PyResult<Vec<u8>> {
        let (weights, mut bytes) = (array::all_from_python(weights)?.into_iter().collect(), Vec::new());
        self.locked(py, |it| it.write(&mut bytes, &weights, note).map_err(raised))?;
        Ok(bytes)
    }

    fn note(&self, py: Python<'_>) -> PyResult<Option<String>> {
        self.locked(py, |it| match it {
            Backing::Stored(artifact, _) => Ok(artifact.note(NOTE).map(Into::into)),
            Backing::Compiled(_) => Ok(None),
        })
    }

    fn plan(&self, py: Python<'_>) -> PyResult<Plan> {
        self.locked(py, |it| {
            let budget = if let Backing::Compiled(runner) = it { runner.program().options().budget } else { None };
            Ok(Plan::fitting(it.manifest(), budget))
        })
    }

    /// The names of the first plan's inputs and outputs.
    fn ports(&self, py: Python<'_>) -> PyResult<[Vec<String>; 2]> {
        self.locked(py, |it| {
            let plan = &it.manifest().plans[0];
            Ok([&plan.inputs, &plan.outputs].map(|ports| ports.iter().map(|port| port.name.clone()).collect()))
        })
    }

    /// Gives the new plan's position, or None where the graph cannot share this program's parameters.
    fn extend(&self, py: Python<'_>, graph: &Graph) -> PyResult<Option<usize>> {
        self.locked(py, |it| match it.compiled()?.extend(&graph.0) {
            Err(CompileError::NotShared(_)) => Ok(None),
            other => other.map(Some).map_err(raised),
        })
    }

    fn write(&self, py: Python<'_>, values: Vec<(String, Offered<'_>)>) -> PyResult<()> {
        let values = values.into_iter().map(|(name, it)| Ok((name, it.into_value()?))).collect::<PyResult<Vec<_>>>()?;
        self.locked(py, |it| it.compiled()?.write(values).map_err(raised))
    }

    fn restore(&self, py: Python<'_>, snapshot: &Snapshot) -> PyResult<()> {
        self.locked(py, |it| it.compiled()?.write(snapshot.0.clone()).map_err(raised))
    }

    fn succeed(&self, py: Python<'_>, earlier: &Self) -> PyResult<()> {
        let state = earlier.0.as_ref().expect("the runner is alive");
        self.locked(py, |it| {
            let mut earlier = state.lock().unwrap_or_else(PoisonError::into_inner);
            it.compiled()?.succeed(earlier.compiled()?);
            Ok(())
        })
    }

    fn read<'py>(&self, py: Python<'py>, name: &str) -> PyResult<Returned<'py>> {
        Ok(array::to_python(py, &self.locked(py, |it| it.compiled()?.read(name).map_err(raised))?))
    }

    fn forget(&self, py: Python<'_>, names: Vec<String>) -> PyResult<()> {
        self.locked(py, |it| it.compiled().map(|runner| runner.forget(&names)))
    }

    fn unload(&self, py: Python<'_>) -> PyResult<()> {
        self.locked(py, |it| it.compiled().map(tenure::Runner::unload))
    }

    /// Runs one of `plans`, or of all, and puts each output but the `unwanted` into `outputs`. A result would be lost
    /// to a Ctrl-C that Python raises on return, although the step has been taken.
    fn run(
        &self,
        inputs: Vec<(String, Given<'_>)>,
        plans: Option<Vec<usize>>,
        unwanted: Vec<String>,
        outputs: &Bound<'_, PyDict>,
    ) -> PyResult<()> {
        let (py, inputs) = (outputs.py(), array::all_from_python(inputs)?);
        let is_allowed = |plan| plans.as_ref().is_none_or(|plans| plans.contains(&plan));
        let is_wanted = |name: &str| unwanted.iter().all(|it| it != name);
        let results = self.running(py, |it, goes_on| it.run_among(is_allowed, &inputs, is_wanted, goes_on))?;
        results.into_iter().try_for_each(|(name, array)| outputs.set_item(name, array::to_python(py, &array)))
    }

    /// Whether the plan can run as `forward` and then `backward`.
    fn pauses(&self, py: Python<'_>, plan: usize) -> PyResult<bool> {
        self.locked(py, |it| Ok(it.manifest().plans[plan].pause().is_some()))
    }

    fn forward<'py>(&self, py: Python<'py>, plan: usize, inputs: Vec<(String, Given<'_>)>) -> PyResult<Results<'py>> {
        let inputs = array::all_from_python(inputs)?;
        Ok(results(py, self.running(py, |it, goes_on| it.forward(plan, &inputs, goes_on))?))
    }

    fn backward<'py>(&self, py: Python<'py>, gradients: Vec<(String, Given<'_>)>) -> PyResult<Results<'py>> {
        let gradients = array::all_from_python(gradients)?;
        Ok(results(py, self.running(py, |it, goes_on| it.backward(&gradients, goes_on))?))
    }
}

type Results<'py> = HashMap<String, Returned<'py>>;

fn results(py: Python<'_>, outputs: Outputs) -> Results<'_> {
    outputs.into_iter().map(|(name, array)| (name, array::into_python(py, array))).collect()
}

/// Values as they were at one moment. They share the memory of those that a runner had, where they were the same.
#[pyclass(frozen)]
pub struct Snapshot(Vec<(String, Array)>);

#[pymethods]
impl Snapshot {
    #[new]
    fn new(py: Python<'_>, values: Vec<(String, Given<'_>)>, runner: Option<&Runner>) -> PyResult<Self> {
        let names = Vec::from_iter(values.iter().map(|(name, _)| name));
        let last = |it: &mut Backing| {
            let runner = it.compiled()?;
            Ok(Vec::from_iter(names.iter().map(|name| runner.last_value(name).cloned())))
        };
        let earlier = runner.map_or(Ok(vec![None; values.len()]), |runner| runner.locked(py, last))?;
        let kept = |((name, given), earlier): (_, Option<Array>)| {
            Ok((name, earlier.filter(|it| array::is_same(&given, it)).map_or_else(|| array::from_python(given), Ok)?))
        };
        values.into_iter().zip(earlier).map(kept).collect::<PyResult<_>>().map(Self)
    }
}

impl Backing {
    fn compiled(&mut self) -> PyResult<&mut tenure::Runner> {
        match self {
            Self::Compiled(runner) => Ok(runner),
            Self::Stored(..) => Err(InputError::new_err("a loaded model stays as it was saved")),
        }
    }

    fn executor(&mut self) -> PyResult<&mut Executor> {
        match self {
            Self::Compiled(runner) => runner.executor().map_err(raised),
            Self::Stored(_, executor) => Ok(executor),
        }
    }

    fn manifest(&self) -> &Manifest {
        match self {
            Self::Compiled(runner) => runner.program().manifest(),
            Self::Stored(artifact, _) => artifact.manifest(),
        }
    }

    fn write(&self, file: &mut dyn Write, weights: &HashMap<String, Array>, note: String) -> io::Result<()> {
        match self {
            Self::Compiled(runner) => Ok(Artifact::write(file, runner.program(), weights, &[(NOTE, note)])?),
            Self::Stored(artifact, _) => file.write_all(artifact.as_bytes()),
        }
    }
}
