//! The command line. Results go to stdout; progress, warnings and errors to stderr.

mod backward;
mod budget;
mod commands;
mod compiled;
mod device;
mod embedding;
mod fingerprint;
mod images;
mod inputs;
mod model;
mod predictions;
mod report;
mod shapes;
mod terminal;
mod training;
pub mod view;
mod weights;

use std::ffi::OsString;

use clap::Parser;

/// Compiles a neural network to a static memory plan, and runs it on any GPU.
#[derive(Parser)]
#[command(name = "tenure", version)]
struct Cli {
    #[command(subcommand)]
    command: commands::Command,
    /// Print one JSON object instead of text
    #[arg(long, global = true)]
    json: bool,
}

/// Gives the exit status. The first argument is the program's name.
pub fn main(arguments: Vec<OsString>) -> u8 {
    let cli = Cli::try_parse_from(&arguments).unwrap_or_else(|error| {
        if error.use_stderr() && arguments.iter().any(|argument| argument == "--json") {
            println!("{}", serde_json::json!({ "error": error.to_string() }));
        }
        error.exit()
    });
    report::finish(cli.command.execute(), cli.json)
}
