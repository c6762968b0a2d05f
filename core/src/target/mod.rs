//! What the compiler knows of a device. It is plain data, so compiling needs no GPU.

mod file;
mod limits;
mod speed;

use std::ops::{Deref, DerefMut};

pub(crate) use self::file::StoredTarget;
pub use self::file::TargetFileError;
pub use self::limits::{DeviceClass, Limits, Matrices};
pub use self::speed::{Speed, Work};
use crate::{Product, Tile};

/// A device in three parts. It reads as its [`Limits`] too, so `target.max_binding` is `target.limits.max_binding`.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Target {
    /// What a plan may use. A device that has less refuses the plan.
    pub limits: Limits,
    /// How long work takes, which decides between plans that fit.
    pub speed: Speed,
    /// Which kernels are fastest. Any device runs the others too.
    pub tuning: Tuning,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Tuning {
    /// Whether a register tile keeps its totals in an array rather than in separate variables.
    pub has_array_totals: bool,
    /// For products of these sizes, the tile to take instead of the default.
    pub tiles: Vec<(Product, Tile)>,
}

impl Target {
    /// WebGPU's default limits and no optional feature, so a plan for it runs on every adapter. Its speed is that of a
    /// mid-range discrete GPU.
    pub fn portable() -> Self {
        Self::new(Limits::WEBGPU)
    }

    /// As [`portable`](Self::portable), with the kernels and the speed of a software driver.
    pub fn portable_cpu() -> Self {
        Self::new(Limits { class: DeviceClass::Software, ..Limits::WEBGPU })
    }

    /// With the speed that is usual for the class of device, and no tuning.
    pub fn new(limits: Limits) -> Self {
        Self { speed: Speed::usual_for(limits.class), limits, tuning: Tuning::default() }
    }

    /// A copy with some of its fields set.
    pub fn with(&self, change: impl FnOnce(&mut Self)) -> Self {
        let mut changed = self.clone();
        change(&mut changed);
        changed
    }
}

impl Deref for Target {
    type Target = Limits;

    fn deref(&self) -> &Limits {
        &self.limits
    }
}

impl DerefMut for Target {
    fn deref_mut(&mut self) -> &mut Limits {
        &mut self.limits
    }
}
