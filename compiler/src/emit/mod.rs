//! From scheduled kernels and their places to plans with WGSL.

mod assemble;
mod bindings;
mod block;
mod read_ahead;
mod scalar;
mod shader;
mod statements;

pub(crate) use assemble::plans;
