//! Orders the kernels. A repeat region is one item of the region around it, so its kernels stay together.

use std::collections::{BTreeSet, HashMap};

use tenure_core::Bytes;
use tenure_core::plan::{Port, TensorId};
use tenure_graph::ir::RegionId;

use super::liveness::Lifetimes;
use crate::Options;
use crate::kernel::{Home, Kernels};

/// Each choice is among this many of the earliest items that can run, so that a wide graph takes linear time.
const MOST_CANDIDATES: usize = 128;

#[derive(Debug)]
pub(crate) enum Item {
    Kernel(usize),
    Repeat(RegionId, Vec<Item>),
}

#[derive(Clone, Copy)]
enum Strategy {
    /// The model's own order, which usually finishes one branch before it starts the next. Whatever takes no arena
    /// bytes goes first, so each weight is updated, and its gradient freed, as early as is safe.
    AsWritten,
    /// Of the items that can run, the one that adds the fewest live bytes.
    LeastGrowth,
}

/// The kernels in the order with the lowest peak of live bytes, among those that the strategies give, and that peak.
/// Sweeps are written in the order that moves the least to the host and back, which a lower peak says nothing about.
pub(crate) fn order(mut kernels: Kernels, has_sweeps: bool, options: &Options) -> (Kernels, Bytes) {
    let reads: Vec<_> = kernels.kernels.iter().map(|kernel| kernel.reads()).collect();
    let ordered = |strategy| {
        let order = order_within(&kernels, &reads, &Vec::from_iter(0..reads.len()), 0, strategy);
        let peak = Lifetimes::in_order(&kernels, &reads, &order, options).peak();
        (order, peak)
    };
    let first = ordered(Strategy::AsWritten);
    let second = (!has_sweeps).then(|| ordered(Strategy::LeastGrowth));
    let (order, peak) = second.filter(|second| second.1 < first.1).unwrap_or(first);
    let mut unordered = Vec::from_iter(kernels.kernels.drain(..).map(Some));
    kernels.kernels.extend(order.into_iter().filter_map(|index| unordered[index].take()));
    (kernels, peak)
}

/// Scheduled kernels, grouped by their regions.
pub(crate) fn items(kernels: &Kernels) -> Vec<Item> {
    fn nested(kernels: &Kernels, members: &[usize], depth: usize) -> Vec<Item> {
        let region = |&member: &usize| kernels.nesting(kernels.kernels[member].region).get(depth).copied();
        let item = |run: &[usize]| match region(&run[0]) {
            Some(region) => Item::Repeat(region, nested(kernels, run, depth + 1)),
            None => Item::Kernel(run[0]),
        };
        members.chunk_by(|a, b| region(a).is_some() && region(a) == region(b)).map(item).collect()
    }
    nested(kernels, &Vec::from_iter(0..kernels.kernels.len()), 0)
}

/// The kernels of one item, and the tensors that they touch.
#[derive(Default)]
struct Bundle {
    region: Option<RegionId>,
    members: Vec<usize>,
    reads: BTreeSet<TensorId>,
    writes: BTreeSet<TensorId>,
}

