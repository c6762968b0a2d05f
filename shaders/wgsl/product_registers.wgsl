// A matrix product or convolution for software drivers, where a workgroup is one SIMD vector and loads cost the most.
// Every lane holds its own columns of all the tile's rows. With subgroups each lane loads only a few rows of the left
// operand, and broadcasts them to the rest.
{% include "product.wgsl" %}
{% from "extent.wgsl" import groups, spread %}
{% set depth_quads = (shape.depth + 3) // 4 %}
{% set components = ["x", "y", "z", "w"][:shape.depth] %}
{% macro total(row, q) %}{{ "totals" ~ q ~ "[" ~ row ~ "]" if has_array_totals else "total" ~ row ~ "_" ~ q }}{% endmacro %}

@compute @workgroup_size({{ workgroup_size }})
fn main({{ group }}, @builtin({{ "subgroup_invocation_id" if tile.broadcasts else "local_invocation_index" }}) lane: u32) {
    let panels = {{ groups(loops.columns, 4 * tile.lanes * tile.quads) }};
    let row_tiles = {{ groups(loops.rows, tile.rows) }};
    let steps = {{ loops.depth.count if loops.depth.varies else (shape.taps * loops.depth.count[:-1] | int) ~ "u" }};
    let number = workgroup_number(group);
    if number >= {{ loops.batches.count }} * row_tiles * panels {
        return;
    }
    let first_row = number % row_tiles * {{ tile.rows }}u;
    let panel = number / row_tiles % panels;
    let batch = {{ spread("batch", loops.batches, "number / (row_tiles * panels)") }};
{% for q in range(tile.quads) if has_array_totals %}
    var totals{{ q }}: array<vec4<f32>, {{ tile.rows }}>;
{% endfor %}
{% for row in range(tile.rows) if not has_array_totals %}
   {% for q in range(tile.quads) %} var {{ total(row, q) }} = vec4<f32>();{% endfor +%}
{% endfor %}
{% for a in range(0, tile.rows, tile.lanes if tile.broadcasts else 1) if loops.rows.gaps %}
    let row{{ a }} = spread_row(first_row + {{ a }}u{{ " + lane" if tile.broadcasts else "" }});
{% endfor %}

    for (var step = 0u; step < steps; step++) {
        let tap = step / {{ depth_quads }}u;
        let quad = {{ spread("quad", loops.depth, "step % " ~ depth_quads ~ "u") }};
{% for q in range(tile.quads) %}
  {% set own_quad = "lane + " ~ q * tile.lanes ~ "u" %}
  {% for column in range(4) if transposed.rhs %}
        let column{{ q }}_{{ column }} = rhs(batch, panel, tap, quad, ({{ own_quad }}) * 4u + {{ column }}u);
  {% endfor %}
  {% for c in components %}
    {% if transposed.rhs %}
        let b{{ c }}{{ q }} = vec4({% for column in range(4) %}column{{ q }}_{{ column }}.{{ c }}{{ "" if loop.last else ", " }}{% endfor %});
    {% else %}
        let b{{ c }}{{ q }} = rhs(batch, panel, tap, quad * 4u + {{ loop.index0 }}u, {{ own_quad }});
    {% endif %}
  {% endfor %}
{% endfor %}
{# Each `a` is a row or, where they come transposed, a column of a block of four rows. #}
{% for block in range(tile.rows) | batch(4 if transposed.lhs else 1) %}
  {% for a in block %}
    {% set place = a ~ ("u + lane" if tile.broadcasts else "u") %}
    {% set row = "row" ~ a if loops.rows.gaps else "first_row + " ~ place %}
    {% if transposed.lhs %}
      {% set load = "lhs(batch, (" ~ row ~ ") / 4u, tap, quad * 4u + (" ~ place ~ ") % 4u)" %}
    {% else %}
      {% set load = "lhs(batch, " ~ row ~ ", tap, quad)" %}
    {% endif %}
    {% if tile.broadcasts and a % tile.lanes == 0 %}
        let loaded{{ a // tile.lanes }} = {{ load }};
    {% endif %}
        let a{{ a }} = {{ "subgroupBroadcast(loaded" ~ a // tile.lanes ~ ", " ~ a % tile.lanes ~ "u)" if tile.broadcasts else load }};
  {% endfor %}
  {% for row in block %}
    {% for q in range(tile.quads) %}
        {{ total(row, q) }} = {% for c in components | reverse %}fma(vec4(a{{ block[loop.revindex0] ~ "." ~ "xyzw"[row % 4] if transposed.lhs else row ~ "." ~ c }}), b{{ c }}{{ q }}, {% endfor %}{{ total(row, q) }}{{ ")" * (components | length) }};
    {% endfor %}
  {% endfor %}
{% endfor %}
    }

    // Stores take a driver the longest to compile, so a loop finishes a few rows at a time.
{% set band = [tile.rows, 4 if has_array_totals else 8] | min %}
    let end_row = min(first_row + {{ tile.rows }}u, {{ loops.rows.count }});
    for (var row = first_row; row < end_row; row += {{ band }}u) {
{% for q in range(tile.quads) %}
        let quad{{ q }} = panel * {{ tile.lanes * tile.quads }}u + lane + {{ q * tile.lanes }}u;
        if quad{{ q }} < {{ groups(loops.columns, 4) }} {
  {% for row in range(band) %}
            if row + {{ row }}u < end_row { finish(batch, {{ spread("row", loops.rows, "row + " ~ row ~ "u") }}, quad{{ q }}, {{ total("row - first_row + " ~ row ~ "u" if has_array_totals else row, q) }}); }
  {% endfor %}
        }
{% endfor %}
{# Separate variables take no index, so the remaining rows move up. #}
{% for row in range(band, tile.rows) if not has_array_totals %}
       {% for q in range(tile.quads) %} {{ total(row - band, q) }} = {{ total(row, q) }};{% endfor +%}
{% endfor %}
    }
}
