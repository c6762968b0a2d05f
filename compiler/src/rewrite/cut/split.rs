//! Finds the nodes that can run on one part of an axis at a time, and builds them for a part.
//!
//! From a seed, the cut is followed through every link, downstream and upstream. A *sink* is such a node whose whole
//! value is needed: its parts are joined or, where it sums along the cut, combined. That is how a weight's gradient is
//! accumulated. A sink that later parts depend on, as a batch's features are under a contrastive loss, is *early*. It
//! needs a pass over all parts of its own, and what lies between the two passes is computed whole.

use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::ops::Range;

use tenure_graph::Tensor;
use tenure_graph::axes::{Cut, Link};
use tenure_graph::ir::{Graph, NodeId, Op, RegionId};
use tenure_graph::rebuild::Rebuild;

use super::part::{Part, Share};
use super::repeats::{Copies, is_border, repeat_of};

/// What lies between two passes.
pub(super) struct Coupling {
    /// The first node that needs all parts of something.
    pub first: NodeId,
    pub flops: u64,
}

#[derive(Clone)]
pub(super) struct Split<'g> {
    pub graph: &'g Graph,
    /// For each node that is computed in parts, how.
    links: BTreeMap<NodeId, Link>,
}

impl<'g> Split<'g> {
    /// Follows the seed's cut through the links that `admits`.
    pub fn new(graph: &'g Graph, seed: NodeId, cut: Cut, admits: impl Fn(NodeId, &Link) -> bool) -> Self {
        Self::through(&BTreeSet::new(), graph, seed, cut, admits)
    }

    /// As [`new`](Self::new), and also into and out of these repeats. None of them may end up [torn](Self::torn).
    pub fn through(
        repeats: &BTreeSet<RegionId>,
        graph: &'g Graph,
        seed: NodeId,
        cut: Cut,
        admits: impl Fn(NodeId, &Link) -> bool,
    ) -> Self {
        let (mut cuts, mut links) = (vec![None; graph.nodes.len()], BTreeMap::new());
        let choose = |id: NodeId, links: Vec<Link>| {
            let is_computed = match graph[id].op {
                Op::Broadcast(_) => true,
                _ => !graph[id].is_known,
            };
            let is_allowed = !is_border(&graph[id].op) || repeat_of(graph, id).is_some_and(|it| repeats.contains(&it));
            links.into_iter().find(|link| is_computed && is_allowed && admits(id, link))
        };
        cuts[seed.0] = Some(cut);
        links.extend(choose(seed, Link::to_result(graph, seed, cut)).map(|link| (seed, link)));
        loop {
            let found = links.len();
            for (id, node) in graph.nodes() {
                let mut given = node.inputs.iter().enumerate().filter_map(|(at, input)| Some((at, cuts[input.0]?)));
                if !links.contains_key(&id)
                    && let Some(link) = given.find_map(|(at, cut)| choose(id, Link::from_operand(graph, id, at, cut)))
                {
                    cuts[id.0] = link.result;
                    links.insert(id, link);
                }
            }
            for (id, node) in graph.nodes().rev() {
                let wanted = links.get(&id).map_or(Vec::new(), |link| link.operands.clone());
                for (&input, cut) in node.inputs.iter().zip(wanted).filter_map(|(input, cut)| Some((input, cut?))) {
                    let Entry::Vacant(unlinked) = links.entry(input) else { continue };
                    if let Some(link) = choose(input, Link::to_result(graph, input, cut)) {
                        cuts[input.0] = Some(cut);
                        unlinked.insert(link);
                    } else if matches!(graph[input].op, Op::Input { .. }) {
                        cuts[input.0].get_or_insert(cut);
                    }
                }
            }
            if links.len() == found {
                return Self { graph, links };
            }
        }
    }

    pub fn members(&self) -> impl DoubleEndedIterator<Item = NodeId> {
        self.links.keys().copied()
    }

    pub fn link(&self, id: NodeId) -> &Link {
        &self.links[&id]
    }

    /// The elements of the largest member that is no view.
    pub fn largest(&self) -> usize {
        let computed = self.members().filter(|&id| !self.graph[id].op.is_view());
        computed.map(|id| self.graph[id].ty.elements()).max().unwrap_or(0)
    }

    /// Leaves those whole that have at most `small` elements, as their operands and all members that follow them do.
    pub fn leave_whole_below(&mut self, small: usize) {
        let (graph, mut is_needed) = (self.graph, vec![false; self.graph.nodes.len()]);
        let is_large = |id: NodeId| graph[id].ty.elements() > small || repeat_of(graph, id).is_some();
        for id in Vec::from_iter(self.members().rev()) {
            let link = &self.links[&id];
            let mut cut_operands = graph[id].inputs.iter().zip(&link.operands).filter(|it| it.1.is_some());
            if is_needed[id.0] || link.result.is_some() && is_large(id) || cut_operands.any(|it| is_large(*it.0)) {
                self.operands(id).filter(|it| it.1).for_each(|(input, _)| is_needed[input.0] = true);
            } else {
                self.links.remove(&id);
            }
        }
    }

