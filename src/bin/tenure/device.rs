//! The options that choose a device and what to compile for.

use anyhow::Result;
use clap::{Args, ValueEnum};
use tenure::{Adapter, Device, DeviceClass, Target};

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum TargetKind {
    /// WebGPU's default limits and no optional feature
    Portable,
    /// The adapter's own limits and features
    Device,
}

#[derive(Args)]
#[command(next_help_heading = "Device")]
pub struct DeviceArgs {
    /// The adapter, by a part of its name or its index in `tenure devices` [default: the best]
    #[arg(long, value_name = "NAME|INDEX")]
    device: Option<String>,
    /// What to compile for [default: portable for `plan` and `compile`, else device]
    #[arg(long)]
    target: Option<TargetKind>,
}

/// An open device, and the target that its programs are compiled for.
pub struct Session {
    pub device: Device,
    pub target: Target,
}

impl DeviceArgs {
    /// Looks for an adapter only where an option asks for one.
    pub fn planning_target(&self) -> Result<(Target, String)> {
        if self.target.map_or(self.device.is_none(), |kind| kind == TargetKind::Portable) {
            return Ok((Target::portable(), "any WebGPU device".into()));
        }
        let adapter = self.adapter()?;
        Ok((adapter.target(), adapter.to_string()))
    }

    pub fn open(&self) -> Result<Session> {
        let device = self.adapter()?.open()?;
        if device.target().class == DeviceClass::Software {
            eprintln!("note: {device} is a software driver, which runs on the CPU");
        }
        let is_portable = self.target == Some(TargetKind::Portable);
        Ok(Session { target: if is_portable { Target::portable() } else { device.target().clone() }, device })
    }

    fn adapter(&self) -> Result<Adapter, tenure::Error> {
        self.device.as_deref().map_or_else(Adapter::best, Adapter::select)
    }
}
