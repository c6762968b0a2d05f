//! The gradient of a repeat is a repeat that visits the iterations from the last to the first. Each computes its body
//! again from the carries as they were then, so only those are saved.

use std::collections::{BTreeMap, HashMap};

use tenure_core::Size;

use super::{Sums, rules};
use crate::ir::{Graph, Node, NodeId, Op, RegionId};
use crate::trace::Body;
use crate::{Tensor, Tracer};

/// All that leaves one repeat.
pub(super) struct Exits {
    region: RegionId,
    nodes: Vec<NodeId>,
}

/// What a result of the backward repeat is a gradient of.
enum Outcome {
    /// Of this tensor, as it is.
    Whole(NodeId),
    /// Of the tensor whose chunks along this axis the body reads.
    Chunks(NodeId, usize),
    /// The left factors of a product with this matrix. The next result has the products' gradients.
    Factors(NodeId),
    Products,
}

pub(super) fn by_first_exit(graph: &Graph) -> HashMap<NodeId, Exits> {
    let mut by_region = BTreeMap::<_, Vec<_>>::new();
    for (id, node) in graph.nodes() {
        graph.region_left_by(node).into_iter().for_each(|region| by_region.entry(region).or_default().push(id));
    }
    by_region.into_iter().map(|(region, nodes)| (nodes[0], Exits { region, nodes })).collect()
}

/// Adds to the gradients of all that the repeat reads.
pub(super) fn go_back<'t>(tracer: &'t Tracer, exits: &Exits, varies: &[bool], sums: &mut Sums<'t>) {
    if exits.nodes.iter().all(|&id| sums.of(id).is_none()) {
        return;
    }
    let graph = tracer.graph();
    let is_inside = |(_, node): &(NodeId, &Node)| node.region == Some(exits.region);
    let nodes = Vec::from_iter(graph.nodes().filter(is_inside).map(|(id, node)| (id, node.clone())));
    let (count, has_inner) =
        (graph.regions[exits.region.0].count, graph.regions.iter().any(|it| it.parent == Some(exits.region)));
    drop(graph);
    if has_inner {
        tracer.fail("a repeat within a repeat has no gradient; write one of them out");
        return;
    }
    let mut outcomes = Vec::new();
    let results = tracer.repeat(count, |body| {
        let mut turn = Turn { body, exits, count, varies, values: HashMap::new(), outcomes: &mut outcomes };
        turn.compute_again(&nodes);
        turn.go_back(&nodes, sums);
    });
    for (position, outcome) in outcomes.into_iter().enumerate().take_while(|_| !tracer.has_failed()) {
        let result = results[position];
        match outcome {
            Outcome::Whole(id) => sums.add(id, result),
            Outcome::Chunks(id, axis) => sums.add(id, last_share_first(result, axis, count)),
            Outcome::Factors(id) => {
                let rows = |x: Tensor<'t>| x.reshape(vec![x.size(0) * x.size(1), x.size(2)]);
                sums.add(id, rows(result).transpose(0, 1).matmul(rows(results[position + 1])));
            }
            Outcome::Products => {}
        }
    }
}

/// One iteration of the backward repeat.
struct Turn<'a, 't> {
    body: &'a mut Body<'t>,
    exits: &'a Exits,
    count: usize,
    varies: &'a [bool],
    /// The nodes of the forward body, in this iteration.
    values: HashMap<NodeId, Tensor<'t>>,
    outcomes: &'a mut Vec<Outcome>,
}

