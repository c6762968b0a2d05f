//! What plans take, and that an executor takes no more.

use tenure::plan::{Role, Space};
use tenure::{Builtin, Bytes, Device, Executor, Options, Plan, Target};

use crate::common::*;

fn plan_of(name: &str, batch: usize) -> Result<Plan, tenure::CompileError> {
    let builtin = Builtin::named(name).unwrap();
    let graph = builtin.graph([batch, 3, builtin.image[0], builtin.image[1]], 1000).unwrap();
    Ok(tenure::compile(&graph, &Options::default(), &Target::portable())?.plan().clone())
}

#[test]
fn resnet50_stays_within_its_arena_limits() {
    for (batch, mebibytes) in [(1, 5.7), (32, 182.0)] {
        let plan = plan_of("resnet50", batch).unwrap();
        assert!(plan.bytes_in(Space::Arena).as_mib() <= mebibytes, "{}", plan.bytes_in(Space::Arena));
        assert_eq!(plan.bytes_of(Role::Gradient), Bytes(0));
    }
}

#[test]
fn every_builtin_packs_within_two_percent_of_its_lower_bound() {
    for builtin in &tenure::BUILTINS {
        let plan = plan_of(builtin.name, 1).unwrap();
        assert!(plan.bytes_in(Space::Arena).0 * 100 <= plan.lower_bound.0 * 102, "{}", builtin.name);
    }
}

#[test]
fn identical_layers_share_a_shader() {
    assert_eq!(plan_of("resnet152", 1).unwrap().shaders, plan_of("resnet50", 1).unwrap().shaders);
}

#[test]
fn an_executor_takes_the_planned_bytes_and_runs_take_none() {
    // A device of its own, since other tests allocate on the shared one.
    let device = Device::best().unwrap();
    let taken = || device.wgpu().generate_allocator_report().expect("the backend reports memory").total_allocated_bytes;
    let graph = trace(|t| t.input("x", [600, 1000]).matmul(t.weight("w", [1000, 8], tenure::Init::Uniform(0.1))));
    let program = tenure::compile(&graph, &Options::default(), device.target()).unwrap();
    let before = taken();
    let mut executor = Executor::load(&program, &WEIGHTS, &device).unwrap();
    let loaded = taken();
    assert!((loaded - before).abs_diff(program.plan().total_bytes().0) < 1 << 19, "{}", loaded - before);
    let inputs = random_inputs(&graph, 0);
    let kept: Vec<_> = (0..50).map(|_| (run(&mut executor, &inputs), taken())).collect();
    assert!(kept[0].1 <= loaded && kept.iter().all(|later| *later == kept[0]));
}
