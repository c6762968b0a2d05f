{% from "extent.wgsl" import spread %}
{# A team combines `term<number>` over its row. All its members, which lie `spacing` apart, get that in `totals[number]`. #}
{% macro team_total(number, identity, item, steps, team, spacing, totals, partials) %}
{
        var own = {{ identity }};
        for (var step = member; step < steps; step += {{ team.size }}u) {
            own = combine{{ number }}(own, term{{ number }}({{ item }}, {{ spread("step", steps, "step") }}, {{ totals }}));
        }
  {% if team.size > 1 %}
        {{ partials }}[thread] = own;
        workgroupBarrier();
    {% for half in [128, 64, 32, 16, 8, 4, 2, 1] if half < team.size %}
        if member < {{ half }}u {
            {{ partials }}[thread] = combine{{ number }}({{ partials }}[thread], {{ partials }}[thread + {{ half * spacing }}u]);
        }
        workgroupBarrier();
    {% endfor %}
        own = {{ partials }}[thread - member{{ " * " ~ spacing ~ "u" if spacing > 1 }}];
        workgroupBarrier();
  {% endif %}
        {{ totals }}[{{ number }}] = own;
    }
{% endmacro %}
