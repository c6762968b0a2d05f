{% for binding in bindings %}
@group(0) @binding({{ loop.index0 }}) var<storage, {{ "read_write" if binding.is_writable else "read" }}> {{ binding.name }}: array<{{ "vec2<u64>" if binding.is_wide else ("vec2<" if binding.is_half else "vec4<") ~ binding.element ~ ">" if binding.is_vector else binding.element }}>;
{% endfor %}
{% include "scalar.wgsl" %}

fn workgroup_number(id: vec3<u32>) -> u32 {
    return id.y * {{ grid_width }}u + id.x;
}
