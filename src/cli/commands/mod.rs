mod bench;
mod check;
mod compile;
mod devices;
mod embed;
mod inspect;
mod plan;
mod run;
pub mod train;

use crate::cli::report::Report;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Run a model on photos or .npy files
    Run(run::Args),
    /// Store the features of every photo in a folder; a rerun continues where it stopped
    Embed(embed::Args),
    /// Train a model, with evaluations and checkpoints
    Train(train::Args),
    /// Show the memory that a model will take; needs no device and no download
    Plan(plan::Args),
    /// Write a model with its plans and weights into one file; needs no device
    Compile(compile::Args),
    /// List a model's inputs, layers and unsupported operators
    Inspect(inspect::Args),
    /// Run ONNX test directories, and compare the results
    Check(check::Args),
    /// Time a model, from host array in to host array out
    Bench(bench::Args),
    /// List the adapters with their limits
    Devices,
}

impl Command {
    pub fn execute(self) -> anyhow::Result<Report> {
        match self {
            Self::Run(args) => run::execute(args),
            Self::Embed(args) => embed::execute(args),
            Self::Train(args) => train::execute(args),
            Self::Plan(args) => plan::execute(args),
            Self::Compile(args) => compile::execute(args),
            Self::Inspect(args) => inspect::execute(args),
            Self::Check(args) => check::execute(args),
            Self::Bench(args) => bench::execute(args),
            Self::Devices => devices::execute(),
        }
    }
}
