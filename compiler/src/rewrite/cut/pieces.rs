//! Stores a tensor that is too large for one binding as pieces.
//!
//! Such a tensor becomes a tree of concatenations that is never materialised. It, and any view of it, is *unbound*: no
//! kernel can read it. A node that would is computed in halves, at a seam where there is one, until each half reads
//! bound tensors only. Halving gives tensors of different sizes seams in common. Halves of a sum are added, in a fixed
//! order. Weights and inputs have no seams, since the host can cut them anywhere.

use rustc_hash::FxHashMap;
use tenure_core::limits::MAX_ELEMENTS;
use tenure_core::{Bytes, Scalar, Target};
use tenure_graph::axes::{Cut, Link};
use tenure_graph::ir::{Commit, Func, Graph, Node, NodeId, Op};
use tenure_graph::rebuild::{Rebuild, prune};
use tenure_graph::{Tensor, TraceError, Tracer};

use super::part::{Part, Share, combine};
use crate::kernel::{Ports, packed_bytes};

/// Beyond this many nodes nothing more is cut, and what is still too large is refused.
pub(crate) const MOST_NODES: usize = 150_000;

/// `too_large` lists the nodes that would be stored, of which only the views are not obvious.
pub(crate) fn cut_into_pieces(
    graph: &Graph,
    ports: &Ports,
    too_large: &[NodeId],
    largest_weight: Bytes,
    target: &Target,
) -> Result<Graph, TraceError> {
    let (limit, mut commits, mut results) = (target.largest_tensor(), Vec::new(), Vec::new());
    let mut cut = Rebuild::run(graph, |rebuild| {
        let (unbound, taken) = Default::default();
        let mut pieces = Pieces { tracer: rebuild.tracer, limit, largest_weight, carries: usize::MAX, unbound, taken };
        rebuild.map(rebuild.interface(), |id, operands| {
            let (node, value) = (&graph[id], pieces.node(&graph[id], operands, ports.is_joined_on_host[id.0]));
            let is_view = node.op.is_movement() && !node.is_known && !graph.is_window(id);
            // A view whose positions only overflow an index is cut with its readers. Storing it would store each window.
            let is_stored = too_large.binary_search(&id).is_ok() && node.ty.elements() <= MAX_ELEMENTS;
            Some(if is_view && is_stored { pieces.settled(value) } else { value })
        });
        for Commit { slot, value } in &graph.commits {
            pieces.tracer.follow(&graph[*value]);
            pieces.zip(rebuild.value(*slot), rebuild.value(*value), &mut |slot, value| {
                commits.push(Commit { slot: slot.id, value: value.id });
                slot
            });
        }
        for named in graph.outputs.iter().chain(&graph.requirements) {
            pieces.tracer.follow(&graph[named.node]);
            results.push(pieces.settled(rebuild.value(named.node)).id);
        }
    })?;
    cut.commits = commits;
    cut.outputs.iter_mut().chain(&mut cut.requirements).zip(results).for_each(|(named, id)| named.node = id);
    prune(&cut)
}

struct Pieces<'t> {
    tracer: &'t Tracer,
    limit: Bytes,
    largest_weight: Bytes,
    /// The position of the last piece of a carry. They count down, so as to meet none of the graph's own.
    carries: usize,
    unbound: Vec<bool>,
    taken: FxHashMap<(NodeId, Share), Option<Tensor<'t>>>,
}

/// Where an unbound tensor is best cut along some axis.
#[derive(Clone, Copy, Default)]
struct Seam {
    is_between_pieces: bool,
    /// Whether the two sides may both read some elements, as windows do.
    overlaps: bool,
    /// Whether the cut saves next to nothing: each side reads nearly all, as the taps of a window do, or needs a second
    /// copy of a weight.
    is_futile: bool,
    /// None for the middle.
    position: Option<usize>,
}

