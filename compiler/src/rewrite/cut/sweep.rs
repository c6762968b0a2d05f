//! Computes large tensors tile by tile, forward and backward, and nothing twice.
//!
//! Every [member](super::groups) is computed in the same tiles, and a window takes its halo from the tiles beside its
//! own. A *sweep* takes a stretch of members through the first tile, then through the second, and so on. It ends before a
//! member that needs all tiles of something, as a norm needs its statistics. Tiles that a later sweep reads simply
//! stay alive: whether they wait on the device or the host, or are computed again, is for `memory/offload` to say.

use std::collections::HashMap;
use std::ops::Range;

use tenure_core::Bytes;
use tenure_core::plan::Measure;
use tenure_graph::axes::Link;
use tenure_graph::ir::{Graph, NodeId};
use tenure_graph::rebuild::{Rebuild, prune};
use tenure_graph::{Tensor, TraceError};

use super::groups::{Members, is_tiled, members, sources, view_link};
use super::part::{Part, Share, combine};

/// Cuts the tensors above `limit` into tiles below it, as far as one axis allows.
pub(crate) fn sweep(graph: Graph, limit: Bytes) -> Result<(Graph, Option<Measure>), TraceError> {
    let members = members(&graph, limit);
    let Some(tiles) = members.values().map(|member| member.tiles).max() else { return Ok((graph, None)) };
    let mut sweeps = 0;
    let swept = Rebuild::run(&graph, |rebuild| sweeps = Sweeper::new(rebuild, &members).run())?;
    Ok((prune(&swept)?, Some(Measure::Sweeps { sweeps, tiles })))
}

/// A member, and the number of one of its tiles.
type Tile = (NodeId, usize);

struct Sweeper<'a, 't> {
    graph: &'t Graph,
    rebuild: &'a mut Rebuild<'t>,
    members: &'a Members,
    /// For each node, the members that it reads whole.
    joins: Vec<Vec<NodeId>>,
    is_needed_whole: Vec<bool>,
    has_whole: Vec<bool>,
    tiles: HashMap<Tile, Tensor<'t>>,
}

impl<'a, 't> Sweeper<'a, 't> {
    fn new(rebuild: &'a mut Rebuild<'t>, members: &'a Members) -> Self {
        let graph = rebuild.old;
        let mut is_root = vec![false; graph.nodes.len()];
        graph.roots().for_each(|root| is_root[root.0] = true);
        let (mut is_needed_whole, mut joins) = (is_root.clone(), vec![Vec::new(); graph.nodes.len()]);
        for (id, node) in graph.nodes().filter(|(id, node)| !node.op.is_view() || is_root[id.0]) {
            let read = sources(graph, id, members.get(&id).map(|member| &member.link)).into_iter();
            joins[id.0] = read.filter(|&it| !is_tiled(members, it) && !node.is_known).map(|it| it.0).collect();
            joins[id.0].iter().for_each(|source| is_needed_whole[source.0] = true);
        }
        let has_whole = vec![false; graph.nodes.len()];
        Self { graph, rebuild, members, joins, is_needed_whole, has_whole, tiles: HashMap::new() }
    }

    /// Gives the number of sweeps.
    fn run(mut self) -> usize {
        // The nodes whose whole values wait for the end of this sweep.
        let (mut open, mut is_open, mut sweeps) = (Vec::new(), vec![false; self.graph.nodes.len()], 1);
        for (id, node) in self.graph.nodes() {
            let is_member = self.members.contains_key(&id);
            if is_member && self.joins[id.0].iter().any(|source| is_open[source.0]) {
                open.iter().for_each(|id: &NodeId| is_open[id.0] = false);
                self.close(&std::mem::take(&mut open));
                sweeps += 1;
            }
            is_open[id.0] = is_member || node.inputs.iter().any(|input| is_open[input.0]);
            if is_open[id.0] { open.push(id) } else { self.copy(id) }
        }
        self.close(&open);
        sweeps
    }

