//! `plan --curve`: memory against time.

use serde_json::Value;

use crate::cli::{assert_fails, command, json_of};

const TINY: &str = "tests/data/tiny/model.onnx";

#[test]
fn each_point_is_what_its_budget_gives_and_none_beats_another() {
    let step = "--loss cross-entropy --optimizer adam";
    for job in [format!("{TINY} --shape 8x3x16x16"), format!("{TINY} --shape 8x3x8x8 {step}")] {
        let plan = |more: &str| command(&format!("plan {job} {more}"));
        let plain = json_of(&mut plan("--curve"));
        let curve = plain["curve"].as_array().unwrap();
        assert!(curve.len() >= 5, "{job}");
        for pair in curve.windows(2) {
            let [totals, times] = ["total_bytes", "estimated_ms"].map(|key| [0, 1].map(|it| pair[it][key].as_f64()));
            assert!(totals[0] < totals[1] && times[0] > times[1], "{job}");
        }
        for point in curve {
            let planned = json_of(&mut plan(&format!("--budget {}", point["budget_bytes"])));
            let figures = point.as_object().unwrap().iter().filter(|(key, _)| *key != "budget_bytes");
            figures.for_each(|(key, value)| assert_eq!(&planned[key], value, "{job}: {key}"));
        }
        let refused: Value =
            serde_json::from_slice(&plan("--curve --budget 1 --json").output().unwrap().stdout).unwrap();
        assert_eq!((&refused["fits"], &refused["curve"]), (&false.into(), &plain["curve"]));
        assert_eq!(curve[0]["budget_bytes"], refused["min_budget_bytes"]);
        assert_eq!(curve[curve.len() - 1]["total_bytes"], plain["total_bytes"]);
    }
}

#[test]
fn the_curve_ends_with_the_plain_plan_also_where_a_smaller_one_is_as_fast() {
    let plain = json_of(&mut command("plan tests/data/tiny/language --context 256 --curve"));
    let curve = plain["curve"].as_array().unwrap();
    assert!(curve.len() >= 5);
    assert_eq!(curve[curve.len() - 1]["total_bytes"], plain["total_bytes"]);
}

#[test]
fn the_largest_batch_has_the_curve_of_its_rows() {
    let job = format!("plan {TINY} --dim height=8 --dim width=8 --loss cross-entropy --optimizer sgd --curve");
    let largest = json_of(&mut command(&format!("{job} --batch max --budget 40KiB")));
    let fixed = json_of(&mut command(&format!("{job} --batch {}", largest["batch"])));
    assert_eq!(largest["curve"], fixed["curve"]);
}

#[test]
fn what_has_no_curve_says_so() {
    assert_fails(&mut command("plan tests/data/tiny/artifact_v7.tenure --curve"), 2, "it was compiled from");
    assert_fails(&mut command("plan resnet18 --curve --tune"), 2, "without --tune");
}
