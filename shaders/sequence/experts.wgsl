{# y[m, s] = x[m] @ weights[integers[m, s]], for the `p.present` matrices from `p.first` on that
   this piece of the weights has. A team has one element of y. #}
# from "common/macros.wgsl" import unravel with context
# from "common/team.wgsl" import define_total, for_each_row with context
# include "sequence/integers.wgsl"
fn plus(a: f32, b: f32) -> f32 { return a + b; }
{{ define_total("team_sum", "f32", "plus") }}

# call for_each_row()
{{ unravel("row", "shape") }}
    let choice = bitcast<u32>(integer_at(shape_at0 * p.integers_strides_0 + shape_at1 * p.integers_strides_1));
    let is_here = choice - p.first < p.present;
    let column = (choice - p.first) * p.weights_strides_0 + shape_at2 * p.weights_strides_2;
    var sum = 0.0;
    for (var k = member; k < select(0u, p.depth, is_here); k += {{ team.size }}u) {
        sum += load_x(shape_at0 * p.x_strides_0 + k * p.x_strides_1) * load_weights(column + k * p.weights_strides_1);
    }
    let total = team_sum(sum, thread);
    if choice >= p.choices { report_fault(); }
    if is_real && is_here && member == 0u {
        store_y(row, total{{ " + load_bias(choice * p.bias_strides_0 + shape_at2 * p.bias_strides_1)" if "bias" in operands }});
    }
# endcall
