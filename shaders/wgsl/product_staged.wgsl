{# What the products for GPUs share: a workgroup stages 16 steps of the depth at a time in its memory, while the next 16
   are on their way. A template that extends this says how they are staged and multiplied. #}
{% block head %}{% endblock %}
{% include "product.wgsl" %}
{% from "extent.wgsl" import groups, spread %}
{% set parts, teams, members = sharing.parts, sharing.teams, tile.threads_down * tile.threads_across %}
{% set row_quads = tile.threads_down * tile.rows // 4 %}
{% set column_quads = tile.threads_across * tile.quads %}
{% set depth_quads = (shape.depth + 3) // 4 %}
{% set is_whole = not loops.depth.varies and shape.taps * depth_quads % (4 * teams) == 0 %}
{# Each operand: its array, its function, its quads of rows or columns, whether its vectors run along the depth, and its guard. #}
{% set operands = [["left", "lhs", row_quads, not transposed.lhs, lhs.guard], ["right", "rhs", column_quads, transposed.rhs, rhs.guard]] %}
{# Starts to load what the invocation stages of the four steps from `next`. A step is one quad of the depth at one tap. #}
{% macro load() %}
{% for array, function, quads, is_along_depth, guard in operands %}
  {% for start in range(0, 16 * quads, members) %}
    {% set it = array ~ loop.index0 %}
    {% set step = "(next + " ~ it ~ "_step)" %}
    {% if shape.taps == 1 %}
      {% set tap, quad = "0u", step %}
    {% elif depth_quads % 4 == 0 %}
      {% set tap, quad = "next / " ~ depth_quads ~ "u", "(next % " ~ depth_quads ~ "u + " ~ it ~ "_step)" %}
    {% else %}
      {% set tap, quad = step ~ " / " ~ depth_quads ~ "u", step ~ " % " ~ depth_quads ~ "u" %}
    {% endif %}
    {% set along = spread("quad", loops.depth, quad) ~ ("" if is_along_depth else " * 4u + " ~ it ~ "_vector % 4u") %}
    {% set arguments = (["batch", it ~ "_place", tap, along] if function == "lhs" else ["batch", "panel", tap, along, it ~ "_place"]) | join(", ") %}
let {{ it }} = {{ function }}({{ arguments }});
    {% if guard or not is_whole %}
let has_{{ it }} = {{ ((["has_" ~ function ~ "(" ~ arguments ~ ")"] if guard else []) + ([] if is_whole else ["(" ~ step ~ " < end)"])) | join(" & ") }};
    {% endif %}
  {% endfor %}
{% endfor %}
{% endmacro %}
{# The values to stage. Nothing touches what was loaded before this, so nothing waits for it earlier. #}
{% macro arrive() %}
{% for array, function, quads, is_along_depth, guard in operands %}
  {% for start in range(0, 16 * quads, members) %}
    {% set it = array ~ loop.index0 %}
let {{ it }}_value = {{ "select(vec4<f32>(), " ~ it ~ ", has_" ~ it ~ ")" if guard or not is_whole else it }};
  {% endfor %}
{% endfor %}
{% endmacro %}
{# Calls `caller` with each of an invocation's totals that lies inside the product. #}
{% macro each_total() %}
{% for row in range(tile.rows) %}
  {% for q in range(tile.quads) %}
    {
        let row = first_row + down * 4u + {{ row // 4 * 4 * tile.threads_down + row % 4 }}u;
        let quad = first_quad + {{ q * tile.threads_across }}u;
        if {{ "team == 0u && " if teams > 1 }}row < {{ loops.rows.count }} && quad < {{ groups(loops.columns, 4) }} {
            {{ caller("result_batch, " ~ spread("row", loops.rows, "row") ~ ", quad, total" ~ row ~ "_" ~ q, q) | trim }}
        }
    }
  {% endfor %}
{% endfor %}
{% endmacro %}
{# Adds up one sum over the invocations that share its columns, and stores it. #}
{% macro gather(number) %}
{% for q in range(tile.quads) %}
    right[team][down][across + {{ q * tile.threads_across }}u] = sum{{ number }}_{{ q }};
{% endfor %}
    workgroupBarrier();
{% for q in range(tile.quads) %}
    sum{{ number }}_{{ q }} = {% for other in range(tile.threads_down) %}right[0][{{ other }}][across + {{ q * tile.threads_across }}u]{{ ";" if loop.last else " + " }}{% endfor +%}
    if index < {{ tile.threads_across }}u && first_quad + {{ q * tile.threads_across }}u < {{ shape.columns // 4 }}u {
        output1[({{ number * ((shape.rows + 4 * row_quads - 1) // (4 * row_quads)) }}u + row_tile) * {{ shape.columns // 4 }}u + first_quad + {{ q * tile.threads_across }}u] = sum{{ number }}_{{ q }};
    }
{% endfor %}
    workgroupBarrier();
{% endmacro %}

// Blocks of 4 by 4, as [team][step, and vector of the block][quad of the rows or columns]. Each computed index is
// checked, so the loop reads with a literal in the middle and only a few different ones around it.
var<workgroup> right: array<array<array<vec4<f32>, {{ column_quads }}>, 16>, {{ teams }}>;
{% block memory %}{% endblock %}

@compute @workgroup_size({{ workgroup_size }})
fn main({{ group }}, @builtin(local_invocation_index) index: u32{% block builtins %}{% endblock %}) {
    let panels = {{ groups(loops.columns, 4 * column_quads) }};
    let row_tiles = {{ groups(loops.rows, 4 * row_quads) }};
    let steps = {{ loops.depth.count if loops.depth.varies else (shape.taps * loops.depth.count[:-1] | int) ~ "u" }};
    let number = workgroup_number(group);
    if number >= {{ parts }}u * {{ loops.batches.count }} * row_tiles * panels {
        return;
    }
    let panel = number % panels;
    let row_tile = number / panels % row_tiles;
    let part = number / (row_tiles * panels) % {{ parts }}u;
    let batch = {{ spread("batch", loops.batches, "number / (" ~ parts ~ "u * row_tiles * panels)") }};
    let result_batch = part * {{ loops.batches.length }}u + batch;
    let share = (steps + {{ 4 * teams * parts - 1 }}u) / {{ 4 * teams * parts }}u * {{ 4 * teams }}u;
    let begin = part * share;
    let end = min(begin + share, steps);

    let team = {{ "index / " ~ members ~ "u" if teams > 1 else "0u" }};
    let thread = index % {{ members }}u;
    let across = thread % {{ tile.threads_across }}u;
    let down = thread / {{ tile.threads_across }}u;
    let first_row = row_tile * {{ 4 * row_quads }}u;
    let first_quad = panel * {{ column_quads }}u + across;
{% for array, function, quads, is_along_depth, guard in operands %}
  {% for start in range(0, 16 * quads, members) %}
    {% set slot, it = "(thread + " ~ start ~ "u)", array ~ loop.index0 %}
    let {{ it }}_quad = {{ slot }}{{ " / 4u" if is_along_depth }} % {{ quads }}u;
    let {{ it }}_vector = {{ "thread % 4u * 4u + " ~ slot ~ " / " ~ 4 * quads if is_along_depth else slot ~ " / " ~ quads }}u;
    let {{ it }}_step = {{ "thread % 4u" if is_along_depth else it ~ "_vector / 4u" }};
    let {{ it }}_within = {{ it }}_quad * 4u{{ " + " ~ it ~ "_vector % 4u" if is_along_depth }};
    let {{ it }}_place = {{ "(" ~ spread("row", loops.rows, "first_row + " ~ it ~ "_within") ~ ")" if function == "lhs" else it ~ "_within" }}{{ " / 4u" if not is_along_depth }};
  {% endfor %}
{% endfor %}
{% for row in range(tile.rows) %}
   {% for q in range(tile.quads) %} var total{{ row }}_{{ q }} = vec4<f32>();{% endfor +%}
{% endfor %}
{% block before %}{% endblock %}

    {
        let next = begin + team * 4u;
        {{ (load() ~ arrive()) | trim | indent(8) }}
{% block stage %}{% endblock %}
    }
    for (var first_step = begin; first_step < end; first_step += {{ 4 * teams }}u) {
        // The last iteration loads its own steps again, which are in the cache, and needs no branch.
        let next = select(first_step, first_step + {{ 4 * teams }}u, first_step + {{ 4 * teams }}u < end) + team * 4u;
        {{ load() | trim | indent(8) }}
{% block multiply %}{% endblock %}
        {{ arrive() | trim | indent(8) }}
{{ self.stage() -}}
{# #}
    }
{% block after %}{% endblock %}

{% if sums %}
  {% set first_late = 1 if sums.early else 0 %}
  {% for number in range(first_late + sums.late) %}
   {% for q in range(tile.quads) %} var sum{{ number }}_{{ q }} = vec4<f32>();{% endfor +%}
  {% endfor %}
  {% if sums.early %}
    {% call(arguments, q) each_total() %}sum0_{{ q }} += early_term({{ arguments }});{% endcall %}
{{ gather(0) -}}
  {% endif %}
  {% call(arguments, q) each_total() %}
            let terms = finish({{ arguments }}{{ ", sum0_" ~ q if sums.early }});
    {% for late in range(sums.late) %}
            sum{{ first_late + late }}_{{ q }} += terms[{{ late }}];
    {% endfor %}
  {% endcall %}
  {% for late in range(sums.late) %}
{{ gather(first_late + late) -}}
  {% endfor %}
{% else %}
  {% call(arguments, q) each_total() %}finish({{ arguments }});{% endcall %}
{% endif %}
}
