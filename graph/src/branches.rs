//! One graph for each way in which a model branches on the sizes within some ranges.

use tenure_core::limits::MAX_BRANCHES;
use tenure_core::{Cover, Diagnosis, InputError, InputSpec, Range, Remedy, Setting, Shapes};

use crate::{Graph, TraceError};

/// Graphs that together hold wherever the model runs within the [ranges](Shapes::range) of `shapes`. `trace` gives
/// the one for some sizes. Without ranges, or without a branch, there is one.
pub fn branches<E: From<TraceError> + From<InputError>>(
    specs: &[InputSpec],
    shapes: &Shapes,
    trace: impl Fn(&Shapes) -> Result<Graph, E>,
) -> Result<Vec<Graph>, E> {
    let (mut graphs, mut cover) = (vec![trace(shapes)?], Cover::new(shapes.ranges().cloned().collect()));
    cover.add(graphs[0].ranges());
    while let Some(gap) = cover.gap() {
        if let Some(range) = cover.too_finely_split() {
            return Err(too_many_branches(range, &graphs[graphs.len() - 1]).into());
        }
        match trace(&shapes.at(specs, &gap)?) {
            Ok(graph) if has_the_weights_of(&graph, &graphs[0]) => {
                cover.add(graph.ranges());
                graphs.push(graph);
            }
            // An image may be too small for the model's windows, or not suit its last layer. Such a call is refused.
            _ => cover.refuse(&gap),
        }
    }
    Ok(graphs)
}

fn has_the_weights_of(graph: &Graph, first: &Graph) -> bool {
    let types = std::collections::HashMap::<_, _>::from_iter(first.parameters.iter().map(|it| (&it.name, &it.ty)));
    graph.parameters.iter().all(|it| types.get(&it.name).is_none_or(|&ty| *ty == it.ty))
}

/// `graph` is one of the branches.
fn too_many_branches(Range { name, least, greatest }: &Range, graph: &Graph) -> TraceError {
    let place = graph.pinned_in.as_ref().filter(|layer| !layer.is_empty());
    let place = place.map_or(String::new(), |layer| format!(", first in `{layer}`"));
    let problem = format!(
        "the model takes other steps for other sizes of `{name}`{place}, \
         so {least} to {greatest} needs more than {MAX_BRANCHES} plans"
    );
    let fewer = format!("{}..{greatest}", greatest.saturating_sub(MAX_BRANCHES / 8).max(*least));
    let remedies = [
        Remedy::set(Setting::Dim(name.clone()), fewer).to("plan for fewer"),
        Remedy::other("padding the inputs to a few sizes"),
    ];
    TraceError::of_graph(Diagnosis::new(problem).trying(remedies))
}
