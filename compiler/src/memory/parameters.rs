//! The weights and slots of a program, and which of them are worth a place on the device.

use std::cmp::Reverse;
use std::collections::{HashMap, HashSet};

use tenure_core::plan::TensorId;
use tenure_core::{Bytes, Speed, Target, Work};
use tenure_graph::ir::ValueNumbers;

use super::Schedule;
use crate::kernel::{Home, Kernel};

/// A weight below this share of all is never worth streaming.
const NEGLIGIBLE: u64 = 4096;

pub(crate) struct Parameters {
    all: Vec<Shared>,
    plans: usize,
}

/// A frozen weight or a slot, which the plans share.
#[derive(Default)]
struct Shared {
    bytes: u64,
    is_slot: bool,
    /// In the run that reads it most often.
    reads: u64,
    is_changed: bool,
    /// Whether it is an output too, and so must be on the device when the run ends.
    is_returned: bool,
    /// The plans that read it, and as which tensor.
    tensors: Vec<(usize, TensorId)>,
}

impl Parameters {
    pub fn new(schedules: &[Schedule], target: &Target) -> Self {
        let (mut all, mut positions, mut values) = (Vec::<Shared>::new(), HashMap::new(), ValueNumbers::default());
        for (plan, Schedule { graph, kernels, .. }) in schedules.iter().enumerate() {
            let (numbers, mut reads) = (values.of(graph), vec![0; kernels.tensors.len()]);
            for kernel in &kernels.kernels {
                kernel.reads().into_iter().for_each(|read| reads[read.0] += kernels.times(kernel));
            }
            let written = kernels.kernels.iter().flat_map(Kernel::writes);
            let changed = HashSet::<_>::from_iter(written.filter_map(|it| kernels.replaced_by(it)));
            for (id, tensor) in kernels.tensors() {
                let (Home::Weights(derivation) | Home::State(derivation)) = &tensor.home else { continue };
                let key = (numbers[derivation.node.0], &derivation.arrangement, tensor.encoding);
                let position = *positions.entry(key).or_insert(all.len());
                all.resize_with(all.len().max(position + 1), Shared::default);
                let shared = &mut all[position];
                shared.bytes = tensor.bytes().0.next_multiple_of(target.offset_alignment.0);
                shared.is_slot = matches!(tensor.home, Home::State(_));
                shared.is_changed |= changed.contains(&id);
                shared.is_returned |= kernels.outputs.iter().chain(&kernels.requirements).any(|port| port.tensor == id);
                shared.reads = shared.reads.max(reads[id.0]);
                shared.tensors.push((plan, id));
            }
        }
        Self { all, plans: schedules.len() }
    }

    pub fn bytes(&self) -> Bytes {
        Bytes(self.all.iter().map(|it| it.bytes).sum())
    }

    /// For each plan, the frozen weights that `allowance` has no room for: those that a run reads least often, and the
    /// largest of them. Also gives the bytes of those that stay resident.
    pub fn weights_beyond(&self, allowance: Bytes) -> (Vec<HashSet<TensorId>>, Bytes) {
        let mut weights = Vec::from_iter(self.all.iter().filter(|it| !it.is_slot));
        let negligible = weights.iter().map(|weight| weight.bytes).sum::<u64>() / NEGLIGIBLE;
        weights.sort_by_key(|weight| (weight.bytes > negligible, Reverse(weight.reads), weight.bytes));
        self.left_over(weights, allowance, negligible)
    }

    /// The same among weights and slots alike. Those stay that save the most time for their bytes.
    pub fn beyond(&self, allowance: Bytes, speed: &Speed) -> Vec<HashSet<TensorId>> {
        let saving = |it: &Shared| {
            // The tiles of a sweep share one upload, so there is about one forward and one backward.
            let trips = it.reads.min(2) + u64::from(it.is_changed);
            trips as f64 * speed.seconds(Work::Transfer(Bytes(it.bytes))) / it.bytes as f64
        };
        let mut all = Vec::from_iter(&self.all);
        all.sort_by(|a, b| saving(b).total_cmp(&saving(a)));
        self.left_over(all, allowance, 0).0
    }

    fn left_over(&self, in_order: Vec<&Shared>, allowance: Bytes, negligible: u64) -> (Vec<HashSet<TensorId>>, Bytes) {
        let (mut resident, mut on_host) = (0, vec![HashSet::new(); self.plans]);
        for it in in_order {
            if it.bytes <= negligible || it.is_returned || resident + it.bytes <= allowance.0 {
                resident += it.bytes;
            } else {
                it.tensors.iter().for_each(|&(plan, tensor)| _ = on_host[plan].insert(tensor));
            }
        }
        (on_host, Bytes(resident))
    }
}
