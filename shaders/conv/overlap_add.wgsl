{# Adds up overlapping windows: y = formula(the taps of x that land on each position, x1, ...).
   y is [N, groups, C, positions...], and x is [N, groups, C, taps, windows...]. #}
# from "common/macros.wgsl" import for_each_item, unravel with context
# import "elementwise/formula.wgsl" as formulas with context
# set rank = params.kernel
# set lanes = operands.y.lanes
# set type = operands.x.type
# if formula.lines or type == "vec2u"
{{ formulas.library() }}
# endif
# set is_double = operands.x.dtype.name == "float64"
{{ formulas.require(["float64"] if is_double else []) }}
{{ formulas.define("formula", formula) }}
{% macro offset(name, axes) %}(0u{% for axis in range(axes) %} + at{{ axis }} * p.{{ name }}_strides_{{ axis }}{% endfor %}){% endmacro %}

# call for_each_item()
{{ unravel("i", "shape") }}
  # for axis in order
    let at{{ axis }} = shape_at{{ loop.index0 }}{{ " * 4u" if axis == 2 and lanes == 4 }};
  # endfor
    let base = {{ offset("x", 3) }};
    var sum = {{ "vec4<%s>" % type if lanes == 4 else type }}();
  # for axis in range(rank)
    // Before the first window, this is negative.
    let padded{{ axis }} = bitcast<i32>(at{{ axis + 3 }} + p.pad_{{ axis }});
    # if not is_dilated
    let last{{ axis }} = u32(max(padded{{ axis }}, 0)) / p.stride_{{ axis }};
    # endif
  # endfor
  # for axis in range(rank)
    # if is_dilated
    for (var tap{{ axis }} = 0u; tap{{ axis }} < p.kernel_{{ axis }}; tap{{ axis }}++) {
        let start{{ axis }} = padded{{ axis }} - i32(tap{{ axis }} * p.dilation_{{ axis }});
        let window{{ axis }} = u32(max(start{{ axis }}, 0)) / p.stride_{{ axis }};
        let lands{{ axis }} = i32(window{{ axis }} * p.stride_{{ axis }}) == start{{ axis }};
    # else
    for (var window{{ axis }} = last{{ axis }}; ; window{{ axis }}--) {
        let tap{{ axis }} = bitcast<u32>(padded{{ axis }}) - window{{ axis }} * p.stride_{{ axis }};
        if tap{{ axis }} >= p.kernel_{{ axis }} { break; }
    # endif
  # endfor
        if true{% for axis in range(rank) %} & (window{{ axis }} < p.input_{{ axis }}){{ " & lands%d" % axis if is_dilated }}{% endfor %} {
            var tap = tap0;
            {% for axis in range(1, rank) %}tap = tap * p.kernel_{{ axis }} + tap{{ axis }}; {% endfor +%}
            let at = base + tap * p.x_strides_3{% for axis in range(rank) %} + window{{ axis }} * p.x_strides_{{ axis + 4 }}{% endfor %};
            let x = load_x(at{{ " / 4u" if lanes == 4 }});
            sum = {{ "as_words(as_f64(sum) + as_f64(x))" if is_double else {"vec2u": "add64(sum, x)", "bool": "sum | x"}.get(type, "sum + x") }};
        }
    {{ "}" * rank }}
  # for name, mode in modes
{{ formulas.load_lanes(name, mode, offset(name, rank + 3), lanes) }}
  # endfor
    store_y({{ offset("y", rank + 3) }} / {{ lanes }}u, {{ formulas.apply(modes, lanes, "sum") }});
# endcall
