// A team of invocations per item. Each combines every team-size-th step, and then a tree in workgroup memory combines
// their totals, always in the same order.
{% include "prelude.wgsl" %}
{% from "extent.wgsl" import define, spread %}
{% from "stage.wgsl" import team_total %}
{{ define("item", items) ~ define("step", steps) -}}
{# #}
{% set teams = workgroup_size // team.size %}
{% set spacing = 1 if team.is_adjacent else teams %}

alias Total = {{ element if lanes == 1 else "vec4<" ~ element ~ ">" }};
{% if team.size > 1 %}

var<workgroup> partials: array<Total, {{ workgroup_size }}>;
  {% if stages %}
var<workgroup> early_partials: array<f32, {{ workgroup_size }}>;
  {% endif %}
{% endif %}

fn combine_one(a: {{ element }}, b: {{ element }}) -> {{ element }} {
    return {{ combine }};
}

fn combine(a: Total, b: Total) -> Total {
{% if lanes == 1 %}
    return combine_one(a, b);
{% else %}
    return vec4(combine_one(a.x, b.x), combine_one(a.y, b.y), combine_one(a.z, b.z), combine_one(a.w, b.w));
{% endif %}
}

{% for stage in stages %}
fn combine{{ loop.index0 }}(a: f32, b: f32) -> f32 {
    return {{ stage.combine }};
}

fn term{{ loop.index0 }}(item: u32, step: u32, early: vec4<f32>) -> f32 {
    {{ stage.term | join("\n    ") }}
}

{% endfor %}
{% if ahead %}
var<private> fetched: u32;

// Also brings this step's share of the next workgroup's rows into the cache. All lanes load the same for that, which
// is cheap, and between their other work, so that they seldom wait.
fn term(item: u32, step: u32, workgroup: u32) -> Total {
    let next = {{ ahead.first + ahead.per_workgroup }}u + workgroup * {{ ahead.per_workgroup }}u + step * {{ ahead.lines_per_step * ahead.per_line }}u;
    let first = min(next, {{ ahead.last - (ahead.lines_per_step - 1) * ahead.per_line }}u);
  {% for statement in term %}
    {% set position = loop.index0 %}
    {% for line in range(ahead.lines_per_step) if line * (term | length) // ahead.lines_per_step == position %}
    fetched |= u32({{ ahead.binding }}[first + {{ line * ahead.per_line }}u]{{ ".x" if ahead.has_vectors }});
    {% endfor %}
    {{ statement }}
  {% endfor %}
}
{% else %}
fn term(item: u32, step: u32{{ ", early: vec4<f32>" if stages }}) -> Total {
    {{ term | join("\n    ") }}
}
{% endif %}

fn finish(item: u32, total: Total) {
    {{ finish | join("\n    ") }}
}

@compute @workgroup_size({{ workgroup_size }})
fn main({{ group }}, @builtin(local_invocation_index) thread: u32) {
    let member = thread / {{ spacing }}u % {{ team.size }}u;
    let item = workgroup_number(group) * {{ teams }}u + thread {{ "/ " ~ team.size if team.is_adjacent else "% " ~ teams }}u;
{% if items.gaps %}
    let place = spread_item(item);
{% endif %}
{% set item = "place" if items.gaps else "item" %}
{% if stages %}
    // The terms need these reductions of their row, as a norm's or a softmax's. Each team computes them for itself.
    let steps = select(0u, {{ steps.count }}, item < {{ items.count }});
    var early = vec4<f32>();
{% endif %}
{% for stage in stages %}
    {{ team_total(loop.index0, stage.identity, item, steps, team, spacing, "early", "early_partials") -}}
{% endfor %}
    var total = Total({{ identity }});
    if item < {{ items.count }} {
        for (var step = member; step < {{ steps.count }}; step += {{ team.size }}u) {
            total = combine(total, term({{ item }}, {{ spread("step", steps, "step") }}{{ ", early" if stages }}{{ ", workgroup_number(group)" if ahead }}));
        }
    }
{% for half in [128, 64, 32, 16, 8, 4, 2, 1] if half < team.size %}
    if member >= {{ half }}u && member < {{ 2 * half }}u {
        partials[thread] = total;
    }
    workgroupBarrier();
    if member < {{ half }}u {
        total = combine(total, partials[thread + {{ half * spacing }}u]);
    }
{% endfor %}
    if item < {{ items.count }} && member == 0u {
{% if ahead %}
        // A driver drops loads that it knows to have no effect.
        finish({{ item }} + (fetched & unknown_zero), total);
{% else %}
        finish({{ item }}, total);
{% endif %}
    }
}
