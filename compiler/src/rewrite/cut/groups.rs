//! Chooses the nodes that a [sweep](super::sweep) computes in tiles, and along which axis.
//!
//! From a tensor that is too large, a cut is followed through the table of axes, forward and backward. The nodes that
//! it reaches form a *group*. Views belong to none, since any range of one can be read where it is needed.

use std::collections::{BTreeMap, BTreeSet, HashSet, VecDeque};

use tenure_core::Bytes;
use tenure_graph::axes::{Cut, Link};
use tenure_graph::ir::{Graph, NodeId, Op};

use super::repeats::is_border;

/// Each tile has kernels of its own.
const MOST_TILES: usize = 256;
/// A window reads this share more than its tile, at most.
const HALO: u64 = 8;

pub(super) struct Member {
    pub link: Link,
    pub tiles: usize,
}

pub(super) type Members = BTreeMap<NodeId, Member>;

/// A node that is no view, and the cut along which it is read in ranges. None where it is read whole.
pub(super) type Source = (NodeId, Option<Cut>);

pub(super) fn members(graph: &Graph, limit: Bytes) -> Members {
    let mut finder = Finder::new(graph, limit);
    let mut seeds = Vec::from_iter(graph.nodes().map(|it| it.0).filter(|&id| finder.is_large(id)));
    seeds.sort_by_key(|&id| std::cmp::Reverse(graph[id].ty.elements()));
    for seed in seeds {
        if finder.is_free[seed.0] {
            let shape = &graph[seed].ty.shape;
            let groups = (0..shape.len()).filter(|&axis| shape[axis] > 1).map(|axis| finder.group(seed, axis));
            let best = groups.filter(|group| !group.is_empty()).min_by_key(|group| finder.bytes_left_whole(group));
            best.iter().flat_map(Members::keys).for_each(|id| finder.is_free[id.0] = false);
            finder.members.extend(best.into_iter().flatten());
        }
    }
    finder.members
}

/// How a range of a view is made from ranges of its operands. A known tensor is cut on the host.
pub(super) fn view_link(graph: &Graph, id: NodeId, cut: Cut) -> Option<Link> {
    let is_open = graph[id].op.is_view() && (!graph[id].is_known || graph.repeats_elements(id));
    is_open.then(|| Link::to_result(graph, id, cut).into_iter().next()).flatten()
}

/// What the node reads through views, if it is computed by this link, or else whole.
pub(super) fn sources(graph: &Graph, id: NodeId, link: Option<&Link>) -> Vec<Source> {
    let operands = |id: NodeId, link: Option<&Link>| {
        Vec::from_iter((0..).zip(&graph[id].inputs).map(|(at, &input)| (input, link.and_then(|it| it.operands[at]))))
    };
    let (mut found, mut pending) = (Vec::new(), operands(id, link));
    while let Some((id, cut)) = pending.pop() {
        if graph[id].op.is_view() && !graph[id].is_known {
            pending.extend(operands(id, cut.and_then(|cut| view_link(graph, id, cut)).as_ref()));
        } else {
            found.push((id, cut));
        }
    }
    found
}

/// Whether the source is read tile by tile, as its tiles are computed.
pub(super) fn is_tiled(members: &Members, (id, cut): Source) -> bool {
    cut.is_some() && members.get(&id).is_some_and(|member| member.link.result == cut)
}

struct Finder<'g> {
    graph: &'g Graph,
    limit: Bytes,
    readers: Vec<Vec<NodeId>>,
    /// For each node, whether a group may still take it.
    is_free: Vec<bool>,
    is_update: Vec<bool>,
    members: Members,
}

impl<'g> Finder<'g> {
    fn new(graph: &'g Graph, limit: Bytes) -> Self {
        let mut readers = vec![Vec::new(); graph.nodes.len()];
        graph.nodes().for_each(|(id, node)| node.inputs.iter().for_each(|input| readers[input.0].push(id)));
        // The arithmetic of an update follows the pieces of its slot instead, so that it works in place.
        let mut is_update = vec![false; graph.nodes.len()];
        graph.commits.iter().for_each(|commit| is_update[commit.value.0] = true);
        for (id, node) in graph.nodes().rev() {
            let only_updates = !readers[id.0].is_empty() && readers[id.0].iter().all(|it| is_update[it.0]);
            is_update[id.0] = node.op.is_one_to_one() && (is_update[id.0] || only_updates);
        }
        let is_free = Vec::from_iter(graph.nodes().map(|(id, node)| {
            let is_computed = !node.inputs.is_empty() && !node.is_known && !node.op.is_view();
            is_computed && node.region.is_none() && !is_border(&node.op) && !is_update[id.0]
        }));
        Self { graph, limit, readers, is_free, is_update, members: Members::new() }
    }

    fn is_large(&self, id: NodeId) -> bool {
        let node = &self.graph[id];
        let is_parameter = node.is_known || matches!(node.op, Op::State(_)) || self.is_update[id.0];
        !is_parameter && !node.op.is_view() && node.ty.device_bytes() > self.limit
    }