    /// Leaves whole the members that the last pass depends on, but for those of a first pass if there may be one.
    pub fn separate_passes(&mut self, has_first_pass: bool) -> Option<Coupling> {
        let graph = self.graph;
        self.leave_spreading_views_whole();
        let (is_early, mut is_after_sink) = (self.early(), vec![false; graph.nodes.len()]);
        for (id, node) in graph.nodes() {
            let reads_sink = self.operands(id).any(|(input, is_part)| !is_part && self.links.contains_key(&input));
            is_after_sink[id.0] = reads_sink || node.inputs.iter().any(|input| is_after_sink[input.0]);
        }
        let between = Vec::from_iter(graph.nodes().map(|it| it.0).filter(|id| is_early[id.0] && is_after_sink[id.0]));
        let flops = between.iter().map(|&id| graph.flops_of(id)).fold(0, u64::saturating_add);
        let first = between.first().copied().or(self.members().find(|id| is_after_sink[id.0]));
        self.links.retain(|id, _| !is_early[id.0] || has_first_pass && !is_after_sink[id.0]);
        self.leave_spreading_views_whole();
        first.map(|first| Coupling { first, flops })
    }

    /// The sinks of each pass. There are two at most.
    pub fn passes(&self) -> Vec<Vec<NodeId>> {
        let (is_early, is_needed) = (self.early(), self.needed_whole());
        let (first, last) = self.members().filter(|id| is_needed[id.0]).partition(|id| is_early[id.0]);
        [first, last].into_iter().filter(|sinks: &Vec<_>| !sinks.is_empty()).collect()
    }

    /// The repeats that have members, and cannot run on parts: their nodes must hand each other parts alone, or all.
    pub fn torn(&self) -> BTreeSet<RegionId> {
        let (graph, is_member) = (self.graph, |id: NodeId| self.links.contains_key(&id));
        let tears = |id: NodeId| {
            let mut inner = self.operands(id).filter(|&(input, _)| graph[input].region.is_some());
            match self.links.get(&id) {
                Some(link) if link.result.is_none() => true,
                // A carry that is whole cannot be given parts.
                Some(_) if graph[id].op == Op::Final && !is_member(graph[id].inputs[0]) => true,
                _ => inner.any(|(input, is_part)| is_member(input) && !is_part),
            }
        };
        graph.nodes().filter_map(|(id, _)| repeat_of(graph, id).filter(|_| tears(id))).collect()
    }

    /// Each operand, and whether the node reads it part by part as that is computed.
    fn operands(&self, id: NodeId) -> impl Iterator<Item = (NodeId, bool)> {
        let link = self.links.get(&id);
        self.graph[id].inputs.iter().enumerate().map(move |(position, input)| {
            let wanted = link.and_then(|link| link.operands[position]);
            (*input, wanted.is_some() && self.links.get(input).is_some_and(|own| own.result == wanted))
        })
    }

    fn needed_whole(&self) -> Vec<bool> {
        let mut is_needed = vec![false; self.graph.nodes.len()];
        let read = self.graph.nodes().flat_map(|(id, _)| self.operands(id)).filter(|it| !it.1).map(|it| it.0);
        read.chain(self.graph.roots()).for_each(|id| is_needed[id.0] = true);
        is_needed
    }

    /// For each node, whether a member needs it, or something that depends on it, whole.
    fn early(&self) -> Vec<bool> {
        let read = self.members().flat_map(|id| self.operands(id)).filter(|it| !it.1).map(|it| it.0);
        let mut is_early = vec![false; self.graph.nodes.len()];
        self.graph.ancestors(read).into_iter().for_each(|id| is_early[id.0] = true);
        is_early
    }

    /// Joining the parts of such a view would store more than its source.
    fn leave_spreading_views_whole(&mut self) {
        let (graph, mut is_needed) = (self.graph, self.needed_whole());
        for id in Vec::from_iter(self.members().rev()) {
            let node = &graph[id];
            let spreads = node.op.is_movement() && node.ty.elements() > graph[node.inputs[0]].ty.elements();
            if is_needed[id.0] && spreads {
                self.links.remove(&id);
                node.inputs.iter().for_each(|input| is_needed[input.0] = true);
            }
        }
    }

    /// The members whose parts these sinks need. A carry needs the value that replaces it.
    fn used_by(&self, sinks: &[NodeId]) -> BTreeSet<NodeId> {
        let finals = self.members().filter(|&id| self.graph[id].op == Op::Final);
        let finals = HashMap::<_, _>::from_iter(finals.map(|id| (self.graph[id].inputs[0], id)));
        let (mut used, mut pending) = (BTreeSet::new(), sinks.to_vec());
        while let Some(id) = pending.pop() {
            if used.insert(id) {
                pending.extend(self.operands(id).filter(|it| it.1).map(|it| it.0).chain(finals.get(&id).copied()));
            }
        }
        used
    }

