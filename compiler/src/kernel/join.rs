//! Lets a kernel also do the work of elementwise kernels nearby, so that updates and the arithmetic on a norm's
//! statistics need few dispatches of their own.
//!
//! A *guest* computes each element from the same element of its operands, and from single numbers. So any *host* that
//! stores as many elements can store the guest's too, at the same indices.

use rustc_hash::FxHashMap;
use tenure_core::plan::TensorId;
use tenure_core::{Bytes, Target};

use super::anchor::Anchor;
use super::expr::{Expr, ExprId, Exprs};
use super::fused::{Home, Kernel, Kernels, Store};
use super::index::Index;

/// How many kernels back a host is looked for.
const REACH: usize = 24;
/// Bounds the stores of one invocation, and with them the shader's size.
const MOST_STORES: usize = 32;
/// Joining keeps tensors alive for longer, but only up to this share of the peak.
const NEGLIGIBLE: u64 = 256;

/// A kernel, with what it reads.
type Entry = (Kernel, Vec<TensorId>);

impl Kernels {
    /// For kernels that are in order, and keep at most `peak` bytes alive.
    pub fn join(&mut self, peak: Bytes, target: &Target) {
        let mut done = Vec::<Entry>::new();
        for kernel in std::mem::take(&mut self.kernels) {
            let reads = kernel.reads();
            let guest = (kernel, reads);
            if !self.find_host(&guest, &mut done, peak.0 / NEGLIGIBLE, target) {
                done.push(guest);
            }
        }
        self.kernels = done.into_iter().map(|entry| entry.0).collect();
    }

    /// The two run where the host stood or, if the guest must wait, after all others.
    fn find_host(&self, guest: &Entry, done: &mut [Entry], spare: u64, target: &Target) -> bool {
        if !self.is_guest(&guest.0) || self.arena_bytes([guest.0.output]) > spare {
            return false;
        }
        let in_region = done.iter().rev().take(REACH).take_while(|entry| entry.0.region == guest.0.region).count();
        for position in (done.len() - in_region..done.len()).rev() {
            let (host, between) = (&done[position], &done[position + 1..]);
            if !self.can_host(&host.0, &guest.0) {
                continue;
            }
            let can_rise = between.iter().all(|other| self.commute(other, guest));
            let can_sink = || {
                self.arena_bytes(host.1.iter().copied()) <= spare
                    && between.iter().all(|other| self.commute(host, other))
            };
            let Some(both) = (can_rise || can_sink()).then(|| self.joined(&host.0, &guest.0, target)).flatten() else {
                continue;
            };
            done[position] = both;
            if !can_rise {
                done[position..].rotate_left(1);
            }
            return true;
        }
        false
    }

    fn arena_bytes(&self, tensors: impl IntoIterator<Item = TensorId>) -> u64 {
        let tensors = tensors.into_iter().map(|id| &self.tensors[id.0]);
        tensors.filter(|tensor| matches!(tensor.home, Home::Arena)).map(|tensor| tensor.bytes().0).sum()
    }

    /// Whether it writes all of a tensor of whole words, for whatever sizes.
    fn writes_plainly(&self, kernel: &Kernel) -> bool {
        let output = &self.tensors[kernel.output.0];
        kernel.slab.is_none()
            && kernel.kept.is_none()
            && output.encoding.is_plain()
            && !output.is_scratch
            && !kernel.skips_results()
    }

