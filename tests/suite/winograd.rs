//! Winograd's method for 3x3 convolutions.

use tenure::layers::{Conv2d, Through};
use tenure::plan::Space;
use tenure::{Bytes, Graph, Options, Plan, Precision, Size, Speed, Target, Tensor};

use crate::common::*;

/// Their arithmetic is so slow that the method wins wherever it can.
fn slow_targets() -> [Target; 3] {
    targets().map(|target| target.with(|it| it.speed = Speed { flops_per_second: 1_000_000, ..it.speed }))
}

fn uses(plan: &Plan) -> usize {
    plan.dispatches().iter().filter(|(it, _)| it.product.is_some_and(|shape| shape.batches == 36)).count()
}

fn block(x: Tensor<'_>) -> Tensor<'_> {
    let x = x.through("stem", Conv2d::new(12, 1));
    let inner = x.through("a", Conv2d::new(36, 3).padding(1)).relu();
    (inner.through("b", Conv2d::new(12, 3).padding(1)) + x).relu().through("c", Conv2d::new(4, 3))
}

#[test]
fn whole_and_ragged_tiles_with_any_padding() {
    for shape in [[1, 3, 16, 12], [3, 3, 7, 13]] {
        let graph = trace(|t| block(t.input("x", shape)));
        for target in slow_targets() {
            assert_eq!(uses(&plan_for(&graph, &target)), 3);
            assert_agrees_on(&graph, &Options::default(), &target, &[random_inputs(&graph, 0)]);
        }
    }
}

#[test]
fn an_image_smaller_than_a_tile_is_reshaped_in_the_same_kernel() {
    for [height, width] in [[3, 3], [5, 2], [1, 6]] {
        let graph = trace(|t| {
            let conv = |name, shape: [usize; 4]| t.input(name, shape).through(name, Conv2d::new(8, 3).padding(1));
            // The method pays only for this one, and is then used for all filters of its shape.
            t.output("wide", conv("large", [1, 8, 24, 24]));
            conv("small", [4, 8, height, width]).flatten(1).tanh()
        });
        assert_eq!(uses(&plan_for(&graph, &slow_targets()[0])), 2);
        assert_agrees_on(&graph, &Options::default(), &slow_targets()[0], &[random_inputs(&graph, 0)]);
    }
}

#[test]
fn the_batch_may_vary_but_not_the_image() {
    let varying = |axis: usize| {
        trace(|t| {
            let mut sizes = Size::all(&[5, 3, 9, 10]);
            sizes[axis] = t.dim("size", 3..=5);
            block(t.input("x", sizes))
        })
    };
    for (graph, count) in [(varying(0), 3), (varying(2), 0)] {
        let runs = [5, 3].map(|size| random_inputs(&graph.at_sizes(&[size]).unwrap(), 0));
        assert_eq!(uses(&plan_for(&graph, &slow_targets()[0])), count);
        assert_agrees_on(&graph, &Options::default(), &slow_targets()[0], &runs);
    }
}

fn wide(batch: usize) -> Graph {
    trace(|t| t.input("x", [batch, 256, 28, 28]).through("conv", Conv2d::new(256, 3).padding(1)))
}

#[test]
fn it_is_used_where_the_estimate_says_that_it_wins() {
    let [one, many] = [1, 32].map(|batch| plan_for(&wide(batch), &Target::portable()));
    let halves =
        tenure::compile(&wide(32), &Options::default().precision(Precision::F16), &Target::portable()).unwrap();
    assert_eq!([&one, &many, halves.plan()].map(uses), [0, 1, 0]);
    assert_eq!(many.flops(), wide(32).flops());
    assert!(many.estimated_time() < halves.plan().estimated_time());
}

#[test]
fn all_plans_of_a_program_share_the_transformed_filters() {
    let mut program = tenure::compile_all(&[wide(32), wide(1)], &Options::default(), &Target::portable()).unwrap();
    program.extend(&wide(2)).unwrap();
    assert!(program.manifest().plans.iter().all(|plan| uses(plan) == 1 && plan.streamed_bytes() == Bytes(0)));
    assert_eq!(
        program.plan().bytes_in(Space::Weights),
        plan_for(&wide(32), &Target::portable()).bytes_in(Space::Weights)
    );
}

#[test]
fn a_budget_that_has_no_room_for_it_is_still_met() {
    let (graph, target) = (wide(1), &slow_targets()[0]);
    let within = |mib| tenure::compile(&graph, &Options::default().budget(Bytes::mib(mib)), target).unwrap();
    assert_eq!([20, 5].map(|mib| uses(within(mib).plan())), [1, 0]);
}
