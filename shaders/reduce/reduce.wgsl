{# y = after(combine over before(x)). The axis `chunk_axis` of `outer` counts each row's chunks. #}
# from "common/macros.wgsl" import unravel, offset with context
# from "common/team.wgsl" import define_total, for_each_row with context
# from "elementwise/formula.wgsl" import library, define with context
{{ library() }}
# for name, code in formulas
{{ define(name, code) }}
# endfor
{{ define_total("team_total", dict(formulas).combine.type, "combine") }}

# set center = ", center" if "center" in operands else ""
{% macro term(x, position) %}before({{ x }}, p.first + {{ position }}{{ center }}){% endmacro %}

# call for_each_row()
{{ unravel("row", "outer") }}
    let base = {{ offset("outer", "outer_strides") }};
  # if center
    let center = load_center({{ offset("outer", "center_strides") }});
  # endif
    let start = outer_at{{ chunk_axis }} * p.chunk;
    let end = select(0u, min(start + p.chunk, p.items), is_real);
    var total = neutral();
    for (var i = start + member; i < end; i += {{ team.size }}u) {
{{ unravel("i", "inner") }}
        let x = load_x(base + {{ offset("inner", "inner_strides") }});
  # if operands.x.lanes == 4
        let low = combine({{ term("x.x", "4u * i") }}, {{ term("x.y", "4u * i + 1u") }});
        let high = combine({{ term("x.z", "4u * i + 2u") }}, {{ term("x.w", "4u * i + 3u") }});
        total = combine(total, combine(low, high));
  # else
        total = combine(total, {{ term("x", "i") }});
  # endif
    }
    total = team_total(total, thread);
    if is_real && member == 0u { store_y({{ offset("outer", "y_strides") }}, after(total{{ center }})); }
# endcall
