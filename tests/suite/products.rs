//! Products on GPUs: cut along their depth, read along either axis, and launched in slices.

use tenure::layers::{Conv2d, Linear, Through};
use tenure::{Array, Backward, Bytes, Graph, Options, Target, tile_variants};

use crate::common::*;

/// Whether some dispatch has more workgroups than its tiles need, since its depth is in parts.
fn has_parts(graph: &Graph) -> bool {
    let (target, plan) = (Target::portable(), plan_for(graph, &Target::portable()));
    plan.dispatches().iter().any(|(it, _)| {
        it.product.is_some_and(|shape| it.workgroups[0] as usize > tile_variants(&shape, &target)[0].workgroups(&shape))
    })
}

#[test]
fn a_deep_product_with_few_results_is_summed_in_parts() {
    let graphs = [
        trace(|t| t.input("x", [5, 2051]).through("fc", Linear::new(37)).relu()),
        trace(|t| t.input("a", [3, 7, 2054]).matmul(t.input("b", [3, 2054, 6])).transpose(1, 2)),
        trace(|t| t.input("a", [20_000, 8]).transpose(0, 1).matmul(t.input("b", [20_000, 12]))),
        trace(|t| t.input("x", [1, 470, 5, 3]).through("conv", Conv2d::new(22, 3).padding(1).groups(2)).tanh()),
    ];
    for graph in &graphs {
        assert!(has_parts(graph), "{graph}");
        assert_agrees_when_portable(graph);
    }
}

#[test]
fn teams_share_the_depth_of_a_small_product() {
    for [rows, depth, columns] in [[33, 130, 37], [131, 384, 150]] {
        let graph = trace(|t| t.input("x", [rows, depth]).through("fc", Linear::new(columns)).relu());
        assert_eq!(dispatches_with(&plan_for(&graph, &Target::portable()), "let team = index"), 1);
        assert_agrees_when_portable(&graph);
    }
}

#[test]
fn parts_follow_a_depth_that_varies() {
    let graph = trace(|t| {
        let x = t.input("x", vec![t.dim("batch", 1..=3), t.dim("seq", 1..=700), 8.into()]);
        x.through("fc", Linear::new(12)).tanh()
    });
    let graph = graph.backward(&Backward::default()).unwrap();
    assert!(has_parts(&graph));
    let runs = [[3, 700], [1, 1], [2, 333]].map(|dims| random_inputs(&graph.at_sizes(&dims).unwrap(), 0));
    assert_agrees_on(&graph, &Options::default(), &Target::portable(), &runs);
}

#[test]
fn every_tile_reads_operands_that_lie_transposed() {
    let graph =
        trace(|t| t.input("a", [2, 44, 140]).transpose(1, 2).matmul(t.input("b", [2, 133, 44]).transpose(1, 2)));
    let shape = plan_for(&graph, &Target::portable()).dispatches()[0].0.product.unwrap();
    for tile in tile_variants(&shape, &Target::portable()) {
        let target = Target::portable().with(|it| it.tuning.tiles = vec![(shape, tile)]);
        let wgsl = &plan_for(&graph, &target).shaders[0];
        assert!(wgsl.contains("input1: array<vec4<f32>>") && wgsl.contains("input2: array<vec4<f32>>"));
        assert_agrees_on(&graph, &Options::default(), &target, &[random_inputs(&graph, 0)]);
    }
}

#[test]
fn the_gradients_of_strided_and_padded_convolutions() {
    let graph = trace(|t| {
        let x = t.input("x", [3, 8, 11, 9]).through("a", Conv2d::new(20, 3).stride(2).padding(1)).tanh();
        x.through("b", Conv2d::new(16, 3).padding(2).dilation(2))
    });
    assert_agrees_when_portable(&graph.backward(&Backward::default().wrt(["x", "a", "b"])).unwrap());
}

#[test]
fn vectors_times_matrices_whole_and_in_parts() {
    for [rows, depth, columns] in [[1, 4096, 72], [3, 6151, 8], [3, 516, 5], [2, 131, 64]] {
        let graph = trace(|t| t.input("x", [rows, depth]).through("fc", Linear::new(columns)));
        assert_eq!(plan_for(&graph, &Target::portable()).dispatch_count(), if depth < 4096 { 1 } else { 2 });
        assert_agrees_when_portable(&graph);
    }
}

#[test]
fn a_long_dispatch_is_launched_in_slices() {
    // Each row is one number repeated, so each result is that number times a column's sum.
    let [rows, depth, columns] = [10_240, 2048, 1024];
    let graph = trace(|t| {
        let x = t.input("x", vec![t.dim("rows", 1..=rows), 1.into()]);
        x.broadcast_to(vec![x.size(0), depth.into()]).matmul(t.input("w", [depth, columns]))
    });
    let mut executor = load(&graph, &Options::default(), device().target());
    let dispatches = executor.plan().dispatches();
    let sliced = dispatches.iter().find(|it| it.0.is_sliced).unwrap().0;
    assert_eq!([rows, 3].map(|rows| sliced.launches_at(&[rows]).count()), [2, 1]);

    let w = Array::new([depth, columns], (0..depth * columns).map(|at| (at % columns % 3) as f32).collect()).unwrap();
    for rows in [rows, 3] {
        let x = Array::new([rows, 1], (0..rows).map(|row| (row % 251) as f32).collect()).unwrap();
        let got = run(&mut executor, &[x, w.clone()]).remove(0);
        let expected = (0..rows * columns).map(|at| (at / columns % 251 * depth * (at % columns % 3)) as f32);
        assert!(got.as_floats().unwrap().iter().copied().eq(expected));
    }
}

#[test]
fn parts_give_way_to_a_budget_that_has_no_room_for_them() {
    let graph = trace(|t| t.input("x", [1, 512, 2, 2]).through("conv", Conv2d::new(4, 3).padding(1)));
    let within = |budget| tenure::compile(&graph, &Options::default().budget(budget), &Target::portable());
    let Err(tenure::CompileError::OverBudget(over)) = within(Bytes(1)) else { panic!("it fits one byte") };
    assert!(has_parts(&graph) && within(over.smallest.total_bytes()).is_ok());
    assert!(over.smallest.dispatches().iter().all(|it| it.0.product.is_none() || it.0.workgroups == [1, 1]));
}
