//! Each kernel structure against the interpreter, at sizes where drivers and tiles have edges.

use std::collections::HashSet;

use tenure::layers::{BatchNorm, Conv2d, Linear, Through};
use tenure::trace::Pool;
use tenure::{Array, Bytes, DeviceClass, Options, Target, tile_variants};

use crate::common::*;

#[test]
fn products_with_ragged_edges() {
    for [rows, depth, columns] in [[1, 37, 131], [67, 19, 70], [130, 5, 3]] {
        assert_agrees(&trace(|t| t.input("x", [rows, depth]).through("fc", Linear::new(columns)).relu()));
    }
    assert_agrees(&trace(|t| t.input("a", [3, 33, 18]).matmul(t.input("b", [3, 18, 21]))));
}

#[test]
fn operands_that_lie_transposed_are_read_as_vectors() {
    for [rows, depth, columns] in [[4, 4, 5], [52, 20, 37], [100, 12, 70], [44, 3, 8], [28, 19, 36]] {
        let graph = trace(|t| {
            t.input("a", [2, depth, rows]).transpose(1, 2).matmul(t.input("b", [2, columns, depth]).transpose(1, 2))
        });
        assert_agrees(&graph);
        let program = tenure::compile(&graph, &Options::default(), &targets()[1]).unwrap();
        let is_vector = |name: &str| program.plan().shaders[0].contains(&format!("{name}: array<vec4<f32>>"));
        let vectors = ["input1", "input2"].into_iter().filter(|name| is_vector(name)).count();
        assert_eq!(vectors, if depth % 4 == 0 { 2 } else { 1 }, "{rows} by {depth} by {columns}");
    }
}

#[test]
fn totals_in_an_array_and_in_variables() {
    for [rows, depth, columns] in [[3, 5, 9], [45, 19, 70]] {
        let graph = trace(|t| t.input("x", [rows, depth]).through("fc", Linear::new(columns)).relu());
        for in_array in [false, true] {
            let target = targets()[0].with(|it| it.tuning.has_array_totals = in_array);
            assert_agrees_on(&graph, &Options::default(), &target, &[random_inputs(&graph, 0)]);
            let program = tenure::compile(&graph, &Options::default(), &target).unwrap();
            assert_eq!(program.plan().shaders[0].contains("var totals0: array"), in_array);
        }
    }
}

#[test]
fn every_variant_of_a_product() {
    let graph = trace(|t| {
        let x = t.input("x", [2, 13, 19, 8]).through("conv", Conv2d::new(70, 2).stride(2).padding(1));
        x.flatten(2).transpose(1, 2).matmul(t.input("b", [2, 70, 133]))
    });
    let in_subgroups = device().target().with(|it| it.class = DeviceClass::Gpu);
    for target in [in_subgroups, targets()[0].clone()] {
        let program = tenure::compile(&graph, &Options::default(), &target).unwrap();
        let shapes = Vec::from_iter(program.plan().dispatches().iter().filter_map(|it| it.0.product));
        let (mut shaders, rounds) =
            (HashSet::new(), shapes.iter().map(|it| tile_variants(it, &target).len()).max().unwrap());
        for round in 0..rounds {
            let tiles =
                shapes.iter().filter_map(|shape| Some((*shape, *tile_variants(shape, &target).get(round)?))).collect();
            let target = target.with(|it| it.tuning.tiles = tiles);
            assert_agrees_on(&graph, &Options::default(), &target, &[random_inputs(&graph, 0)]);
            shaders.insert(tenure::compile(&graph, &Options::default(), &target).unwrap().plan().shaders.clone());
        }
        assert!(shapes.len() == 2 && rounds > 3 && shaders.len() == rounds);
    }
}

#[test]
fn a_residual_block_written_over_its_shortcut() {
    assert_agrees(&trace(|t| {
        let x = t.input("x", [2, 3, 13, 11]).through("stem", Conv2d::new(20, 5).stride(2).padding(2)).relu();
        let inner = x.through("a", Conv2d::new(7, 3).padding(2).dilation(2)).through("norm", BatchNorm::new()).relu();
        (inner.through("b", Conv2d::new(20, 1)) + x).relu().max_pool(&Pool::new([3, 3]).stride(2).padding(1))
    }));
}

#[test]
fn depthwise_and_grouped_convolutions() {
    assert_agrees(&trace(|t| {
        let x = t.input("x", [1, 16, 14, 14]).through("grouped", Conv2d::new(24, 3).padding(1).groups(2));
        let x = x.through("depthwise", Conv2d::new(24, 3).padding(1).groups(24)).clamp(0.0, 6.0);
        x.through("wide", Conv2d::new(24, 7).stride(2).padding(3).groups(24))
    }));
}

#[test]
fn sums_longer_than_a_driver_lets_one_invocation_loop() {
    let ones = |shape: &[usize]| Array::new(shape, vec![1.0; shape.iter().product()]).unwrap();
    let sum = trace(|t| t.input("x", [2, 300_001]).sum(&[1], false));
    let product = trace(|t| t.input("a", [4, 300_001]).matmul(t.input("b", [300_001, 4])));
    for target in targets() {
        let got = run(&mut load(&sum, &Options::default(), &target), &[ones(&[2, 300_001])]);
        assert_eq!(got[0].as_floats().unwrap(), [300_001.0; 2]);
        let got = run(&mut load(&product, &Options::default(), &target), &[ones(&[4, 300_001]), ones(&[300_001, 4])]);
        assert_eq!(got[0].as_floats().unwrap(), [300_001.0; 16]);
    }
    assert_agrees(&trace(|t| t.input("x", [1, 3, 150, 150]).through("whole", Conv2d::new(4, 150))));
}

#[test]
fn more_workgroups_than_one_dimension_holds() {
    let graph = trace(|t| t.input("row", [2901]) + t.input("column", [2903, 1]));
    let program = tenure::compile(&graph, &Options::default(), &Target::portable()).unwrap();
    let [width, height] = program.plan().dispatches()[0].0.workgroups;
    assert!(width * height > 65_535);
    assert_agrees_on(&graph, &Options::default(), &Target::portable(), &[random_inputs(&graph, 0)]);
}

#[test]
fn a_weight_matrix_above_the_binding_limit_is_split() {
    let graph = trace(|t| t.input("x", [2, 64]).through("fc", Linear::new(700)));
    for target in targets() {
        let target = target.with(|it| it.max_binding = Bytes::kib(80));
        assert_agrees_on(&graph, &Options::default(), &target, &[random_inputs(&graph, 0)]);
    }
}
