//! Tenure's compiler: from a traced or imported [`Graph`] to a [`Plan`] that fixes every byte of device memory.
//! It needs no GPU, only a [`Target`] that describes one.

mod array;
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
mod weights;

pub use array::{Array, ArrayError};
pub use bytesize::ByteSize as Bytes;
pub use dtype::{DType, Scalar};
pub use error::CompileError;
pub use ir::{Graph, Init};
pub use plan::Plan;
pub use program::Program;
pub use shape::Type;
pub use signature::{Dim, InputError, InputSpec, Shapes};
pub use target::{DeviceClass, Target};
pub use trace::{Tensor, TraceError, Tracer};
pub use weights::{OwnWeights, WeightError, Weights};

#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Options {
    /// Whether tensors share arena bytes. Turning it off tells a kernel's fault from the memory plan's.
    pub reuse_memory: bool,
}

impl Default for Options {
    fn default() -> Self {
        Self { reuse_memory: true }
    }
}

pub fn compile(graph: &Graph, options: &Options, target: &Target) -> Result<Program, CompileError> {
    graph.verify()?;
    let graph = passes::simplify(graph, target)?;
    let layouts = passes::choose_layouts(&graph);
    let kernels = fuse::fuse(&graph, &layouts, target)?;
    kernels.verify(target)?;
    let (schedule, lifetimes) = memory::schedule(&kernels, options);
    let placement = memory::place(&kernels, &lifetimes, target);
    let plan = plan::assemble(&kernels, &schedule, &lifetimes, placement, target)?;
    plan.check()?;
    Ok(Program::new(plan, graph, &kernels))
}
