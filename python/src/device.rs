//! The devices of this process.

use std::collections::BTreeMap;
use std::sync::{Mutex, OnceLock, PoisonError};

use pyo3::prelude::*;
use tenure::{Adapter, Device};

use crate::error::{DeviceError, raised};

/// The process that opened the first device.
static OPENER: OnceLock<u32> = OnceLock::new();

/// Models share the device of one name, for as long as it works.
pub fn open(wanted: Option<String>) -> PyResult<Device> {
    static OPEN: Mutex<BTreeMap<Option<String>, Device>> = Mutex::new(BTreeMap::new());
    note_use()?;
    let mut open = OPEN.lock().unwrap_or_else(PoisonError::into_inner);
    if let Some(device) = open.get(&wanted).filter(|device| device.wait().is_ok()) {
        return Ok(device.clone());
    }
    let adapter = wanted.as_deref().map_or_else(Adapter::best, Adapter::select);
    let device = adapter.and_then(|adapter| adapter.open()).map_err(raised)?;
    open.insert(wanted, device.clone());
    Ok(device)
}

/// Before this process loads a driver.
pub fn note_use() -> PyResult<()> {
    if OPENER.get().is_none() {
        // Triton comes with torch, which imports it late. It crashes if Mesa's OpenGL has loaded another LLVM first.
        Python::attach(|py| drop(py.import("triton")));
    }
    OPENER.get_or_init(std::process::id);
    refuse_fork()
}

/// A fork copies none of the driver's threads, so the child would wait for them for ever.
pub fn is_forked() -> bool {
    OPENER.get().is_some_and(|&opener| opener != std::process::id())
}

#[pyfunction]
pub fn refuse_fork() -> PyResult<()> {
    if is_forked() {
        return Err(DeviceError::new_err(
            "this process is a fork of one that had opened the device, and a driver does not survive a fork\n  \
             start workers with multiprocessing's \"spawn\" method (for a DataLoader, \
             multiprocessing_context=\"spawn\"), or use the model in the parent. A child that only uses the module \
             needs `write_back()` before the fork",
        ));
    }
    Ok(())
}
