{# y[m, s] = x[m] @ weights[integers[m, s]], for the `p.present` matrices from `p.first` on that
   this piece of the weights has. A team has one element of y, and `p.depth` loads of weights.
   With `bits`, each load is a word of codes, and `p.block` words share a scale. #}
# from "common/macros.wgsl" import unravel with context
# from "common/team.wgsl" import define_total, for_each_row with context
# from "common/real.wgsl" import define_real, w with context
{{ define_real() }}
# include "attention/integers.wgsl"
fn plus(a: Real, b: Real) -> Real { return a + b; }
{{ define_total("team_sum", "Real", "plus") }}
{% macro at(name) %}own * p.{{ name }}_strides_0 + shape_at2 * p.{{ name }}_strides_1{% endmacro %}

# call for_each_row()
{{ unravel("row", "shape") }}
    let choice = bitcast<u32>(integer_at(shape_at0 * p.integers_strides_0 + shape_at1 * p.integers_strides_1));
    let own = choice - p.first;
    let is_here = own < p.present;
    let x_at = shape_at0 * p.x_strides_0 / {{ operands.x.lanes }}u;
    let column = ({{ at("weights") }}) / {{ operands.weights.lanes }}u;
    var sum = Real(0.0);
    for (var k = member; k < select(0u, p.depth, is_here); k += {{ team.size }}u) {
        let weights = load_weights{{ w }}(column + k * p.weights_strides_2);
  # if bits
    # set mask = "%du" % (2 ** bits - 1)
        let block = k / p.block;
    # if "zeros" in operands
        let zero_at = {{ at("zeros") }} + block;
        let zero = f32((load_zeros(zero_at / {{ 8 // bits }}u) >> (zero_at % {{ 8 // bits }}u * {{ bits }}u)) & {{ mask }});
    # else
        let zero = {{ 2 ** (bits - 1) }}.0;
    # endif
        var part = vec4f();
    # for quad in range(8 // bits)
        let codes{{ quad }} = (vec4u(weights) >> (vec4u(0u, 1u, 2u, 3u) + {{ 4 * quad }}u) * {{ bits }}u) & vec4u({{ mask }});
        part += (vec4f(codes{{ quad }}) - zero) * load_x(x_at + k * {{ 8 // bits }}u + {{ quad }}u);
    # endfor
        sum += (part.x + part.y + part.z + part.w) * load_scales({{ at("scales") }} + block * p.scales_strides_2);
  # elif operands.x.lanes == 4
        sum += dot(load_x(x_at + k), weights);
  # else
        sum += load_x{{ w }}(x_at + k * p.x_strides_1) * weights;
  # endif
    }
    let total = team_sum(sum, thread);
    if choice >= p.choices { report_fault(); }
    if is_real && is_here && member == 0u {
        store_y{{ w }}(row, total{{ " + load_bias%s(%s)" % (w, at("bias")) if "bias" in operands }});
    }
# endcall
