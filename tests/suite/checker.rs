//! The checker must reject each way in which a plan can be broken.

use tenure::layers::{Conv2d, Through};
use tenure::plan::{Dispatch, Role, Step};
use tenure::{Bytes, Graph, Init, Options, Plan, Target};

use crate::common::trace;

fn plan_of(graph: &Graph) -> Plan {
    tenure::compile(graph, &Options::default(), &Target::portable()).unwrap().plan().clone()
}

/// Four convolutions, of which the third adds the first and writes over it.
fn residual() -> Plan {
    plan_of(&trace(|t| {
        let conv = Conv2d::new(8, 3).padding(1);
        let first = t.input("x", [1, 8, 8, 8]).through("a", conv);
        (first.through("b", conv).through("c", conv) + first).through("d", conv)
    }))
}

fn dispatch(steps: &mut [Step], position: usize) -> &mut Dispatch {
    match &mut steps[position] {
        Step::Dispatch(dispatch) => dispatch,
        _ => panic!("step {position} is no dispatch"),
    }
}

#[track_caller]
fn assert_rejected(mut plan: Plan, damage: impl FnOnce(&mut Plan), complaint: &str) {
    plan.check().unwrap();
    damage(&mut plan);
    let message = plan.check().unwrap_err().to_string();
    assert!(message.contains(complaint), "{message}");
}

#[test]
fn tensors_that_share_bytes_while_both_are_live() {
    let collide = |plan: &mut Plan| {
        let [a, b] = [0, 1].map(|position| dispatch(&mut plan.steps, position).output);
        plan.tensors[b.0].location = plan.tensors[a.0].location;
    };
    assert_rejected(residual(), collide, "writes into `a` while it reads it");
}

#[test]
fn steps_that_are_missing_or_out_of_order() {
    assert_rejected(residual(), |plan| plan.steps.swap(0, 1), "the kernel of `b` reads `a` and finds");
    assert_rejected(residual(), |plan| _ = plan.steps.pop(), "the download of `y`");
}

#[test]
fn an_operand_overwritten_before_its_last_reader() {
    let read_again = |plan: &mut Plan| {
        let operand = dispatch(&mut plan.steps, 2).overwrites.unwrap();
        dispatch(&mut plan.steps, 3).reads.push(operand);
    };
    assert_rejected(residual(), read_again, "the kernel of `d` reads `a` and finds");
}

#[test]
fn two_outputs_of_one_kernel_in_the_same_bytes() {
    let write_twice = |plan: &mut Plan| {
        let first = dispatch(&mut plan.steps, 0);
        first.others.push(tenure::plan::Written { tensor: first.output, overwrites: None });
    };
    assert_rejected(residual(), write_twice, "writes into `a` while it writes it");
}

#[test]
fn places_that_a_device_would_refuse() {
    assert_rejected(
        residual(),
        |plan| plan.buffers[0].bytes = Bytes(plan.buffers[0].bytes.0 - 16),
        "outside its buffer",
    );
    assert_rejected(residual(), |plan| plan.target.offset_alignment = Bytes(3 << 10), "is not aligned");
    let into_weights = |plan: &mut Plan| {
        let weight = plan.tensors.iter().find(|tensor| tensor.role == Role::Weight).unwrap().location;
        plan.tensors[plan.inputs[0].tensor.0].location = weight;
    };
    assert_rejected(residual(), into_weights, "into the weights");
}

#[test]
fn a_concatenation_with_a_part_left_out() {
    let plan = plan_of(&trace(|t| t.concat(&[t.input("a", [4]).exp(), t.input("b", [4]).exp()], 0)));
    assert_rejected(plan, |plan| _ = plan.steps.pop(), "only a part of it");
}

#[test]
fn a_fault_that_shows_only_in_the_second_run() {
    let plan = plan_of(&trace(|t| {
        let (slot, x) = (t.state("slot", [4], Init::Fill(0.0)), t.input("x", [4]));
        t.commit(slot, slot + x);
        x.exp()
    }));
    assert_rejected(plan, |plan| plan.handovers.clear(), "invalid plan");
}

#[test]
fn a_fault_that_shows_only_in_the_second_iteration() {
    let plan = plan_of(&trace(|t| {
        let x = t.input("x", [4]);
        t.repeat(3, |body| {
            let total = body.carry(x);
            body.update(total, total * x);
        })[0]
    }));
    let forget = |plan: &mut Plan| {
        for step in &mut plan.steps {
            if let Step::Repeat { handovers, .. } = step {
                handovers.clear();
            }
        }
    };
    assert_rejected(plan, forget, "and finds");
}

#[test]
fn downloads_whose_gap_and_overlap_cancel() {
    let graph = trace(|t| t.input("x", [4096]).exp());
    let target = Target::portable().with(|it| it.max_binding = Bytes::kib(4));
    let plan = tenure::compile(&graph, &Options::default(), &target).unwrap().plan().clone();
    let shift_the_last = |plan: &mut Plan| {
        let output = plan.outputs[0].tensor;
        let mut downloads = plan.steps.iter_mut().filter_map(|step| match step {
            Step::Transfer(transfer) if transfer.to == output && transfer.window.starts[0] > 0 => Some(transfer),
            _ => None,
        });
        downloads.next_back().unwrap().window.starts[0] -= 1;
    };
    assert_rejected(plan, shift_the_last, "writes a part of `y` twice");
}

#[test]
fn chunks_that_overlap() {
    let graph = trace(|t| t.input("x", [64, 1, 16, 16]).through("a", Conv2d::new(8, 3)).relu());
    let options = Options::default().budget(Bytes::kib(64));
    let plan = tenure::compile(&graph, &options, &Target::portable()).unwrap().plan().clone();
    let slow_down = |plan: &mut Plan| {
        let output = plan.outputs[0].tensor;
        for step in &mut plan.steps {
            let Step::Repeat { body, .. } = step else { continue };
            for step in body {
                match step {
                    Step::Transfer(transfer) if transfer.to == output => {
                        transfer.window.advance.as_mut().unwrap().1 -= 1
                    }
                    _ => {}
                }
            }
        }
    };
    assert_rejected(plan, slow_down, "writes a part of `y` twice");
}
