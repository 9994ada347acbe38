{# y = after(combine over before(source(x0, x1, ...))).
   The axis `chunk_axis` of `outer` counts each row's chunks. #}
# from "common/macros.wgsl" import unravel, offset with context
# from "common/team.wgsl" import define_total, for_each_row with context
# from "elementwise/formula.wgsl" import library, define, load_lanes, lane_of with context
{{ library() }}
# for name, code in formulas
{{ define(name, code) }}
# endfor
{{ define_total("team_total", dict(formulas).combine.type, "combine") }}

# set center = ", center" if "center" in operands else ""
{% macro term(lane) -%}
before(source({% for name, mode in modes %}{{ lane_of(name, mode, lane) }}, {% endfor %}), p.first + {{ lanes }}u * i + {{ lane }}u{{ center }})
{%- endmacro %}

# call for_each_row()
{{ unravel("row", "outer") }}
  # for name, _ in modes
    let {{ name }}_row = {{ offset("outer", name ~ "_outer") }};
  # endfor
  # if center
    let center = load_center({{ offset("outer", "center_strides") }});
  # endif
    let start = outer_at{{ chunk_axis }} * p.chunk;
    let end = select(0u, min(start + p.chunk, p.items), is_real);
    var total = neutral();
    for (var i = start + member; i < end; i += {{ team.size }}u) {
{{ unravel("i", "inner") }}
  # for name, mode in modes
{{ load_lanes(name, mode, name ~ "_row + " ~ offset("inner", name ~ "_inner"), lanes) }}
  # endfor
  # if lanes == 4
        total = combine(total, combine(combine({{ term(0) }}, {{ term(1) }}), combine({{ term(2) }}, {{ term(3) }})));
  # else
        total = combine(total, {{ term(0) }});
  # endif
    }
    total = team_total(total, thread);
    if is_real && member == 0u { store_y({{ offset("outer", "y_strides") }}, after(total{{ center }})); }
# endcall
