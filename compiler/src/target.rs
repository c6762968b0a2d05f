//! What the compiler knows of a device. It is plain data, so compiling needs no GPU.

use serde::{Deserialize, Serialize};

use crate::Bytes;
use crate::plan::{Product, Tile};

/// Decides the structure of the kernels; either class gives right answers on any device.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum DeviceClass {
    /// Many lanes and fast workgroup memory.
    Gpu,
    /// A driver that runs shaders on the CPU, where loads and barriers cost far more than arithmetic.
    Software,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Target {
    pub class: DeviceClass,
    /// The size of every subgroup, where the device has subgroup operations and only one size.
    pub subgroup_size: Option<u32>,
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
    pub tiles: Vec<(Product, Tile)>,
}

impl Target {
    /// WebGPU's default limits and no optional feature: a plan for this target runs on every adapter.
    pub fn portable() -> Self {
        Self {
            class: DeviceClass::Gpu,
            subgroup_size: None,
            max_binding: Bytes::mib(128),
            max_buffer: Bytes::mib(256),
            offset_alignment: Bytes(256),
            max_bindings: 8,
            max_workgroups_per_dimension: 65_535,
            tiles: Vec::new(),
        }
    }

    /// The tiles that can compute a product on this target, the default first.
    pub fn variants(&self, product: &Product) -> Vec<Tile> {
        crate::fuse::variants(product, self)
    }

    /// The most bytes that one stored tensor may have.
    pub(crate) fn largest_tensor(&self) -> Bytes {
        let alignment = self.offset_alignment.0.max(16);
        Bytes((self.max_binding.0 / 16 * 16).min(self.max_buffer.0 / alignment * alignment))
    }

    /// What `device` lacks to run a plan that was made for this target, if anything.
    pub fn lacking_in(&self, device: &Self) -> Option<String> {
        let needs = [
            (self.subgroup_size.is_some_and(|size| Some(size) != device.subgroup_size))
                .then(|| format!("subgroups of exactly {}", self.subgroup_size.unwrap_or_default())),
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