    fn is_guest(&self, kernel: &Kernel) -> bool {
        let is_carry = |present: TensorId| !matches!(self.tensors[present.0].home, Home::State(_));
        let is_alike = |store: &Store| {
            let is_elementwise = |id: ExprId| match &kernel.exprs[id] {
                Expr::Load(_, index) => *index == store.index || index.terms.is_empty(),
                expr => matches!(expr, Expr::Literal(_) | Expr::Size(_) | Expr::Apply(..)),
            };
            store.condition.is_none() && kernel.exprs.needed([store.value]).into_iter().all(is_elementwise)
        };
        // The first store must stand for all.
        let is_typical = |store: &Store| {
            let others = kernel.stores.iter().map(|other| (&other.index, other.value));
            let mut exprs = kernel.exprs.clone();
            others
                .into_iter()
                .all(|(index, value)| moved(kernel, store, index, &FxHashMap::default(), &mut exprs) == value)
        };
        matches!(kernel.anchor, Anchor::Map { .. })
            && kernel.flops == 0
            && self.writes_plainly(kernel)
            && self.tensors[kernel.output.0].region == kernel.region
            && !self.replaced_by(kernel.output).is_some_and(is_carry)
            && kernel.stores.len() <= 4
            && is_alike(&kernel.stores[0])
            && is_typical(&kernel.stores[0])
    }

    fn can_host(&self, host: &Kernel, guest: &Kernel) -> bool {
        let elements = |kernel: &Kernel| self.tensors[kernel.output.0].ty.elements();
        matches!(host.anchor, Anchor::Map { .. } | Anchor::Reduce { .. } | Anchor::Product { .. })
            && elements(host) == elements(guest)
            && host.is_backward == guest.is_backward
            && host.statistics.is_none()
            && host.all_stores().count() + host.stores.len() <= MOST_STORES
            && (host.stores_whole_vectors() || !guest.stores_whole_vectors())
            && self.writes_plainly(host)
    }

    /// Whether the later kernel may run first: it reads nothing that the earlier writes, and replaces nothing that it reads.
    fn commute(&self, earlier: &Entry, later: &Entry) -> bool {
        let mut replaced = later.0.writes().filter_map(|tensor| self.replaced_by(tensor));
        earlier.0.writes().all(|tensor| !later.1.contains(&tensor)) && replaced.all(|slot| !earlier.1.contains(&slot))
    }

    /// None where one invocation would need another's element, or the bindings are too many.
    fn joined(&self, host: &Kernel, guest: &Kernel, target: &Target) -> Option<Entry> {
        let (mut both, mut stores) = (host.clone(), Vec::new());
        for (position, store) in host.stores.iter().enumerate() {
            let others = host.joined.iter().map(|(tensor, stores)| (*tensor, stores[position].value));
            let in_hand = others.chain([(host.output, store.value)]).collect();
            let value = moved(guest, &guest.stores[0], &store.index, &in_hand, &mut both.exprs);
            stores.push(Store { value, ..store.clone() });
        }
        both.joined.push((guest.output, stores));
        let reads = both.reads();
        let replaced =
            Vec::from_iter(both.writes().filter_map(|it| self.replaced_by(it)).filter(|it| reads.contains(it)));
        let is_sound =
            both.writes().all(|it| !reads.contains(&it)) && replaced.iter().all(|&it| both.can_overwrite(it));
        let bindings = both.writes().count() + reads.len() - replaced.len();
        (is_sound && bindings <= target.max_bindings).then_some((both, reads))
    }
}

/// The value of the guest's `store` as it would be at `index`, where the elements of some tensors are `in_hand`.
fn moved(
    guest: &Kernel,
    store: &Store,
    index: &Index,
    in_hand: &FxHashMap<TensorId, ExprId>,
    exprs: &mut Exprs,
) -> ExprId {
    let mut new = FxHashMap::default();
    for id in guest.exprs.needed([store.value]) {
        let dtype = guest.exprs.dtype(id);
        let value = match &guest.exprs[id] {
            Expr::Load(tensor, at) if *at == store.index => {
                in_hand.get(tensor).copied().unwrap_or_else(|| exprs.push(Expr::Load(*tensor, index.clone()), dtype))
            }
            Expr::Apply(func, operands) => {
                exprs.push(Expr::Apply(*func, operands.iter().map(|it| new[it]).collect()), dtype)
            }
            other => exprs.push(other.clone(), dtype),
        };
        new.insert(id, value);
    }
    new[&store.value]
}
