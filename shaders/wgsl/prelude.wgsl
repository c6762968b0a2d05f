{% for binding in bindings %}
@group(0) @binding({{ loop.index0 }}) var<storage, {{ "read_write" if binding.is_writable else "read" }}> {{ binding.name }}: array<{{ binding.element }}>;
{% endfor %}
{% if "to_halves" in helpers %}
@group(0) @binding({{ bindings | length }}) var<storage, read_write> overflow: atomic<u32>;
{% endif %}
{% if reads_dims %}
@group(0) @binding({{ bindings | length + (1 if "to_halves" in helpers else 0) }}) var<uniform> dims: array<vec4<i32>, 2>;

fn floor_quotient(size: i32, divisor: i32) -> i32 {
    return select(size, size - divisor + 1, size < 0) / divisor;
}

// For a quotient up to 2^20, which a float misses by one at most. Software drivers divide integers lane by lane.
fn small_quotient(count: u32, divisor: u32) -> u32 {
    let guess = u32(f32(count) * (1.0 / f32(max(divisor, 1u))));
    let rest = i32(count - guess * divisor);
    return guess + u32(rest >= i32(divisor)) - u32(rest < 0);
}
{% endif %}
{% set needs_from_bits = helpers | select("in", ["from_bits", "power", "logarithm", "square_root", "round_to_f16"]) | list %}
{% include "scalar.wgsl" %}

{% if idle_number %}
struct Group {
    @builtin(workgroup_id) id: vec3<u32>,
    @builtin(num_workgroups) grid: vec3<u32>,
}

// The rows before the last are those of earlier launches.
fn workgroup_number(group: Group) -> u32 {
    let id = group.id;
{% else %}
fn workgroup_number(id: vec3<u32>) -> u32 {
{% endif %}
{% if needs_from_bits %}
    unknown_zero = id.z;
{% endif %}
{% if idle_number %}
    if id.y + 1u < group.grid.y {
        return {{ idle_number }}u;
    }
{% endif %}
    return id.y * {{ grid_width }}u + id.x;
}
