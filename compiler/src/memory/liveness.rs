//! Gives each tensor the steps in which it must be kept, and joins tensors that take over each other's bytes.

use std::collections::HashMap;

use tenure_core::Bytes;
use tenure_core::plan::{Span, TensorId};
use tenure_graph::ir::RegionId;

use crate::Options;
use crate::kernel::{Home, Kernel, Kernels};

/// Steps are numbered as the plan lists them: the uploads, each kernel once, and then the downloads.
#[derive(Clone)]
pub(crate) struct Lifetimes {
    /// For each tensor.
    pub spans: Vec<Span>,
    /// For each tensor, the first of those that use the same bytes in turn. It stands for them all.
    pub owners: Vec<TensorId>,
    /// For each kernel in order, the operand that it writes over.
    pub overwritten: Vec<Option<TensorId>>,
    /// The arena's owners, with the steps in which their bytes are in use.
    pub blocks: Vec<(TensorId, Span, Bytes)>,
}

impl Lifetimes {
    /// Of kernels that are scheduled already.
    pub fn new(kernels: &Kernels, options: &Options) -> Self {
        let reads = Vec::from_iter(kernels.kernels.iter().map(Kernel::reads));
        Self::in_order(kernels, &reads, &Vec::from_iter(0..reads.len()), options)
    }

    pub(super) fn in_order(kernels: &Kernels, reads: &[Vec<TensorId>], order: &[usize], options: &Options) -> Self {
        let numbered = Order::new(kernels, order);
        let spans = numbered.spans(kernels, reads);

        let mut owners: Vec<_> = kernels.tensors().map(|(id, _)| id).collect();
        let mut overwritten = vec![None; kernels.kernels.len()];
        for (step, index) in numbered.steps() {
            let kernel = &kernels.kernels[index];
            let output = &kernels.tensors[kernel.output.0];
            let is_free = |&&id: &&TensorId| {
                matches!(kernels.tensors[owners[id.0].0].home, Home::Arena)
                    && spans[id.0].last == step
                    && may_take_over(kernels, kernel, id)
            };
            let predecessor = match output.home {
                Home::Replacing(present) => Some(present),
                _ if options.reuse_memory => reads[index].iter().find(is_free).copied(),
                _ => None,
            };
            for other in kernel.writes().skip(1) {
                owners[other.0] = kernels.replaced_by(other).map_or(other, |slot| owners[slot.0]);
            }
            if let Some(predecessor) = predecessor {
                owners[kernel.output.0] = owners[predecessor.0];
                overwritten[step - numbered.first_step] = reads[index].contains(&predecessor).then_some(predecessor);
            }
        }

        let mut joined = spans.clone();
        owners.iter().zip(&spans).for_each(|(owner, &span)| joined[owner.0] = joined[owner.0].join(span));
        let always = spans.iter().copied().fold(Span::at(0), Span::join);
        let blocks = kernels
            .tensors()
            .filter(|&(id, tensor)| owners[id.0] == id && matches!(tensor.home, Home::Arena))
            .map(|(id, tensor)| (id, if options.reuse_memory { joined[id.0] } else { always }, tensor.bytes()));
        Self { blocks: blocks.collect(), spans, owners, overwritten }
    }

    /// The most bytes that are live at one step, which no packing can go below.
    pub fn peak(&self) -> Bytes {
        Bytes(super::pack::peak(self.blocks.iter().map(|&(_, span, bytes)| (span, bytes.0))))
    }
}

/// Whether the kernel's output may take the bytes of `operand`, if that dies in it.
pub(super) fn may_take_over(kernels: &Kernels, kernel: &Kernel, operand: TensorId) -> bool {
    let [old, new] = [operand, kernel.output].map(|id| &kernels.tensors[id.0]);
    [old.region, new.region] == [kernel.region; 2]
        && (old.bytes(), old.encoding) == (new.bytes(), new.encoding)
        && kernel.writes().all(|written| kernels.replaced_by(written) != Some(operand))
        && kernel.can_overwrite(operand)
}

struct Order<'a> {
    first_step: usize,
    order: &'a [usize],
    regions: HashMap<RegionId, Span>,
}

impl<'a> Order<'a> {
    fn new(kernels: &Kernels, order: &'a [usize]) -> Self {
        let (first_step, mut regions) = (kernels.inputs.len(), HashMap::new());
        for (step, &index) in (first_step..).zip(order) {
            for region in kernels.nesting(kernels.kernels[index].region) {
                regions.entry(region).or_insert(Span::at(step)).last = step;
            }
        }
        Self { first_step, order, regions }
    }

    fn end(&self) -> usize {
        self.first_step + self.order.len()
    }

    fn steps(&self) -> impl Iterator<Item = (usize, usize)> {
        (self.first_step..).zip(self.order.iter().copied())
    }

    fn spans(&self, kernels: &Kernels, reads: &[Vec<TensorId>]) -> Vec<Span> {
        let mut spans: Vec<Option<Span>> = vec![None; kernels.tensors.len()];
        let mut touch =
            |id: TensorId, span: Span| spans[id.0] = Some(spans[id.0].map_or(span, |so_far| so_far.join(span)));
        (0..).zip(&kernels.inputs).for_each(|(step, port)| touch(port.tensor, Span::at(step)));
        for (step, index) in self.steps() {
            let kernel = &kernels.kernels[index];
            let nesting = kernels.nesting(kernel.region);
            for id in reads[index].iter().copied().chain(kernel.writes()) {
                // A tensor from outside a repeat is needed again by the next iteration, so it lives through all of it.
                let repeat = nesting.get(kernels.nesting(kernels.tensors[id.0].region).len());
                touch(id, repeat.map_or(Span::at(step), |region| self.regions[region]));
            }
        }
        let downloads = kernels.requirements.iter().chain(&kernels.outputs);
        (self.end()..).zip(downloads).for_each(|(step, port)| touch(port.tensor, Span::at(step)));
        spans.into_iter().map(|span| span.unwrap_or(Span::at(0))).collect()
    }
}
