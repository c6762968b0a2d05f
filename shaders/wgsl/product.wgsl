{% include "prelude.wgsl" %}
{% from "extent.wgsl" import define %}
{{ define("batch", loops.batches) ~ define("row", loops.rows) ~ define("quad", loops.depth) -}}
{# #}
{% macro operand(name, functions, what, parameters) %}

// Four {{ what }}.
fn {{ name }}({{ parameters }}) -> vec4<f32> {
    {{ functions.load | join("\n    ") }}
}
{% if functions.guard %}

// Whether they are no padding.
fn has_{{ name }}({{ parameters }}) -> bool {
    {{ functions.guard | join("\n    ") }}
}
{% endif %}
{% endmacro %}
{% if transposed.lhs %}
{{ operand("lhs", lhs, "neighbouring rows", "batch: u32, quad: u32, tap: u32, k: u32") -}}
{% else %}
{{ operand("lhs", lhs, "neighbours along the depth", "batch: u32, row: u32, tap: u32, quad: u32") -}}
{% endif %}
{% if transposed.rhs %}
{{ operand("rhs", rhs, "neighbours along the depth", "batch: u32, panel: u32, tap: u32, quad: u32, column: u32") -}}
{% else %}
{{ operand("rhs", rhs, "neighbouring columns of a panel", "batch: u32, panel: u32, tap: u32, k: u32, quad: u32") -}}
{% endif %}
{% if sums and sums.early %}

fn early_term(batch: u32, row: u32, quad: u32, total: vec4<f32>) -> vec4<f32> {
    {{ sums.early | join("\n    ") }}
}
{% endif %}

{% if sums %}
fn finish(batch: u32, row: u32, quad: u32, total: vec4<f32>{{ ", early: vec4<f32>" if sums.early }}) -> array<vec4<f32>, {{ sums.late }}> {
{% else %}
fn finish(batch: u32, row: u32, quad: u32, total: vec4<f32>) {
{% endif %}
    {{ finish | join("\n    ") }}
}
