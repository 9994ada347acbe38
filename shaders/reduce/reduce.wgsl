{# y = after(combine over before(x)). The last axis of `outer` counts the chunks of each row. #}
# from "common/macros.wgsl" import unravel, offset with context
# from "common/team.wgsl" import define_total, for_each_row with context
# from "elementwise/formula.wgsl" import library, define with context
{{ library() }}
# for name, code in formulas
{{ define(name, code) }}
# endfor
{{ define_total("team_total", operands.x.type, "combine") }}

# call for_each_row()
{{ unravel("row", "outer") }}
    let base = {{ offset("outer", "outer_strides") }};
    let start = outer_at{{ params.outer - 1 }} * p.chunk;
    let end = min(start + p.chunk, p.items);
    var total = neutral();
    for (var i = start + member; i < end; i += {{ team.size }}u) {
{{ unravel("i", "inner") }}
        let x = load_x(base + {{ offset("inner", "inner_strides") }});
  # if operands.x.lanes == 4
        total = combine(total, combine(combine(before(x.x), before(x.y)), combine(before(x.z), before(x.w))));
  # else
        total = combine(total, before(x));
  # endif
    }
    total = team_total(total, thread);
    if is_real && member == 0u { store_y({{ offset("outer", "y_strides") }}, after(total)); }
# endcall
