//! Tenure's compiler: from a traced or imported [`Graph`] to a [`Plan`] that fixes every byte of device memory.
//! It needs no GPU, only a [`Target`] that describes one.

mod array;
mod artifact;
mod autodiff;
mod budget;
mod codegen;
mod cut;
mod dtype;
mod error;
mod extend;
#[doc(hidden)]
pub mod foreign;
mod fuse;
pub mod interp;
pub mod ir;
#[doc(hidden)]
pub mod limits;
mod lower;
mod manifest;
mod memory;
pub mod onnx;
mod passes;
pub mod plan;
mod program;
#[doc(hidden)]
pub mod shape;
mod signature;
mod target;
pub mod trace;
pub mod training;
mod weights;

pub use array::{Array, ArrayError};
pub use artifact::{Artifact, ArtifactError};
pub use budget::{OverBudget, largest_batch};
pub use bytesize::ByteSize as Bytes;
pub use dtype::{DType, Scalar};
pub use error::CompileError;
pub use ir::{Graph, Init};
pub use manifest::{Manifest, Rows, Slot};
pub use passes::RowsInteract;
pub use plan::Plan;
pub use program::Program;
pub use shape::Type;
pub use signature::{Dim, InputError, InputSpec, Shapes};
pub use target::{DeviceClass, Target};
pub use trace::{Mode, Tensor, TraceError, Tracer};
pub use training::{Backward, Loss, Optimizer};
pub use weights::{OwnWeights, WeightError, Weights};

/// How weights and activations are stored. Arithmetic is in `f32` either way.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Precision {
    #[default]
    F32,
    F16,
}

#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Options {
    /// Whether tensors share arena bytes. Turning it off tells a kernel's fault from the memory plan's.
    pub reuse_memory: bool,
    /// Whether to serve every batch, where rows are independent. It adds a plan for each smaller power of two.
    pub any_batch: bool,
    /// The most device memory that the program may take. The graphs are rewritten until they fit, with the same results.
    pub budget: Option<Bytes>,
    /// Whether to meet the budget without chunking the batch and without computing any product twice.
    pub whole_batch: bool,
    pub precision: Precision,
}

impl Default for Options {
    fn default() -> Self {
        Self { reuse_memory: true, any_batch: false, budget: None, whole_batch: false, precision: Precision::F32 }
    }
}

impl Options {
    pub fn any_batch(self) -> Self {
        Self { any_batch: true, ..self }
    }

    pub fn budget(self, budget: Bytes) -> Self {
        Self { budget: Some(budget), ..self }
    }

    pub fn precision(self, precision: Precision) -> Self {
        Self { precision, ..self }
    }

    pub fn whole_batch(self) -> Self {
        Self { whole_batch: true, ..self }
    }
}

pub fn compile(graph: &Graph, options: &Options, target: &Target) -> Result<Program, CompileError> {
    compile_all(std::slice::from_ref(graph), options, target)
}

/// One plan for each graph, over one arena and one copy of the parameters, which are matched by name. A weight that
/// any of the graphs trains is state in all, so the others see each update.
pub fn compile_all(graphs: &[Graph], options: &Options, target: &Target) -> Result<Program, CompileError> {
    target.check()?;
    let (graphs, rows) = passes::with_smaller_batches(graphs, options);
    let graphs = passes::prepare(&graphs)?;
    let fitted = budget::fit(&graphs, options, target)?;
    let plans = plan::assemble(&fitted.lowered, &fitted.placement, target)?;
    plans.iter().try_for_each(Plan::check)?;
    Ok(Program::new(plans, rows, fitted, options))
}