impl<'t> Turn<'_, 't> {
    fn tracer(&self) -> &'t Tracer {
        self.body.iteration().tracer()
    }

    fn value(&self, id: NodeId) -> Tensor<'t> {
        self.values.get(&id).copied().unwrap_or(self.tracer().tensor(id))
    }

    /// The share of `x` that belongs to the forward iteration.
    fn share(&self, x: Tensor<'t>, axis: usize) -> Tensor<'t> {
        self.body.chunk(last_share_first(x, axis, self.count), axis as isize)
    }

    fn compute_again(&mut self, nodes: &[(NodeId, Node)]) {
        let tracer = self.tracer();
        for (id, node) in nodes {
            let operands = Vec::from_iter(node.inputs.iter().map(|&input| self.value(input)));
            let value = match node.op {
                Op::Carry { position: 0, .. } => tracer.int(self.count - 1) - self.body.iteration(),
                Op::Carry { .. } => self.share(self.history_of(tracer.tensor(*id)), 0).reshape(node.sizes()),
                Op::Chunk { axis } => self.share(operands[1], axis),
                _ => tracer.push(node.op.clone(), &operands),
            };
            self.values.insert(*id, value);
        }
    }

    fn history_of(&self, carry: Tensor<'t>) -> Tensor<'t> {
        let (tracer, row) = (self.tracer(), carry.unsqueeze(0));
        let is_history = |id: &&NodeId| {
            let exit = &tracer.graph()[**id];
            exit.op == Op::Collect { axis: 0 } && exit.inputs[1] == row.id
        };
        let found = self.exits.nodes.iter().find(is_history).map(|&id| tracer.tensor(id));
        found.unwrap_or_else(|| tracer.fail("a rewritten repeat has no gradient; take it of the graph that was traced"))
    }

    /// `outer` has the gradients of the exits.
    fn go_back(&mut self, nodes: &[(NodeId, Node)], outer: &Sums<'t>) {
        let (tracer, mut sums, mut carried) = (self.tracer(), Sums::default(), HashMap::new());
        for &id in self.exits.nodes.iter().filter(|id| self.varies[id.0]) {
            let exit = tracer.graph()[id].clone();
            let gradient = match (&exit.op, outer.of(id)) {
                (&Op::Collect { axis }, Some(all)) => self.share(all, axis),
                (Op::Collect { .. }, None) => continue,
                (_, last) => {
                    let carry = self.body.carry(last.unwrap_or_else(|| tracer.tensor(id).full_like(0.0)));
                    *carried.entry(exit.inputs[0]).or_insert(carry)
                }
            };
            sums.add(exit.inputs[1], gradient);
        }
        for (id, node) in nodes.iter().rev() {
            if let Some(&carry) = carried.get(id) {
                self.body.update(carry, sums.of(*id).unwrap_or_else(|| carry.full_like(0.0)));
                self.outcomes.push(Outcome::Whole(node.inputs[0]));
            } else if let Some(gradient) = sums.of(*id).filter(|_| !matches!(node.op, Op::Carry { .. })) {
                self.pass_on(*id, node, gradient, &mut sums);
            }
        }
        let from_outside = sums.0.into_iter().filter(|(id, _)| !self.values.contains_key(id) && self.varies[id.0]);
        for (id, term) in BTreeMap::from_iter(from_outside) {
            let total = self.body.carry(term.full_like(0.0));
            self.body.update(total, total + term);
            self.outcomes.push(Outcome::Whole(id));
        }
    }

    fn pass_on(&mut self, id: NodeId, node: &Node, gradient: Tensor<'t>, sums: &mut Sums<'t>) {
        let operands = Vec::from_iter(node.inputs.iter().map(|&input| self.value(input)));
        for (position, &input) in node.inputs.iter().enumerate().filter(|(_, input)| self.varies[input.0]) {
            match node.op {
                Op::Chunk { axis } => {
                    self.body.collect(gradient, axis as isize);
                    self.outcomes.push(Outcome::Chunks(input, axis));
                }
                // One product after the repeat is faster than a sum of many, and leaves the rows apart within it.
                Op::MatMul if position == 1 && gradient.rank() == 2 && !self.values.contains_key(&input) => {
                    [operands[0], gradient].into_iter().for_each(|factor| self.body.collect(factor.unsqueeze(0), 0));
                    self.outcomes.extend([Outcome::Factors(input), Outcome::Products]);
                }
                _ => {
                    let term = rules::gradient(&node.op, &operands, self.value(id), gradient, position);
                    term.into_iter().for_each(|term| sums.add(input, term));
                }
            }
        }
    }
}

/// With the `count` equal shares of `axis` in the opposite order.
fn last_share_first(x: Tensor<'_>, axis: usize, count: usize) -> Tensor<'_> {
    let (shape, length) = (x.sizes(), x.dim(axis as isize) / count);
    let shares = x.reshape([&shape[..axis], &Size::all(&[count, length]), &shape[axis + 1..]].concat());
    shares.slice(axis as isize, count - 1, count, -1).reshape(shape)
}
