// Attention, and each of its gradients: a product whose left operand, the weights, is never stored. The workgroup takes
// 64 keys at a time. It computes their inner products with its rows, from those the weights, and adds the weighted values.
{% include "prelude.wgsl" %}
{% from "extent.wgsl" import define, groups, spread %}
{{ define("batch", attending.batches) -}}
{# #}
{% set own_rows, own_quads = range(attending.own_rows), range(attending.own_quads) %}
{% set rows, quads = 4 * attending.own_rows, 16 * attending.own_quads %}
{% set staged_keys = 16 // attending.own_quads %}
{% macro function(name, parameters, result, body) %}

fn {{ name }}(batch: u32, {{ parameters }}){{ " -> " ~ result if result }} {
    {{ body | join("\n    ") }}
}
{% endmacro %}
{% set of_pair = "row: u32, key: u32, total: vec4<f32>" %}
{% for inner in inner_products %}
{{ function("by_row" ~ loop.index0, "row: u32, quad: u32", "vec4<f32>", inner.by_row) -}}
{{ function("by_key" ~ loop.index0, "key: u32, quad: u32", "vec4<f32>", inner.by_key) -}}
{% endfor %}
{% if softmax %}
{{ function("score", of_pair, "f32", softmax.score) ~ function("shift", "total: vec4<f32>", "f32", softmax.shift) -}}
{{ function("softmax_power", of_pair, "f32", softmax.power) ~ function("divisor", "total: vec4<f32>", "f32", softmax.divisor) -}}
{% endif %}
{{ function("comparison", "row: u32, key: u32", "bool", gate.comparison) if gate else "" -}}
{{ function("weight", of_pair, "f32", weight) -}}
{{ function("value", "key: u32, quad: u32", "vec4<f32>", value) if value else "" -}}
{{ function("finish", "row: u32, quad: u32, total: vec4<f32>", none, finish) -}}
{# A function of each of an invocation's four keys, or `beyond` after the last. #}
{% macro for_keys(name, r, greatest, beyond) -%}
select(vec4({{ beyond }}), vec4({% for c in "xyzw" %}{{ name }}(batch, own_row + {{ r }}u, own_key + {{ loop.index0 }}u, vec4(inner0_{{ r }}.{{ c }}, {{ "inner1_" ~ r ~ "." ~ c if inner_products | length > 1 else "0.0" }}, {{ greatest }}, 0.0)){{ "" if loop.last else ", " }}{% endfor %}), has_key)
{%- endmacro %}

// The keys as [step, and key of a quad][quad], and later the values as [key, and share of the quads][quad].
var<workgroup> staged: array<array<vec4<f32>, 16>, 16>;
// These three begin with [down], and then have an invocation's rows.
var<workgroup> staged_rows: array<array<vec4<f32>, {{ rows }}>, 4>;
var<workgroup> weights: array<array<array<vec4<f32>, 16>, {{ attending.own_rows }}>, 4>;
// What each invocation has found for each of its rows.
var<workgroup> found: array<array<array<f32, 16>, {{ attending.own_rows }}>, 4>;
{% if softmax %}

fn greatest_found(down: u32, row: u32) -> f32 {
    return {% for other in range(15) %}max(found[down][row][{{ other }}], {% endfor %}found[down][row][15]{{ ")" * 15 }};
}

// A NaN reaches the row's results through its power.
fn greatest_number(scores: vec4<f32>) -> f32 {
    let numbers = select(scores, vec4(0.0), (bitcast<vec4<u32>>(scores) << vec4(1u)) > vec4(0xff000000u));
    return max(max(numbers.x, numbers.y), max(numbers.z, numbers.w));
}

fn is_lowest(x: f32) -> bool {
    return bitcast<u32>(x) == 0xff800000u;
}
{% endif %}

fn sum_found(down: u32, row: u32) -> f32 {
    return {% for other in range(16) %}found[down][row][{{ other }}]{{ ";" if loop.last else " + " }}{% endfor +%}
}

@compute @workgroup_size({{ workgroup_size }})
fn main({{ group }}, @builtin(local_invocation_index) thread: u32) {
    let panels = {{ groups(attending.columns, 4 * quads) }};
    let row_tiles = {{ groups(attending.rows, rows) }};
    let keys = {{ attending.keys.count }};
    let number = workgroup_number(group);
    if number >= {{ attending.batches.count }} * row_tiles * panels {
        return;
    }
    let first_quad = number % panels * {{ quads }}u;
    let first_row = number / panels % row_tiles * {{ rows }}u;
    let batch = {{ spread("batch", attending.batches, "number / (row_tiles * panels)") }};
    let across = thread % 16u;
    let down = thread / 16u;
    let own_row = first_row + down * {{ attending.own_rows }}u;
{% if softmax %}
    let lowest = from_bits(0xff800000u);
{% endif %}
{% for r in own_rows %}
    var sum{{ r }} = 0.0;{{ " var greatest" ~ r ~ " = lowest;" if softmax }}{% for q in own_quads if value %} var total{{ r }}_{{ q }} = vec4<f32>();{% endfor +%}
{% endfor %}

    for (var first_key = 0u; first_key < keys; first_key += 64u) {
{% if gate %}
        let corners = vec4({% for row in [0, rows - 1] %}{% for key in [0, 63] %}comparison(batch, first_row + {{ row }}u, first_key + {{ key }}u){{ ");" if row and key else ", " }}{% endfor %}{% endfor +%}
  {% if softmax %}
        // The first block always counts, so that a row without any key comes out as the model has it.
  {% endif %}
        if {{ "all(corners)" if gate.closes_if else "!any(corners)" }}{{ " & (first_key > 0u)" if softmax }} {
            continue;
        }
{% endif %}
{% for inner in inner_products %}
  {% set n = loop.index0 %}
       {% for r in own_rows %} var inner{{ n }}_{{ r }} = vec4<f32>();{% endfor +%}
        for (var first_step = 0u; first_step < {{ inner.quads }}u; first_step += 4u) {
            let step = thread % 4u;
  {% for c in range(4) %}
            staged[step * 4u + {{ c }}u][thread / 4u] = by_key{{ n }}(batch, first_key + thread / 4u * 4u + {{ c }}u, first_step + step);
  {% endfor %}
  {% for start in range(0, 4 * rows, 64) %}
            {{ "if thread < " ~ 4 * rows ~ "u { " if rows < 16 }}staged_rows[(thread + {{ start }}u) / {{ rows }}u][thread % {{ rows }}u] = by_row{{ n }}(batch, first_row + thread / 4u + {{ start // 4 }}u, first_step + step);{{ " }" if rows < 16 }}
  {% endfor %}
            workgroupBarrier();
  {% for step in range(4) %}
            {
    {% for c in range(4) %}
                let key{{ c }} = staged[{{ 4 * step + c }}][across];
    {% endfor %}
    {% for r in own_rows %}
                let row{{ r }} = staged_rows[down][{{ 4 * r + step }}];
                inner{{ n }}_{{ r }} = {% for k in "wzyx" %}fma(vec4(row{{ r }}.{{ k }}), vec4(key0.{{ k }}, key1.{{ k }}, key2.{{ k }}, key3.{{ k }}), {% endfor %}inner{{ n }}_{{ r }}))));
    {% endfor %}
            }
  {% endfor %}
            workgroupBarrier();
        }
{% endfor %}

        let own_key = first_key + across * 4u;
        let has_key = own_key + vec4(0u, 1u, 2u, 3u) < vec4(keys);
{% if softmax %}
  {% for r in own_rows %}
        found[down][{{ r }}][across] = greatest_number({{ for_keys("score", r, "0.0", "lowest") }});
  {% endfor %}
        workgroupBarrier();
{% endif %}
{% for r in own_rows %}
        {
  {% if softmax %}
            // What was summed so far moves to the new greatest score. What came of masked keys alone may be NaN, and goes.
            let before = greatest{{ r }};
            let greatest = max(before, greatest_found(down, {{ r }}u));
            let starts = is_lowest(before) & !is_lowest(greatest);
            let scale = select(exponential(shift(batch, vec4(before)) - shift(batch, vec4(greatest))), 1.0, is_lowest(before));
            let powers = {{ for_keys("softmax_power", r, "greatest", "0.0") }};
            greatest{{ r }} = greatest;
            sum{{ r }} = select(sum{{ r }} * scale, 0.0, starts) + ((powers.x + powers.y) + (powers.z + powers.w));
    {% for q in own_quads %}
            total{{ r }}_{{ q }} = select(total{{ r }}_{{ q }} * scale, vec4(0.0), starts);
    {% endfor %}
  {% endif %}
            let own = {{ for_keys("weight", r, "greatest" if softmax else "0.0", "0.0") }};
  {% if value %}
            weights[down][{{ r }}][across] = own;
  {% else %}
            sum{{ r }} += (own.x + own.y) + (own.z + own.w);
  {% endif %}
        }
{% endfor %}
{% if value %}

        for (var offset = 0u; offset < 64u && first_key + offset < keys; offset += {{ staged_keys }}u) {
  {% for start in range(0, 256, 64) %}
            let key{{ loop.index0 }} = first_key + offset + (thread + {{ start }}u) / {{ quads }}u;
            staged[down + {{ start // 16 }}u][across] = select(vec4<f32>(), value(batch, key{{ loop.index0 }}, first_quad + thread % {{ quads }}u), key{{ loop.index0 }} < keys);
  {% endfor %}
            workgroupBarrier();
  {% for step in range(staged_keys // 4) %}
            {
    {% for c in "xyzw" %}
      {% set key = 4 * step + loop.index0 %}
      {% for q in own_quads %}
                let value{{ q }}{{ c }} = staged[{{ key * attending.own_quads + q }}][across];
      {% endfor %}
    {% endfor %}
    {% for r in own_rows %}
                let row{{ r }} = weights[down][{{ r }}][offset / 4u + {{ step }}u];
      {% for q in own_quads %}
                total{{ r }}_{{ q }} = {% for c in "wzyx" %}fma(vec4(row{{ r }}.{{ c }}), value{{ q }}{{ c }}, {% endfor %}total{{ r }}_{{ q }}))));
      {% endfor %}
    {% endfor %}
            }
  {% endfor %}
            workgroupBarrier();
        }
{% endif %}
    }

{% if softmax or not value %}
  {% for r in own_rows %}
    found[down][{{ r }}][across] = sum{{ r }};
  {% endfor %}
    workgroupBarrier();
{% endif %}
{% for r in own_rows %}
    if own_row + {{ r }}u < {{ attending.rows.count }} {
        let row = own_row + {{ r }}u;
  {% if softmax or not value %}
        let sum = sum_found(down, {{ r }}u);
  {% endif %}
  {% if softmax %}
        let by = divisor(batch, vec4(sum));
    {% if softmax.stores_statistics %}
        if first_quad + across == 0u {
            let place = batch * {{ attending.rows.length }}u + row;
            output1[place] = greatest{{ r }};
            output1[place + {{ attending.batches.length * attending.rows.length }}u] = sum;
        }
    {% endif %}
  {% endif %}
  {% for q in own_quads %}
    {% set total = "total" ~ r ~ "_" ~ q %}
    {% set quotient = "select(" ~ total ~ " / by, vec4(0.0), " ~ total ~ " == vec4(0.0))" if softmax and softmax.may_drop_rows else total ~ " / by" %}
        if first_quad + across + {{ 16 * q }}u < {{ groups(attending.columns, 4) }} {
            finish(batch, row, first_quad + across + {{ 16 * q }}u, {{ quotient if softmax else total if value else "vec4(sum)" }});
        }
  {% endfor %}
    }
{% endfor %}
}