impl<'t> Pieces<'t> {
    /// The new value of an old node.
    fn node(&mut self, old: &Node, operands: &[Tensor<'t>], is_joined_on_host: bool) -> Tensor<'t> {
        let (tracer, op) = (self.tracer, &old.op);
        match (op, operands) {
            (&Op::State(index), []) => {
                let state = tracer.push(op.clone(), &[]);
                let innermost = tracer.graph().parameters[index].innermost;
                tracer.edit(|graph| {
                    graph.parameters[index].is_in_pieces = graph[state.id].ty.device_bytes() > self.limit
                });
                let slot = |starts, shape| state.apply(Op::Slice { starts, steps: vec![1; state.rank()], shape });
                self.halved(vec![0; state.rank()], state.shape(), innermost, &slot)
            }
            (&Op::Carry { region, .. }, &[first]) if first.ty().device_bytes() > self.limit => {
                let zeros = |_, shape| tracer.scalar(first.dtype(), Scalar::Int(0)).broadcast_to(shape);
                let mut position = self.carries;
                let layout = self.halved(vec![0; first.rank()], first.shape(), None, &zeros);
                let carries = self.zip(layout, first, &mut |_, first| {
                    position -= 1;
                    first.apply(Op::Carry { region, position })
                });
                self.carries = position;
                carries
            }
            (Op::Update { .. }, &[slot, positions, rows]) => tracer.push_within(
                op.clone(),
                &[slot, self.settled(positions), self.settled(rows)],
                old.present.clone(),
            ),
            (Op::Carry { .. }, &[first]) => self.settled(first).apply(op.clone()),
            (Op::Final, &[carry, next]) => {
                self.zip(carry, next, &mut |carry, next| tracer.push(Op::Final, &[carry, next]))
            }
            (Op::Collect { .. }, &[counter, part]) if is_joined_on_host => {
                tracer.push(op.clone(), &[counter, self.settled(part)])
            }
            // No reader could cut the chunked axis of the source, so the chunk is copied.
            (Op::Chunk { .. }, &[_, source]) if self.is_unbound(source) && !tracer.graph().is_window(source.id) => {
                self.settled(tracer.push(op.clone(), operands))
            }
            (&Op::Gather { axis }, &[table, positions]) if !old.is_known && self.is_unbound(table) => {
                let picked = self.picked(table, positions, axis, old);
                // Its readers would otherwise each need the whole table again.
                if old.ty.device_bytes() <= self.limit { self.settled(picked) } else { picked }
            }
            _ => self.computed(tracer.push_within(op.clone(), operands, old.present.clone())),
        }
    }

    /// A gather, from each half of a table that is in pieces along the positions' axis.
    fn picked(&mut self, table: Tensor<'t>, positions: Tensor<'t>, axis: usize, old: &Node) -> Tensor<'t> {
        let halves = if positions.node().is_known { Vec::new() } else { self.halves(table, axis) };
        let &[first, second] = &halves[..] else {
            return self.tracer.push_within(Op::Gather { axis }, &[table, positions], old.present.clone());
        };
        let number = |value: usize| self.tracer.scalar(positions.dtype(), Scalar::Int(value as i64));
        let (seam, zero) = (number(first.shape()[axis]), number(0));
        let is_first = self.computed(positions.less(seam));
        let (early, late) = (is_first.select(positions, zero), positions.maximum(seam) - seam);
        let halves = [(first, early), (second, late)].map(|(half, positions)| self.picked(half, positions, axis, old));
        let is_first = is_first.reshape([positions.shape(), vec![1; table.rank() - axis - 1]].concat());
        let operands = [is_first.broadcast_to(&*old.ty.shape), halves[0], halves[1]];
        self.computed(self.tracer.push_within(Op::Map(Func::Select), &operands, old.present.clone()))
    }

    /// The parts of a table along `axis`, if it has some. A matrix that is stored once has those that its products read.
    fn halves(&mut self, table: Tensor<'t>, axis: usize) -> Vec<Tensor<'t>> {
        let Node { op, ty, .. } = table.node();
        match op {
            _ if !self.is_unbound(table) => Vec::new(),
            Op::Concat { axis: along } if along == axis => table.operands(),
            Op::Map(Func::Unpack) if longest_axis(&ty.shape) == Some(axis) && ty.shape[axis] > 1 => {
                let ranges = [0..middle(ty.shape[axis]), middle(ty.shape[axis])..ty.shape[axis]];
                ranges.map(|range| self.take(table, &Share { cut: Cut::along(axis), range })).into()
            }
            _ => Vec::new(),
        }
    }

    /// A tree of pieces of `shape`, halved along its longest axis, and of equals along the outermost in memory.
    fn halved(
        &self,
        starts: Vec<usize>,
        shape: Vec<usize>,
        innermost: Option<usize>,
        piece: &impl Fn(Vec<usize>, Vec<usize>) -> Tensor<'t>,
    ) -> Tensor<'t> {
        let is_large = 4 * shape.iter().product::<usize>() as u64 > self.limit.0;
        let order = (0..shape.len()).filter(|&axis| Some(axis) != innermost).chain(innermost);
        let longest = order.rev().max_by_key(|&axis| shape[axis]);
        let Some(axis) = longest.filter(|&axis| is_large && shape[axis] > 1) else { return piece(starts, shape) };
        let middle = middle(shape[axis]);
        let half = |start: usize, length: usize| {
            let (mut starts, mut shape) = (starts.clone(), shape.clone());
            (starts[axis], shape[axis]) = (starts[axis] + start, length);
            self.halved(starts, shape, innermost, piece)
        };
        self.tracer.concat(&[half(0, middle), half(middle, shape[axis] - middle)], axis as isize)
    }

    /// The tree `pieces`, with each piece replaced by what `pair` makes of it and of the same box of `value`.
    fn zip(
        &mut self,
        pieces: Tensor<'t>,
        value: Tensor<'t>,
        pair: &mut impl FnMut(Tensor<'t>, Tensor<'t>) -> Tensor<'t>,
    ) -> Tensor<'t> {
        let Op::Concat { axis } = pieces.node().op else { return pair(pieces, self.settled(value)) };
        let (mut start, mut parts) = (0, Vec::new());
        for piece in pieces.operands() {
            let share = Share { cut: Cut::along(axis), range: start..start + piece.shape()[axis] };
            start = share.range.end;
            let value = self.take(value, &share);
            parts.push(self.zip(piece, value, pair));
        }
        self.tracer.concat(&parts, axis as isize)
    }

