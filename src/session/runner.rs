//! A program that follows a changing model: it gains plans for new shapes, takes new weights, and may leave the device.

use super::choices::Session;
use super::plan_cache::{Entry, PlanCache, is_small};
use super::values::{Value, Values};
use crate::failure::Result;
use crate::{Array, Bytes, CompileError, Error, Executor, Graph, Program, Unloaded, Weights};

pub struct Runner {
    program: Program,
    /// The values last sent or read. Later plans fold the frozen ones, and one that comes again is not sent.
    weights: Values,
    executor: Option<Executor>,
    unloaded: Unloaded,
    is_ahead_of_executor: bool,
    cache: Option<PlanCache>,
}

impl Runner {
    /// Compiles, with room in the arena for later plans, and takes no device memory until the first
    /// [`write`](Self::write). One that replaces a runner of `earlier` bytes takes just as many, if they are enough.
    pub fn new(session: &Session, graphs: &[Graph], weights: &dyn Weights, earlier: Option<Bytes>) -> Result<Self> {
        let mut program = session.planner.compile(graphs, weights)?;
        program.leave_room(earlier);
        let (unloaded, cache) =
            (Unloaded::from(&session.device), session.planner.cache.clone().filter(|_| graphs.iter().all(is_small)));
        Ok(Self { program, weights: Values::default(), executor: None, unloaded, is_ahead_of_executor: false, cache })
    }

    /// Takes the place of a runner that changes no state: that one leaves the device, and this one gets its values and
    /// its pipelines.
    pub fn succeed(&mut self, earlier: &mut Self) {
        self.weights = std::mem::take(&mut earlier.weights);
        earlier.unload();
        std::mem::swap(&mut self.unloaded, &mut earlier.unloaded);
    }

    pub fn program(&self) -> &Program {
        &self.program
    }

    /// Gives the new plan's position. The weights that only it reads must be written before the next run.
    pub fn extend(&mut self, graph: &Graph) -> Result<usize, CompileError> {
        self.is_ahead_of_executor = true;
        let entry = self.cache.as_ref().and_then(|cache| cache.entry(std::slice::from_ref(graph), &self.program));
        match entry.as_ref().and_then(Entry::read) {
            Some(extended) => self.program = extended,
            None => {
                self.program.extend(graph)?;
                entry.inspect(|entry| entry.write(&self.program));
            }
        }
        Ok(self.plan_count() - 1)
    }

    /// Sends those of the values that are new. The first call needs all, and takes the memory.
    pub fn write(&mut self, values: Vec<(String, impl Into<Value>)>) -> Result<(), Error> {
        let mut values = Vec::from_iter(values.into_iter().map(|(name, value)| (name, value.into())));
        values.retain(|(name, value)| self.weights.0.get(name).is_none_or(|sent| !sent.has_the_bits_of(value)));
        let names = Vec::from_iter(values.iter().map(|(name, _)| name.clone()));
        self.weights.0.extend(values);
        self.send(&names).inspect_err(|_| self.forget(&names))
    }

    /// What was last sent or read under this name, unless it was lent.
    pub fn last_value(&self, name: &str) -> Option<&Array> {
        if let Some(Value::Own(array)) = self.weights.0.get(name) { Some(array) } else { None }
    }

    /// The present value of a slot.
    pub fn read(&mut self, name: &str) -> Result<Array, Error> {
        let value = self.loaded()?.read_state(name)?;
        self.weights.0.insert(name.into(), value.clone().into());
        Ok(value)
    }

    /// Runs are about to change these slots, so that what was last read of them says nothing any more.
    pub fn forget(&mut self, names: &[String]) {
        names.iter().for_each(|name| _ = self.weights.0.remove(name));
    }

    /// Gives the device's memory back, and with it all state.
    pub fn unload(&mut self) {
        self.weights.0.clear();
        if let Some(executor) = self.executor.take() {
            self.unloaded = executor.unload();
        }
    }

    /// With all of the program's plans.
    pub fn executor(&mut self) -> Result<&mut Executor, Error> {
        if self.is_ahead_of_executor {
            self.send(&[])?;
        }
        self.loaded()
    }

    fn send(&mut self, names: &[String]) -> Result<(), Error> {
        let (program, weights) = (&self.program, &self.weights);
        match &mut self.executor {
            None => self.executor = Some(Executor::load_again(&self.unloaded, program, weights)?),
            Some(executor) => {
                if self.is_ahead_of_executor {
                    executor.catch_up(program, weights)?;
                }
                executor.update(program, weights, names)?;
            }
        }
        self.is_ahead_of_executor = false;
        Ok(())
    }

    fn loaded(&mut self) -> Result<&mut Executor, Error> {
        self.executor
            .as_mut()
            .ok_or_else(|| Error::Value("the program is not on the device; write its weights first".into()))
    }

    fn plan_count(&self) -> usize {
        self.program.manifest().plans.len()
    }
}
