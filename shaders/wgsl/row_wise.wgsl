// A team of invocations per row, as a softmax or a layer norm needs. Each stage reduces the row to one total, which
// the later stages may use, and then the team writes the row. Each invocation writes only the steps that it has read.
{% include "prelude.wgsl" %}
{% from "extent.wgsl" import define, spread %}
{% from "stage.wgsl" import team_total %}
{{ define("item", items) ~ define("step", steps) -}}
{# #}
{% if team.size > 1 %}

var<workgroup> partials: array<f32, {{ workgroup_size }}>;
{% endif %}
{% for stage in stages %}

fn combine{{ loop.index0 }}(a: f32, b: f32) -> f32 {
    return {{ stage.combine }};
}

fn term{{ loop.index0 }}(item: u32, step: u32, total: vec4<f32>) -> f32 {
    {{ stage.term | join("\n    ") }}
}
{% endfor %}

fn finish(item: u32, step: u32, total: vec4<f32>) {
    {{ finish | join("\n    ") }}
}

@compute @workgroup_size({{ workgroup_size }})
fn main({{ group }}, @builtin(local_invocation_index) thread: u32) {
    let member = thread % {{ team.size }}u;
    let item = workgroup_number(group) * {{ workgroup_size // team.size }}u + thread / {{ team.size }}u;
    let steps = select(0u, {{ steps.count }}, item < {{ items.count }});
{% if items.gaps %}
    let place = spread_item(item);
{% endif %}
{% set item = "place" if items.gaps else "item" %}
    var total = vec4<f32>();
{% for stage in stages %}
    {{ team_total(loop.index0, stage.identity, item, steps, team, 1, "total", "partials") -}}
{% endfor %}
    for (var step = member; step < steps; step += {{ team.size }}u) {
        finish({{ item }}, {{ spread("step", steps, "step") }}, total);
    }
}
