// A matrix product or convolution for GPUs. The workgroup stages 16 steps of the depth in workgroup memory, and each
// invocation accumulates a block in registers. The next 16 are on their way from memory while it does.
{% include "product.wgsl" %}
{% from "extent.wgsl" import groups, spread %}
{% set row_quads = tile.threads_down * tile.rows // 4 %}
{% set column_quads = tile.threads_across * tile.quads %}
{% set depth_quads = (shape.depth + 3) // 4 %}
{% set is_whole = not loops.depth.varies and shape.taps * depth_quads % 4 == 0 %}
{# Each operand: its array, its function, its quads of rows or columns, and whether its vectors run along the depth. #}
{% set operands = [["left", "lhs", row_quads, not transposed.lhs, lhs.guard], ["right", "rhs", column_quads, transposed.rhs, rhs.guard]] %}
{# Finds what each invocation stages of the four steps from `next`, and starts to load it. A step is one quad of the depth at one tap. #}
{% macro load() %}
{% for array, function, quads, is_along_depth, guard in operands %}
  {% for start in range(0, 16 * quads, workgroup_size) %}
    {% set slot, it = "(thread + " ~ start ~ "u) % " ~ 16 * quads ~ "u", array ~ loop.index0 %}
let {{ it }}_step = {{ "thread % 4u" if is_along_depth else slot ~ " / " ~ 4 * quads ~ "u" }};
    {% if depth_quads % 4 == 0 %}
      {% set tap, quad = "next / " ~ depth_quads ~ "u", "next % " ~ depth_quads ~ "u + " ~ it ~ "_step" %}
    {% else %}
      {% set tap, quad = "(next + " ~ it ~ "_step) / " ~ depth_quads ~ "u", "(next + " ~ it ~ "_step) % " ~ depth_quads ~ "u" %}
    {% endif %}
    {% if shape.taps == 1 %}
      {% set tap, quad = "0u", "next + " ~ it ~ "_step" %}
    {% endif %}
    {% set quad = spread("quad", loops.depth, quad) %}
    {% set k = "(" ~ quad ~ ") * 4u + " ~ slot ~ " / " ~ quads ~ "u % 4u" %}
    {% if function == "lhs" %}
      {% set arguments = "batch, " ~ it ~ "_place, " ~ tap ~ ", " ~ (quad if is_along_depth else k) %}
    {% else %}
      {% set arguments = "batch, panel, " ~ tap ~ ", " ~ (quad if is_along_depth else k) ~ ", " ~ it ~ "_place" %}
    {% endif %}
let {{ it }} = {{ function }}({{ arguments }});
    {% if guard or not is_whole %}
let has_{{ it }} = {{ ((["has_" ~ function ~ "(" ~ arguments ~ ")"] if guard else []) + ([] if is_whole else ["(next + " ~ it ~ "_step < end)"])) | join(" & ") }};
    {% endif %}
  {% endfor %}
{% endfor %}
{% endmacro %}
{# Nothing touches a loaded value before this, so nothing waits for it earlier. #}
{% macro stage() %}
{% for array, function, quads, is_along_depth, guard in operands %}
  {% for start in range(0, 16 * quads, workgroup_size) %}
    {% set it = array ~ loop.index0 %}
    {% set store = array ~ "[" ~ it ~ "_slot] = " ~ ("select(vec4<f32>(), " ~ it ~ ", has_" ~ it ~ ")" if guard or not is_whole else it) ~ ";" %}
{{ store if start + workgroup_size <= 16 * quads else "if thread < " ~ (16 * quads - start) ~ "u { " ~ store ~ " }" }}
  {% endfor %}
{% endfor %}
workgroupBarrier();
{% endmacro %}
{# Calls `caller` with each of an invocation's totals that lies inside the product. #}
{% macro each_total() %}
{% for row in range(tile.rows) %}
  {% for q in range(tile.quads) %}
    {
        let row = first_row + down * 4u + {{ row // 4 * 4 * tile.threads_down + row % 4 }}u;
        let quad = first_quad + {{ q * tile.threads_across }}u;
        if row < {{ loops.rows.count }} && quad < {{ groups(loops.columns, 4) }} {
            {{ caller("result_batch, " ~ spread("row", loops.rows, "row") ~ ", quad, total" ~ row ~ "_" ~ q, q) | trim }}
        }
    }
  {% endfor %}
{% endfor %}
{% endmacro %}
{# Adds up one sum over the invocations that share its columns, and stores it. #}
{% macro gather(number) %}
{% for q in range(tile.quads) %}
    right[down * {{ column_quads }}u + across + {{ q * tile.threads_across }}u] = sum{{ number }}_{{ q }};
{% endfor %}
    workgroupBarrier();
{% for q in range(tile.quads) %}
    sum{{ number }}_{{ q }} = {% for other in range(tile.threads_down) %}right[across + {{ other * column_quads + q * tile.threads_across }}u]{{ ";" if loop.last else " + " }}{% endfor +%}
    if down == 0u && first_quad + {{ q * tile.threads_across }}u < {{ shape.columns // 4 }}u {
        output1[({{ number }}u * row_tiles + row_tile) * {{ shape.columns // 4 }}u + first_quad + {{ q * tile.threads_across }}u] = sum{{ number }}_{{ q }};
    }
{% endfor %}
    workgroupBarrier();
{% endmacro %}

// Blocks of 4 by 4, as [step][vector of the block][quad of the rows or columns].
var<workgroup> left: array<vec4<f32>, {{ 16 * row_quads }}>;
var<workgroup> right: array<vec4<f32>, {{ 16 * column_quads }}>;

@compute @workgroup_size({{ workgroup_size }})
fn main({{ group }}, @builtin(local_invocation_index) index: u32) {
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
    let share = (steps + {{ 4 * parts - 1 }}u) / {{ 4 * parts }}u * 4u;
    let begin = part * share;
    let end = min(begin + share, steps);

    // The remainders show a compiler that no index into workgroup memory needs a check.
    let thread = index % {{ workgroup_size }}u;
    let across = thread % {{ tile.threads_across }}u;
    let down = thread / {{ tile.threads_across }}u;
    let first_row = row_tile * {{ 4 * row_quads }}u;
    let first_quad = panel * {{ column_quads }}u + across;
{% for array, function, quads, is_along_depth, guard in operands %}
  {% for start in range(0, 16 * quads, workgroup_size) %}
    {% set slot, it = "(thread + " ~ start ~ "u) % " ~ 16 * quads ~ "u", array ~ loop.index0 %}
    {% set quad, vector = slot ~ (" / 4u" if is_along_depth else "") ~ " % " ~ quads ~ "u", slot ~ " / " ~ 4 * quads ~ "u" %}
    {% set place = quad ~ " * 4u + " ~ vector if is_along_depth else quad %}
    {% if function == "lhs" %}
      {% set place = spread("row", loops.rows, "first_row + " ~ place) if is_along_depth else "(" ~ spread("row", loops.rows, "first_row + " ~ quad ~ " * 4u") ~ ") / 4u" %}
    {% endif %}
    let {{ it }}_place = {{ place }};
    let {{ it }}_slot = {{ "(thread % 4u * 4u + " ~ vector ~ ") * " ~ quads ~ "u + " ~ quad if is_along_depth else slot }};
  {% endfor %}
{% endfor %}
{% for row in range(tile.rows) %}
   {% for q in range(tile.quads) %} var total{{ row }}_{{ q }} = vec4<f32>();{% endfor +%}
{% endfor %}

    {
        let next = begin;
        {{ (load() ~ stage()) | trim | indent(8) }}
    }
    for (var first_step = begin; first_step < end; first_step += 4u) {
        // The last iteration loads its own steps again, which are in the cache, and needs no branch.
        let next = select(first_step, first_step + 4u, first_step + 4u < end);
        {{ load() | trim | indent(8) }}
{% for step in range(4) %}
        {
  {% for j in range(4) %}
    {% for g in range(tile.rows // 4) %}
            let a{{ g }}_{{ j }} = left[down + {{ (4 * step + j) * row_quads + g * tile.threads_down }}u];
    {% endfor %}
    {% for q in range(tile.quads) %}
            let {{ "column" if transposed.rhs else "b" }}{{ q }}_{{ j }} = right[across + {{ (4 * step + j) * column_quads + q * tile.threads_across }}u];
    {% endfor %}
  {% endfor %}
  {% for k in range(4) if transposed.rhs %}
    {% for q in range(tile.quads) %}
            let b{{ q }}_{{ k }} = vec4({% for j in range(4) %}column{{ q }}_{{ j }}.{{ "xyzw"[k] }}{{ ");" if loop.last else ", " }}{% endfor +%}
    {% endfor %}
  {% endfor %}
  {% for row in range(tile.rows) %}
    {% for q in range(tile.quads) %}
            total{{ row }}_{{ q }} = {% for k in [3, 2, 1, 0] %}fma(vec4(a{{ row // 4 }}_{{ k ~ "." ~ "xyzw"[row % 4] if transposed.lhs else row % 4 ~ "." ~ "xyzw"[k] }}), b{{ q }}_{{ k }}, {% endfor %}total{{ row }}_{{ q }}))));
    {% endfor %}
  {% endfor %}
        }
{% endfor %}
        workgroupBarrier();
        {{ stage() | trim | indent(8) }}
    }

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
