//! Brings the header of an earlier version to the present one. These steps work on plain JSON,
//! so they stay true however the types of the present format change.

use serde_json::{Value, json};

pub(super) fn to_present(header: &mut Value, version: u32) {
    if let Some(manifest) = header.get_mut("manifest") {
        if version <= 2 {
            up_to_version_3(manifest);
        }
        if version <= 3 {
            up_to_version_4(manifest);
        }
        if version <= 4 {
            up_to_version_5(manifest);
        }
        // Versions 7 and 8 only added spaces, encodings, measures, and the kind and role of caches.
        if version <= 5 {
            up_to_version_6(manifest);
        }
    }
}

/// Versions 2 and 3 only added keys: for budgets, half precision, tuning and overflow flags. A file of version 2 may
/// have any of those.
fn up_to_version_3(manifest: &mut Value) {
    entries(manifest, "slots").for_each(|slot| add(slot, "pieces", json!([])));
    for plan in entries(manifest, "plans") {
        add(plan, "measures", json!([]));
        add(plan, "recomputed_flops", json!(0));
        entries(plan, "tensors").for_each(|tensor| add(tensor, "is_half", json!(false)));
        plan.get_mut("staging").into_iter().for_each(|staging| add(staging, "overflow_flags", json!(0)));
        for_each_dispatch(plan, "steps", &|dispatch| {
            add(dispatch, "product", Value::Null);
            add(dispatch, "may_overflow", json!(false));
        });
        if let Some(target) = plan.get_mut("target") {
            add(target, "has_wide_loads", json!(false));
            add(target, "has_array_totals", json!(false));
            add(target, "tiles", json!([]));
        }
    }
}

/// Version 4 gave each tensor an encoding, and the target a speed.
fn up_to_version_4(manifest: &mut Value) {
    for plan in entries(manifest, "plans") {
        for tensor in entries(plan, "tensors") {
            let encoding = match tensor["ty"]["dtype"].as_str() {
                _ if tensor["is_half"] == true => "F16",
                Some("F16" | "BF16" | "F32" | "F64") => "F32",
                _ => "I32",
            };
            add(tensor, "encoding", encoding.into());
        }
        plan.get_mut("target").into_iter().for_each(|target| *target = in_three_parts(target));
    }
}

/// Version 5 added sizes that vary. The keys `present` may be missing, like all that may be null.
fn up_to_version_5(manifest: &mut Value) {
    for plan in entries(manifest, "plans") {
        add(plan, "ranges", json!({ "dims": [], "conditions": [] }));
        plan.get_mut("staging").into_iter().for_each(|staging| add(staging, "dims", json!(0)));
    }
    if let Some(rows) = manifest.pointer_mut("/rows/Independent") {
        add(rows, "whole_only", json!([]));
    }
}

/// Version 6 added dispatches that write several tensors, take several launches, or perform other FLOPs than the model's.
fn up_to_version_6(manifest: &mut Value) {
    for plan in entries(manifest, "plans") {
        for_each_dispatch(plan, "steps", &|dispatch| {
            add(dispatch, "is_sliced", json!(false));
            add(dispatch, "others", json!([]));
            add(dispatch, "performed_flops", dispatch["flops"].clone());
        });
    }
}

fn in_three_parts(target: &Value) -> Value {
    let is_software = target["class"] == "Software";
    let usual =
        crate::Speed::usual_for(if is_software { crate::DeviceClass::Software } else { crate::DeviceClass::Gpu });
    json!({
        "limits": {
            "software": is_software,
            "subgroup_size": target["subgroup_size"],
            "wide_loads": target["has_wide_loads"],
            "max_binding_bytes": target["max_binding"],
            "max_buffer_bytes": target["max_buffer"],
            "offset_alignment_bytes": target["offset_alignment"],
            "max_bindings": target["max_bindings"],
            "max_workgroups_per_dimension": target["max_workgroups_per_dimension"],
        },
        "speed": {
            "flops_per_second": usual.flops_per_second,
            "memory_bytes_per_second": usual.memory_bytes_per_second,
            "transfer_bytes_per_second": usual.transfer_bytes_per_second,
            "dispatch_ns": usual.dispatch_time.as_nanos() as u64,
            "transfer_ns": usual.transfer_time.as_nanos() as u64,
        },
        "tuning": { "array_totals": target["has_array_totals"], "tiles": target["tiles"] },
    })
}

// A header of another structure is left as it is, and then fails to parse as the present format.

fn entries<'a>(object: &'a mut Value, key: &str) -> impl Iterator<Item = &'a mut Value> + use<'a> {
    object.get_mut(key).and_then(Value::as_array_mut).into_iter().flatten()
}

/// Keeps a value that is there already.
fn add(object: &mut Value, key: &str, value: Value) {
    if let Some(object) = object.as_object_mut() {
        object.entry(key).or_insert(value);
    }
}

fn for_each_dispatch(owner: &mut Value, key: &str, change: &dyn Fn(&mut Value)) {
    for step in entries(owner, key) {
        step.get_mut("Dispatch").into_iter().for_each(change);
        step.get_mut("Repeat").into_iter().for_each(|repeat| for_each_dispatch(repeat, "body", change));
    }
}
