//! Serves every batch with a ladder of graphs: the asked batch, and each power of two below it. Any batch is a sum of
//! those sizes, so no row is ever padded.

use tenure_core::Rows;
use tenure_graph::{Graph, RowsInteract};

use crate::Options;

/// The graphs and, where every batch is asked for and possible, their smaller ones.
pub(crate) fn with_smaller_batches(graphs: &[Graph], options: &Options) -> (Vec<Graph>, Rows) {
    let ladders =
        if options.any_batch { ladders(graphs) } else { Err(RowsInteract("no other batch was asked for".into())) };
    ladders.unwrap_or_else(|RowsInteract(reason)| (graphs.to_vec(), Rows::Fixed { reason }))
}

fn ladders(graphs: &[Graph]) -> Result<(Vec<Graph>, Rows), RowsInteract> {
    let (mut all, mut inputs) = (graphs.to_vec(), Vec::new());
    for graph in graphs {
        let (batched, batch) = graph.batched_inputs()?;
        let with_rows = graph.inputs.iter().filter(|input| batched.contains(&input.node));
        inputs.extend(with_rows.map(|input| input.name.clone()));
        // This is the proof, which a batch of one would otherwise never get.
        graph.with_batch(batch)?;
        for size in (0..usize::BITS).rev().map(|power| 1 << power).filter(|&size| size < batch) {
            all.push(graph.with_batch(size)?);
        }
    }
    inputs.sort();
    inputs.dedup();
    Ok((all, Rows::Independent { inputs }))
}
