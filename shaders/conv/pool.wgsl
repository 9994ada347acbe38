{# One thread for each output, or for four channels of one. `order` is the output's memory order. #}
# from "common/macros.wgsl" import for_each_item, unravel with context
# from "common/real.wgsl" import define_real, w with context
# set rank = params.kernel
# set type = "f64" if w else operands.x.type
# set item = "vec4<%s>" % type if operands.x.lanes == 4 else type
{{ define_real() }}
# include "common/larger.wgsl"

# set has_indices = "indices" in operands
# if mode == "lp"
  # include "elementwise/pow_float64.wgsl" if w else "elementwise/math.wgsl"
fn power(x: {{ item }}, y: Real) -> {{ item }} {
    return {{ "vec4f(pow_of(x.x, y), pow_of(x.y, y), pow_of(x.z, y), pow_of(x.w, y))" if operands.x.lanes == 4 else "pow_of%s(x, y)" % w }};
}
# endif

# call for_each_item()
{{ unravel("i", "shape") }}
  # for axis in order
    let at{{ axis }} = shape_at{{ loop.index0 }};
  # endfor
    let base = at0 * p.x_strides_0 + at1 * p.x_strides_1;
  # if mode == "max"
    var result = {{ item }}({{ {"f32": "-infinity()", "f64": "-infinity_f64()", "i32": "-128", "u32": "0"}[type] }});
  # else
    var result = {{ item }}(0);
    var count = Real(0.0);
  # endif
  # if has_indices
    var index = 0xffffffffu;
  # endif
  # for axis in range(rank)
    for (var tap{{ axis }} = 0u; tap{{ axis }} < p.kernel_{{ axis }}; tap{{ axis }}++) {
        let padded{{ axis }} = at{{ axis + 2 }} * p.stride_{{ axis }} + tap{{ axis }} * p.dilation_{{ axis }};
        // Before the start, this wraps around to a huge number.
        let source{{ axis }} = padded{{ axis }} - p.pad_{{ axis }};
  # endfor
        if true{% for axis in range(rank) %} && source{{ axis }} < p.input_{{ axis }}{% endfor %} {
            let x = load_x{{ w }}(base{% for axis in range(rank) %} + source{{ axis }} * p.x_strides_{{ axis + 2 }}{% endfor %});
  # if has_indices
            // The first of equal values wins, and so does the first NaN.
            if index == 0xffffffffu || (x > result{{ " && are_ordered(x, result)" if type == "f32" }}){% if type in ("f32", "f64") %} || (is_nan{{ w }}(x) && !is_nan{{ w }}(result)){% endif %} {
                result = x;
                index = p.first_index + at0 * p.numbering_0 + at1 * p.numbering_1{% for axis in range(rank) %} + source{{ axis }} * p.numbering_{{ axis + 2 }}{% endfor %};
            }
  # elif mode != "max"
            result += {{ {"l1": "abs(x)", "l2": "x * x", "lp": "power(abs(x), Real(p.power))"}.get(mode, "x") }};
            count += {{ 1.0 if mode == "average" else 0.0 }};
  # elif w
            result = select(result, x, (x > result) | is_nan_f64(x));
  # elif type == "f32"
            result = larger{{ operands.x.lanes }}(result, x);
  # else
            result = max(result, x);
  # endif
        }
  # if mode == "padded_average"
        count += Real(true{% for axis in range(rank) %} && padded{{ axis }} < p.pad_{{ axis }} + p.input_{{ axis }} + p.pad_after_{{ axis }}{% endfor %});
  # endif
    {{ "}" * rank }}
    let at = 0u{% for axis in order %} + at{{ axis }} * p.y_strides_{{ axis }}{% endfor %};
    store_y{{ w }}(at, {{ {"max": "result", "l1": "result", "l2": "sqrt(result)", "lp": "power(result, 1.0 / Real(p.power))"}.get(mode, "result / count") }});
  # if has_indices
    store_indices(at, vec2u(index, select(0u, index, index == 0xffffffffu)));
  # endif
# endcall
