//! `tenure._native`, which the Python package is written over. `tenure/_native.pyi` has its types.

mod array;
mod choices;
mod device;
mod embed;
mod error;
mod generate;
mod graph;
mod loan;
mod places;
mod plan;
mod runner;
mod sizes;
mod store;
mod tracer;

use std::ffi::OsString;

use pyo3::prelude::*;

/// Runs the `tenure` command, and gives its exit status.
#[pyfunction]
fn main(py: Python<'_>, arguments: Vec<OsString>) -> u8 {
    py.detach(|| tenure::cli::main(arguments))
}

#[pymodule]
mod _native {
    #[pymodule_export]
    use super::choices::{Target, check_choices};
    #[pymodule_export]
    use super::device::refuse_fork;
    #[pymodule_export]
    use super::embed::embed;
    #[pymodule_export]
    use super::generate::Generator;
    #[pymodule_export]
    use super::graph::{Graph, Onnx, Rule, check_input};
    #[pymodule_export]
    use super::main;
    #[pymodule_export]
    use super::places::Places;
    #[pymodule_export]
    use super::plan::{Plan, add_curve, plan, state_exceeds_budget};
    #[pymodule_export]
    use super::runner::{Runner, Snapshot};
    #[pymodule_export]
    use super::sizes::{Cover, Formula};
    #[pymodule_export]
    use super::store::FeatureStore;
    #[pymodule_export]
    use super::tracer::Tracer;
    #[pymodule_export]
    #[allow(non_upper_case_globals)]
    const __version__: &str = env!("CARGO_PKG_VERSION");
    #[pymodule_export]
    const GREATEST_BATCH: usize = *tenure::Graph::ANY_BATCH.end();
}
