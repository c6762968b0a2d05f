//! What a command gives back, and how it reaches the user.

use std::io::{ErrorKind, Write};

use serde_json::{Value, json};

pub struct Report {
    pub lines: Vec<String>,
    pub json: Value,
    pub is_success: bool,
}

impl Report {
    pub fn new(lines: Vec<String>, json: Value) -> Self {
        Self { lines, json, is_success: true }
    }
}

/// Options that parse but make no sense together, which exits with status 2.
#[derive(Debug)]
pub struct Usage(pub String);

impl std::fmt::Display for Usage {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for Usage {}

/// A failure with more keys for `--json` than its message.
#[derive(Debug)]
pub struct Detailed {
    pub message: String,
    pub json: Value,
}

impl std::fmt::Display for Detailed {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.message)
    }
}

impl std::error::Error for Detailed {}

pub fn finish(result: anyhow::Result<Report>, as_json: bool) -> u8 {
    let failure = if result.as_ref().is_err_and(anyhow::Error::is::<Usage>) { 2 } else { 1 };
    let report = result.unwrap_or_else(|error| {
        eprintln!("error: {error:#}");
        let mut json = error.downcast_ref::<Detailed>().map_or(json!({}), |detailed| detailed.json.clone());
        json["error"] = format!("{error:#}").into();
        Report { lines: Vec::new(), json, is_success: false }
    });
    let lines = if as_json { vec![report.json.to_string()] } else { report.lines };
    match lines.iter().try_for_each(|line| writeln!(std::io::stdout(), "{line}")) {
        Err(error) if error.kind() != ErrorKind::BrokenPipe => {
            eprintln!("error: cannot write the result: {error}");
            1
        }
        _ if report.is_success => 0,
        _ => failure,
    }
}
