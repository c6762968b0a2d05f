//! What a command gives back, and how it reaches the user.

use std::io::{ErrorKind, Write};

use serde_json::{Value, json};

use super::words::Flags;
use crate::{Cause, Explain, Failure};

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

/// A failure, with what was found out all the same.
pub struct Failed {
    pub failure: Failure,
    pub lines: Vec<String>,
    pub json: Box<Value>,
}

impl<E: Into<Failure>> From<E> for Failed {
    fn from(error: E) -> Self {
        Self { failure: error.into(), lines: Vec::new(), json: json!({}).into() }
    }
}

pub type Outcome = Result<Report, Failed>;

pub fn message(failure: &Failure) -> String {
    failure.diagnosis().worded(&Flags)
}

/// Prints the outcome, and gives the exit status.
pub fn finish(outcome: Outcome, as_json: bool) -> u8 {
    let (lines, json, status) = match outcome {
        Ok(Report { lines, json, is_success }) => (lines, json, u8::from(!is_success)),
        Err(Failed { failure, lines, mut json }) => {
            eprintln!("error: {}", message(&failure));
            json["error"] = message(&failure).into();
            (lines, *json, if matches!(failure.cause(), Cause::Settings) { 2 } else { 1 })
        }
    };
    let lines = if as_json { vec![json.to_string()] } else { lines };
    match lines.iter().try_for_each(|line| writeln!(std::io::stdout(), "{line}")) {
        Err(error) if error.kind() != ErrorKind::BrokenPipe => {
            eprintln!("error: cannot write the result: {error}");
            1
        }
        _ => status,
    }
}
