use clap::CommandFactory;
use clap_complete::Shell;
use serde_json::json;

use crate::cli::Cli;
use crate::cli::report::{Outcome, Report};

#[derive(clap::Args)]
pub struct Args {
    shell: Shell,
}

pub fn execute(args: Args) -> Outcome {
    let mut script = Vec::new();
    clap_complete::generate(args.shell, &mut Cli::command(), "tenure", &mut script);
    let script = String::from_utf8_lossy(&script).into_owned();
    Ok(Report::new(vec![script.clone()], json!({ "script": script })))
}
