//! A program that follows a changing model: it gains plans for new shapes, takes new weights, and may leave the device.

use std::collections::HashMap;

use super::choices::Session;
use super::plan_cache::{Entry, PlanCache, is_small};
use crate::failure::Result;
use crate::{Array, Bytes, CompileError, Encoding, Error, Executor, Graph, Program, Unloaded, Weights};

pub struct Runner {
    program: Program,
    /// The values last sent or read. Later plans fold the frozen ones, and one that comes again is not sent.
    weights: HashMap<String, Array>,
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
        Ok(Self { program, weights: HashMap::new(), executor: None, unloaded, is_ahead_of_executor: false, cache })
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
    pub fn write(&mut self, mut values: Vec<(String, Array)>) -> Result<(), Error> {
        values.retain(|(name, value)| self.weights.get(name).is_none_or(|sent| !have_the_same_bits(sent, value)));
        let names = Vec::from_iter(values.iter().map(|(name, _)| name.clone()));
        self.weights.extend(values);
        self.send(&names).inspect_err(|_| self.forget(&names))
    }

    /// What was last sent or read under this name.
    pub fn last_value(&self, name: &str) -> Option<&Array> {
        self.weights.get(name)
    }

    /// The present value of a slot.
    pub fn read(&mut self, name: &str) -> Result<Array, Error> {
        let value = self.loaded()?.read_state(name)?;
        self.weights.insert(name.into(), value.clone());
        Ok(value)
    }

    /// Runs are about to change these slots, so that what was last read of them says nothing any more.
    pub fn forget(&mut self, names: &[String]) {
        names.iter().for_each(|name| _ = self.weights.remove(name));
    }

    /// Gives the device's memory back, and with it all state.
    pub fn unload(&mut self) {
        self.weights.clear();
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

fn have_the_same_bits(a: &Array, b: &Array) -> bool {
    let encoding = Encoding::plain(a.dtype());
    a.ty() == b.ty()
        && matches!((encoding.encode(a), encoding.encode(b)), (Ok(a), Ok(b)) if std::ptr::eq(&*a, &*b) || a == b)
}
