//! A program, and its executor while it is on the device. Whatever takes time runs without the GIL.

use std::cell::Cell;
use std::collections::HashMap;
use std::io::{self, Write};
use std::path::PathBuf;
use std::sync::{Mutex, PoisonError};

use pyo3::prelude::*;
use pyo3::types::PyDict;
use tenure::data::write_atomically;
use tenure::{Array, Artifact, Bytes, Device, Executor, Plan as Planned, Program, Target, Unloaded};

use crate::array::{self, Given, Returned};
use crate::choices::Choices;
use crate::device;
use crate::error::{self, DeviceError, FileError, InputError, Raise};
use crate::graph::Graph;
use crate::plan::Plan;

/// The artifact's note that says how arguments and results are nested.
const NOTE: &str = "python";

thread_local! {
    /// A run holds its runner's lock meanwhile, for which a handler would wait for ever.
    static IS_HANDLING_SIGNALS: Cell<bool> = const { Cell::new(false) };
}

struct Compiled {
    program: Program,
    device: Device,
    /// The values last sent or read. Later plans fold the frozen ones, and one that comes again is not sent.
    weights: HashMap<String, Array>,
    unloaded: Option<Unloaded>,
    is_ahead_of_executor: bool,
}

enum Origin {
    Compiled(Box<Compiled>),
    Stored(Artifact),
}

struct State {
    origin: Origin,
    executor: Option<Executor>,
}

/// The state is None only while the runner is dropped.
#[pyclass(frozen)]
pub struct Runner(Option<Mutex<State>>);

impl Drop for Runner {
    fn drop(&mut self) {
        if device::is_forked() {
            std::mem::forget(self.0.take());
        }
    }
}

impl Runner {
    fn of(origin: Origin, executor: Option<Executor>) -> Self {
        Self(Some(Mutex::new(State { origin, executor })))
    }

    fn of_artifact(artifact: Artifact, device: Option<String>) -> PyResult<Self> {
        let executor = Executor::new(&artifact, &device::open(device)?).map_err(error::of_run)?;
        Ok(Self::of(Origin::Stored(artifact), Some(executor)))
    }

    fn locked<T: Send>(&self, py: Python<'_>, work: impl Send + FnOnce(&mut State) -> PyResult<T>) -> PyResult<T> {
        device::refuse_fork()?;
        if IS_HANDLING_SIGNALS.get() {
            return Err(DeviceError::new_err(
                "a signal's handler needs the device in the middle of a run\n  set a flag there, and act on it in your loop",
            ));
        }
        let state = self.0.as_ref().expect("the runner is alive");
        py.detach(|| work(&mut state.lock().unwrap_or_else(PoisonError::into_inner)))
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
        let (graphs, options) = (Vec::from_iter(graphs.iter().map(|graph| graph.0.clone())), choices.options()?);
        let weights: HashMap<_, _> = array::all_from_python(weights)?.into_iter().collect();
        py.detach(|| {
            let device = device::open(choices.device)?;
            let mut target = if choices.target == "portable" { Target::portable() } else { device.target().clone() };
            if choices.tune {
                target =
                    tenure::tune(&graphs, &weights, &options, &target, &device, |_, _| {}).map_err(error::of_tune)?;
            }
            let mut program = tenure::compile_all(&graphs, &options, &target).map_err(error::of_compile)?;
            program.leave_room(earlier_bytes.map(Bytes));
            let compiled =
                Compiled { program, device, weights: HashMap::new(), unloaded: None, is_ahead_of_executor: false };
            Ok(Self::of(Origin::Compiled(compiled.into()), None))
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

    /// A runner that was opened writes the file that it came from.
    fn save(&self, py: Python<'_>, path: PathBuf, weights: Vec<(String, Given<'_>)>, note: String) -> PyResult<()> {
        let weights = array::all_from_python(weights)?.into_iter().collect();
        self.locked(py, |it| {
            write_atomically(&path, |file| it.origin.write(file, &weights, note)).or_raise::<FileError>()
        })
    }

    fn to_bytes(&self, py: Python<'_>, weights: Vec<(String, Given<'_>)>, note: String) -> PyResult<Vec<u8>> {
        let (weights, mut bytes) = (array::all_from_python(weights)?.into_iter().collect(), Vec::new());
        self.locked(py, |it| it.origin.write(&mut bytes, &weights, note).or_raise::<FileError>())?;
        Ok(bytes)
    }

    fn note(&self, py: Python<'_>) -> PyResult<Option<String>> {
        self.locked(py, |it| match &it.origin {
            Origin::Stored(artifact) => Ok(artifact.note(NOTE).map(Into::into)),
            Origin::Compiled(_) => Ok(None),
        })
    }

    fn plan(&self, py: Python<'_>) -> PyResult<Plan> {
        self.locked(py, |it| Ok(Plan(it.origin.plan().clone())))
    }

    /// The names of the first plan's inputs and outputs.
    fn ports(&self, py: Python<'_>) -> PyResult<[Vec<String>; 2]> {
        self.locked(py, |it| {
            let plan = it.origin.plan();
            Ok([&plan.inputs, &plan.outputs].map(|ports| ports.iter().map(|port| port.name.clone()).collect()))
        })
    }

    /// Gives the new plan's position. The weights that only it reads must be written before the next run.
    fn extend(&self, py: Python<'_>, graph: &Graph) -> PyResult<usize> {
        self.locked(py, |it| {
            let program = it.origin.compiled()?.growing();
            program.extend(&graph.0).map_err(error::of_compile)?;
            Ok(program.manifest().plans.len() - 1)
        })
    }

    /// The positions of the plans that, with the graph's own, make up any batch. None where rows are not independent.
    fn extend_to_any_batch(&self, py: Python<'_>, graph: &Graph) -> PyResult<Option<Vec<usize>>> {
        self.locked(py, |it| {
            let program = it.origin.compiled()?.growing();
            let before = program.manifest().plans.len();
            let is_independent = program.extend_to_any_batch(&graph.0).map_err(error::of_compile)?;
            Ok(is_independent.then(|| (before..program.manifest().plans.len()).collect()))
        })
    }

    /// Sends those of the values that are new. The first call needs all, and takes the memory.
    fn write(&self, py: Python<'_>, values: Vec<(String, Given<'_>)>) -> PyResult<()> {
        let values = array::all_from_python(values)?;
        self.locked(py, |it| it.origin.compiled()?.send(values, &mut it.executor).map_err(error::of_run))
    }

