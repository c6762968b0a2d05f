use crate::{Adapter, DeviceClass};
use anyhow::{Result, ensure};
use serde_json::json;

use crate::cli::report::Report;

pub fn execute() -> Result<Report> {
    let adapters = Adapter::all();
    ensure!(!adapters.is_empty(), crate::Error::NoAdapter);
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
