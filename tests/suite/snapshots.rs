//! Each representation of a three-layer graph. Review a change with `cargo insta review`.

use insta::assert_snapshot;
use tenure::layers::{BatchNorm, Conv2d, Linear, Through};
use tenure::{Backward, DeviceClass, Graph, Options, Program, Target};

use crate::common::trace;

fn small_network() -> Graph {
    trace(|t| {
        let x = t.input("image", [1, 4, 2, 2]).through("conv", Conv2d::new(4, 3).padding(1).without_bias());
        let x = x.through("norm", BatchNorm::new()).relu();
        x.mean(&[2, 3], false).through("fc", Linear::new(2))
    })
}

fn compiled(target: &Target) -> Program {
    tenure::compile(&small_network(), &Options::default(), target).unwrap()
}

#[test]
fn traced_graph() {
    assert_snapshot!(small_network());
}

#[test]
fn graph_with_the_norm_folded() {
    assert_snapshot!(compiled(&Target::portable()).graph());
}

#[test]
fn plan_without_backward() {
    assert_snapshot!(compiled(&Target::portable()).plan());
}

#[test]
fn wgsl_for_a_gpu() {
    assert_snapshot!(compiled(&Target::portable()).plan().shaders.join("\n"));
}

#[test]
fn wgsl_for_a_software_driver() {
    let target = Target::portable().with(|it| (it.class, it.subgroup_size) = (DeviceClass::Software, Some(8)));
    assert_snapshot!(compiled(&target).plan().shaders[0]);
}

#[test]
fn plan_in_the_terminal() {
    let output = crate::cli::command("plan tests/data/tiny/model.onnx --shape 8x3x16x16 --backward").output().unwrap();
    assert_snapshot!(String::from_utf8(output.stdout).unwrap());
}

#[test]
fn plan_with_backward() {
    let graph = small_network().backward(&Backward::default().wrt(["conv", "fc"])).unwrap();
    assert_snapshot!(tenure::compile(&graph, &Options::default(), &Target::portable()).unwrap().plan());
}