    /// `x` as a tensor that can be stored, or as a tree of such.
    fn settled(&mut self, x: Tensor<'t>) -> Tensor<'t> {
        let node = x.node();
        match node.op {
            _ if !self.is_unbound(x) && node.ty.device_bytes() <= self.limit => x,
            Op::Collect { .. } => x,
            Op::Concat { .. } if !node.is_known => {
                // A slot has a layout of its own, so the host gets a copy.
                let part = |part: Tensor<'t>| {
                    let is_slot = self.tracer.graph().slot_at(part.id).is_some();
                    self.settled(if is_slot { part.detach() } else { part })
                };
                x.tracer().push(node.op, &Vec::from_iter(x.operands().into_iter().map(part)))
            }
            _ => self.computed(x.apply(Op::Map(Func::Detach))),
        }
    }

    fn is_unbound(&mut self, x: Tensor<'t>) -> bool {
        let graph = self.tracer.graph();
        for id in (self.unbound.len()..=x.id.0).map(NodeId) {
            let node = &graph[id];
            let (bytes, inherits) = (node.ty.device_bytes(), node.inputs.iter().any(|input| self.unbound[input.0]));
            self.unbound.push(match node.op {
                Op::Broadcast(_) | Op::Iota(_) | Op::Below { .. } => inherits,
                _ if node.ty.elements() > MAX_ELEMENTS => true,
                _ if node.is_known && !graph.repeats_elements(id) => bytes > self.largest_weight,
                _ if graph.is_window(id) => bytes > self.limit,
                _ if is_address(&node.op) => inherits,
                _ => bytes > self.limit || inherits && matches!(node.op, Op::Concat { .. }),
            });
        }
        self.unbound[x.id.0]
    }