    /// The nodes that are no members, in the repeats that these members enter. Each part runs them whole.
    fn alongside(&self, used: &BTreeSet<NodeId>) -> Vec<NodeId> {
        let graph = self.graph;
        let entered = used.iter().filter(|&&id| is_border(&graph[id].op)).filter_map(|&id| repeat_of(graph, id));
        let entered = BTreeSet::from_iter(entered);
        let is_within = |id: NodeId| repeat_of(graph, id).is_some_and(|repeat| entered.contains(&repeat));
        let read = used.iter().flat_map(|&id| self.operands(id)).filter(|it| !it.1).map(|it| it.0);
        Vec::from_iter(graph.ancestors_until(read, |id| !is_within(id) || self.links.contains_key(&id)))
    }

    /// Copies what a pass for these sinks reads whole.
    pub fn prepare(&self, rebuild: &mut Rebuild<'_>, sinks: &[NodeId]) {
        let used = self.used_by(sinks);
        let alongside = self.alongside(&used);
        let operands = used.iter().chain(&alongside).flat_map(|&id| self.operands(id));
        let read = operands.filter(|&(input, is_part)| !is_part && alongside.binary_search(&input).is_err());
        rebuild.map(Vec::from_iter(read.map(|it| it.0)), |_, _| None);
    }

    /// Builds one part of each sink: the range that `range_of` gives for its length, if that is not empty. `take` gives
    /// the share of a whole tensor that a member needs.
    pub fn build<'t>(
        &self,
        rebuild: &Rebuild<'t>,
        sinks: &[NodeId],
        range_of: impl Fn(usize) -> Range<usize>,
        mut take: impl FnMut(Tensor<'t>, &Share) -> Tensor<'t>,
    ) -> Vec<Option<Tensor<'t>>> {
        let own_range =
            |sink: NodeId| Some(range_of(self.links[&sink].length(self.graph, sink))).filter(|it| !it.is_empty());
        let used = self.used_by(sinks);
        let ends = sinks.iter().chain(used.iter().filter(|&&id| self.graph[id].op == Op::Final));
        let parts = self.parts(ends.filter_map(|&end| Some((end, own_range(end)?))).collect());
        let mut copies = Copies::new(rebuild, self.alongside(&used));

        let (tracer, mut built) = (rebuild.tracer, BTreeMap::<NodeId, (usize, Tensor<'t>)>::new());
        let narrowed = |&(start, x): &(usize, Tensor<'t>), Share { cut, range }: &Share| {
            Share { cut: *cut, range: range.start - start..range.end - start }.of(x)
        };
        for (id, start, mut part) in parts.into_iter().rev() {
            copies.catch_up(id);
            tracer.follow(&self.graph[id]);
            let operand = |((input, is_part), need): ((NodeId, bool), &Option<Share>)| match need {
                None => copies.value(input),
                Some(need) if need.range.is_empty() => need.empty(tracer, &self.graph[input].ty),
                Some(need) if is_part => narrowed(&built[&input], need),
                Some(need) => take(copies.value(input), need),
            };
            let operands = Vec::from_iter(self.operands(id).zip(&part.needs).map(operand));
            part.op = copies.moved(part.op);
            built.insert(id, (start, part.trimmed(part.untrimmed(&operands), |x, share| share.of(x))));
        }
        copies.catch_up(NodeId(usize::MAX));
        let result = |&sink: &NodeId| {
            let (range, value) = (own_range(sink)?, &built[&sink]);
            tracer.follow(&self.graph[sink]);
            Some(self.links[&sink].result.map_or(value.1, |cut| narrowed(value, &Share { cut, range })))
        };
        sinks.iter().map(result).collect()
    }

    /// From the last member to the first: the part of each that these ranges need, and where it starts. A member
    /// computes all that any reader needs of it, which is where halos grow.
    fn parts(&self, mut ranges: BTreeMap<NodeId, Range<usize>>) -> Vec<(NodeId, usize, Part)> {
        let mut parts = Vec::new();
        while let Some((id, range)) = ranges.pop_last() {
            let part = Part::new(self.graph, id, &self.links[&id], range.clone());
            for ((input, is_part), need) in self.operands(id).zip(&part.needs) {
                if let Some(Share { range, .. }) = need.as_ref().filter(|need| is_part && !need.range.is_empty()) {
                    let hull = ranges.entry(input).or_insert(range.clone());
                    *hull = hull.start.min(range.start)..hull.end.max(range.end);
                }
            }
            parts.push((id, range.start, part));
        }
        parts
    }
}
