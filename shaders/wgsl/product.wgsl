{% include "prelude.wgsl" %}

// Four neighbours along the depth.
fn lhs(batch: u32, row: u32, tap: u32, quad: u32) -> vec4<f32> {
    {{ lhs | join("\n    ") }}
}

// Four neighbouring columns of a panel.
fn rhs(batch: u32, panel: u32, tap: u32, k: u32, quad: u32) -> vec4<f32> {
    {{ rhs | join("\n    ") }}
}

fn finish(batch: u32, row: u32, quad: u32, total: vec4<f32>) {
    {{ finish | join("\n    ") }}
}
