//! A device's limits and features.

use serde::{Deserialize, Serialize};

use crate::Bytes;

/// Decides the structure of the kernels; either class gives right answers on any device.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DeviceClass {
    /// Many lanes and fast workgroup memory.
    Gpu,
    /// A driver that runs shaders on the CPU, where loads and barriers cost far more than arithmetic.
    Software,
}

#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Limits {
    pub class: DeviceClass,
    /// The size of every subgroup, where the device has subgroup operations and only one size.
    pub subgroup_size: Option<u32>,
    /// Whether kernels move a vector of `f32` as two 64-bit integers, which the device must then have. A software
    /// driver moves each component on its own, so this halves its work.
    pub has_wide_loads: bool,
    /// Products in half precision use these, where the device has them.
    pub matrices: Option<Matrices>,
    pub max_binding: Bytes,
    pub max_buffer: Bytes,
    pub offset_alignment: Bytes,
    /// Storage buffers that one kernel may bind.
    pub max_bindings: usize,
    pub max_workgroups_per_dimension: u32,
}

/// A GPU's matrix units, with which a subgroup multiplies square matrices of halves and sums in `f32`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Matrices {
    pub size: u32,
    pub largest_subgroup: u32,
}

impl Matrices {
    /// Whether there are kernels for them.
    pub fn are_usable(&self) -> bool {
        [8, 16].contains(&self.size) && [8, 16, 32, 64].contains(&self.largest_subgroup)
    }
}

impl Limits {
    /// What every WebGPU device has.
    pub const WEBGPU: Self = Self {
        class: DeviceClass::Gpu,
        subgroup_size: None,
        has_wide_loads: false,
        matrices: None,
        max_binding: Bytes::mib(128),
        max_buffer: Bytes::mib(256),
        offset_alignment: Bytes(256),
        max_bindings: 8,
        max_workgroups_per_dimension: 65_535,
    };

    /// The first need of every kernel that these limits fail, as those of a device opened only for drawing do.
    pub fn unmet_need(&self) -> Option<&'static str> {
        let is_aligned = self.offset_alignment.0.is_power_of_two() && self.offset_alignment <= Bytes(256);
        if !is_aligned {
            Some("`offset_alignment_bytes` must be a power of two up to 256")
        } else if self.largest_tensor() < Bytes(16) {
            Some("a binding and a buffer must hold 16 bytes")
        } else if self.max_bindings < 4 {
            Some("`max_bindings` must be at least 4")
        } else if self.max_workgroups_per_dimension == 0 {
            Some("`max_workgroups_per_dimension` must not be 0")
        } else if self.subgroup_size == Some(0) {
            Some("`subgroup_size` must not be 0")
        } else if self.matrices.is_some_and(|matrices| !matrices.are_usable()) {
            Some("`matrices` must have a `size` of 8 or 16, and a `largest_subgroup` of 8, 16, 32 or 64")
        } else {
            None
        }
    }

    /// The most bytes that one stored tensor may have.
    pub fn largest_tensor(&self) -> Bytes {
        let alignment = self.offset_alignment.0.max(16);
        Bytes((self.max_binding.0 / 16 * 16).min(self.max_buffer.0 / alignment * alignment))
    }

    /// What `device` lacks to run a plan that was made for these limits, if anything.
    pub fn lacking_in(&self, device: &Self) -> Option<String> {
        let mut lacking = Vec::new();
        if let Some(size) = self.subgroup_size.filter(|&size| Some(size) != device.subgroup_size) {
            lacking.push(format!("subgroups of exactly {size}"));
        }
        if self.has_wide_loads && !device.has_wide_loads {
            lacking.push("a software driver's 64-bit loads".into());
        }
        if let Some(Matrices { size, .. }) = self.matrices.filter(|&matrices| Some(matrices) != device.matrices) {
            lacking.push(format!("the same units for {size}x{size} matrices"));
        }
        if self.max_binding > device.max_binding {
            lacking.push(format!("bindings of {}", self.max_binding));
        }
        if self.max_buffer > device.max_buffer {
            lacking.push(format!("buffers of {}", self.max_buffer));
        }
        if self.offset_alignment < device.offset_alignment {
            lacking.push(format!("binding offsets aligned to {}", self.offset_alignment));
        }
        if self.max_bindings > device.max_bindings {
            lacking.push(format!("{} storage bindings", self.max_bindings));
        }
        if self.max_workgroups_per_dimension > device.max_workgroups_per_dimension {
            lacking.push(format!("{} workgroups per dimension", self.max_workgroups_per_dimension));
        }
        (!lacking.is_empty()).then(|| lacking.join(", "))
    }
}
