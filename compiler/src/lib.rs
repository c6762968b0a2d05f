//! Tenure's compiler: from a traced or imported [`Graph`] to a [`Plan`] that fixes every byte of device memory.
//! It needs no GPU, only a [`Target`] that describes one.

mod array;
mod artifact;
mod autodiff;
mod codegen;
mod dtype;
mod error;
mod fuse;
pub mod interp;
pub mod ir;
mod memory;
pub mod onnx;
mod passes;
pub mod plan;
mod program;
pub mod shape;
mod signature;
mod target;
pub mod trace;
pub mod training;
mod weights;

pub use array::{Array, ArrayError};
pub use artifact::{Artifact, ArtifactError};
pub use bytesize::ByteSize as Bytes;
pub use dtype::{DType, Scalar};
pub use error::CompileError;
pub use ir::{Graph, Init};
pub use passes::RowsInteract;
pub use plan::Plan;
pub use program::{Manifest, Program, Rows, Slot};
pub use shape::Type;
pub use signature::{Dim, InputError, InputSpec, Shapes};
pub use target::{DeviceClass, Target};
pub use trace::{Mode, Tensor, TraceError, Tracer};
pub use training::{Backward, Loss, Optimizer};
pub use weights::{OwnWeights, WeightError, Weights};

#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Options {
    /// Whether tensors share arena bytes. Turning it off tells a kernel's fault from the memory plan's.
    pub reuse_memory: bool,
    /// Whether to serve every batch, where rows are independent. It adds a plan for each smaller power of two.
    pub any_batch: bool,
}

impl Default for Options {
    fn default() -> Self {
        Self { reuse_memory: true, any_batch: false }
    }
}

impl Options {
    pub fn any_batch(self) -> Self {
        Self { any_batch: true, ..self }
    }
}

pub fn compile(graph: &Graph, options: &Options, target: &Target) -> Result<Program, CompileError> {
    compile_all(std::slice::from_ref(graph), options, target)
}

/// One plan for each graph, over one arena and one copy of the parameters, which are matched by name. A weight that
/// any of the graphs trains is state in all, so the others see each update.
pub fn compile_all(graphs: &[Graph], options: &Options, target: &Target) -> Result<Program, CompileError> {
    let lower = |graph: Graph| {
        graph.verify()?;
        let graph = passes::simplify(&graph, target)?;
        let layouts = passes::choose_layouts(&graph);
        let kernels = fuse::fuse(&graph, &layouts, target)?;
        kernels.verify(target)?;
        let (schedule, lifetimes) = memory::schedule(&kernels, options);
        Ok(program::Lowered { graph, kernels, schedule, lifetimes })
    };
    let (graphs, rows) = passes::with_smaller_batches(graphs, options);
    let lowered = passes::share_state(&graphs)?.into_iter().map(lower).collect::<Result<Vec<_>, CompileError>>()?;
    let placement = memory::place(&lowered, target);
    let plans = plan::assemble(&lowered, &placement, target)?;
    plans.iter().try_for_each(Plan::check)?;
    Ok(Program::new(plans, rows, lowered, placement.residents))
}
