// A matrix product or convolution for GPUs. The workgroup stages 16 steps of both operands in workgroup memory, with
// neighbouring invocations loading neighbouring addresses, and each invocation accumulates a block in registers.
{% include "product.wgsl" %}
{% from "extent.wgsl" import groups, spread %}
{% set tile_rows = tile.threads_down * tile.rows %}
{% set tile_quads = tile.threads_across * tile.quads %}
{% set depth_quads = (shape.depth + 3) // 4 %}

// [row][quad of the depth] and [k][quad of the columns]
var<workgroup> left: array<vec4<f32>, {{ tile_rows * 4 }}>;
var<workgroup> right: array<vec4<f32>, {{ 16 * tile_quads }}>;

@compute @workgroup_size({{ workgroup_size }})
fn main(@builtin(workgroup_id) group: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    let panels = {{ groups(loops.columns, 4 * tile_quads) }};
    let row_tiles = {{ groups(loops.rows, tile_rows) }};
    let steps = {{ loops.depth.count if loops.depth.varies else (shape.taps * loops.depth.count[:-1] | int) ~ "u" }};
    let number = workgroup_number(group);
    if number >= {{ loops.batches.count }} * row_tiles * panels {
        return;
    }
    let panel = number % panels;
    let first_row = number / panels % row_tiles * {{ tile_rows }}u;
    let batch = {{ spread("batch", loops.batches, "number / (row_tiles * panels)") }};
    let across = thread % {{ tile.threads_across }}u;
    let down = thread / {{ tile.threads_across }}u;
{% for row in range(tile.rows) %}
   {% for q in range(tile.quads) %} var total{{ row }}_{{ q }} = vec4<f32>();{% endfor +%}
{% endfor %}
{% for start in range(0, tile_rows * 4, workgroup_size) %}
    let row{{ loop.index0 }} = {{ spread("row", loops.rows, "first_row + (thread + " ~ start ~ "u) / 4u") }};
{% endfor %}

    // A step is one quad of the depth at one tap.
    for (var first_step = 0u; first_step < steps; first_step += 4u) {
{% for start in range(0, tile_rows * 4, workgroup_size) %}
        {
            let slot = thread + {{ start }}u;
            let step = first_step + slot % 4u;
            let value = lhs(batch, row{{ loop.index0 }}, step / {{ depth_quads }}u, {{ spread("quad", loops.depth, "step % " ~ depth_quads ~ "u") }});
            left[slot] = select(vec4<f32>(), value, step < steps);
        }
{% endfor %}
{% for start in range(0, 16 * tile_quads, workgroup_size) %}
        if thread + {{ start }}u < {{ 16 * tile_quads }}u {
            let slot = thread + {{ start }}u;
            let k = first_step * 4u + slot / {{ tile_quads }}u;
            let value = rhs(batch, panel, k / {{ 4 * depth_quads }}u, {{ "spread_quad(k / 4u) * 4u + k % 4u" if loops.depth.gaps else "k % " ~ 4 * depth_quads ~ "u" }}, slot % {{ tile_quads }}u);
            right[slot] = select(vec4<f32>(), value, k < 4u * steps);
        }
{% endfor %}
        workgroupBarrier();
{% for step in range(4) %}
        {
  {% for c in ["x", "y", "z", "w"] %}
    {% set k = 4 * step + loop.index0 %}
    {% for q in range(tile.quads) %}
            let b{{ c }}{{ q }} = right[across + {{ k * tile_quads + q * tile.threads_across }}u];
    {% endfor %}
  {% endfor %}
  {% for row in range(tile.rows) %}
            let a{{ row }} = left[down * 4u + {{ row * tile.threads_down * 4 + step }}u];
    {% for q in range(tile.quads) %}
            total{{ row }}_{{ q }} = {% for c in ["w", "z", "y", "x"] %}fma(vec4(a{{ row }}.{{ c }}), b{{ c }}{{ q }}, {% endfor %}total{{ row }}_{{ q }}))));
    {% endfor %}
  {% endfor %}
        }
{% endfor %}
        workgroupBarrier();
    }

{% for row in range(tile.rows) %}
  {% for q in range(tile.quads) %}
    {
        let row = first_row + down + {{ row * tile.threads_down }}u;
        let quad = panel * {{ tile_quads }}u + across + {{ q * tile.threads_across }}u;
        if row < {{ loops.rows.count }} && quad < {{ groups(loops.columns, 4) }} {
            finish(batch, {{ spread("row", loops.rows, "row") }}, quad, total{{ row }}_{{ q }});
        }
    }
  {% endfor %}
{% endfor %}
}
