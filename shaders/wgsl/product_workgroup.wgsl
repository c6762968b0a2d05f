// A matrix product or convolution for GPUs. The workgroup stages 16 steps of both operands in workgroup memory, with
// neighbouring invocations loading neighbouring addresses, and each invocation accumulates a block in registers.
{% include "product.wgsl" %}
{% set tile_rows = tile.threads_down * tile.rows %}
{% set tile_quads = tile.threads_across * tile.quads %}
{% set panels = (shape.columns - 1) // (4 * tile_quads) + 1 %}
{% set row_tiles = (shape.rows - 1) // tile_rows + 1 %}
{% set depth_quads = (shape.depth + 3) // 4 %}
{% set steps = shape.taps * depth_quads %}

// [row][quad of the depth] and [k][quad of the columns]
var<workgroup> left: array<vec4<f32>, {{ tile_rows * 4 }}>;
var<workgroup> right: array<vec4<f32>, {{ 16 * tile_quads }}>;

@compute @workgroup_size({{ workgroup_size }})
fn main(@builtin(workgroup_id) group: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    let number = workgroup_number(group);
    if number >= {{ workgroups }}u {
        return;
    }
    let panel = number % {{ panels }}u;
    let first_row = number / {{ panels }}u % {{ row_tiles }}u * {{ tile_rows }}u;
    let batch = number / {{ row_tiles * panels }}u;
    let across = thread % {{ tile.threads_across }}u;
    let down = thread / {{ tile.threads_across }}u;
{% for row in range(tile.rows) %}
   {% for q in range(tile.quads) %} var total{{ row }}_{{ q }} = vec4<f32>();{% endfor +%}
{% endfor %}

    // A step is one quad of the depth at one tap.
    for (var first_step = 0u; first_step < {{ steps }}u; first_step += 4u) {
{% for start in range(0, tile_rows * 4, workgroup_size) %}
        {
            let slot = thread + {{ start }}u;
            let step = first_step + slot % 4u;
            let value = lhs(batch, first_row + slot / 4u, step / {{ depth_quads }}u, step % {{ depth_quads }}u);
            left[slot] = select(vec4<f32>(), value, step < {{ steps }}u);
        }
{% endfor %}
{% for start in range(0, 16 * tile_quads, workgroup_size) %}
        if thread + {{ start }}u < {{ 16 * tile_quads }}u {
            let slot = thread + {{ start }}u;
            let k = first_step * 4u + slot / {{ tile_quads }}u;
            let value = rhs(batch, panel, k / {{ 4 * depth_quads }}u, k % {{ 4 * depth_quads }}u, slot % {{ tile_quads }}u);
            right[slot] = select(vec4<f32>(), value, k < {{ 4 * steps }}u);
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
        if row < {{ shape.rows }}u && quad < {{ (shape.columns + 3) // 4 }}u {
            finish(batch, row, quad, total{{ row }}_{{ q }});
        }
    }
  {% endfor %}
{% endfor %}
}