    /// Builds the tiles of one sweep, and then what waited for it. Elementwise members are built when they are read.
    fn close(&mut self, open: &[NodeId]) {
        let members = self.members;
        let is_due = |id: &&NodeId| self.is_needed_whole[id.0] || self.graph[**id].op.is_anchor();
        let due = Vec::from_iter(open.iter().filter(is_due).filter_map(|id| Some((*id, members.get(id)?.tiles))));
        let rounds = due.iter().map(|it| it.1).max().unwrap_or(0);
        for round in 0..rounds {
            for &(id, tiles) in &due {
                let numbers = (tiles * round).div_ceil(rounds)..(tiles * (round + 1)).div_ceil(rounds);
                numbers.for_each(|number| self.build((id, number)));
            }
        }
        for &id in open {
            match members.contains_key(&id) {
                true if self.is_needed_whole[id.0] => self.join(id),
                true => {}
                false => self.copy(id),
            }
        }
    }

    /// A view of tiles that nothing reads whole is left out.
    fn copy(&mut self, id: NodeId) {
        if self.graph[id].inputs.iter().all(|input| self.has_whole[input.0]) {
            self.rebuild.map_in_order([id], |_, _| None);
            self.has_whole[id.0] = true;
        }
    }

    fn join(&mut self, id: NodeId) {
        let (member, node) = (&self.members[&id], &self.graph[id]);
        let tiles = Vec::from_iter((0..member.tiles).filter_map(|number| self.tiles.get(&(id, number)).copied()));
        self.rebuild.tracer.follow(node);
        self.rebuild.set(id, member.link.result.map_or(tiles[tiles.len() - 1], |cut| cut.join(&tiles)));
        self.has_whole[id.0] = true;
    }

    /// Whole vectors where the tiles are long.
    fn range(&self, (id, number): Tile) -> Range<usize> {
        let (length, tiles) = (self.members[&id].link.length(self.graph, id), self.members[&id].tiles);
        let step = if length.is_multiple_of(tiles) || length < 64 * tiles { 1 } else { 4 };
        let start = |number: usize| if number == tiles { length } else { length * number / tiles / step * step };
        start(number)..start(number + 1)
    }

    /// With the tiles that it needs. A chain of those may be as long as the model, so this does not recurse.
    fn build(&mut self, tile: Tile) {
        let mut pending = vec![tile];
        while let Some(&tile @ (id, number)) = pending.last() {
            let (range, link) = (self.range(tile), &self.members[&id].link);
            if !range.is_empty() && !self.tiles.contains_key(&tile) {
                let value = match self.part(id, link, range) {
                    Ok(value) => value,
                    Err(missing) => {
                        pending.push(missing);
                        continue;
                    }
                };
                // The tile of a sum holds the total so far.
                let earlier = (0..number).rev().find_map(|number| self.tiles.get(&(id, number)));
                let earlier = earlier.filter(|_| link.result.is_none());
                self.tiles.insert(tile, earlier.map_or(value, |&total| combine(&self.graph[id].op, total, value)));
            }
            pending.pop();
        }
    }

    /// The error is a tile that must be built first.
    fn part(&self, id: NodeId, link: &Link, range: Range<usize>) -> Result<Tensor<'t>, Tile> {
        let (node, part) = (&self.graph[id], Part::new(self.graph, id, link, range));
        let operand = |(&input, need): (&NodeId, &Option<Share>)| match need {
            Some(need) => self.share(input, need),
            None => Ok(self.rebuild.value(input)),
        };
        let operands = node.inputs.iter().zip(&part.needs).map(operand).collect::<Result<Vec<_>, _>>()?;
        self.rebuild.tracer.follow(node);
        Ok(part.trimmed(part.untrimmed(&operands), |x, share| share.of(x)))
    }

    fn share(&self, id: NodeId, share @ Share { cut, range }: &Share) -> Result<Tensor<'t>, Tile> {
        let (node, tracer) = (&self.graph[id], self.rebuild.tracer);
        if range.is_empty() {
            return Ok(share.empty(tracer, &node.ty));
        }
        if let Some(link) = view_link(self.graph, id, *cut) {
            return self.part(id, &link, range.clone());
        }
        tracer.follow(node);
        if !is_tiled(self.members, (id, Some(*cut))) {
            return Ok(share.of(self.rebuild.value(id)));
        }
        let mut overlaps = Vec::new();
        for tile in (0..self.members[&id].tiles).map(|number| (id, number)) {
            let own = self.range(tile);
            let (start, end) = (range.start.max(own.start), range.end.min(own.end));
            if start < end {
                let within = Share { cut: *cut, range: start - own.start..end - own.start };
                overlaps.push((*self.tiles.get(&tile).ok_or(tile)?, within));
            }
        }
        Ok(cut.join(&Vec::from_iter(overlaps.iter().map(|(tile, within)| within.of(*tile)))))
    }
}
