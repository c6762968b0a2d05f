//! A target as JSON: alone in a file, and in the header of an artifact. `docs/devices.md` has the format.

use std::num::NonZeroU64;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::{DeviceClass, Limits, Matrices, Speed, Target, Tuning};
use crate::foreign::stand_in;
use crate::{Bytes, Diagnosis, Explain, Product, Remedy, Setting, Tile};

const VERSION: u32 = 2;

#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum TargetFileError {
    #[error("it has format version {0}, and this Tenure reads up to {VERSION}; upgrade Tenure")]
    Newer(u32),
    #[error("it describes no device ({0})")]
    Invalid(String),
}

impl Explain for TargetFileError {
    fn diagnosis(&self) -> Diagnosis {
        let remedy = matches!(self, Self::Invalid(_)).then(|| Remedy::Give(Setting::Describe).to("write one"));
        Diagnosis::new(self).trying(remedy)
    }
}

#[derive(Serialize)]
struct File {
    tenure_target: u32,
    name: String,
    #[serde(flatten)]
    target: StoredTarget,
}

#[derive(Deserialize)]
struct Version {
    tenure_target: u32,
}

#[derive(Deserialize)]
struct Name {
    name: String,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct StoredTarget {
    limits: StoredLimits,
    speed: StoredSpeed,
    tuning: StoredTuning,
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct StoredLimits {
    software: bool,
    subgroup_size: Option<u32>,
    wide_loads: bool,
    /// From version 2 on. Like all that may be null, it may be missing.
    matrices: Option<Matrices>,
    max_binding_bytes: u64,
    max_buffer_bytes: u64,
    offset_alignment_bytes: u64,
    max_bindings: usize,
    max_workgroups_per_dimension: u32,
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct StoredSpeed {
    flops_per_second: NonZeroU64,
    memory_bytes_per_second: NonZeroU64,
    transfer_bytes_per_second: NonZeroU64,
    dispatch_ns: u64,
    transfer_ns: u64,
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct StoredTuning {
    array_totals: bool,
    tiles: Vec<(Product, Tile)>,
}

impl Target {
    /// `name` says which device it is, for people.
    pub fn to_json(&self, name: &str) -> serde_json::Value {
        serde_json::json!(File { tenure_target: VERSION, name: name.into(), target: self.into() })
    }

    /// The target, and the name of its device.
    pub fn from_json(text: &str) -> Result<(Self, String), TargetFileError> {
        let invalid = |error: serde_json::Error| {
            TargetFileError::Invalid(stand_in(text.as_bytes()).map_or_else(|| error.to_string(), String::from))
        };
        let Version { tenure_target } = serde_json::from_str(text).map_err(invalid)?;
        if tenure_target > VERSION {
            return Err(TargetFileError::Newer(tenure_target));
        }
        let Name { name } = serde_json::from_str(text).map_err(invalid)?;
        let target = Self::from(serde_json::from_str::<StoredTarget>(text).map_err(invalid)?);
        check(&target.limits).map_err(TargetFileError::Invalid)?;
        Ok((target, name))
    }
}

/// Kernels compute byte offsets within a binding in 32 bits, and every real device is above the lower bounds.
fn check(limits: &Limits) -> Result<(), String> {
    let bounds = [
        ("subgroup_size", limits.subgroup_size.unwrap_or(0).into(), 0, 128),
        ("max_binding_bytes", limits.max_binding.0, 1 << 20, u32::MAX.into()),
        ("max_buffer_bytes", limits.max_buffer.0, 1 << 20, u64::MAX),
        ("max_workgroups_per_dimension", limits.max_workgroups_per_dimension.into(), 65_535, u64::MAX),
    ];
    for (key, value, least, most) in bounds {
        if value < least {
            return Err(format!("`{key}` must be at least {least}"));
        }
        if value > most {
            return Err(format!("`{key}` must be at most {most}"));
        }
    }
    limits.unmet_need().map_or(Ok(()), |need| Err(need.into()))
}

impl From<&Target> for StoredTarget {
    fn from(Target { limits, speed, tuning }: &Target) -> Self {
        let rate = |per_second: u64| NonZeroU64::new(per_second).unwrap_or(NonZeroU64::MIN);
        Self {
            limits: StoredLimits {
                software: limits.class == DeviceClass::Software,
                subgroup_size: limits.subgroup_size,
                wide_loads: limits.has_wide_loads,
                matrices: limits.matrices,
                max_binding_bytes: limits.max_binding.0,
                max_buffer_bytes: limits.max_buffer.0,
                offset_alignment_bytes: limits.offset_alignment.0,
                max_bindings: limits.max_bindings,
                max_workgroups_per_dimension: limits.max_workgroups_per_dimension,
            },
            speed: StoredSpeed {
                flops_per_second: rate(speed.flops_per_second),
                memory_bytes_per_second: rate(speed.memory_bytes_per_second),
                transfer_bytes_per_second: rate(speed.transfer_bytes_per_second),
                dispatch_ns: speed.dispatch_time.as_nanos() as u64,
                transfer_ns: speed.transfer_time.as_nanos() as u64,
            },
            tuning: StoredTuning { array_totals: tuning.has_array_totals, tiles: tuning.tiles.clone() },
        }
    }
}

impl From<StoredTarget> for Target {
    fn from(StoredTarget { limits, speed, tuning }: StoredTarget) -> Self {
        Self {
            limits: Limits {
                class: if limits.software { DeviceClass::Software } else { DeviceClass::Gpu },
                subgroup_size: limits.subgroup_size,
                has_wide_loads: limits.wide_loads,
                matrices: limits.matrices,
                max_binding: Bytes(limits.max_binding_bytes),
                max_buffer: Bytes(limits.max_buffer_bytes),
                offset_alignment: Bytes(limits.offset_alignment_bytes),
                max_bindings: limits.max_bindings,
                max_workgroups_per_dimension: limits.max_workgroups_per_dimension,
            },
            speed: Speed {
                flops_per_second: speed.flops_per_second.get(),
                memory_bytes_per_second: speed.memory_bytes_per_second.get(),
                transfer_bytes_per_second: speed.transfer_bytes_per_second.get(),
                dispatch_time: Duration::from_nanos(speed.dispatch_ns),
                transfer_time: Duration::from_nanos(speed.transfer_ns),
            },
            tuning: Tuning { has_array_totals: tuning.array_totals, tiles: tuning.tiles },
        }
    }
}
