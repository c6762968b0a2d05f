//! What the compiler knows of a device. It is plain data, so compiling needs no GPU.

use serde::{Deserialize, Serialize};

use crate::plan::{Product, Tile};
use crate::{Bytes, CompileError};

/// Decides the structure of the kernels; either class gives right answers on any device.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum DeviceClass {
    /// Many lanes and fast workgroup memory.
    Gpu,
    /// A driver that runs shaders on the CPU, where loads and barriers cost far more than arithmetic.
    Software,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Target {
    pub class: DeviceClass,
    /// The size of every subgroup, where the device has subgroup operations and only one size.
    pub subgroup_size: Option<u32>,
    /// Whether kernels move a vector of `f32` as two 64-bit integers, which the device must then have. A software
    /// driver moves each component on its own, so this halves its work.
    #[serde(default)]
    pub has_wide_loads: bool,
    /// Whether a register tile keeps its totals in an array rather than in separate variables. Any device runs both.
    #[serde(default)]
    pub has_array_totals: bool,
    #[serde(with = "crate::artifact::byte_count")]
    pub max_binding: Bytes,
    #[serde(with = "crate::artifact::byte_count")]
    pub max_buffer: Bytes,
    #[serde(with = "crate::artifact::byte_count")]
    pub offset_alignment: Bytes,
    /// Storage buffers that one kernel may bind.
    pub max_bindings: usize,
    pub max_workgroups_per_dimension: u32,
    /// For products of these sizes, which of their [`variants`](Self::variants) to take instead of the first.
    #[serde(default)]
    #[doc(hidden)]
    pub tiles: Vec<(Product, Tile)>,
}

impl Target {
    /// WebGPU's default limits and no optional feature: a plan for this target runs on every adapter.
    pub fn portable() -> Self {
        Self {
            class: DeviceClass::Gpu,
            subgroup_size: None,
            has_wide_loads: false,
            has_array_totals: false,
            max_binding: Bytes::mib(128),
            max_buffer: Bytes::mib(256),
            offset_alignment: Bytes(256),
            max_bindings: 8,
            max_workgroups_per_dimension: 65_535,
            tiles: Vec::new(),
        }
    }

    /// A copy with some of its fields set.
    pub fn with(&self, change: impl FnOnce(&mut Self)) -> Self {
        let mut changed = self.clone();
        change(&mut changed);
        changed
    }

    /// The tiles that can compute a product on this target, the default first.
    #[doc(hidden)]
    pub fn variants(&self, product: &Product) -> Vec<Tile> {
        crate::fuse::variants(product, self)
    }

    /// Refuses limits that no kernel can work within, as those of a device that was opened only for drawing.
    pub(crate) fn check(&self) -> Result<(), CompileError> {
        let is_aligned = self.offset_alignment.0.is_power_of_two() && self.offset_alignment <= Bytes(256);
        let has_room = is_aligned && self.largest_tensor() >= Bytes(16) && self.max_bindings >= 4;
        let cause = "its limits allow no kernel; open the device with WebGPU's default limits or higher".into();
        (has_room && self.max_workgroups_per_dimension > 0 && self.subgroup_size != Some(0))
            .then_some(())
            .ok_or(CompileError::Unsupported { layer: "the target".into(), cause })
    }

    /// The most bytes that one stored tensor may have.
    pub(crate) fn largest_tensor(&self) -> Bytes {
        let alignment = self.offset_alignment.0.max(16);
        Bytes((self.max_binding.0 / 16 * 16).min(self.max_buffer.0 / alignment * alignment))
    }

    /// What `device` lacks to run a plan that was made for this target, if anything.
    #[doc(hidden)]
    pub fn lacking_in(&self, device: &Self) -> Option<String> {
        let needs = [
            (self.subgroup_size.is_some_and(|size| Some(size) != device.subgroup_size))
                .then(|| format!("subgroups of exactly {}", self.subgroup_size.unwrap_or_default())),
            (self.has_wide_loads && !device.has_wide_loads).then(|| "a software driver's 64-bit loads".into()),
            (self.max_binding > device.max_binding).then(|| format!("bindings of {}", self.max_binding)),
            (self.max_buffer > device.max_buffer).then(|| format!("buffers of {}", self.max_buffer)),
            (self.offset_alignment < device.offset_alignment)
                .then(|| format!("binding offsets aligned to {}", self.offset_alignment)),
            (self.max_bindings > device.max_bindings).then(|| format!("{} storage bindings", self.max_bindings)),
            (self.max_workgroups_per_dimension > device.max_workgroups_per_dimension)
                .then(|| format!("{} workgroups per dimension", self.max_workgroups_per_dimension)),
        ];
        needs.into_iter().flatten().reduce(|all, need| format!("{all}, {need}"))
    }
}
