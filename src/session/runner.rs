//! A program that follows a changing model: it gains plans for new shapes, takes new weights, and may leave the device.

use std::collections::HashMap;

use super::choices::Session;
use crate::failure::Result;
use crate::{Array, Bytes, CompileError, Encoding, Error, Executor, Graph, Program, Unloaded, Weights};

pub struct Runner {
    program: Program,
    /// The values last sent or read. Later plans fold the frozen ones, and one that comes again is not sent.
    weights: HashMap<String, Array>,
    executor: Option<Executor>,
    unloaded: Unloaded,
    is_ahead_of_executor: bool,
}

impl Runner {
    /// Compiles, with room in the arena for later plans, and takes no device memory until the first
    /// [`write`](Self::write). One that replaces a runner of `earlier` bytes takes just as many, if they are enough.
    pub fn new(session: &Session, graphs: &[Graph], weights: &dyn Weights, earlier: Option<Bytes>) -> Result<Self> {
        let mut program = session.planner.compile(graphs, weights)?;
        program.leave_room(earlier);
        let unloaded = Unloaded::from(&session.device);
        Ok(Self { program, weights: HashMap::new(), executor: None, unloaded, is_ahead_of_executor: false })
    }

    pub fn program(&self) -> &Program {
        &self.program
    }

    /// Gives the new plan's position. The weights that only it reads must be written before the next run.
    pub fn extend(&mut self, graph: &Graph) -> Result<usize, CompileError> {
        self.is_ahead_of_executor = true;
        self.program.extend(graph)?;
        Ok(self.plan_count() - 1)
    }

    /// Sends those of the values that are new. The first call needs all, and takes the memory.
    pub fn write(&mut self, mut values: Vec<(String, Array)>) -> Result<(), Error> {
        values.retain(|(name, value)| self.weights.get(name).is_none_or(|sent| !have_the_same_bits(sent, value)));
        let names = Vec::from_iter(values.iter().map(|(name, _)| name.clone()));
        self.weights.extend(values);
        self.send(&names).inspect_err(|_| self.forget(&names))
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
    a.ty() == b.ty() && matches!((encoding.encode(a), encoding.encode(b)), (Ok(a), Ok(b)) if a == b)
}
