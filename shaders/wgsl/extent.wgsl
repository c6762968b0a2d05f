{# Defines the function from a count of present values to the value that it stands for, if the two differ. #}
{% macro define(name, extent) %}
{% if extent.gaps %}

fn spread_{{ name }}(count: u32) -> u32 {
    var place = count;
    var rest = count;
  {% set inside = namespace(length=1) %}
  {% for gap in extent.gaps %}
    let present{{ loop.index0 }} = {{ gap.present }};
    rest = {{ "small_quotient(rest, present" ~ loop.index0 ~ ")" if gap.outside <= 1048576 else "rest / present" ~ loop.index0 }};
    place += rest * ({{ gap.length }}u - present{{ loop.index0 }}) * {{ inside.length }}u;
    {% set inside.length = inside.length * gap.length %}
  {% endfor %}
    return place;
}
{% endif %}
{% endmacro %}
{% macro spread(name, extent, count) %}{{ "spread_" ~ name ~ "(" ~ count ~ ")" if extent.gaps else count }}{% endmacro %}
{# How many groups of `share` hold the present values. #}
{% macro groups(extent, share) %}{{ "((" ~ extent.count ~ " + " ~ (share - 1) ~ "u) / " ~ share ~ "u)" if extent.varies else ((extent.count[:-1] | int + share - 1) // share) ~ "u" }}{% endmacro %}
