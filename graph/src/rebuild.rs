//! Builds a new graph from an old one.

use crate::ir::{Commit, Graph, Named, NodeId};
use crate::{Tensor, TraceError, Tracer};

/// The new graph so far, and the new value of each old node that has one.
pub struct Rebuild<'t> {
    pub old: &'t Graph,
    pub tracer: &'t Tracer,
    values: Vec<Option<Tensor<'t>>>,
}

impl<'t> Rebuild<'t> {
    /// `build` makes the nodes that differ, and the rest are copied. What is dead stays until the graph is pruned.
    pub fn run(old: &Graph, build: impl for<'a> FnOnce(&mut Rebuild<'a>)) -> Result<Graph, TraceError> {
        let (parameters, regions, doubts) = (old.parameters.clone(), old.regions.clone(), old.doubts.clone());
        let (assumptions, pinned_in) = (old.assumptions.clone(), old.pinned_in.clone());
        let tables = Graph { parameters, regions, doubts, assumptions, pinned_in, ..Graph::default() };
        let tracer = Tracer::resume(tables);
        let mut rebuild = Rebuild { old, tracer: &tracer, values: vec![None; old.nodes.len()] };
        build(&mut rebuild);
        rebuild.map(rebuild.interface(), |_, _| None);
        tracer.status()?;
        let new = |id: NodeId| rebuild.value(id).id;
        let renamed = |list: &[Named]| Vec::from_iter(list.iter().map(|it| Named { node: new(it.node), ..it.clone() }));
        tracer.edit(|rebuilt| {
            rebuilt.inputs = renamed(&old.inputs);
            rebuilt.outputs = renamed(&old.outputs);
            rebuilt.requirements.splice(..0, renamed(&old.requirements));
            rebuilt.commits =
                old.commits.iter().map(|it| Commit { slot: new(it.slot), value: new(it.value) }).collect();
        });
        tracer.into_graph()
    }

    /// The old graph's inputs and roots.
    pub fn interface(&self) -> Vec<NodeId> {
        self.old.roots().chain(self.old.inputs.iter().map(|input| input.node)).collect()
    }

    /// Gives values, in order, to `roots` and all that they need. `rule` gets each old node with its new operands, and
    /// may give its new value.
    pub fn map(
        &mut self,
        roots: impl IntoIterator<Item = NodeId>,
        rule: impl FnMut(NodeId, &[Tensor<'t>]) -> Option<Tensor<'t>>,
    ) {
        self.map_in_order(self.old.ancestors_until(roots, |id| self.values[id.0].is_some()), rule);
    }

    pub fn map_in_order(
        &mut self,
        order: impl IntoIterator<Item = NodeId>,
        mut rule: impl FnMut(NodeId, &[Tensor<'t>]) -> Option<Tensor<'t>>,
    ) {
        for id in order.into_iter().take_while(|_| !self.tracer.has_failed()) {
            let node = &self.old[id];
            self.tracer.follow(node);
            let operands = Vec::from_iter(node.inputs.iter().map(|&input| self.value(input)));
            let copy = || self.tracer.push_within(node.op.clone(), &operands, node.present.clone());
            self.values[id.0] = Some(rule(id, &operands).unwrap_or_else(copy));
        }
    }

    pub fn value(&self, id: NodeId) -> Tensor<'t> {
        self.values[id.0].unwrap_or_else(|| self.tracer.fail(format!("a pass reads {id} before it has a value")))
    }

    pub fn set(&mut self, id: NodeId, value: Tensor<'t>) {
        self.values[id.0] = Some(value);
    }
}

/// Builds the live part of `graph` again. `rule` gets each old node with its new operands, and may give its new value.
pub fn rewrite(
    graph: &Graph,
    mut rule: impl for<'t> FnMut(NodeId, &[Tensor<'t>]) -> Option<Tensor<'t>>,
) -> Result<Graph, TraceError> {
    Rebuild::run(graph, |rebuild| rebuild.map(rebuild.interface(), &mut rule))
}

impl Graph {
    /// The graph with fixed sizes that this one is where its dimensions have these values.
    pub fn at_sizes(&self, dims: &[usize]) -> Result<Self, TraceError> {
        if !self.ranges().contains(dims) {
            return Err(TraceError::of_graph(format!("the graph holds for {}, not for {dims:?}", self.ranges())));
        }
        let fixed = Rebuild::run(self, |rebuild| {
            let tracer = rebuild.tracer;
            rebuild.map(rebuild.interface(), |id, operands| Some(tracer.push(self[id].op.at(dims), operands)));
        })?;
        Ok(Self { assumptions: Default::default(), pinned_in: None, batching: self.batching.clone(), ..fixed })
    }
}

/// The live part of `graph`, with each repeat's results, and what reads them, after all of its body.
pub fn prune(graph: &Graph) -> Result<Graph, TraceError> {
    let pruned = Rebuild::run(graph, |rebuild| {
        let mut live = Vec::from_iter(graph.ancestors(rebuild.interface()));
        let mut body_ends = vec![NodeId(0); graph.regions.len()];
        for &id in &live {
            let (node, left) = (&graph[id], graph.region_left_by(&graph[id]));
            let last = if left.is_some() { node.inputs[0].max(node.inputs[1]) } else { id };
            graph
                .enclosing(left.or(node.region))
                .for_each(|region| body_ends[region.0] = body_ends[region.0].max(last));
        }
        // The node to follow, and how many repeats end there first.
        let mut places = vec![(NodeId(0), 0); graph.nodes.len()];
        for &id in &live {
            let left = graph.region_left_by(&graph[id]);
            let exit = left.map(|region| (body_ends[region.0], usize::MAX - graph.enclosing(left).count()));
            places[id.0] = graph[id].inputs.iter().map(|input| places[input.0]).chain(exit).fold((id, 0), Ord::max);
        }
        live.sort_by_key(|id| places[id.0]);
        rebuild.map_in_order(live, |_, _| None);
    })?;
    pruned.verify().map_err(|invalid| TraceError::of_graph(invalid.0))?;
    Ok(pruned)
}
