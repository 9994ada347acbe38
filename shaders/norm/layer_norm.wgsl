{# Layer normalisation if `centered`, else RMS normalisation, then `formula`. y may be x. #}
# from "common/team.wgsl" import for_each_row with context
# import "elementwise/formula.wgsl" as formulas with context
# include "norm/rows.wgsl"
# set lanes = operands.x.lanes
# if formula.lines
{{ formulas.library() }}
# endif
{{ formulas.define("formula", formula) }}

# call for_each_row()
    let start = row * p.items;
    let end = select(0u, p.items, is_real);
    let count = f32(p.items * {{ operands.x.lanes }}u);
  # if centered
    // Sum differences from one of the values, so that a large common offset costs no precision.
    let pivot = first_of(load_x(start));
    var sums = Item(0.0);
    for (var i = member; i < end; i += {{ team.size }}u) { sums += load_x(start + i) - pivot; }
    let mean = pivot + team_sum(sum_of(sums), thread) / count;
  # else
    let mean = 0.0;
  # endif
    var squares = Item(0.0);
    for (var i = member; i < end; i += {{ team.size }}u) {
        let deviation = load_x(start + i) - mean;
        squares += deviation * deviation;
    }
    let inverse_deviation = 1.0 / sqrt(team_sum(sum_of(squares), thread) / count + p.epsilon);
    for (var i = member; i < end; i += {{ team.size }}u) {
        let normal = (load_x(start + i) - mean) * inverse_deviation{{ " * load_scale(i)" if "scale" in operands }}{{ " + load_bias(i)" if "bias" in operands }};
  # for name, mode in modes
{{ formulas.load_lanes(name, mode, "row * p.%s_row + %du * i * p.%s_step" % (name, lanes, name), lanes) }}
  # endfor
        store_y(start + i, {{ formulas.apply(modes, lanes, "normal") }});
    }
  # for name in ("mean", "inverse_deviation") if name in operands
    if is_real && member == 0u { store_{{ name }}(row, {{ name }}); }
  # endfor
# endcall