/// Orders `members`, which all lie in the same `depth` regions.
fn order_within(
    kernels: &Kernels,
    reads: &[Vec<TensorId>],
    members: &[usize],
    depth: usize,
    strategy: Strategy,
) -> Vec<usize> {
    let bundles = bundles(kernels, reads, members, depth);
    let followers = followers(kernels, &bundles);
    let mut waiting = vec![0; bundles.len()];
    followers.iter().flatten().for_each(|&follower| waiting[follower] += 1);
    let mut readers_left: HashMap<TensorId, usize> = HashMap::new();
    bundles.iter().flat_map(|bundle| &bundle.reads).for_each(|&tensor| *readers_left.entry(tensor).or_default() += 1);
    let arena_bytes = |id: &TensorId| match &kernels.tensors[id.0] {
        tensor if matches!(tensor.home, Home::Arena) => tensor.bytes().0 as i64,
        _ => 0,
    };

    let is_late = if depth == 0 { after_the_pause(kernels, &bundles, &followers) } else { vec![false; bundles.len()] };
    let entry = |bundle: usize| {
        let is_eager =
            matches!(strategy, Strategy::AsWritten) && bundles[bundle].writes.iter().all(|id| arena_bytes(id) == 0);
        (is_late[bundle], !is_eager, bundle)
    };
    let mut ready = BTreeSet::from_iter((0..bundles.len()).filter(|&bundle| waiting[bundle] == 0).map(entry));
    let (mut ordered, mut written) = (Vec::new(), BTreeSet::new());
    loop {
        let growth = |&&(is_late, _, bundle): &&(bool, bool, usize)| {
            let taken: i64 = bundles[bundle].writes.difference(&written).map(arena_bytes).sum();
            let freed: i64 = bundles[bundle].reads.iter().filter(|read| readers_left[read] == 1).map(arena_bytes).sum();
            (is_late, taken - freed)
        };
        let next = match strategy {
            Strategy::AsWritten => ready.first(),
            Strategy::LeastGrowth => ready.iter().take(MOST_CANDIDATES).min_by_key(growth),
        };
        let Some(&(_, _, next)) = next else { return ordered };
        ready.remove(&entry(next));
        let bundle = &bundles[next];
        written.extend(&bundle.writes);
        bundle.reads.iter().for_each(|read| *readers_left.entry(*read).or_default() -= 1);
        for &follower in &followers[next] {
            waiting[follower] -= 1;
            ready.extend((waiting[follower] == 0).then(|| entry(follower)));
        }
        match bundle.region {
            Some(_) => ordered.extend(order_within(kernels, reads, &bundle.members, depth + 1, strategy)),
            None => ordered.push(bundle.members[0]),
        }
    }
}

/// For each bundle, whether it waits until the forward pass has given all its results. None does, unless the caller
/// hands in gradients.
fn after_the_pause(kernels: &Kernels, bundles: &[Bundle], followers: &[BTreeSet<usize>]) -> Vec<bool> {
    let mut is_late = vec![kernels.inputs.iter().any(Port::is_gradient); bundles.len()];
    let results = kernels.outputs.iter().filter(|port| !port.is_gradient()).chain(&kernels.requirements);
    let results = BTreeSet::from_iter(results.map(|port| port.tensor));
    let mut leaders = vec![Vec::new(); bundles.len()];
    followers.iter().enumerate().for_each(|(leader, all)| all.iter().for_each(|&it| leaders[it].push(leader)));
    let mut pending = Vec::from_iter((0..bundles.len()).filter(|&it| !bundles[it].writes.is_disjoint(&results)));
    while let Some(bundle) = pending.pop() {
        if std::mem::take(&mut is_late[bundle]) {
            pending.extend(&leaders[bundle]);
        }
    }
    is_late
}

fn bundles(kernels: &Kernels, reads: &[Vec<TensorId>], members: &[usize], depth: usize) -> Vec<Bundle> {
    let mut bundles: Vec<Bundle> = Vec::new();
    let mut of_region = HashMap::new();
    for &member in members {
        let kernel = &kernels.kernels[member];
        let region = kernels.nesting(kernel.region).get(depth).copied();
        let position = region.map_or(bundles.len(), |region| *of_region.entry(region).or_insert(bundles.len()));
        if position == bundles.len() {
            bundles.push(Bundle { region, ..Bundle::default() });
        }
        bundles[position].members.push(member);
        bundles[position].reads.extend(&reads[member]);
        bundles[position].writes.extend(kernel.writes());
    }
    bundles
}

/// For each bundle, those that must run after it: the readers of what it writes, and whoever replaces what it reads.
fn followers(kernels: &Kernels, bundles: &[Bundle]) -> Vec<BTreeSet<usize>> {
    let mut readers: HashMap<TensorId, Vec<usize>> = HashMap::new();
    for (position, bundle) in bundles.iter().enumerate() {
        bundle.reads.iter().for_each(|&read| readers.entry(read).or_default().push(position));
    }
    let mut followers = vec![BTreeSet::new(); bundles.len()];
    for (writer, bundle) in bundles.iter().enumerate() {
        let others = |tensor| readers.get(tensor).into_iter().flatten().copied().filter(move |&other| other != writer);
        for tensor in &bundle.writes {
            followers[writer].extend(others(tensor));
            if let Home::Replacing(present) = &kernels.tensors[tensor.0].home {
                others(present).for_each(|reader| followers[reader].extend([writer]));
            }
        }
    }
    followers
}
