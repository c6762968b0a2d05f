{% extends "product_staged.wgsl" %}
{% block head %}
// A matrix product or convolution for GPUs. Each invocation accumulates a block of the tile in registers.
{% endblock %}

{% block memory %}
var<workgroup> left: array<array<array<vec4<f32>, {{ row_quads }}>, 16>, {{ teams }}>;
{% endblock %}

{% block stage %}
        workgroupBarrier();
{% for array, function, quads, is_along_depth, guard in operands %}
  {% for start in range(0, 16 * quads, members) %}
    {% set it = array ~ loop.index0 %}
        {{ array }}[team][{{ it }}_vector][{{ it }}_quad] = {{ it }}_value;
  {% endfor %}
{% endfor %}
        workgroupBarrier();
{% endblock %}

{% block multiply %}
{% for step in range(4) %}
        {
  {% for j in range(4) %}
    {% for g in range(tile.rows // 4) %}
            let a{{ g }}_{{ j }} = left[team][{{ 4 * step + j }}][down + {{ g * tile.threads_down }}u];
    {% endfor %}
    {% for q in range(tile.quads) %}
            let {{ "column" if transposed.rhs else "b" }}{{ q }}_{{ j }} = right[team][{{ 4 * step + j }}][across + {{ q * tile.threads_across }}u];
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
{% endblock %}

{# The teams add their totals. Such a tile has four in each invocation, for which `right` has room two at a time. #}
{% block after %}
{% for pair in range(tile.rows) | batch(2) if teams > 1 %}
  {% for row in pair %}
    right[team][down + {{ 8 * loop.index0 }}u][across] = total{{ row }}_0;
  {% endfor %}
    workgroupBarrier();
  {% for row in pair %}
    {% set place = "[down + " ~ 8 * loop.index0 ~ "u][across]" %}
    total{{ row }}_0 = {% for other in range(teams) %}right[{{ other }}]{{ place }}{{ ";" if loop.last else " + " }}{% endfor +%}
  {% endfor %}
    workgroupBarrier();
{% endfor %}
{% endblock %}
