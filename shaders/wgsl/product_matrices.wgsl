{% extends "product_staged.wgsl" %}
{% set size, is_scaled = sharing.matrices.size, sharing.matrices.is_scaled %}
{# The rows and columns of a subgroup's share: 64 totals for each invocation of the largest that there may be. #}
{% set share_rows, share_columns = {8: [16, 32], 16: [32, 32], 32: [32, 64], 64: [64, 64]}[sharing.matrices.largest_subgroup] %}
{% set matrix = "coop_mat" ~ size ~ "x" ~ size %}
{% set share_down, share_across = range(share_rows // size), range(share_columns // size) %}

{% block head %}
// A matrix product or convolution on a GPU's matrix units, which multiply halves and sum in f32. An operand that is no
// half yet, as a gradient is, is scaled by a power of two that follows the largest of its values so far. So none
// overflows, and small ones keep their digits.
enable f16;
enable wgpu_cooperative_matrix;
// The matrices need only each subgroup to agree on a branch, which naga cannot tell.
diagnostic(off, derivative_uniformity);
{% endblock %}

{% block memory %}
// Each as [row or column][k] if its vectors run along the depth, and else as [k][row or column].
var<workgroup> left_halves: array<f16, {{ 64 * row_quads }}>;
var<workgroup> right_halves: array<f16, {{ 64 * column_quads }}>;
// 16 rows of the tile, on their way from the subgroups to the invocations that finish them.
var<workgroup> band: array<f32, {{ 64 * column_quads }}>;
// The greatest exponent among each operand's finite values, as an f32 holds it.
var<workgroup> exponents: array<atomic<u32>, 2>;

fn greatest_exponent(values: vec4<f32>) -> u32 {
    let all = (bitcast<vec4<u32>>(values) >> vec4(23u)) & vec4(255u);
    let finite = select(all, vec4(0u), all == vec4(255u));
    return max(max(finite.x, finite.y), max(finite.z, finite.w));
}

// Brings a value with this exponent to between 2^14 and 2^15. Some devices truncate, so this rounds first.
fn scaled(values: vec4<f32>, exponent: u32) -> vec4<f32> {
    let bits = bitcast<vec4<u32>>(values * bitcast<f32>((268u - exponent) << 23u));
    let rounded = (bits + vec4(0xfffu) + ((bits >> vec4(13u)) & vec4(1u))) & vec4(0xffffe000u);
    return bitcast<vec4<f32>>(select(rounded, bits, (bits << vec4(1u)) >= vec4(0xff000000u)));
}
{% endblock %}

{% block builtins %}, @builtin(subgroup_id) subgroup: u32{% endblock %}

{% block before %}
    let has_share = subgroup < {{ members // sharing.matrices.largest_subgroup }}u;
    let share_row = subgroup / {{ 4 * column_quads // share_columns }}u * {{ share_rows }}u;
    let share_column = subgroup % {{ 4 * column_quads // share_columns }}u * {{ share_columns }}u;
{% for i in share_down %}
   {% for j in share_across %} var block{{ i }}_{{ j }} = {{ matrix }}<f32, C>();{% endfor +%}
{% endfor %}
    // The least that `scaled` takes, or the one that it would leave as it is.
    var exponent = vec2({{ 15 if is_scaled[0] else 141 }}u, {{ 15 if is_scaled[1] else 141 }}u);
    if index < 2u {
        atomicStore(&exponents[index], exponent[index]);
    }
    workgroupBarrier();
{% endblock %}

{% block stage %}
{% for array, function, quads, is_along_depth, guard in operands %}
  {% set number = loop.index0 %}
  {% if is_scaled[number] %}
        var {{ array }}_exponent = 0u;
    {% for start in range(0, 16 * quads, members) %}
      {% set it = array ~ loop.index0 %}
      {% set is_inside = "first_row + " ~ it ~ "_within < " ~ loops.rows.count if number == 0 else "panel * " ~ 4 * quads ~ "u + " ~ it ~ "_within < " ~ loops.columns.count %}
        {{ array }}_exponent = max({{ array }}_exponent, select(0u, greatest_exponent({{ it }}_value), {{ is_inside }}));
    {% endfor %}
        if {{ array }}_exponent > exponent[{{ number }}] {
            atomicMax(&exponents[{{ number }}], {{ array }}_exponent);
        }
  {% endif %}
{% endfor %}
        workgroupBarrier();
{% if true in is_scaled %}
        let before = exponent.x + exponent.y;
        exponent = vec2(atomicLoad(&exponents[0]), atomicLoad(&exponents[1]));
        let growth = exponent.x + exponent.y - before;
        if growth > 0u {
            let factor = bitcast<f32>((127u - min(growth, 127u)) << 23u);
  {% for i in share_down %}
           {% for j in share_across %} block{{ i }}_{{ j }} = block{{ i }}_{{ j }} * factor;{% endfor +%}
  {% endfor %}
        }
{% endif %}
{% for array, function, quads, is_along_depth, guard in operands %}
  {% set number = loop.index0 %}
  {% for start in range(0, 16 * quads, members) %}
    {% set it = array ~ loop.index0 %}
        {
            let halves = vec4<f16>({{ "scaled(" ~ it ~ "_value, exponent[" ~ number ~ "])" if is_scaled[number] else it ~ "_value" }});
            let first = {{ it ~ "_within * 16u + " ~ it ~ "_step * 4u" if is_along_depth else it ~ "_vector * " ~ 4 * quads ~ "u + " ~ it ~ "_within" }};
           {% for c in "xyzw" %} {{ array }}_halves[first + {{ loop.index0 }}u] = halves.{{ c }};{% endfor +%}
        }
  {% endfor %}
{% endfor %}
        workgroupBarrier();
{% endblock %}

{% block multiply %}
        if has_share {
{% for k in range(0, 16, size) %}
  {% for i in share_down %}
    {% set row = "(share_row + " ~ i * size ~ "u)" %}
            let a{{ k }}_{{ i }} = {{ "coopLoad" if transposed.lhs else "coopLoadT" }}<{{ matrix }}<f16, A>>(&left_halves[{{ row ~ " + " ~ k * 4 * row_quads ~ "u], " ~ 4 * row_quads if transposed.lhs else row ~ " * 16u + " ~ k ~ "u], 16" }}u);
  {% endfor %}
  {% for j in share_across %}
    {% set column = "(share_column + " ~ j * size ~ "u)" %}
            let b{{ k }}_{{ j }} = {{ "coopLoad" if transposed.rhs else "coopLoadT" }}<{{ matrix }}<f16, B>>(&right_halves[{{ column ~ " * 16u + " ~ k ~ "u], 16" if transposed.rhs else column ~ " + " ~ k * 4 * column_quads ~ "u], " ~ 4 * column_quads }}u);
    {% for i in share_down %}
            block{{ i }}_{{ j }} = coopMultiplyAdd(a{{ k }}_{{ i }}, b{{ k }}_{{ j }}, block{{ i }}_{{ j }});
    {% endfor %}
  {% endfor %}
{% endfor %}
        }
{% endblock %}

{% block after %}
    let unscale = vec4(i32(exponent.x + exponent.y) - 282);
    for (var first = 0u; first < {{ 4 * row_quads }}u; first += 16u) {
{% for i in share_down %}
        if has_share && share_row + {{ i * size // 16 * 16 }}u == first {
  {% for j in share_across %}
            coopStoreT(block{{ i }}_{{ j }}, &band[share_column + {{ i * size % 16 * 4 * column_quads + j * size }}u], {{ 4 * column_quads }}u);
  {% endfor %}
        }
{% endfor %}
        workgroupBarrier();
{% for g in range(tile.rows // 4) %}
        if (down + {{ g * tile.threads_down }}u) / 4u * 16u == first {
  {% for row in range(4) %}
    {% for q in range(tile.quads) %}
            let at{{ row }}_{{ q }} = down % 4u * {{ 16 * column_quads }}u + across * 4u + {{ 4 * (row * column_quads + q * tile.threads_across) }}u;
            total{{ 4 * g + row }}_{{ q }} = ldexp(vec4({% for c in range(4) %}band[at{{ row }}_{{ q }} + {{ c }}u]{{ "" if loop.last else ", " }}{% endfor %}), unscale);
    {% endfor %}
  {% endfor %}
        }
{% endfor %}
        workgroupBarrier();
    }
{% endblock %}
