use serde_json::json;

use crate::cli::report::{Outcome, Report};
use crate::cli::terminal::Terminal;
use crate::monitor::Unit;
use crate::{Adapter, Choices, DeviceClass, measure_speed};

#[derive(clap::Args)]
pub struct Args {
    /// Measure one adapter for a few seconds, and print its limits and speeds as a file for --target
    #[arg(long)]
    describe: bool,
    /// That adapter, by a part of its name or its index [default: the best]
    #[arg(long, value_name = "NAME|INDEX", requires = "describe")]
    device: Option<String>,
}

pub fn execute(args: Args) -> Outcome {
    if args.describe { describe(args.device) } else { list() }
}

fn describe(device: Option<String>) -> Outcome {
    let mut choices = Choices::default().monitor(Terminal::default());
    choices.device = device;
    let device = choices.open()?.device;
    let _task = choices.monitor.begin("measuring", Unit::Nothing);
    let speed = measure_speed(&device)?;
    let json = device.target().with(|target| target.speed = speed).to_json(&device.to_string());
    Ok(Report::new(vec![format!("{json:#}")], json))
}

fn list() -> Outcome {
    let adapters = Adapter::all();
    if adapters.is_empty() {
        return Err(crate::Error::NoAdapter.into());
    }
    let (mut lines, mut devices) = (Vec::new(), Vec::new());
    for (index, adapter) in adapters.iter().enumerate() {
        let (info, target) = (adapter.info(), adapter.target());
        let is_software = target.class == DeviceClass::Software;
        let driver = format!("{} {}", info.driver, info.driver_info).trim().to_owned();
        let subgroups = target.subgroup_size.map(|size| format!(", subgroups of {size}")).unwrap_or_default();
        lines.push(format!("{index}: {adapter}{}", if is_software { ", a software driver" } else { "" }));
        lines.push(format!("   {driver}"));
        lines.push(format!("   bindings up to {}, buffers up to {}{subgroups}", target.max_binding, target.max_buffer));
        devices.push(json!({
            "index": index,
            "name": info.name,
            "backend": info.backend.to_str(),
            "driver": driver,
            "software": is_software,
            "max_binding_bytes": target.max_binding.0,
            "max_buffer_bytes": target.max_buffer.0,
            "max_bindings": target.max_bindings,
            "subgroup_size": target.subgroup_size,
        }));
    }
    Ok(Report::new(lines, json!({ "devices": devices })))
}
