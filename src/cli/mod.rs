//! The command line: it parses, calls a job of the library, and prints. Results go to stdout; progress, warnings and errors to stderr.

mod backward;
mod commands;
mod device;
mod images;
mod model;
mod report;
mod shapes;
mod terminal;
mod words;

use std::ffi::OsString;

use clap::Parser;

/// Compiles a neural network to a static memory plan, and runs it on any GPU.
#[derive(Parser)]
#[command(name = "tenure", version, after_help = commands::examples(&["tenure run resnet18 cat.jpg", "tenure plan resnet50 --batch 32", "tenure embed resnet101 photos -o features --budget 192MiB"]))]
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
    report::finish(cli.command.execute(cli.json), cli.json)
}

#[cfg(test)]
mod tests {
    use clap::CommandFactory;

    use super::*;

    #[test]
    fn every_command_has_examples_that_parse() {
        let root = Cli::command();
        for command in root.get_subcommands().chain([&root]) {
            let help = command.get_after_help().unwrap().to_string();
            for example in help.lines().skip(1) {
                let words = example.split_whitespace().take_while(|&word| word != ">");
                assert!(Cli::try_parse_from(words).is_ok() && example.contains(command.get_name()), "{example}");
            }
        }
    }
}
