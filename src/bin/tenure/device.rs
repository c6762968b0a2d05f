//! The options that choose a device and what to compile for.

use anyhow::Result;
use clap::{Args, ValueEnum};
use tenure::{Adapter, Bytes, Device, DeviceClass, Options, Target};

use crate::budget::{Goal, budget};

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
    /// The most device memory to take, such as 512MiB or 8GB; the model is rewritten until it fits
    #[arg(long, value_name = "BYTES", value_parser = budget)]
    budget: Option<Bytes>,
}

/// An open device, and what its programs are compiled for.
pub struct Session {
    pub device: Device,
    pub goal: Goal,
}

impl DeviceArgs {
    /// Looks for an adapter only where an option asks for one.
    pub fn planning_goal(&self) -> Result<(Goal, String)> {
        if self.target.map_or(self.device.is_none(), |kind| kind == TargetKind::Portable) {
            return Ok((self.goal(Target::portable()), "any WebGPU device".into()));
        }
        let adapter = self.adapter()?;
        Ok((self.goal(adapter.target()), adapter.to_string()))
    }

    pub fn open(&self) -> Result<Session> {
        let device = self.adapter()?.open()?;
        if device.target().class == DeviceClass::Software {
            eprintln!("note: {device} is a software driver, which runs on the CPU");
        }
        let is_portable = self.target == Some(TargetKind::Portable);
        Ok(Session { goal: self.goal(if is_portable { Target::portable() } else { device.target().clone() }), device })
    }

    fn goal(&self, target: Target) -> Goal {
        Goal { target, options: self.budget.into_iter().fold(Options::default(), Options::budget) }
    }

    fn adapter(&self) -> Result<Adapter, tenure::Error> {
        self.device.as_deref().map_or_else(Adapter::best, Adapter::select)
    }
}
