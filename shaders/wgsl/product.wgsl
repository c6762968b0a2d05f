{% include "prelude.wgsl" %}
{% from "extent.wgsl" import define %}
{{ define("batch", loops.batches) ~ define("row", loops.rows) ~ define("quad", loops.depth) -}}
{# #}

{% if transposed.lhs %}
// Four neighbouring rows.
fn lhs(batch: u32, quad: u32, tap: u32, k: u32) -> vec4<f32> {
{% else %}
// Four neighbours along the depth.
fn lhs(batch: u32, row: u32, tap: u32, quad: u32) -> vec4<f32> {
{% endif %}
    {{ lhs | join("\n    ") }}
}

{% if transposed.rhs %}
// Four neighbours along the depth.
fn rhs(batch: u32, panel: u32, tap: u32, quad: u32, column: u32) -> vec4<f32> {
{% else %}
// Four neighbouring columns of a panel.
fn rhs(batch: u32, panel: u32, tap: u32, k: u32, quad: u32) -> vec4<f32> {
{% endif %}
    {{ rhs | join("\n    ") }}
}

fn finish(batch: u32, row: u32, quad: u32, total: vec4<f32>) {
    {{ finish | join("\n    ") }}
}
