use anyhow::Result;
use clap::CommandFactory;
use clap_complete::Shell;
use serde_json::json;

use crate::cli::Cli;
use crate::cli::report::Report;

#[derive(clap::Args)]
pub struct Args {
    shell: Shell,
}

pub fn execute(args: Args) -> Result<Report> {
    let mut script = Vec::new();
    clap_complete::generate(args.shell, &mut Cli::command(), "tenure", &mut script);
    let script = String::from_utf8(script)?;
    Ok(Report::new(vec![script.clone()], json!({ "script": script })))
}