    /// The present value of a slot.
    fn read<'py>(&self, py: Python<'py>, name: &str) -> PyResult<Returned<'py>> {
        let value = self.locked(py, |it| {
            let value = it.executor()?.read_state(name).map_err(error::of_run)?;
            it.origin.compiled()?.weights.insert(name.into(), value.clone());
            Ok(value)
        })?;
        Ok(array::to_python(py, &value))
    }

    /// Runs are about to change these slots, so that what was last read of them says nothing any more.
    fn forget(&self, py: Python<'_>, names: Vec<String>) -> PyResult<()> {
        self.locked(py, |it| {
            let weights = &mut it.origin.compiled()?.weights;
            names.iter().for_each(|name| _ = weights.remove(name));
            Ok(())
        })
    }

    /// Gives the device's memory back, and with it all state.
    fn unload(&self, py: Python<'_>) -> PyResult<()> {
        self.locked(py, |it| {
            let compiled = it.origin.compiled()?;
            compiled.weights.clear();
            compiled.unloaded = it.executor.take().map(Executor::unload).or(compiled.unloaded.take());
            Ok(())
        })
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
        let (py, inputs, mut signal) = (outputs.py(), array::all_from_python(inputs)?, Ok(()));
        let goes_on = || {
            IS_HANDLING_SIGNALS.set(true);
            signal = Python::attach(|py| py.check_signals());
            IS_HANDLING_SIGNALS.set(false);
            signal.is_ok()
        };
        let is_allowed = |plan| plans.as_ref().is_none_or(|plans| plans.contains(&plan));
        let is_wanted = |name: &str| unwanted.iter().all(|it| it != name);
        let results =
            self.locked(py, |it| it.ready()?.run_among(is_allowed, &inputs, is_wanted, goes_on).map_err(error::of_run));
        signal?;
        results?.into_iter().try_for_each(|(name, array)| outputs.set_item(name, array::to_python(py, &array)))
    }
}

impl State {
    /// With all of the program's plans.
    fn ready(&mut self) -> PyResult<&mut Executor> {
        if let Origin::Compiled(compiled) = &mut self.origin
            && compiled.is_ahead_of_executor
        {
            compiled.send(Vec::new(), &mut self.executor).map_err(error::of_run)?;
        }
        self.executor()
    }

    fn executor(&mut self) -> PyResult<&mut Executor> {
        self.executor.as_mut().ok_or_else(|| DeviceError::new_err("the program is not on the device"))
    }
}

impl Compiled {
    fn growing(&mut self) -> &mut Program {
        self.is_ahead_of_executor = true;
        &mut self.program
    }

    fn send(&mut self, mut values: Vec<(String, Array)>, executor: &mut Option<Executor>) -> Result<(), tenure::Error> {
        values.retain(|(name, value)| self.weights.get(name).is_none_or(|sent| !have_the_same_bits(sent, value)));
        let names = Vec::from_iter(values.iter().map(|(name, _)| name.clone()));
        self.weights.extend(values);
        let (program, weights) = (&self.program, &self.weights);
        let sent = match (&mut *executor, &self.unloaded) {
            (Some(executor), _) if self.is_ahead_of_executor => {
                executor.catch_up(program, weights).and_then(|()| executor.update(program, weights, &names))
            }
            (Some(executor), _) => executor.update(program, weights, &names),
            (None, Some(unloaded)) => Executor::load_again(unloaded, program, weights).map(|it| *executor = Some(it)),
            (None, None) => Executor::load(program, weights, &self.device).map(|it| *executor = Some(it)),
        };
        self.is_ahead_of_executor &= sent.is_err();
        if sent.is_err() {
            names.iter().for_each(|name| _ = self.weights.remove(name));
        }
        sent
    }
}

fn have_the_same_bits(a: &Array, b: &Array) -> bool {
    a.ty() == b.ty() && matches!((a.device_words(), b.device_words()), (Ok(a), Ok(b)) if a == b)
}

impl Origin {
    fn compiled(&mut self) -> PyResult<&mut Compiled> {
        match self {
            Self::Compiled(compiled) => Ok(compiled),
            Self::Stored(_) => Err(InputError::new_err("a loaded model stays as it was saved")),
        }
    }

    fn plan(&self) -> &Planned {
        match self {
            Self::Compiled(compiled) => compiled.program.plan(),
            Self::Stored(artifact) => artifact.plan(),
        }
    }

    fn write(&self, file: &mut dyn Write, weights: &HashMap<String, Array>, note: String) -> io::Result<()> {
        match self {
            Self::Compiled(compiled) => {
                Artifact::write(file, &compiled.program, weights, &[(NOTE, note)]).map_err(io::Error::other)
            }
            Self::Stored(artifact) => file.write_all(artifact.as_bytes()),
        }
    }
}
