use std::path::PathBuf;

use serde_json::json;

use crate::cli::backward::BackwardArgs;
use crate::cli::device::DeviceArgs;
use crate::cli::report::{Outcome, Report, message};
use crate::jobs::{CaseResult, check};

#[derive(clap::Args)]
pub struct Args {
    /// Folders with model.onnx and test_data_set_N, or folders of those
    #[arg(required = true, value_name = "CASE_DIR")]
    folders: Vec<PathBuf>,
    #[command(flatten)]
    backward: BackwardArgs,
    #[command(flatten)]
    device: DeviceArgs,
}

pub fn execute(args: Args) -> Outcome {
    let cases = check(&args.folders, &args.backward.gradients()?, &args.device.choices())?;
    let (mut lines, mut entries) = (Vec::new(), Vec::new());
    for CaseResult { name, dispatches, failure, .. } in &cases {
        let error = failure.as_ref().map(message);
        lines.push(error.as_ref().map_or(format!("ok    {name}"), |error| format!("FAIL  {name}: {error}")));
        entries.push(json!({ "name": name, "passed": error.is_none(), "dispatches": dispatches, "error": error }));
    }
    let failed = cases.iter().filter(|case| case.failure.is_some()).count();
    let passed = cases.len() - failed;
    lines.push(format!("{passed} passed, {failed} failed"));
    Ok(Report { lines, json: json!({ "passed": passed, "failed": failed, "cases": entries }), is_success: failed == 0 })
}
