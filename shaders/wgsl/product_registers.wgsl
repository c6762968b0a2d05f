// A matrix product or convolution for software drivers, where a workgroup is one SIMD vector and loads cost the most.
// Every lane holds its own columns of all the tile's rows. With subgroups each lane loads only a few rows of the left
// operand, and broadcasts them to the rest.
{% include "product.wgsl" %}
{% set panels = (shape.columns - 1) // (4 * tile.lanes * tile.quads) + 1 %}
{% set row_tiles = (shape.rows - 1) // tile.rows + 1 %}
{% set components = ["x", "y", "z", "w"][:shape.depth] %}

@compute @workgroup_size({{ workgroup_size }})
fn main(@builtin(workgroup_id) group: vec3<u32>, @builtin({{ "subgroup_invocation_id" if tile.broadcasts else "local_invocation_index" }}) lane: u32) {
    let number = workgroup_number(group);
    if number >= {{ workgroups }}u {
        return;
    }
    let first_row = number % {{ row_tiles }}u * {{ tile.rows }}u;
    let panel = number / {{ row_tiles }}u % {{ panels }}u;
    let batch = number / {{ row_tiles * panels }}u;
{% for row in range(tile.rows) %}
   {% for q in range(tile.quads) %} var total{{ row }}_{{ q }} = vec4<f32>();{% endfor +%}
{% endfor %}

    for (var tap = 0u; tap < {{ shape.taps }}u; tap++) {
        for (var quad = 0u; quad < {{ (shape.depth + 3) // 4 }}u; quad++) {
{% for k in range(components | length) %}
  {% for q in range(tile.quads) %}
            let b{{ components[k] }}{{ q }} = rhs(batch, panel, tap, quad * 4u + {{ k }}u, lane + {{ q * tile.lanes }}u);
  {% endfor %}
{% endfor %}
{% for row in range(tile.rows) %}
  {% if not tile.broadcasts %}
            let a{{ row }} = lhs(batch, first_row + {{ row }}u, tap, quad);
  {% else %}
    {% if row % tile.lanes == 0 %}
            let rows{{ row // tile.lanes }} = lhs(batch, first_row + {{ row }}u + lane, tap, quad);
    {% endif %}
            let a{{ row }} = subgroupBroadcast(rows{{ row // tile.lanes }}, {{ row % tile.lanes }}u);
  {% endif %}
  {% for q in range(tile.quads) %}
            total{{ row }}_{{ q }} = {% for c in components | reverse %}fma(vec4(a{{ row }}.{{ c }}), b{{ c }}{{ q }}, {% endfor %}total{{ row }}_{{ q }}{{ ")" * (components | length) }};
  {% endfor %}
{% endfor %}
        }
    }

    // Stores take a driver the longest to compile, so a loop finishes a few rows and moves the others up.
{% set band = [tile.rows, 8] | min %}
    let end_row = min(first_row + {{ tile.rows }}u, {{ shape.rows }}u);
    for (var row = first_row; row < end_row; row += {{ band }}u) {
{% for q in range(tile.quads) %}
        let quad{{ q }} = panel * {{ tile.lanes * tile.quads }}u + lane + {{ q * tile.lanes }}u;
        if quad{{ q }} < {{ (shape.columns + 3) // 4 }}u {
  {% for row in range(band) %}
            if row + {{ row }}u < end_row { finish(batch, row + {{ row }}u, quad{{ q }}, total{{ row }}_{{ q }}); }
  {% endfor %}
        }
{% endfor %}
{% for row in range(band, tile.rows) %}
       {% for q in range(tile.quads) %} total{{ row - band }}_{{ q }} = total{{ row }}_{{ q }};{% endfor +%}
{% endfor %}
    }
}
