//! The ways to compute a product that take memory of their own, which a budget may have no room for.

use serde::{Deserialize, Serialize};
use tenure_core::{DeviceClass, Target};
use tenure_graph::Graph;

use super::winograd::Winograd;
use crate::Options;

/// All plans of a program take the same, so that they share their weights.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Speedups {
    /// Whether a product that would not fill the device is summed in parts of its depth.
    pub cuts_depth: bool,
    pub winograd: Winograd,
}

impl Speedups {
    pub const NONE: &Self = &Self { cuts_depth: false, winograd: Winograd::NOWHERE };

    pub fn all(graphs: &[Graph], options: &Options, target: &Target) -> Self {
        Self {
            cuts_depth: target.class == DeviceClass::Gpu,
            winograd: Winograd::where_it_wins(graphs, options, target),
        }
    }

    pub fn is_any(&self) -> bool {
        self.cuts_depth || self.winograd.is_anywhere()
    }
}