    fn touches_large(&self, id: NodeId, link: &Link) -> bool {
        self.is_large(id) || sources(self.graph, id, Some(link)).iter().any(|it| it.1.is_some() && self.is_large(it.0))
    }

    fn group(&self, seed: NodeId, axis: usize) -> Members {
        let mut group = self.reached(seed, Cut::along(axis));
        self.keep_between_large(&mut group);
        let large = group.iter().filter(|it| self.is_large(*it.0));
        let largest = large.map(|(&id, _)| self.graph[id].ty.device_bytes().0).max().unwrap_or(0);
        let halo = if group.values().any(|member| member.link.shifts) { largest / HALO } else { 0 };
        // With a power of two, an image's tiles still meet at the same rows after pooling.
        let tiles = ((largest + halo).div_ceil(self.limit.0) as usize).next_power_of_two().min(MOST_TILES);
        let length = self.graph[seed].ty.shape[axis];
        group.values_mut().for_each(|member| member.tiles = if 2 * tiles > length { length } else { tiles });
        group
    }

    /// A product of small tensors ends a group. Its weights would be read again for each tile.
    fn reached(&self, seed: NodeId, cut: Cut) -> Members {
        let (graph, mut group, mut seen) = (self.graph, Members::new(), HashSet::new());
        let mut pending = VecDeque::from([(seed, Link::to_result(graph, seed, cut))]);
        while let Some((id, links)) = pending.pop_front() {
            let node = &graph[id];
            let is_view = node.op.is_view() && !node.is_known && node.region.is_none();
            let is_worth = |link: &Link| !node.op.is_contraction() || self.touches_large(id, link);
            let Some(link) = links.into_iter().find(|link| link.length(graph, id) > 1 && is_worth(link)) else {
                continue;
            };
            if !(is_view && seen.insert((id, link.result)) || self.is_free[id.0] && !group.contains_key(&id)) {
                continue;
            }
            // Readers go first, so that a product is cut as its operand is, where it has the choice.
            for &reader in self.readers[id.0].iter().filter(|it| !group.contains_key(it)) {
                let at = graph[reader].inputs.iter().position(|&input| input == id).unwrap_or(0);
                link.result
                    .into_iter()
                    .for_each(|it| pending.push_front((reader, Link::from_operand(graph, reader, at, it))));
            }
            let operands = node.inputs.iter().zip(&link.operands).filter(|it| !group.contains_key(it.0));
            pending.extend(operands.filter_map(|(&input, &cut)| Some((input, Link::to_result(graph, input, cut?)))));
            if !is_view {
                group.insert(id, Member { link, tiles: 1 });
            }
        }
        group
    }

    /// Small tensors stay whole, unless they lead from one large tensor to another, as a softmax's sums do.
    fn keep_between_large(&self, group: &mut Members) {
        let tiled_sources = |id: NodeId| {
            let all = sources(self.graph, id, Some(&group[&id].link)).into_iter();
            Vec::from_iter(all.filter(|&source| is_tiled(group, source)).map(|source| source.0))
        };
        let heavy =
            BTreeSet::from_iter(group.iter().filter(|it| self.touches_large(*it.0, &it.1.link)).map(|it| *it.0));
        let (mut after, mut before) = (heavy.clone(), heavy);
        for &id in group.keys() {
            if tiled_sources(id).iter().any(|source| after.contains(source)) {
                after.insert(id);
            }
        }
        for &id in group.keys().rev() {
            if before.contains(&id) {
                before.extend(tiled_sources(id));
            }
        }
        group.retain(|id, _| after.contains(id) && before.contains(id));
    }

    /// Of what each tile reads or adds to whole, of the large tensors that others need whole, and of tiles that are
    /// still too large.
    fn bytes_left_whole(&self, group: &Members) -> u64 {
        let (graph, mut whole) = (self.graph, BTreeSet::new());
        for (&id, Member { link, tiles }) in group {
            let is_whole = |&(source, cut): &Source| {
                cut.is_none()
                    || self.is_large(source) && !graph[source].inputs.is_empty() && !is_tiled(group, (source, cut))
            };
            whole.extend(sources(graph, id, Some(link)).into_iter().filter(is_whole).map(|it| it.0));
            let tile = graph[id].ty.device_bytes().0 / link.length(graph, id).min(*tiles) as u64;
            if link.result.is_none() || tile > self.limit.0 || self.is_large(id) && self.leaves(group, id) {
                whole.insert(id);
            }
        }
        whole.into_iter().map(|id| graph[id].ty.device_bytes().0).sum()
    }

    /// Whether a node outside the group computes with it, other than an update.
    fn leaves(&self, group: &Members, id: NodeId) -> bool {
        self.readers[id.0].iter().any(|&reader| match self.graph[reader].op.is_view() {
            true => self.leaves(group, reader),
            false => !group.contains_key(&reader) && !self.is_update[reader.0],
        })
    }
}
