{% for binding in bindings %}
@group(0) @binding({{ loop.index0 }}) var<storage, {{ "read_write" if binding.is_writable else "read" }}> {{ binding.name }}: array<{{ binding.element }}>;
{% endfor %}
{% if "to_halves" in helpers %}
@group(0) @binding({{ bindings | length }}) var<storage, read_write> overflow: atomic<u32>;
{% endif %}
{% set needs_from_bits = helpers | select("in", ["from_bits", "power", "logarithm", "square_root", "round_to_f16"]) | list %}
{% include "scalar.wgsl" %}

fn workgroup_number(id: vec3<u32>) -> u32 {
{% if needs_from_bits %}
    unknown_zero = id.z;
{% endif %}
    return id.y * {{ grid_width }}u + id.x;
}
