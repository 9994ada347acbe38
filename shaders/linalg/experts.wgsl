{# y[m, s] = x[m] @ weights[integers[m, s]], for the `p.present` matrices from `p.first` on that
   this piece of the weights has. A team has one element of y. #}
# from "common/macros.wgsl" import unravel with context
# from "common/team.wgsl" import define_total, for_each_row with context
# from "common/real.wgsl" import define_real, w with context
{{ define_real() }}
# include "attention/integers.wgsl"
fn plus(a: Real, b: Real) -> Real { return a + b; }
{{ define_total("team_sum", "Real", "plus") }}

# call for_each_row()
{{ unravel("row", "shape") }}
    let choice = bitcast<u32>(integer_at(shape_at0 * p.integers_strides_0 + shape_at1 * p.integers_strides_1));
    let is_here = choice - p.first < p.present;
    let column = (choice - p.first) * p.weights_strides_0 + shape_at2 * p.weights_strides_2;
    var sum = Real();
    for (var k = member; k < select(0u, p.depth, is_here); k += {{ team.size }}u) {
        sum += load_x{{ w }}(shape_at0 * p.x_strides_0 + k * p.x_strides_1) * load_weights{{ w }}(column + k * p.weights_strides_1);
    }
    let total = team_sum(sum, thread);
    if choice >= p.choices { report_fault(); }
    if is_real && is_here && member == 0u {
        store_y{{ w }}(row, total{{ " + load_bias%s(choice * p.bias_strides_0 + shape_at2 * p.bias_strides_1)" % w if "bias" in operands }});
    }
# endcall
