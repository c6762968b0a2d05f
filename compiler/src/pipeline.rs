//! The compiler, top to bottom. Each stage is a function from one plain value to another.

use tenure_core::{Plan, Rows, Target};
use tenure_graph::Graph;

use crate::budget::{self, Goal};
use crate::kernel::Speedups;
use crate::memory::{self, Lifetimes, Schedule};
use crate::rewrite::{self, Cuts};
use crate::{CompileError, Options, Program, emit, kernel};

pub fn compile(graph: &Graph, options: &Options, target: &Target) -> Result<Program, CompileError> {
    compile_all(std::slice::from_ref(graph), options, target)
}

/// One plan for each graph, over one arena and one copy of the parameters, which are matched by name. A weight that
/// any of the graphs trains is state in all, so the others see each update.
pub fn compile_all(graphs: &[Graph], options: &Options, target: &Target) -> Result<Program, CompileError> {
    let goal = goal(options, target)?;
    let mut rows = Rows::Fixed { reason: String::new() };
    let graphs =
        Vec::from_iter((0..).zip(graphs).map(|(at, graph)| rewrite::for_any_batch(graph, at, options, &mut rows)));
    let graphs = rewrite::prepare(&graphs, options)?;
    // This calls `schedule` for each graph, and packs the tensors into buffers. Under a budget it tries several cuts.
    let speedups = Speedups::all(&graphs, options, target);
    let fitted = budget::fit(&graphs, Goal { speedups: &speedups, ..goal })?;
    let plans = emit::plans(&fitted.schedules, &fitted.placement, target)?;
    plans.iter().try_for_each(Plan::check)?;
    Ok(Program::new(plans, rows, fitted, options))
}

/// From one simplified graph to its kernels in order, for one choice of cuts.
fn schedule(
    whole: &Graph,
    cuts: Cuts,
    Goal { options, target, speedups, .. }: Goal<'_>,
) -> Result<Schedule, CompileError> {
    let (mut measures, target) = (Vec::new(), &cuts.ceilings.for_kernels(target));
    let graph = rewrite::in_chunks(whole, cuts.chunk_rows, options.precision, &mut measures)?;
    let graph = rewrite::in_tiles(graph, cuts.tile_bytes, &mut measures)?;
    let recomputed_flops = graph.flops().saturating_sub(whole.flops());
    let graph = if cuts.ceilings.holds_as_given { rewrite::hold_as_given(graph)? } else { graph };
    let graph = rewrite::attend_in_blocks(&graph, target)?;
    let graph = rewrite::settle_updates(graph, cuts.ceilings, target)?;
    let graph = rewrite::in_sweeps(graph, cuts.ceilings, &mut measures)?;
    // Pieces come first, since the blocks of a long sum would straddle them. Its partial sums may need more.
    let graph = rewrite::in_pieces(graph, cuts.ceilings, target, &mut measures)?;
    let graph = rewrite::sum_in_blocks(graph, target)?;
    let graph = rewrite::split_long_sums(&graph, target)?;
    let graph = rewrite::in_pieces(graph, cuts.ceilings, target, &mut measures)?;

    let ports = kernel::Ports::new(&graph, cuts.ceilings.for_ports(target));
    let layouts = kernel::choose_layouts(&graph, &ports);
    let mut kernels = kernel::fuse(&graph, &layouts, &ports, speedups, target)?;
    kernels.choose_encodings(&graph, options.precision, target);
    kernels.use_matrix_units(&graph, options.precision, target);
    kernels.verify(target)?;

    let (mut kernels, peak) = memory::order(kernels, cuts.ceilings.tile.is_some(), options);
    kernels.join(cuts.ceilings.tile.map_or(peak, |tile| peak.min(tile * 8u64)), target);
    let lifetimes = Lifetimes::new(&kernels, options);
    Ok(Schedule { graph: graph.into(), kernels, lifetimes, measures, recomputed_flops })
}

pub(crate) fn goal<'a>(options: &'a Options, target: &'a Target) -> Result<Goal<'a>, CompileError> {
    if let Some(need) = target.unmet_need() {
        let cause = format!("its limits allow no kernel ({need}); open the device with WebGPU's defaults or higher");
        return Err(CompileError::Unsupported { layer: "the target".into(), cause });
    }
    Ok(Goal { options, target, speedups: Speedups::NONE, stages: schedule })
}

#[cfg(test)]
mod tests {
    use tenure_core::Init;
    use tenure_graph::Tracer;
    use tenure_graph::trace::Pool;

    use super::*;

    fn scheduled(graph: &Graph) -> Schedule {
        let graphs = rewrite::prepare(std::slice::from_ref(graph), &Options::default()).unwrap();
        schedule(&graphs[0], Cuts::default(), goal(&Options::default(), &Target::portable()).unwrap()).unwrap()
    }

    #[test]
    fn movement_becomes_addresses_and_arithmetic_an_epilogue() {
        let tracer = Tracer::new();
        let x = tracer.input("x", [4, 8]).transpose(0, 1).matmul(tracer.weight("w", [4, 4], Init::Fill(1.0)));
        tracer.output("y", (x + 1.0).relu().max_pool(&Pool::new([2])).exp());
        insta::assert_snapshot!(scheduled(&tracer.finish().unwrap()).kernels);
    }

    #[test]
    fn the_architecture_page_shows_the_real_printouts() {
        let tracer = Tracer::new();
        let x = tracer.input("x", [16, 4]);
        let hidden = tracer.layer("dense", || x.matmul(tracer.weight("weight", [4, 4], Init::Uniform(0.5))).relu());
        tracer.output("y", tracer.layer("total", || hidden.sum(&[1], false)));
        let graph = tracer.finish().unwrap();
        let program = compile(&graph, &Options::default(), &Target::portable()).unwrap();
        let (plan, kernels) = (program.plan(), scheduled(&graph).kernels);
        let mut printouts = vec![graph.to_string(), kernels.to_string(), plan.to_string(), plan.shaders[1].clone()];
        printouts.retain(|printout| !include_str!("../../docs/architecture.md").contains(printout.trim()));
        assert!(printouts.is_empty(), "it lacks\n{}", printouts.join("\n"));
    }
}
