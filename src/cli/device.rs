//! The options that choose a device and what to compile for.

use crate::{Adapter, Bytes, Device, DeviceClass, Options, Precision, Target};
use anyhow::Result;
use clap::{Args, ValueEnum};

use crate::cli::budget::{Goal, budget};

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum TargetKind {
    /// WebGPU's default limits and no optional feature
    Portable,
    /// The adapter's own limits and features
    Device,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum PrecisionKind {
    F32,
    /// Half the memory for weights and activations; arithmetic stays in f32
    F16,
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
    /// How weights and activations are stored
    #[arg(long, default_value = "f32")]
    precision: PrecisionKind,
    /// Time the variants of each kernel on the device and take the fastest; the choices are cached
    #[arg(long)]
    pub tune: bool,
}

/// An open device, and what its programs are compiled for.
pub struct Session {
    pub device: Device,
    pub goal: Goal,
}

impl DeviceArgs {
    /// Looks for an adapter only where an option asks for one.
    pub fn planning_goal(&self) -> Result<(Goal, String)> {
        if self.tune {
            return self.open().map(|session| (session.goal, session.device.to_string()));
        } else if self.target.map_or(self.device.is_none(), |kind| kind == TargetKind::Portable) {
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
        let goal = self.goal(if is_portable { Target::portable() } else { device.target().clone() });
        Ok(Session { goal: Goal { tune_on: self.tune.then(|| device.clone()), ..goal }, device })
    }

    fn goal(&self, target: Target) -> Goal {
        let precision = if self.precision == PrecisionKind::F16 { Precision::F16 } else { Precision::F32 };
        let options = self.budget.into_iter().fold(Options::default().precision(precision), Options::budget);
        Goal { target, options, tune_on: None }
    }

    fn adapter(&self) -> Result<Adapter, crate::Error> {
        self.device.as_deref().map_or_else(Adapter::best, Adapter::select)
    }
}
