//! Moving averages of a model's tensors, which each update brings closer to them.

use std::collections::HashMap;

use tenure_core::{DType, Kind, Parameter};

use super::step::Guard;
use crate::ir::Op;

#[derive(Clone, Debug)]
pub struct Average {
    /// The name of its slot.
    pub name: String,
    /// What it follows. That is added to the graph, if the graph has no parameter of its name.
    pub of: Parameter,
    /// The name of a scalar input, which averages may share: the part of the way that it moves in this step.
    pub share: String,
}

/// After the updates.
pub(super) fn append(averages: &[Average], guard: Guard<'_>) {
    let (tracer, mut shares) = (guard.0.tracer(), HashMap::new());
    let graph = tracer.graph();
    let next = HashMap::<_, _>::from_iter(graph.commits.iter().map(|commit| (commit.slot, commit.value)));
    let parameters = graph
        .nodes()
        .filter_map(|(id, _)| Some((graph.parameter_at(id)?.clone(), next.get(&id).copied().unwrap_or(id))));
    let known = HashMap::<_, _>::from_iter(parameters.map(|it| (it.0.name.clone(), it)));
    drop(graph);
    for Average { name, of, share } in averages {
        tracer.enter(name.as_str().into());
        let (of, followed) = match known.get(&of.name) {
            Some((own, value)) => (own, tracer.tensor(*value)),
            None => (of, tracer.parameter(Op::Weight, of.clone())),
        };
        let share = *shares.entry(share).or_insert_with(|| tracer.input(share, []));
        let slot = tracer.parameter(Op::State, Parameter { name: name.clone(), kind: Kind::Training, ..of.clone() });
        let [old, new] = [slot, followed.detach()].map(|x| x.cast(DType::F32));
        // Where nothing is left of the way, it is exact: also for an integer, and for a mask's infinities.
        guard.commit(
            slot,
            share
                .equal(1.0)
                .maximum(slot.equal(followed))
                .select(followed, (old + (new - old) * share).cast(slot.dtype())),
        );
    }
}
