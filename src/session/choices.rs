//! The choice of a device and of what to compile for, which every face offers.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::plan_cache::PlanCache;
use super::planner::Planner;
use crate::data::read_text;
use crate::failure::{Failure, Result};
use crate::monitor::{Monitor, Notice, Silent, Unit};
use crate::{Adapter, Artifact, Bytes, Device, DeviceClass, Executor, Options, Program, Target, Weights};

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum TargetChoice {
    /// WebGPU's default limits and no optional feature.
    Portable,
    /// The adapter's own limits and features.
    Device,
    /// A device that [`Target::to_json`] described.
    File(PathBuf),
    /// A target, and its device's name for people.
    Given(Target, String),
}

impl TargetChoice {
    /// `portable`, `portable-cpu`, `device`, or the path of a file. None for a word that is likelier a slip than a path.
    pub fn named(text: &str) -> Option<Self> {
        match text {
            "portable" => Some(Self::Portable),
            "portable-cpu" => Some(Self::Given(Target::portable_cpu(), "any software driver".into())),
            "device" => Some(Self::Device),
            path => (path.contains('.') || Path::new(path).exists()).then(|| Self::File(path.into())),
        }
    }

    /// The same choice with its file read now, so that later programs do not depend on the file.
    pub fn settled(self) -> Result<Self> {
        let Self::File(path) = self else { return Ok(self) };
        described(&path).map(|(target, name)| Self::Given(target, name))
    }
}

fn described(path: &Path) -> Result<(Target, String)> {
    Target::from_json(&read_text(path)?)
        .map_err(|error| Failure::from(error).within(format!("cannot read `{}`", path.display())))
}

/// The default takes the best adapter, sets no budget, and reports nothing.
#[derive(Clone)]
#[non_exhaustive]
pub struct Choices {
    /// A part of an adapter's name, or its position in [`Adapter::all`].
    pub device: Option<String>,
    /// By default the device, or the portable target for a job that needs no device.
    pub target: Option<TargetChoice>,
    pub options: Options,
    /// Whether to [`tune`](crate::tune) each program on the device.
    pub tune: bool,
    /// Where programs are kept from one process to the next.
    pub cache: Option<PlanCache>,
    pub monitor: Arc<dyn Monitor>,
}

impl Default for Choices {
    fn default() -> Self {
        let (options, monitor) = (Options::default(), Arc::new(Silent));
        Self { device: None, target: None, options, tune: false, cache: None, monitor }
    }
}

impl Choices {
    pub fn budget(self, budget: Bytes) -> Self {
        Self { options: self.options.budget(budget), ..self }
    }

    pub fn monitor(self, monitor: impl Monitor + 'static) -> Self {
        Self { monitor: Arc::new(monitor), ..self }
    }

    pub fn adapter(&self) -> Result<Adapter, crate::Error> {
        self.device.as_deref().map_or_else(Adapter::best, Adapter::select)
    }

    pub fn open(&self) -> Result<Session> {
        self.open_on(self.adapter()?.open()?)
    }

    /// With a device that is open already.
    pub fn open_on(&self, device: Device) -> Result<Session> {
        if device.target().class == DeviceClass::Software {
            self.monitor.notice(Notice::Note(format!("{device} is a software driver, which runs on the CPU")));
        }
        let own = || Ok((device.target().clone(), device.to_string()));
        let planner = self.planner_for(self.target.as_ref().unwrap_or(&TargetChoice::Device), own)?;
        Ok(Session { planner: Planner { tune_on: self.tune.then(|| device.clone()), ..planner }, device })
    }

    /// For compiling without running. It looks for an adapter only where a choice asks for one.
    pub fn planner(&self) -> Result<Planner> {
        if self.tune {
            return self.open().map(|session| session.planner);
        }
        let by_default = if self.device.is_some() { TargetChoice::Device } else { TargetChoice::Portable };
        let own = || Ok(self.adapter().map(|adapter| (adapter.target(), adapter.to_string()))?);
        self.planner_for(self.target.as_ref().unwrap_or(&by_default), own)
    }

    fn planner_for(&self, choice: &TargetChoice, own: impl FnOnce() -> Result<(Target, String)>) -> Result<Planner> {
        let (target, target_name) = match choice {
            TargetChoice::Portable => (Target::portable(), "any WebGPU device".into()),
            TargetChoice::Device => own()?,
            TargetChoice::File(path) => described(path)?,
            TargetChoice::Given(target, name) => (target.clone(), name.clone()),
        };
        let Self { options, cache, monitor, .. } = self.clone();
        Ok(Planner { target, target_name, options, tune_on: None, cache, monitor })
    }
}

/// An open device, and what its programs are compiled for.
pub struct Session {
    pub device: Device,
    pub planner: Planner,
}

impl Session {
    pub fn load(&self, program: &Program, weights: &dyn Weights) -> Result<Executor> {
        let progress = self.planner.monitor.begin("loading", Unit::Items);
        Ok(Executor::load_with_progress(program, weights, &self.device, |done, total| {
            progress.set(done as u64, total as u64)
        })?)
    }

    pub fn load_artifact(&self, artifact: &Artifact) -> Result<Executor> {
        let progress = self.planner.monitor.begin("loading", Unit::Items);
        Ok(Executor::new_with_progress(artifact, &self.device, |done, total| progress.set(done as u64, total as u64))?)
    }
}
