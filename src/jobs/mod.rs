//! The jobs on files, one for each command. A job is a struct of settings whose `run` gives plain results, and tells a
//! [`Monitor`](crate::monitor::Monitor) what it is doing.

mod bench;
mod check;
mod compiled;
mod embed;
mod export;
mod generate;
mod inputs;
mod inspect;
mod plan;
mod predictions;
mod present_weights;
mod results;
mod run;
mod shader_files;
mod train;

pub use bench::{Benchmark, KernelTime, Times};
pub use check::{CaseResult, check};
pub use embed::{Embedded, Embedding, Shard, Unfinished};
pub use export::{Export, Exported};
pub use generate::{Ending, Generator, Prompt, Reply, Sampling};
pub use inspect::{Inspection, inspect};
pub use plan::{Planned, Planning};
pub use predictions::Prediction;
pub use run::{Ran, Run};
pub use train::{Evaluation, History, Trained, Trainer};
