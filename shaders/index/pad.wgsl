{# y = x from the position `before` on, and `value` around it. #}
# from "common/macros.wgsl" import for_each_item, unravel with context
# set axes = range(params.shape)

# call for_each_item()
{{ unravel("i", "shape") }}
    var value = {{ "load_value(0u)" if "value" in operands else "0u" }};
    // Positions before the start have wrapped around to huge numbers.
    if true{% for axis in axes %} & (shape_at{{ axis }} - p.before_{{ axis }} < p.inner_{{ axis }}){% endfor %} {
        value = load_x(0u{% for axis in axes %} + (shape_at{{ axis }} - p.before_{{ axis }}) * p.x_strides_{{ axis }}{% endfor %});
    }
    store_y(i, value);
# endcall