    /// `x`, which was just pushed, by kernels that bind all they touch.
    fn computed(&mut self, x: Tensor<'t>) -> Tensor<'t> {
        let node = x.node();
        if node.is_known || is_address(&node.op) || matches!(node.op, Op::Concat { .. }) {
            return self.tightened(x);
        }
        let Some((link, seam)) = self.choice(x).filter(|_| self.tracer.graph().nodes.len() < MOST_NODES) else {
            return x;
        };
        let length = link.length(&self.tracer.graph(), x.id);
        let halves = [0..seam, seam..length].map(|range| {
            let part = Part::new(&self.tracer.graph(), x.id, &link, range);
            let operand = |(x, need): (Tensor<'t>, &Option<Share>)| need.as_ref().map_or(x, |need| self.take(x, need));
            let operands = Vec::from_iter(x.operands().into_iter().zip(&part.needs).map(operand));
            let untrimmed = self.computed(part.untrimmed(&operands));
            part.trimmed(untrimmed, |x, share| self.take(x, share))
        });
        let Some(cut) = link.result else { return self.computed(combine(&node.op, halves[0], halves[1])) };
        // What fits one binding is stored as one tensor, so its readers need not be cut.
        let is_flat =
            |half: &Tensor<'t>| node.ty.device_bytes() <= self.limit && half.node().op == Op::Concat { axis: cut.axis };
        cut.join(&Vec::from_iter(
            halves.into_iter().flat_map(|half| if is_flat(&half) { half.operands() } else { vec![half] }),
        ))
    }

    /// How to halve a node that touches something unbound, and where.
    fn choice(&mut self, x: Tensor<'t>) -> Option<(Link, usize)> {
        let (tracer, operands) = (self.tracer, x.operands());
        let is_packed_large = packed_bytes(&tracer.graph(), x.id) > Some(self.largest_weight);
        let unbound = Vec::from_iter(
            (0..operands.len()).filter(|&at| at == 1 && is_packed_large || self.is_unbound(operands[at])),
        );
        if unbound.is_empty() && !self.is_unbound(x) {
            return None;
        }
        let mut links = Link::all(&tracer.graph(), x.id);
        links.retain(|link| link.length(&tracer.graph(), x.id) > 1 && shrinks(&tracer.graph(), x.id, link));
        let halving = |link: &Link| middle(link.length(&tracer.graph(), x.id));
        let mut candidates = Vec::new();
        for (at, link) in unbound.into_iter().flat_map(|at| links.iter().map(move |link| (at, link))) {
            let Some(seam) = link.operands[at].and_then(|cut| self.seam(operands[at], cut)) else { continue };
            // Weights go first, so that they are cut alike for every batch and the plans share them.
            let is_weight = tracer.graph().is_frozen(operands[at].id);
            let rank = (!is_weight, seam.is_futile, !seam.is_between_pieces, seam.overlaps, link.result.is_none());
            candidates.push((rank, link, seam.position.filter(|_| !link.shifts)));
        }
        let best = candidates.into_iter().min_by_key(|candidate| candidate.0).map(|it| (it.1, it.2));
        let (link, position) = best.or(links.first().map(|link| (link, None)))?;
        Some((link.clone(), position.unwrap_or(halving(link))))
    }

    /// None where cutting `x` so would make none of its unbound sources smaller.
    fn seam(&mut self, x: Tensor<'t>, cut: Cut) -> Option<Seam> {
        let (node, operands) = (x.node(), x.operands());
        let length = Some(cut.length(&node.ty.shape)).filter(|&length| length > 1)?;
        if node.op == (Op::Concat { axis: cut.axis }) && cut.outer == 1 && !node.is_known {
            let first_half = operands[..operands.len() / 2].iter().map(|part| part.shape()[cut.axis]);
            return Some(Seam { is_between_pieces: true, position: Some(first_half.sum()), ..Seam::default() });
        }
        if self.is_no_box(x, cut) {
            return None;
        }
        let is_source = self.is_source(x);
        let Some(at) = (0..operands.len()).find(|&at| !is_source && self.is_unbound(operands[at])) else {
            return Some(Seam::default());
        };
        let link = Link::to_result(&self.tracer.graph(), x.id, cut).into_iter().next()?;
        let source_cut = link.operands[at]?;
        let (seam, source_length) = (self.seam(operands[at], source_cut)?, source_cut.length(&operands[at].shape()));
        let position =
            seam.position.filter(|_| !link.shifts).map(|it| (it * length / source_length).clamp(1, length - 1));
        let needs_most = |range| {
            let need = Part::new(&self.tracer.graph(), x.id, &link, range).needs.swap_remove(at);
            need.is_some_and(|need| 8 * need.range.len() > 7 * source_length)
        };
        // All readers cut a matrix that is stored once along one axis, and so share its pieces.
        let is_across = node.op == Op::Map(Func::Unpack) && longest_axis(&node.ty.shape) != Some(cut.axis);
        let is_futile = seam.is_futile
            || is_across
            || link.shifts && [0..length / 2, length / 2..length].into_iter().all(needs_most);
        Some(Seam { position, overlaps: seam.overlaps || link.shifts, is_futile, ..seam })
    }

    /// Whether the host holds `x`, and so can cut it anywhere.
    fn is_source(&self, x: Tensor<'t>) -> bool {
        let graph = self.tracer.graph();
        graph.is_window(x.id) || graph[x.id].is_known && !graph.repeats_elements(x.id)
    }

    /// Whether `x` is an input that moves box by box, and a share of it along this cut is none.
    fn is_no_box(&mut self, x: Tensor<'t>, cut: Cut) -> bool {
        cut.outer > 1 && self.is_unbound(x) && self.tracer.graph().is_window(x.id)
    }

    fn take(&mut self, x: Tensor<'t>, share: &Share) -> Tensor<'t> {
        self.pushed_through(x, share).unwrap_or_else(|| share.of(x))
    }

    /// The share of `x`, as a view of smaller sources than those of `x`.
    fn pushed_through(&mut self, x: Tensor<'t>, share: &Share) -> Option<Tensor<'t>> {
        let (node, key) = (x.node(), (x.id, share.clone()));
        if share.range.is_empty() {
            return Some(share.empty(self.tracer, &node.ty));
        }
        if share.is_all_of(&node.ty.shape) || self.is_no_box(x, share.cut) {
            return None;
        }
        if !matches!(node.op, Op::Broadcast(_)) && (!self.is_unbound(x) || self.is_source(x)) {
            return Some(share.of(x));
        }
        if let Some(&known) = self.taken.get(&key) {
            return known;
        }
        let link = Link::to_result(&self.tracer.graph(), x.id, share.cut).into_iter().next();
        let link = link.filter(|_| is_address(&node.op) || matches!(node.op, Op::Concat { .. }))?;
        let part = Part::new(&self.tracer.graph(), x.id, &link, share.range.clone());
        let (mut operands, mut is_smaller) = (x.operands(), !x.operands().into_iter().any(|it| self.is_unbound(it)));
        for (operand, need) in operands.iter_mut().zip(&part.needs) {
            let Some(need) = need else { continue };
            let smaller = self.pushed_through(*operand, need);
            is_smaller |= smaller.is_some();
            *operand = smaller.unwrap_or_else(|| need.of(*operand));
        }
        let taken = is_smaller.then(|| self.tightened(part.untrimmed(&operands)));
        let taken = taken.map(|untrimmed| part.trimmed(untrimmed, |x, share| self.take(x, share)));
        self.taken.insert(key, taken);
        taken
    }

    /// A slice of an unbound tensor, as a view of only the sources that it reads.
    fn tightened(&mut self, x: Tensor<'t>) -> Tensor<'t> {
        let Op::Slice { mut starts, steps, shape } = x.node().op else { return x };
        if !self.is_unbound(x) || self.is_source(x) {
            return x;
        }
        let mut source = x.operands()[0];
        for axis in 0..shape.len() {
            let last = starts[axis].wrapping_add_signed((shape[axis] - 1) as isize * steps[axis]);
            let share = Share { cut: Cut::along(axis), range: starts[axis].min(last)..starts[axis].max(last) + 1 };
            if let Some(smaller) = self.pushed_through(source, &share) {
                (source, starts[axis]) = (smaller, starts[axis] - share.range.start);
            }
        }
        source.apply(Op::Slice { starts, steps, shape })
    }
}

/// The first of equals.
fn longest_axis(shape: &[usize]) -> Option<usize> {
    (0..shape.len()).rev().max_by_key(|&axis| shape[axis])
}

/// Whether the op is cut only with its readers, by cutting its sources.
fn is_address(op: &Op) -> bool {
    op.is_movement() || *op == Op::Map(Func::Unpack)
}

/// Whole vectors and panels where the axis is long.
fn middle(length: usize) -> usize {
    length.div_ceil(2).next_multiple_of(1 << (length / 256).max(1).ilog2().min(5))
}

/// A fold's halves overlap, so they may each be as large as the whole.
fn shrinks(graph: &Graph, id: NodeId, link: &Link) -> bool {
    let (length, source) = (link.length(graph, id), &graph[graph[id].inputs[0]].ty.shape);
    let is_smaller =
        |range| Part::new(graph, id, link, range).needs[0].as_ref().is_none_or(|need| !need.is_all_of(source));
    !matches!(graph[id].op, Op::Fold { .. }) || is_smaller(0..middle(length)) && is_smaller(middle(length)..length)
}
